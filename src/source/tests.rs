use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::thread;

use rustix::fs::{CWD, Mode, XattrFlags};

use super::mountinfo::Mount;
use super::open::Resolver;
use super::testing::{Gate, TestSource};
use super::*;

fn open(test: &TestSource, path: &str, flags: OFlags) -> Result<SourceFile> {
    test.source().open_file(&User::default(), &Path::new(path).into(), flags)
}

fn stat(test: &TestSource, path: &str) -> Result<Attrs> {
    test.source().stat(&User::default(), Path::new(path))
}

fn user(ids: impl IntoIterator<Item = u32>) -> User {
    User::from_bytes(&ids.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>()).unwrap()
}

#[test]
fn each_kind_of_mount_is_described_for_what_it_is() {
    let renumbering = Description { has_stable_inodes: false, ..Description::NETWORK };
    let coherent = Description { is_coherent: true, ..Description::NETWORK };
    for (mount, expected) in [
        ("ext4 /dev/sda1 rw", Description::LOCAL),
        ("ext4 rclone rw", Description::LOCAL),
        ("autofs auto.data rw", Description { is_autofs: true, ..Description::LOCAL }),
        ("nfs4 server:/data rw,vers=4.2", Description::NETWORK),
        ("wekafs default rw", Description::NETWORK),
        ("panfs panfs://realm rw", Description::NETWORK),
        ("afs AFS rw", Description::NETWORK),
        ("ceph 10.0.0.1:/ rw", coherent),
        ("gfs2 /dev/dm-0 rw", coherent),
        ("ocfs2 /dev/dm-0 rw", coherent),
        ("cifs //server/share rw,serverino,mapposix", Description::NETWORK),
        ("cifs //server/share rw,mapposix", renumbering),
        ("smb3 //server/share rw,noserverino", renumbering),
        ("fuse.sshfs host: rw", Description::FUSE),
        ("fuseblk /dev/sdb1 rw", Description::FUSE),
        ("virtiofs share rw", Description::FUSE),
        ("fuse.rclone s3:bucket rw", Description::BUCKET),
        ("fuse.s3fs s3fs rw", Description::BUCKET),
        ("fuse.gcsfuse bucket rw", Description::BUCKET),
        ("fuse.goofys bucket rw", Description::BUCKET),
        ("fuse mountpoint-s3 rw", Description::BUCKET),
        ("fuse blobfuse2 rw", Description::BUCKET),
    ] {
        let parsed = Mount::parse(format!("36 35 0:300 / /my\\040data rw shared:1 - {mount}").as_bytes()).unwrap();
        assert_eq!((parsed.device, parsed.mountpoint.to_str()), (0x10_002c, Some("/my data")));
        assert_eq!(Description::of(&parsed), expected, "{mount}");
    }
}

#[test]
fn a_version_has_an_inode_number_only_where_stored_keys_do() {
    let test = TestSource::new();
    test.write("file", "x");
    let own = stat(&test, "file").unwrap();
    let proc = Source::open(Path::new("/")).unwrap().stat(&User::default(), Path::new("proc")).unwrap();
    let below = Attrs { device: proc.device, ..own };
    let inodes = || [own, below].map(|attrs| test.source().version(&attrs).inode);
    assert_eq!(inodes(), [own.inode; 2]);
    test.describe(Description::FUSE);
    assert_eq!(inodes(), [0; 2]);
    assert_eq!(test.source().filesystem(&below), Description::LOCAL);
    let is_same_renumbered = |attrs| test.source().is_same_file(&attrs, &Attrs { inode: attrs.inode + 1, ..attrs });
    assert_eq!([own, below].map(is_same_renumbered), [true, false]);
}

#[test]
fn walking_gives_the_answers_of_openat2() {
    let test = TestSource::new();
    test.write("dir/file", "x");
    for (link, target) in [("out", "/etc"), ("in", "dir"), ("dir/link", "file")] {
        symlink(target, test.path().join(link)).unwrap();
    }
    for resolver in [Resolver::Walk, Resolver::detect()] {
        for (path, flags, expected) in [
            ("", OFlags::PATH, Ok(Kind::Directory)),
            ("dir/file", OFlags::RDONLY, Ok(Kind::RegularFile)),
            ("dir/link", OFlags::PATH, Ok(Kind::Symlink)),
            ("dir/link", OFlags::RDONLY, Err(Errno::STALE)),
            ("out/passwd", OFlags::RDONLY, Err(Errno::STALE)),
            ("in/file", OFlags::PATH, Err(Errno::STALE)),
            ("in", OFlags::PATH | OFlags::DIRECTORY, Err(Errno::NOTDIR)),
            ("dir/file/x", OFlags::PATH, Err(Errno::NOTDIR)),
            ("dir/none", OFlags::PATH, Err(Errno::NOENT)),
            ("dir/../..", OFlags::PATH, Err(Errno::XDEV)),
            ("/etc", OFlags::PATH, Err(Errno::XDEV)),
        ] {
            let opened = resolver.open(test.source().root(), Path::new(path), flags);
            let kind = opened.map(|file| Kind::from_raw_mode(rustix::fs::fstat(file).unwrap().st_mode));
            assert_eq!(kind, expected, "{path} by {resolver:?}");
        }
    }
    assert_eq!(stat(&test, ".."), Err(Errno::XDEV));
}

