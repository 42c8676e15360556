//! Immutable mounts: buckets, changes of metadata, names that no listing has.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::mount::{UnmountFlags, unmount};

use crate::support::*;

const IMMUTABLE: [&str; 1] = ["--immutable"];

/// An S3 server on loopback, with one bucket.
struct Bucket {
    endpoint: String,
    _server: Process,
}

impl Bucket {
    fn start() -> Self {
        let moto = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/venv/bin/python");
        let server = program(moto).args(["-u", "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]).start();
        let endpoint = wait_for("the S3 server listens", || {
            Some(server.stderr().split_once("Running on ")?.1.split_once('\n')?.0.trim().to_owned())
        });
        let bucket = Self { endpoint, _server: server };
        bucket.send("PUT", "", "");
        bucket
    }

    fn send(&self, method: &str, key: &str, body: &str) {
        let mut curl = program("curl");
        curl.args(["-fsS", "--noproxy", "*", "-H", "Content-Type: application/octet-stream", "-X", method]);
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "test:test", "--data-binary", body]);
        curl.arg(format!("{}/bucket{key}", self.endpoint)).succeed();
    }

    /// Runs `work` with a fresh `rclone mount` on `path`, as a new job on a new machine would have.
    fn while_mounted(&self, path: &Path, work: impl FnOnce()) {
        let mut command = program("rclone");
        command.args(["mount", ":s3:bucket"]).arg(path).args(["--config", "", "--s3-provider", "Other"]);
        command.args(["--s3-endpoint", &self.endpoint, "--s3-access-key-id", "test", "--s3-secret-access-key", "test"]);
        let mut rclone = command.env_remove("AWS_CA_BUNDLE").env("NO_PROXY", "127.0.0.1").start();
        wait_until("rclone has mounted", || {
            assert!(rclone.is_running(), "{}", rclone.stderr());
            is_mounted(path)
        });
        work();
        unmount(path, UnmountFlags::DETACH).unwrap();
    }
}

/// Not on a directory named "mount", which is among rclone's arguments too, and so would not tell the daemons apart.
fn mount_beside_rclone(sandbox: &Sandbox, source: &Path, flags: &[&str]) -> Mount {
    sandbox.mount_with(source, &sandbox.directory("warm"), &sandbox.cache, flags)
}

/// Each name in `directory` with its content, through a new mount that then stores all it may.
fn contents(sandbox: &Sandbox, source: &Path, directory: &str, flags: &[&str]) -> (String, String) {
    let mount = mount_beside_rclone(sandbox, source, &[&IMMUTABLE, flags].concat());
    let found = shell("cd $1; grep -H . * | xargs").arg(mount.join(directory)).succeed();
    sandbox.warmfs().arg("prefetch").arg(&mount.path).succeed();
    (found.trim().to_owned(), mount.unmount())
}

#[test]
fn new_mount_of_a_bucket_shows_what_it_holds_now() {
    let (sandbox, bucket) = (Sandbox::new(), Bucket::start());
    let (local, rclone) = (sandbox.directory("local"), sandbox.directory("local/bucket"));
    ["/d/a", "/d/gone"].iter().for_each(|key| bucket.send("PUT", key, "old"));
    // The bucket as the source, and below a local one.
    let check = |expected: &str| {
        [(&rclone, "d"), (&local, "bucket/d")].map(|(source, directory)| {
            let (found, log) = contents(&sandbox, source, directory, &[]);
            assert_eq!(found, expected);
            log.matches("--trust-listings").count()
        })
    };
    bucket.while_mounted(&rclone, || {
        check("a:old gone:old");
        // This leaves the times of the directory as they are, even with an rclone that dates it anew at each mount.
        shell("echo new >a; echo new >b; rm gone").current_dir(rclone.join("d")).succeed();
        check("a:new b:new");
    });
    bucket.send("PUT", "/d/a", "newer");
    bucket.while_mounted(&rclone, || assert_eq!(check("a:newer b:new"), [1, 1], "warnings"));
}

#[test]
fn trusted_listings_of_a_bucket_hold_until_a_refresh() {
    let (sandbox, bucket) = (Sandbox::new(), Bucket::start());
    let (rclone, trust) = (sandbox.directory("bucket"), ["--immutable", "--trust-listings"]);
    bucket.send("PUT", "/d/a", "old");
    bucket.while_mounted(&rclone, || {
        let (found, log) = contents(&sandbox, &rclone, "d", &trust[1..]);
        assert!(found == "a:old" && !log.contains("--trust-listings"), "{found}\n{log}");
    });
    bucket.send("PUT", "/d/b", "new");
    bucket.while_mounted(&rclone, || {
        let mount = mount_beside_rclone(&sandbox, &rclone, &trust);
        assert_eq!(names_in(&mount.join("d")), ["a"]);
        assert_eq!(mount.stats().count("source:list"), 0);
        sandbox.warmfs().arg("refresh").arg(&mount.path).succeed();
        assert_eq!(mount.read("d/b"), b"new");
        mount.unmount();
    });
}

