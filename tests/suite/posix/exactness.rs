//! A default mount gives the source's own answer, with no waiting. A lock makes a mount with a TTL do the same.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt, PermissionsExt};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use rustix::fs::{Mode, OFlags};

use super::{LONG_TTL, python};
use crate::support::*;

#[test]
fn checkpoint_of_another_machine_is_found_whole_at_once() {
    let sandbox = Sandbox::new();
    let writer = sandbox.mount(&[]);
    let reader = sandbox.mount_with(&sandbox.source, &sandbox.directory("other"), &sandbox.directory("its-cache"), &[]);
    assert_eq!(errno(fs::metadata(reader.join("ckpt"))), libc::ENOENT);
    assert!(names_in(&reader.path).is_empty());

    fs::write(writer.join("ckpt"), "first").unwrap();
    assert_eq!(reader.read("ckpt"), b"first");
    assert_eq!(names_in(&reader.path), ["ckpt"]);
    File::options().append(true).open(writer.join("ckpt")).unwrap().write_all(b" second").unwrap();
    assert_eq!(fs::metadata(reader.join("ckpt")).unwrap().len(), 12);
    fs::remove_file(writer.join("ckpt")).unwrap();
    assert_eq!(errno(fs::metadata(reader.join("ckpt"))), libc::ENOENT);
}

#[test]
fn listing_gives_the_kinds_and_numbers_that_a_stat_does() {
    let sandbox = Sandbox::new();
    sandbox.write("directory/file", "");
    sandbox.write("file", "");
    std::os::unix::fs::symlink("file", sandbox.source.join("link")).unwrap();
    let slow = sandbox.slow_source(SlowOptions::default());
    for source in [&sandbox.source, slow.path()] {
        let mount = sandbox.mount_source(source, &[]);
        let entries: Vec<_> = fs::read_dir(&mount.path).unwrap().map(Result::unwrap).collect();
        assert_eq!(entries.len(), 3);
        for entry in entries {
            let metadata = fs::symlink_metadata(entry.path()).unwrap();
            assert_eq!((entry.ino(), entry.file_type().unwrap()), (metadata.ino(), metadata.file_type()));
        }
        mount.unmount();
    }
}

const SQLITE: &str = r#"
import shutil, sqlite3
source, mount = sys.argv[1:]
setup = sqlite3.connect(source + "/db")
setup.execute("create table t (value, padding)")
setup.executemany("insert into t values (0, ?)", [("x" * 500,)] * 2000)
setup.commit()
setup.close()
total = lambda database: database.execute("select sum(value) from t").fetchone()[0]
go, dying = os.pipe(), os.fork()
if dying == 0:
    writer = sqlite3.connect(source + "/db")
    # So small that changed pages reach the file before the commit.
    writer.execute("pragma cache_size = 5")
    writer.execute("pragma synchronous = off")
    os.read(go[0], 1)
    writer.execute("update t set value = 1")
    os._exit(0)
reader = sqlite3.connect(mount + "/db")
assert total(reader) == 0
reader.close()
os.write(go[1], b"!")
os.waitpid(dying, 0)
assert os.path.getsize(source + "/db-journal") > 0
reader = sqlite3.connect(mount + "/db")
reader.execute("insert into t values (0, '')")
reader.commit()
print(total(reader), total(sqlite3.connect(source + "/db")))
"#;

#[test]
fn sqlite_rolls_back_the_update_of_a_writer_that_died_elsewhere() {
    for flags in [&[][..], &LONG_TTL] {
        let sandbox = Sandbox::new();
        let mount = sandbox.mount(flags);
        assert_eq!(python(SQLITE).arg(&sandbox.source).arg(&mount.path).succeed(), "0 0\n", "{flags:?}");
    }
}

#[test]
fn taking_a_lock_ends_the_ttl_of_every_file() {
    let sandbox = Sandbox::new();
    for name in ["lock", "data/edited", "data/removed", "data/replaced", "held"] {
        sandbox.write(name, "old");
    }
    let mount = sandbox.mount(&LONG_TTL);
    let held = File::open(mount.join("held")).unwrap();
    let _reader_of_the_replaced = File::open(mount.join("data/replaced")).unwrap();
    let look = || {
        let size = |name: &str| fs::metadata(mount.join("data").join(name)).map(|metadata| metadata.len()).ok();
        let sizes = ["edited", "removed", "replaced", "new"].map(size);
        (sizes, held.metadata().unwrap().len(), names_in(&mount.join("data")))
    };
    let before = look();

    for name in ["data/edited", "data/new", "held", "next"] {
        sandbox.write(name, "newer");
    }
    fs::rename(sandbox.source.join("next"), sandbox.source.join("data/replaced")).unwrap();
    fs::remove_file(sandbox.source.join("data/removed")).unwrap();
    assert_eq!(fs::metadata(mount.join("data/edited")).unwrap().len(), 3, "the TTL holds until then");
    assert_eq!(before.0, [Some(3), Some(3), Some(3), None]);

    File::open(mount.join("lock")).unwrap().lock().unwrap();
    let names = ["edited", "new", "replaced"].map(Into::into).to_vec();
    assert_eq!(look(), ([Some(5), None, Some(5), Some(5)], 5, names));
}