#[test]
fn a_fifo_blocks_no_open() {
    let test = TestSource::new();
    rustix::fs::mknodat(CWD, test.path().join("fifo"), Kind::Fifo, Mode::RWXU, 0).unwrap();
    assert_eq!(open(&test, "fifo", OFlags::WRONLY).err(), Some(Errno::NXIO));
    let held = open(&test, "fifo", OFlags::PATH).unwrap();
    let truncation = AttrChanges { size: Some(0), ..AttrChanges::default() };
    assert_eq!(held.change(&User::default(), &truncation, false), Err(Errno::NXIO));
    assert!(held.reopen(&User::default(), OFlags::RDONLY).is_ok());
}

#[test]
fn every_way_to_open_a_file_waits_for_its_lease() {
    const F_SETSIG: i32 = 10;
    let (test, name) = (TestSource::new(), OsStr::new("file"));
    test.write(name, "x");
    let dir = test.source().open_dir(&User::default(), &Path::new("").into()).unwrap();
    let held = open(&test, "file", OFlags::PATH).unwrap();
    let ways: [&(dyn Fn() -> Result<SourceFile> + Sync); 4] = [
        &|| open(&test, "file", OFlags::RDONLY),
        &|| held.reopen(&User::default(), OFlags::RDWR),
        &|| dir.open_child(name, Kind::RegularFile),
        &|| dir.create_file(Some(name), OFlags::WRONLY | OFlags::TRUNC, 0o644, 0),
    ];
    let holder = fs::File::open(test.path().join(name)).unwrap();
    // SAFETY: each command here takes an integer.
    let control = |command, argument: i32| unsafe { libc::fcntl(holder.as_raw_fd(), command, argument) };
    let deadline = std::time::Instant::now() + Duration::from_secs(30);
    let wait_until = |condition: &dyn Fn() -> bool| {
        while !condition() {
            assert!(std::time::Instant::now() < deadline);
            thread::sleep(Duration::from_millis(5));
        }
    };
    for way in ways {
        // SIGIO would end the tests.
        control(F_SETSIG, libc::SIGURG);
        wait_until(&|| control(libc::F_SETLEASE, libc::F_WRLCK) == 0);
        thread::scope(|scope| {
            let opener = scope.spawn(way);
            wait_until(&|| control(libc::F_GETLEASE, 0) != libc::F_WRLCK);
            control(libc::F_SETLEASE, libc::F_UNLCK);
            assert_eq!(opener.join().unwrap().err(), None);
        });
    }
    assert_eq!(held.stat().unwrap().size, 0);
}

#[test]
fn one_handle_appends_and_writes_in_place_also_once_adopted() {
    for flags in [OFlags::WRONLY, OFlags::WRONLY | OFlags::APPEND, OFlags::RDWR | OFlags::APPEND] {
        let test = TestSource::new();
        test.write("log", "....");
        let file = open(&test, "log", flags).unwrap();
        let passed = file.descriptor().try_clone_to_owned().unwrap();
        let adopted = test.source().adopt(passed, Path::new("log").into(), User::default());
        for (offset, file) in [(0, file), (2, adopted)] {
            assert_eq!((file.write(0, b"A", true), file.write(offset, b"p", false)), (Ok(1), Ok(1)));
            assert_eq!((file.flush(), file.sync(true)), (Ok(()), Ok(())));
        }
        assert_eq!(fs::read(test.path().join("log")).unwrap(), b"p.p.AA", "{flags:?}");
    }
}

#[test]
fn a_handed_over_root_works_though_its_path_leads_elsewhere() {
    let test = TestSource::new();
    test.write("file", "four");
    let source = Source::from_root(test.source().root().try_clone_to_owned().unwrap(), "/dev".into()).unwrap();
    assert_eq!(source.stat(&User::default(), Path::new("file")).unwrap().size, 4);
}

