//! Every change goes straight to the source, and shows in the mount at once.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{CWD, FallocateFlags, RenameFlags, SeekFrom, XattrFlags, renameat_with};

use super::{LONG_TTL, python};
use crate::support::*;

fn describe(root: &Path) -> String {
    let list = r"find . -printf '%p %y %m %s %n %U %G %T@ %C@ %l\n' | sort; find . -type f -exec md5sum {} + | sort";
    shell(&format!("{list}; find . ! -type l | sort | xargs getfattr -d")).current_dir(root).succeed()
}

#[test]
fn every_change_reaches_the_source_and_shows_at_once() {
    let sandbox = Sandbox::new();
    sandbox.write("old/file", "old");
    settle(&sandbox.source);
    let mount = sandbox.mount(&LONG_TTL);
    let mut before = describe(&mount.path);
    for change in [
        "printf new | dd of=old/file conv=notrunc status=none",
        "echo one >file",
        "echo two >>file",
        "truncate -s 2000000 file",
        "truncate -s 5 file",
        "fallocate -l 70000 file",
        "echo three >file",
        "mkdir -p a/b",
        "ln file a/b/twin",
        "ln -s ../file a/link",
        "mkfifo a/pipe",
        "mknod a/device b 7 300",
        "chmod 4751 file",
        "chown 12:34 a/b/twin",
        "chown -h 56:78 a/link",
        "touch -d '1950-02-03 04:05:06.7' file",
        "touch -h -d 2001-01-01 a/link",
        "touch a",
        "setfattr -n user.color -v red file",
        "setfattr -x user.color a/b/twin",
        "mv a/b old/b",
        "echo four >>old/b/twin",
        "mv old/file file",
        "cp old/b/twin copy",
        "rm old/b/twin",
        "rmdir old/b",
        "rm -r a",
    ] {
        shell(change).current_dir(&mount.path).succeed();
        let after = describe(&sandbox.source);
        assert_ne!(after, before, "`{change}` did not reach the source");
        assert_eq!(describe(&mount.path), after, "after `{change}`");
        before = after;
    }
}

#[test]
fn write_is_in_the_source_when_it_returns() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&LONG_TTL);
    let (mut file, content) = (File::create(mount.join("file")).unwrap(), seeded_bytes(1, 3 * MIB + 5));
    file.write_all(&content).unwrap();
    assert!(fs::read(sandbox.source.join("file")).unwrap() == content);
}

#[test]
fn append_goes_to_the_sources_end_of_file() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("log", "");
    let mount = sandbox.mount(&LONG_TTL);
    let [mut inside, mut outside] =
        [mount.join("log"), path.clone()].map(|path| File::options().append(true).open(path).unwrap());
    inside.write_all(b"one ").unwrap();
    assert_eq!(mount.read("log"), b"one ");
    outside.write_all(b"two ").unwrap();
    inside.write_all(b"three").unwrap();
    assert_eq!(fs::read(path).unwrap(), b"one two three");
    assert_eq!(mount.read("log"), b"one two three");
}

#[test]
fn hard_links_are_one_file_at_once() {
    let sandbox = Sandbox::new();
    fs::hard_link(sandbox.write("a/one", "old"), sandbox.source.join("two")).unwrap();
    settle(&sandbox.source);
    let mount = sandbox.mount(&LONG_TTL);
    let stat = |name| fs::metadata(mount.join(name)).map(|stat| (stat.ino(), stat.nlink(), stat.len())).unwrap();
    assert_eq!([mount.read("a/one"), mount.read("two")], [b"old"; 2]);
    let inode = stat("a/one").0;

    fs::write(mount.join("a/one"), "newer").unwrap();
    assert_eq!((mount.read("two"), stat("two")), (b"newer".to_vec(), (inode, 2, 5)));
    fs::hard_link(mount.join("two"), mount.join("three")).unwrap();
    assert_eq!([stat("a/one"), stat("three")], [(inode, 3, 5); 2]);
    for name in ["three", "a/one"] {
        fs::remove_file(mount.join(name)).unwrap();
    }
    drop_pages(&mount.join("two"));
    assert_eq!((mount.read("two"), stat("two")), (b"newer".to_vec(), (inode, 1, 5)));
}