#[test]
fn readers_of_a_file_that_is_truncated_outside_get_no_byte_that_it_did_not_hold() {
    const SIZE: usize = 4 * MIB;
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&[]);
    for round in 0..sized(30, 300) {
        let name = round.to_string();
        let outside = File::options().write(true).open(sandbox.write(&name, vec![b'x'; SIZE])).unwrap();
        let files = [(); 4].map(|()| File::open(mount.join(&name)).unwrap());
        let (has_begun, is_truncated) = (AtomicBool::new(false), AtomicBool::new(false));
        let read = |(index, file): (usize, &File)| {
            let mut buffer = vec![0; [4, 64, 128, 1024][(index + round) % 4] * KIB];
            loop {
                let is_last_pass = is_truncated.load(Relaxed);
                // Each begins elsewhere, and so has requests of its own.
                for offset in (0..SIZE).step_by(buffer.len()).map(|offset| (offset + index * MIB) % SIZE) {
                    let length = file.read_at(&mut buffer, offset as u64).unwrap();
                    assert!(!buffer[..length].contains(&0), "zeros at {offset}, in round {round}");
                    has_begun.store(true, Relaxed);
                }
                if is_last_pass {
                    return;
                }
            }
        };
        thread::scope(|scope| {
            for reader in files.iter().enumerate() {
                scope.spawn(move || read(reader));
            }
            while !has_begun.load(Relaxed) {
                thread::sleep(std::time::Duration::from_micros(100));
            }
            outside.set_len(100_000).unwrap();
            is_truncated.store(true, Relaxed);
        });
        assert_eq!(mount.read(&name).len(), 100_000);
    }
}

#[test]
fn directory_that_is_mounted_on_after_it_was_opened_is_listed_and_entered() {
    for flags in [&[][..], &LONG_TTL] {
        let sandbox = Sandbox::new();
        sandbox.directory("source/child");
        let mount = sandbox.mount(flags);
        let listing = fs::read_dir(mount.join("child")).unwrap();
        let directory = File::open(mount.join("child")).unwrap();
        fs::write(sandbox.tmpfs("source/child", "size=1m").join("file"), "inside").unwrap();

        assert_eq!(listing.map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(), ["file"]);
        let mut content = String::new();
        let file = rustix::fs::openat(&directory, "file", OFlags::RDONLY, Mode::empty()).unwrap();
        File::from(file).read_to_string(&mut content).unwrap();
        assert_eq!(content, "inside");
    }
}

#[test]
fn cached_file_is_refused_to_a_user_whom_only_the_server_refuses() {
    let sandbox = Sandbox::new();
    sandbox.write("secret", "cached");
    sandbox.write("public", "cached");
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::default());
    for flags in [&["--allow-other"][..], &["--allow-other", "--ttl", "1h"]] {
        let mount = sandbox.mount_source(slow.path(), flags);
        for name in ["secret", "public"] {
            mount.read(name);
        }
        slow.inject(Call::Open, "secret", Fault::Errno(libc::EACCES));
        slow.reset_counts();
        User::NOBODY.program("cat").arg(mount.join("secret")).run().expect_error(1, "Permission denied");
        assert_eq!(User::NOBODY.program("cat").arg(mount.join("public")).succeed(), "cached");
        assert_eq!(slow.bytes_read(), 0);
        slow.heal();
        mount.unmount();
    }
}

#[test]
fn root_without_capabilities_reads_what_only_an_acl_entry_allows() {
    let sandbox = Sandbox::new();
    for name in ["granted", "private"] {
        let file = sandbox.write(name, name);
        std::os::unix::fs::chown(&file, Some(1234), Some(1234)).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    }
    program("setfacl").args(["-m", "u:0:r"]).arg(sandbox.source.join("granted")).succeed();
    let in_container = |name: &str| {
        let mut command = program("setpriv");
        command.args(["--bounding-set=-dac_override,-dac_read_search", name]);
        command
    };
    for flags in [&[][..], &["--immutable"]] {
        let mut command = in_container(WARMFS);
        command.arg("mount").args([&sandbox.source, &sandbox.mountpoint]).arg("--cache-dir").arg(&sandbox.cache);
        let mount = Mount::start(command.args(flags), &sandbox.mountpoint);
        assert_eq!(in_container("cat").arg(mount.join("granted")).succeed(), "granted");
        in_container("cat").arg(mount.join("private")).run().expect_error(1, "Permission denied");
        mount.unmount();
    }
}

#[test]
fn dataset_is_listed_on_a_kernel_that_must_open_directories() {
    let sandbox = Sandbox::new();
    sandbox.write("directory/file", "");
    let mut command = sandbox.warmfs();
    command.args(["mount", "--immutable"]).args([&sandbox.source, &sandbox.mountpoint]);
    command.arg("--cache-dir").arg(&sandbox.cache).env("WARMFS_ALWAYS_OPENDIR", "1");
    let mount = Mount::start(&mut command, &sandbox.mountpoint);
    let before = mount.stats().count("fs:opendir");
    for _ in 0..2 {
        assert_eq!(names_in(&mount.join("directory")), ["file"]);
    }
    assert!(mount.stats().count("fs:opendir") >= before + 2);
}