#[test]
fn fuse_directory_dated_long_before_its_files_is_listed_anew() {
    let sandbox = Sandbox::new();
    let tomorrow = SystemTime::now() + Duration::from_secs(24 * 3600);
    File::open(sandbox.write("d/a", "old")).unwrap().set_modified(tomorrow).unwrap();
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::default());
    for _mount in 0..2 {
        slow.reset_counts();
        let (found, log) = contents(&sandbox, slow.path(), "d", &[]);
        assert!(found == "a:old" && slow.count_under(Call::List, "d") > 0);
        assert_eq!(log.matches("--trust-listings").count(), 1, "{log}");
    }
}

#[test]
fn change_of_metadata_alone_fails_no_reader() {
    for (change, mode) in [("cp -al d split", 0o644), ("chmod 640 d/*", 0o640), ("cp -al d s; rm -r s", 0o644)] {
        let (sandbox, shard) = (Sandbox::new(), seeded_bytes(1, 48 * MIB));
        sandbox.write("d/unread", "text");
        sandbox.write("d/shard", &shard);
        let mount = sandbox.mount(&IMMUTABLE);
        assert_eq!(names_in(&mount.join("d")), ["shard", "unread"]);
        let (begun, mut bytes) = (File::open(mount.join("d/shard")).unwrap(), [0; 16]);
        begun.read_exact_at(&mut bytes, 20 * MIB as u64).unwrap();

        shell(change).current_dir(&sandbox.source).succeed();
        assert_eq!(mount.read("d/unread"), b"text", "{change}");
        assert_eq!(fs::metadata(mount.join("d/unread")).unwrap().mode() & 0o777, mode);
        begun.read_exact_at(&mut bytes, 40 * MIB as u64).unwrap();
        assert_eq!(bytes, shard[40 * MIB..][..16]);
    }
}

#[test]
fn attribute_of_a_removed_file_is_missing_and_not_stale() {
    let sandbox = Sandbox::new();
    shell("touch file; setfattr -n user.x -v y file").current_dir(&sandbox.source).succeed();
    let mount = sandbox.mount(&IMMUTABLE);
    assert_eq!(names_in(&mount.path), ["file"]);
    fs::remove_file(sandbox.source.join("file")).unwrap();
    assert_eq!(errno(rustix::fs::getxattr(mount.join("file"), "user.x", &mut [0; 8])), libc::ENOENT);
}

#[test]
fn snapshot_directories_are_found_though_they_are_not_listed() {
    let (sandbox, hidden) = (Sandbox::new(), ["d/.snapshot/x", "d/.zfs/x", "d/.snap/x"]);
    hidden.iter().chain(&["d/file"]).for_each(|name| drop(sandbox.write(name, name)));
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::default());
    for _built_then_stored in 0..2 {
        let mount = sandbox.mount_source(slow.path(), &IMMUTABLE);
        assert_eq!(names_in(&mount.join("d")), ["file"]);
        hidden.iter().for_each(|name| assert_eq!(mount.read(name), name.as_bytes()));
        assert_eq!(errno(fs::metadata(mount.join(".snapshot"))), libc::ENOENT);
        mount.unmount();
    }
}

#[test]
fn filesystem_that_appears_between_opendir_and_readdir_is_listed() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.source.join("child")).unwrap();
    settle(&sandbox.source);
    // The listing of the bare mount point is stored, and must not be taken for that of what covers it.
    let first = sandbox.mount(&IMMUTABLE);
    assert!(names_in(&first.join("child")).is_empty());
    first.unmount();
    let mount = sandbox.mount(&IMMUTABLE);
    let opened = fs::read_dir(mount.join("child")).unwrap();
    sandbox.tmpfs("source/child", "size=1m,mode=700");
    sandbox.write("child/file", "x");
    assert_eq!(opened.map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(), ["file"]);
    assert_eq!(mount.read("child/file"), b"x");
    assert_eq!(fs::metadata(mount.join("child")).unwrap().mode() & 0o777, 0o700);
}