#[test]
fn rename_honours_its_flags() {
    let sandbox = Sandbox::new();
    sandbox.write("directory/inner", "inner");
    sandbox.write("file", "file");
    let mount = sandbox.mount(&LONG_TTL);
    let rename = |from, to, flags| errno(renameat_with(CWD, mount.join(from), CWD, mount.join(to), flags));
    assert_eq!(mount.read("directory/inner"), b"inner");
    assert_eq!(rename("directory", "file", RenameFlags::EXCHANGE), 0);
    assert_eq!((mount.read("file/inner"), mount.read("directory")), (b"inner".to_vec(), b"file".to_vec()));

    assert_eq!(errno(fs::metadata(mount.join("taken"))), libc::ENOENT);
    sandbox.write("taken", "kept");
    assert_eq!(rename("directory", "taken", RenameFlags::NOREPLACE), libc::EEXIST);
    assert_eq!(mount.read("taken"), b"kept");
}

#[test]
fn open_files_outlive_their_names() {
    let sandbox = Sandbox::new();
    let content = seeded_bytes(1, 2 * MIB);
    for name in ["unlinked", "replaced", "parent/moved"] {
        sandbox.write(name, &content);
    }
    settle(&sandbox.source);
    let mount = sandbox.mount(&LONG_TTL);
    let readers = ["unlinked", "replaced", "parent/moved"].map(|name| File::open(mount.join(name)).unwrap());
    let writer = File::create_new(mount.join("scratch")).unwrap();
    let change = "rm unlinked scratch; echo new >new; mv new replaced; mv parent renamed";
    shell(change).current_dir(&mount.path).succeed();
    assert_eq!(names_in(&sandbox.source), ["renamed", "replaced"]);

    assert_eq!(readers.each_ref().map(|file| file.metadata().unwrap().nlink()), [0, 0, 1]);
    for mut reader in readers {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        assert!(bytes == content);
    }
    writer.write_all_at(b"still here", 0).unwrap();
    writer.set_len(5).unwrap();
    rustix::fs::fchmod(&writer, rustix::fs::Mode::RUSR).unwrap();
    let again = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&writer));
    assert_eq!((fs::read(again).unwrap(), writer.metadata().unwrap().mode() & 0o777), (b"still".to_vec(), 0o400));
}

#[test]
fn unnamed_temporary_file_can_be_linked_in() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&LONG_TTL);
    let script = "file = os.open('.', os.O_TMPFILE | os.O_RDWR)
os.write(file, b'whole')
assert os.listdir() == []
os.link(str(file), 'named', src_dir_fd=os.open('/proc/self/fd', os.O_RDONLY))";
    python(script).current_dir(&mount.path).succeed();
    assert_eq!([mount.read("named"), fs::read(sandbox.source.join("named")).unwrap()], [b"whole"; 2]);
}

#[test]
fn extended_attributes_keep_their_flags_and_sizes() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "");
    let mount = sandbox.mount(&LONG_TTL);
    let path = mount.join("file");
    let set = |flags| errno(rustix::fs::setxattr(&path, "user.key", b"a\0b", flags));
    assert_eq!(errno(rustix::fs::getxattr(&path, "user.key", &mut [0; 9])), libc::ENODATA);
    assert_eq!(
        [XattrFlags::REPLACE, XattrFlags::CREATE, XattrFlags::CREATE].map(set),
        [libc::ENODATA, 0, libc::EEXIST]
    );
    // getfattr asks for the length first.
    assert_eq!(program("getfattr").args(["--only-values", "-n", "user.key"]).arg(&path).succeed(), "a\0b");
    assert_eq!(errno(rustix::fs::getxattr(&path, "user.key", &mut [0; 2])), libc::ERANGE);
    assert_eq!(errno(rustix::fs::listxattr(&path, &mut [0_u8; 2])), libc::ERANGE);
}