#[test]
fn an_acl_is_told_from_other_attributes() {
    let test = TestSource::new();
    // Version 2, then the owner, user 7, the group, the mask and the others, who may all read.
    let entries = [1u8, 2, 4, 0x10, 0x20].map(|tag| [tag, 0, 4, 0, 7, 0, 0, 0]);
    let acl = [&[2, 0, 0, 0], entries.as_flattened()].concat();
    let set = |file, name: &str, value: &[u8]| {
        rustix::fs::setxattr(test.path().join(file), name, value, XattrFlags::empty()).unwrap();
    };
    for file in ["plain", "many", "acl"] {
        test.write(file, "");
    }
    (0..6).for_each(|number| set("many", &format!("user.{number:0200}"), b""));
    set("acl", "system.posix_acl_access", &acl);
    let dir = test.source().open_dir(&User::default(), &Path::new("").into()).unwrap();
    let found = ["plain", "many", "acl", "missing"].map(|name| dir.xattr_presence(name.as_ref()));
    assert_eq!(found, [Xattrs::None, Xattrs::Other, Xattrs::Acl, Xattrs::Acl]);
}

#[test]
fn only_the_bits_of_the_users_own_class_let_them_read() {
    let readers = |mode| {
        let attrs = Attrs { mode, uid: 1, gid: 2, ..Attrs::default() };
        [user([1, 2]), user([5, 2]), user([5, 5, 2]), user([5, 5]), user([0, 5])].map(|user| user.may_read(&attrs))
    };
    assert_eq!(readers(libc::S_IFREG | 0o400), [true, false, false, false, true]);
    assert_eq!(readers(libc::S_IFREG | 0o040), [false, true, true, false, true]);
    assert_eq!(readers(libc::S_IFREG | 0o004), [false, false, false, true, true]);
    assert_eq!(readers(libc::S_IFDIR | 0o541), [true, false, false, false, true]);
}

#[test]
fn a_user_is_rebuilt_with_the_groups_that_fit() {
    let rebuilt = |user: &User| User::from_bytes(&user.to_bytes(1000));
    assert_eq!(rebuilt(&User::default()), Some(User::default()));
    assert_eq!(rebuilt(&user(1..9)), Some(user(1..9)));
    assert_eq!(rebuilt(&user(1..900)), Some(user(1..251)));
    assert_eq!([&[0; 4][..], &[0; 9], &[0xff; 8]].map(User::from_bytes), [None, None, None]);
}

#[test]
fn only_another_user_gains_groups() {
    assert_eq!(user([1, 2, 7]).with_groups([7, 3, u32::MAX]), user([1, 2, 3, 7]));
    assert_eq!(User::default().with_groups([3]), User::default());
}

#[test]
fn the_pool_lets_go_of_a_disconnected_file() {
    let (test, pool) = (TestSource::new(), Descriptors::new());
    test.write("file", "x");
    pool.put(1, Arc::new(open(&test, "file", OFlags::RDONLY).unwrap()));
    test.fail(Op::SourceStat, "file", Errno::STALE);
    assert_eq!(pool.get(1).unwrap().stat(), Err(Errno::STALE));
    for errno in [Errno::IO, Errno::NOTCONN] {
        test.fail(Op::SourceRead, "file", errno);
        assert_eq!(pool.get(1).unwrap().read(0, 1), Err(errno));
    }
    assert!(pool.get(1).is_none());
}

#[test]
fn a_script_counts_fails_and_stops_calls() {
    let test = TestSource::new();
    test.write("file", "1");
    test.fail(Op::SourceStat, "file", Errno::IO);
    assert_eq!((stat(&test, "file"), stat(&test, "").is_ok()), (Err(Errno::IO), true));
    assert_eq!((test.count(Op::SourceStat), test.count_on(Op::SourceStat, "file")), (2, 1));
    test.heal();
    type Pause = fn(&TestSource, Op, &'static str) -> Gate;
    for (pause, size) in [(TestSource::pause as Pause, 2), (TestSource::pause_all, 2), (TestSource::pause_after, 1)] {
        test.write("file", "1");
        thread::scope(|scope| {
            let gate = pause(&test, Op::SourceStat, "file");
            let call = scope.spawn(|| stat(&test, "file"));
            gate.wait_until_reached();
            test.write("file", "22");
            drop(gate);
            assert_eq!(call.join().unwrap().unwrap().size, size);
        });
    }
}

#[test]
fn a_network_file_takes_longer_to_settle() {
    let test = TestSource::new();
    test.hide_birth_times();
    test.set_settled_at_once(false);
    let mut attrs = stat(&test, "").unwrap();
    assert_eq!(attrs.birth, 0);
    attrs.ctime.seconds -= 3;
    assert!(test.source().is_settled(&attrs, Duration::ZERO));
    test.describe(Description::NETWORK);
    assert!(!test.source().is_settled(&attrs, Duration::ZERO));
}
