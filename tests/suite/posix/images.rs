//! Reproducible images, whose files have equal names, sizes and times whatever they hold.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

/// Each shows the image `$1` at `$2`, and may use the empty directories `$3` and `$4`.
const WAYS_TO_MOUNT: [&str; 4] = [
    r#"mount -o loop,ro "$1" "$2""#,
    r#"squashfuse "$1" "$2""#,
    r#"mount -o loop,ro "$1" "$3"; bindfs "$3" "$2""#,
    r#"mount -o loop,ro "$1" "$3"; mount -t overlay -o "ro,lowerdir=$3:$4" overlay "$2""#,
];

fn make_image(sandbox: &Sandbox, label: &str) -> PathBuf {
    let tree = sandbox.directory(label);
    fs::write(tree.join("labels"), label).unwrap();
    fs::write(tree.join(format!("{label}.jpg")), "").unwrap();
    std::os::unix::fs::symlink(format!("{label}.jpg"), tree.join("latest")).unwrap();
    let image = sandbox.path(format!("{label}.sqsh"));
    program("mksquashfs")
        .args([&tree, &image])
        .args(["-quiet", "-processors", "1"])
        .env("SOURCE_DATE_EPOCH", "1700000000")
        .succeed();
    image
}

fn with_image<T>(sandbox: &Sandbox, how: &str, image: &Path, work: impl FnOnce() -> T) -> T {
    let (lower, empty) = (sandbox.directory("lower"), sandbox.directory("empty"));
    shell(&format!("{{ {how}; }} >/dev/null")).args([image, &sandbox.source, &lower, &empty]).succeed();
    let result = work();
    for mountpoint in [&sandbox.source, &lower].into_iter().filter(|mountpoint| is_mounted(mountpoint)) {
        rustix::mount::unmount(mountpoint, rustix::mount::UnmountFlags::DETACH).unwrap();
    }
    result
}

#[test]
fn each_image_shows_its_own_bytes_and_names() {
    let sandbox = Sandbox::new();
    let images = ["cat", "dog"].map(|label| (label, make_image(&sandbox, label)));
    for how in WAYS_TO_MOUNT {
        for flags in [&[][..], &["--immutable"]] {
            for (label, image) in &images {
                with_image(&sandbox, how, image, || {
                    let mount = sandbox.mount(flags);
                    assert_eq!(mount.read("labels"), label.as_bytes(), "{how} {flags:?}");
                    assert_eq!(names_in(&mount.path), [&format!("{label}.jpg"), "labels", "latest"], "{how} {flags:?}");
                    mount.unmount();
                });
            }
        }
    }
}

#[test]
fn image_stays_cached_if_it_has_an_identity_or_the_user_names_it() {
    let sandbox = Sandbox::new();
    let image = make_image(&sandbox, "cat");
    for (how, flags) in [(WAYS_TO_MOUNT[0], &[][..]), (WAYS_TO_MOUNT[1], &["--namespace", "cats"])] {
        let bytes_from_source = || {
            let mount = sandbox.mount(flags);
            mount.read("labels");
            let bytes = mount.stats().tier("source", "bytes_read");
            mount.unmount();
            bytes
        };
        assert_eq!([(); 2].map(|()| with_image(&sandbox, how, &image, bytes_from_source)), [3, 0], "{how}");
    }
}

#[test]
fn image_that_is_swapped_below_a_running_mount_shows_its_own_bytes() {
    let sandbox = Sandbox::new();
    let inside = sandbox.directory("source/image");
    let mount = sandbox.mount(&[]);
    for label in ["cat", "dog"] {
        program("mount").args(["-o", "loop,ro"]).args([&make_image(&sandbox, label), &inside]).succeed();
        assert_eq!(mount.read("image/labels"), label.as_bytes());
        assert_eq!(fs::read_link(mount.join("image/latest")).unwrap(), Path::new(&format!("{label}.jpg")));
        wait_until("the image is no longer busy", || program("umount").arg(&inside).run().status.success());
    }
}
