//! A cache disk that fails or stalls. The slow filesystem plays the disk.

use super::*;

fn mount_on_faulty_disk(sandbox: &Sandbox) -> (SlowSource, Mount) {
    let disk = SlowSource::mount(&sandbox.cache, &sandbox.directory("disk"), SlowOptions::default()).unwrap();
    let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, disk.path(), &["--memory-size", "0"]);
    (disk, mount)
}

#[test]
fn only_a_cache_off_the_local_disks_gets_a_warning() {
    let sandbox = Sandbox::new();
    assert_eq!(lines_with(&sandbox.mount(&[]).unmount(), "warning"), 0);
    let (_disk, mount) = mount_on_faulty_disk(&sandbox);
    assert_eq!(lines_with(&mount.unmount(), "network"), 1);
}

#[test]
fn failing_disk_is_bypassed_and_used_again_once_well() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[[KIB; 100].as_slice(), &[2 * MIB]].concat());
    let (disk, mount) = mount_on_faulty_disk(&sandbox);
    for calls in [&[Call::Write][..], &[Call::Read], &[Call::Stat, Call::Open, Call::Change]] {
        calls.iter().for_each(|call| disk.inject(*call, "", Fault::Errno(libc::EIO)));
        let before = mount.stats().tier("disk", "errors");
        assert!(epoch(&mount, &data, 0) > data.bytes() / 2);
        let errors = mount.stats().tier("disk", "errors") - before;
        assert!((1..40).contains(&errors), "{errors} errors from {calls:?}");
        disk.heal();
        wait_until_cached(&mount, &data);
    }
    assert_short(&mount.unmount());
}

#[test]
fn disk_that_turns_read_only_goes_on_serving_hits() {
    let sandbox = Sandbox::new();
    let mut old = files_of(&sandbox, &[KIB; 40]);
    let new = Dataset { files: old.files.split_off(20) };
    let (disk, mount) = mount_on_faulty_disk(&sandbox);
    epoch(&mount, &old, 0);
    wait_until_written(&mount, "disk", old.bytes());
    [Call::Write, Call::Change].into_iter().for_each(|call| disk.inject(call, "", Fault::Errno(libc::EROFS)));
    assert_eq!([epoch(&mount, &new, 0), epoch(&mount, &old, 0)], [new.bytes(), 0]);
}

#[test]
fn stalled_writes_hold_up_no_reader() {
    let sandbox = Sandbox::new();
    files_of(&sandbox, &[MIB; 24]);
    let (disk, mount) = mount_on_faulty_disk(&sandbox);
    (0..16).for_each(|shard| disk.inject(Call::Write, format!("mount-v1/{shard:x}"), Fault::Hang));
    shell(r#"diff -r "$1" "$2""#).args([&sandbox.source, &mount.path]).succeed();
    assert!(disk.hung_calls() > 0 && mount.stats().tier("disk", "dropped") > 0);
    disk.heal();
}

#[test]
fn mounting_and_hits_do_not_wait_for_the_scan() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB, 2 * MIB]);
    mounted_epoch(&sandbox, &data, &[]);
    fs::remove_file(sandbox.cache.join("mount-v1/index-v1")).unwrap();
    let disk = SlowSource::mount(&sandbox.cache, &sandbox.directory("disk"), SlowOptions::default()).unwrap();
    disk.inject(Call::List, "mount-v1/0", Fault::Hang);
    let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, disk.path(), &["--disk-size", "1GiB"]);
    wait_until("the scan hangs", || disk.hung_calls() > 0);
    assert_eq!(epoch(&mount, &data, 0), 0);
    disk.heal();
}
