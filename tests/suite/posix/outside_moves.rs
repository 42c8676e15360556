//! An open file stays the same file when its name is moved or given to another outside the mount.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use crate::support::*;

/// Opens a file that the mount holds whole, and waits until the daemon has it open in the source too.
fn open_warm(sandbox: &Sandbox, mount: &Mount, name: &str) -> File {
    sandbox.warmfs().arg("prefetch").arg(mount.join(name)).succeed();
    let is_held_by = |process: u64| {
        let descriptors = fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
        let is_for_reading = |link: &Path| fs::symlink_metadata(link).is_ok_and(|link| link.mode() & 0o400 != 0);
        let mut links = descriptors.map(|entry| entry.path()).filter(|link| is_for_reading(link));
        links.any(|link| fs::read_link(link).is_ok_and(|target| target.ends_with(name)))
    };
    wait_until("the prefetch has let go of it", || !is_held_by(mount.worker_pid()));
    let file = File::open(mount.join(name)).unwrap();
    // The keeper gets its duplicate once the worker has the descriptor in its pool.
    wait_until("the daemon holds it", || is_held_by(mount.pid().as_raw_pid() as u64));
    file
}

#[test]
fn warm_reader_keeps_its_file_on_a_source_without_birth_times() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("shard", vec![b'A'; 4 * MIB]);
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    let file = open_warm(&sandbox, &mount, "shard");
    // A local filesystem would give the freed inode number to the new file.
    fs::remove_file(&path).unwrap();
    fs::write(&path, vec![b'B'; 4 * MIB]).unwrap();
    assert_eq!(mount.read("shard")[0], b'B');
    let mut last = [0];
    file.read_exact_at(&mut last, 4 * MIB as u64 - 1).unwrap();
    assert_eq!(&last, b"A");
}

#[test]
fn warm_reader_follows_its_file_to_a_new_name_and_can_still_lock_and_sync_it() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("rotated", "one\n");
    settle(&sandbox.source);
    let mount = sandbox.mount(&[]);
    let file = open_warm(&sandbox, &mount, "rotated");
    fs::rename(&path, path.with_extension("1")).unwrap();
    fs::write(&path, "another file").unwrap();
    fs::write(path.with_extension("1"), "one\ntwo\n").unwrap();
    file.lock().unwrap();
    file.sync_all().unwrap();
    assert_eq!(std::io::read_to_string(file).unwrap(), "one\ntwo\n");
}

#[test]
fn writer_sets_mode_and_times_after_its_directory_was_moved() {
    let sandbox = Sandbox::new();
    sandbox.directory("source/before");
    let mount = sandbox.mount(&[]);
    let file = File::create(mount.join("before/copy")).unwrap();
    fs::rename(sandbox.source.join("before"), sandbox.source.join("after")).unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    file.set_permissions(Permissions::from_mode(0o640)).unwrap();
    let found = fs::metadata(sandbox.source.join("after/copy")).unwrap();
    assert_eq!((found.mtime(), found.mode() & 0o777), (0, 0o640));
}