#[test]
fn holes_are_punched_and_found() {
    let sandbox = Sandbox::new();
    let (source, mut content) = (sandbox.tmpfs("sparse", "size=16m"), seeded_bytes(1, 3 * MIB));
    fs::write(source.join("file"), &content).unwrap();
    let mount = sandbox.mount_source(&source, &LONG_TTL);
    assert!(mount.read("file") == content);
    let writer = File::options().write(true).open(mount.join("file")).unwrap();
    rustix::fs::fallocate(&writer, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 1 << 20, 1 << 20).unwrap();
    content[MIB..2 * MIB].fill(0);
    assert!(mount.read("file") == content);

    let reader = File::open(mount.join("file")).unwrap();
    let seek = |to| rustix::fs::seek(&reader, to);
    assert_eq!([SeekFrom::Hole(0), SeekFrom::Data(1 << 20)].map(seek), [Ok(1 << 20), Ok(2 << 20)]);
    assert_eq!(errno(seek(SeekFrom::Data(3 << 20))), libc::ENXIO);
}

#[test]
fn copy_file_range_replaces_cached_bytes() {
    let sandbox = Sandbox::new();
    let (from, mut to) = (seeded_bytes(1, MIB), seeded_bytes(2, 2 * MIB));
    sandbox.write("from", &from);
    sandbox.write("to", &to);
    settle(&sandbox.source);
    let mount = sandbox.mount(&LONG_TTL);
    assert!(mount.read("to") == to);
    let (reader, writer) =
        (File::open(mount.join("from")).unwrap(), File::options().write(true).open(mount.join("to")).unwrap());
    assert_eq!(rustix::fs::copy_file_range(&reader, Some(&mut 7), &writer, Some(&mut 1_000_000), 90_000), Ok(90_000));
    to[1_000_000..1_090_000].copy_from_slice(&from[7..90_007]);
    assert!(mount.read("to") == to && fs::read(sandbox.source.join("to")).unwrap() == to);
}

#[test]
fn shared_mappings_write_through_and_private_ones_do_not() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("file", [b'.'; 8192]);
    settle(&sandbox.source);
    let mount = sandbox.mount(&LONG_TTL);
    let script = "inside, outside = sys.argv[1:]
with open(inside, 'a+b') as file:
    shared, private = (mmap.mmap(file.fileno(), 0, flags) for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE))
private[:7] = b'private'
shared[4094:4100] = b'shared'
assert open(inside, 'rb').read()[4094:4100] == b'shared'
shared.flush()
assert open(outside, 'rb').read()[4094:4100] == b'shared'
shared[-4:] = b'late'";
    python(script).args([&mount.join("file"), &path]).succeed();
    let expected = [&[b'.'; 4094][..], b"shared", &[b'.'; 4088], b"late"].concat();
    assert!(fs::read(path).unwrap() == expected && mount.read("file") == expected);
}

#[test]
fn written_file_is_cached_again_once_settled() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    let (mount, content) = (sandbox.mount_source(slow.path(), &LONG_TTL), seeded_bytes(1, 2 * MIB));
    fs::write(mount.join("file"), &content).unwrap();
    wait_until("a read leaves the source alone", || {
        drop_pages(&mount.join("file"));
        slow.reset_counts();
        assert!(mount.read("file") == content);
        slow.count(Call::Read) == 0 && allocated_bytes(&sandbox.cache) >= content.len() as u64
    });
}

#[test]
fn read_only_mounts_refuse_every_change() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "kept");
    let before = describe(&sandbox.source);
    for flags in [&["--read-only"][..], &["--immutable"], &["-o", "ro"], &["--immutable", "-o", "rw"]] {
        let mount = sandbox.mount(flags);
        for change in
            [": >new", ": >file", "echo >>file", "rm file", "mkdir new", "chmod 0 file", "mv file new", "ln file new"]
        {
            shell(change).current_dir(&mount.path).run().expect_error(1, "Read-only file system");
        }
        rustix::mount::mount_remount(&mount.path, rustix::mount::MountFlags::empty(), "").unwrap();
        shell("echo >>file || rm file || : >new")
            .current_dir(&mount.path)
            .run()
            .expect_error(1, "Read-only file system");
        mount.unmount();
    }
    assert_eq!(describe(&sandbox.source), before);
}
