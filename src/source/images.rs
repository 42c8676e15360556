//! Image filesystems, whose timestamps are whatever their maker chose.
//!
//! Two reproducible images can hold different bytes under one path, size and time. So keys cover the identity of the
//! image as well. Where it has none, a random one keeps its entries to this process.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{LazyLock, OnceLock};

use super::Attrs;
use super::mountinfo::Mount;

/// As the mount table names them, without `fuse.`.
const IMAGES: [&str; 15] = [
    "archivemount",
    "cramfs",
    "dwarfs",
    "erofs",
    "erofsfuse",
    "ext4fuse",
    "fuse-archive",
    "fuse2fs",
    "fuseiso",
    "iso9660",
    "romfs",
    "squashfs",
    "squashfuse",
    "squashfuse_ll",
    "udf",
];
/// These may be built on images, and do not say on what.
const UNIONS: [&str; 5] = ["aufs", "fuse-overlayfs", "mergerfs", "unionfs", "unionfs-fuse"];
/// Only a table with a cycle has mounts that are stacked deeper.
const MAX_DEPTH: usize = 8;

/// A mounted image, or a mount that is built on some.
pub(super) struct Image {
    /// The loop devices that hold it, such as `loop3`. `None` if some of it is elsewhere.
    loop_devices: Option<Vec<String>>,
    /// Some of its files may have been written here. Those have real timestamps, and so are not whole seconds.
    is_mixed: bool,
    identity: OnceLock<u64>,
}

impl Image {
    fn new(loop_devices: Option<Vec<String>>, is_mixed: bool) -> Self {
        Self { loop_devices, is_mixed, identity: OnceLock::new() }
    }

    /// For a mount that may have images in it, or may not.
    pub fn unknown() -> Self {
        Self::new(None, true)
    }

    /// Of `mounts[index]`, if it is one. Does no I/O.
    pub fn of(mounts: &[Mount], index: usize) -> Option<Self> {
        Self::at_depth(mounts, index, 0)
    }

    fn at_depth(mounts: &[Mount], index: usize, depth: usize) -> Option<Self> {
        let mount = &mounts[index];
        let kind = mount.kind.trim_start_matches("fuse.");
        let mut options = mount.options.split(',');
        let below = |path: &str| Self::at_depth(mounts, holder_of(&mounts[..index], Path::new(path))?, depth + 1);

        if depth > MAX_DEPTH || UNIONS.contains(&kind) {
            return Some(Self::unknown());
        }
        if let Some(device) = mount.source.strip_prefix("/dev/").filter(|name| name.starts_with("loop")) {
            // The file behind a writable one changes all the time.
            let is_read_only = options.any(|option| option == "ro");
            return Some(if is_read_only { Self::new(Some(vec![device.to_owned()]), false) } else { Self::unknown() });
        }
        if IMAGES.contains(&kind) || IMAGES.contains(&mount.source.as_str()) {
            return Some(Self::new(None, false));
        }
        if kind == "overlay" {
            // A layer that we do not find on an image may be on one that was unmounted, or in another namespace.
            let lists =
                options.filter_map(|option| option.strip_prefix("lowerdir=").or(option.strip_prefix("lowerdir+=")));
            let layers = lists.flat_map(|list| list.split(':'));
            let devices: Option<Vec<_>> = layers.map(|layer| below(layer)?.loop_devices).collect();
            return Some(Self::new(devices.map(|devices| devices.concat()).filter(|all| !all.is_empty()), true));
        }
        // bindfs and its like name the directory that they show.
        if mount.kind.starts_with("fuse") && mount.source.starts_with('/') {
            let has_image_inside = (0..index).any(|inner| {
                let is_inside = mounts[inner].mountpoint.parent().is_some_and(|above| above.starts_with(&mount.source));
                is_inside && Self::at_depth(mounts, inner, depth + 1).is_some()
            });
            return if has_image_inside { Some(Self::unknown()) } else { below(&mount.source) };
        }
        None
    }

    pub fn is_whole(&self) -> bool {
        !self.is_mixed
    }

    /// Whether the file's timestamps may be an image's.
    pub fn holds(&self, attrs: &Attrs) -> bool {
        !self.is_mixed || attrs.ctime.nanoseconds == 0
    }

    /// The first call may wait for the filesystem that holds the image's file. `is_on_image` judges that file's device.
    /// `mount_id` gives a number that no other mount has had since boot.
    pub fn identity(&self, is_on_image: impl Fn(u64) -> bool, mount_id: impl FnOnce() -> Option<u64>) -> u64 {
        static OF_THIS_PROCESS: LazyLock<u64> = LazyLock::new(rand::random);
        *self.identity.get_or_init(|| match self.hash_backing_files(is_on_image) {
            Some(hash) => hash,
            None => mount_id().map_or_else(rand::random, |id| OF_THIS_PROCESS.wrapping_add(id << 32)),
        })
    }

    fn hash_backing_files(&self, is_on_image: impl Fn(u64) -> bool) -> Option<u64> {
        let mut hasher = blake3::Hasher::new();
        for device in self.loop_devices.as_ref()? {
            let setting = |name: &str| std::fs::read_to_string(format!("/sys/block/{device}/loop/{name}")).ok();
            // The kernel adds " (deleted)" to the name of a file that has been replaced, so that this fails.
            let file = std::fs::metadata(setting("backing_file")?.strip_suffix('\n')?).ok()?;
            if is_on_image(file.dev()) {
                return None;
            }
            hasher.update(setting("offset")?.as_bytes());
            hasher.update(&file.ino().to_le_bytes()).update(&file.size().to_le_bytes());
            for time in [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()] {
                hasher.update(&time.to_le_bytes());
            }
        }
        Some(u64::from_le_bytes(*hasher.finalize().as_bytes().first_chunk()?))
    }
}

/// The index of the mount through which `path` leads.
fn holder_of(mounts: &[Mount], path: &Path) -> Option<usize> {
    let on_the_way = mounts.iter().enumerate().filter(|(_, mount)| path.starts_with(&mount.mountpoint));
    on_the_way.max_by_key(|(_, mount)| mount.mountpoint.as_os_str().len()).map(|(index, _)| index)
}
