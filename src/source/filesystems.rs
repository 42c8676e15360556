//! What each filesystem in the source can be trusted for.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::attrs::encode_device;
use super::images::Image;
use super::mappings::MappedWrites;
use super::mountinfo::{Mount, MountTable};
use super::{Attrs, Result};

const FUSE_MAGIC: u32 = 0x6573_5546;

/// The filesystems that other machines change: the name in the mount table, and the number that statfs gives.
const NETWORK: [(&str, u32); 19] = [
    ("9p", 0x0102_1997),
    ("afs", 0x5346_414f),
    ("afs", 0x6b41_4653),
    ("beegfs", 0x1983_0326),
    ("ceph", 0x00c3_6400),
    ("cifs", 0xff53_4d42),
    ("coda", 0x7375_7245),
    ("gfs2", 0x0116_1970),
    ("gpfs", 0x4750_4653),
    ("lustre", 0x0bd0_0bd0),
    ("nfs", 0x6969),
    ("nfs4", 0x6969),
    ("ocfs2", 0x7461_636f),
    ("panfs", 0xaad7_aaea),
    ("pvfs2", 0x2003_0528),
    ("smb3", 0xfe53_4d42),
    ("smbfs", 0x517b),
    ("vboxsf", 0x786f_4256),
    ("wekafs", 0x1803_1977),
];

/// Those whose server tells its clients of each change.
const COHERENT: [&str; 5] = ["ceph", "gfs2", "gpfs", "lustre", "ocfs2"];

/// Programs that mount a bucket. Some give their name as the FUSE subtype, and some as the mount's source.
const BUCKETS: [&str; 8] = ["blobfuse", "blobfuse2", "gcsfuse", "geesefs", "goofys", "mountpoint-s3", "rclone", "s3fs"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filesystem {
    Local,
    Network,
    Fuse,
}

impl Filesystem {
    pub fn of(descriptor: impl AsFd) -> Result<Self> {
        Ok(match rustix::fs::fstatfs(descriptor)?.f_type as u32 {
            FUSE_MAGIC => Self::Fuse,
            magic if NETWORK.iter().any(|(_, known)| *known == magic) => Self::Network,
            _ => Self::Local,
        })
    }

    pub(super) fn named(kind: &str) -> Self {
        match kind.split_once('.').map_or(kind, |(kind, _)| kind) {
            "fuse" | "fuseblk" | "virtiofs" => Self::Fuse,
            kind if NETWORK.iter().any(|(known, _)| *known == kind) => Self::Network,
            _ => Self::Local,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Description {
    /// Its client caches attributes, and its times come from a server's clock.
    pub is_network: bool,
    pub is_fuse: bool,
    /// A file has the same number on each machine, and each time it is looked up.
    pub has_stable_inodes: bool,
    /// A directory's times move when its names change.
    pub has_directory_times: bool,
    /// Its client caches nothing that is out of date, and so need never be forced to ask.
    pub is_coherent: bool,
    /// It lists only the names that are mounted.
    pub is_autofs: bool,
    pub mapped_writes: MappedWrites,
}

impl Description {
    pub const LOCAL: Self = Self {
        is_network: false,
        is_fuse: false,
        has_stable_inodes: true,
        has_directory_times: true,
        is_coherent: false,
        is_autofs: false,
        mapped_writes: MappedWrites::StampedAfterWriteback,
    };
    pub const NETWORK: Self = Self { is_network: true, mapped_writes: MappedWrites::StampedByServer, ..Self::LOCAL };
    pub const FUSE: Self = Self { is_network: false, is_fuse: true, has_stable_inodes: false, ..Self::NETWORK };
    pub const BUCKET: Self = Self { has_directory_times: false, ..Self::FUSE };

    pub(super) fn new(filesystem: Filesystem, mount: Option<&Mount>) -> Self {
        let is_bucket = |mount: &Mount| {
            BUCKETS.contains(&mount.kind.trim_start_matches("fuse.")) || BUCKETS.contains(&mount.source.as_str())
        };
        // The table shows `serverino` where it is on, and nothing for `noserverino`.
        let invents_inodes = |mount: &Mount| {
            matches!(mount.kind.as_str(), "cifs" | "smb3") && !mount.options.split(',').any(|each| each == "serverino")
        };
        let kind = mount.map_or("", |mount| &mount.kind);
        match filesystem {
            Filesystem::Local => {
                Self { is_autofs: kind == "autofs", mapped_writes: MappedWrites::of_local(kind), ..Self::LOCAL }
            }
            Filesystem::Network => Self {
                has_stable_inodes: !mount.is_some_and(invents_inodes),
                is_coherent: COHERENT.contains(&kind),
                ..Self::NETWORK
            },
            Filesystem::Fuse if mount.is_some_and(is_bucket) => Self::BUCKET,
            Filesystem::Fuse => Self::FUSE,
        }
    }

    /// Whether an open learns more than a stat would.
    pub fn checks_at_open(&self) -> bool {
        self.is_network && !self.is_coherent
    }

    pub(super) fn of(mount: &Mount) -> Self {
        Self::new(Filesystem::named(&mount.kind), Some(mount))
    }
}

/// The description of each device. Looking one up takes no lock.
pub(super) struct Filesystems {
    known: ArcSwap<Known>,
    /// Held by whoever replaces `known`, and never across a call to the source.
    table: Mutex<MountTable>,
}

#[derive(Clone)]
pub(super) struct Known {
    pub root_device: u32,
    pub root: Description,
    /// Whether any mount of this machine is coherent.
    pub has_coherent: bool,
    others: FxHashMap<u32, Description>,
    images: FxHashMap<u32, Arc<Image>>,
    /// For local devices that are not in the table. overlayfs makes up such a device for each of its layers.
    unlisted: Arc<Image>,
    mounted: FxHashSet<u32>,
    mount_points: FxHashSet<PathBuf>,
}

impl Known {
    /// For an `Attrs::device`. One that is no mount, such as a btrfs subvolume, counts as part of the root.
    pub fn describe(&self, device: u32) -> Description {
        *self.others.get(&device).unwrap_or(&self.root)
    }

    fn image_of(&self, attrs: &Attrs) -> Option<&Image> {
        let device = if attrs.device == 0 { self.root_device } else { attrs.device };
        let image = if self.others.contains_key(&device) {
            self.images.get(&device)?
        } else if self.root.is_fuse || self.root.is_network {
            return None;
        } else {
            self.images.get(&self.root_device).unwrap_or(&self.unlisted)
        };
        image.holds(attrs).then_some(image)
    }

    pub fn is_mount_point(&self, path: &Path) -> bool {
        self.mount_points.contains(path)
    }

    pub fn is_root_detached(&self) -> bool {
        (self.root.is_fuse || self.root.is_network) && !self.mounted.contains(&self.root_device)
    }
}

impl Filesystems {
    pub fn new() -> io::Result<Self> {
        let known = Known {
            root_device: 0,
            root: Description::LOCAL,
            has_coherent: false,
            others: FxHashMap::default(),
            images: FxHashMap::default(),
            unlisted: Arc::new(Image::unknown()),
            mounted: FxHashSet::default(),
            mount_points: FxHashSet::default(),
        };
        Ok(Self { known: ArcSwap::from_pointee(known), table: Mutex::new(MountTable::open()?) })
    }

    pub fn known(&self) -> arc_swap::Guard<Arc<Known>> {
        self.known.load()
    }

    /// 0 for a file that is on no image. See [`Image::identity`] for `mount_id`.
    pub fn image_identity(&self, attrs: &Attrs, mount_id: impl FnOnce() -> Option<u64>) -> u64 {
        let known = self.known();
        let is_on_image = |device| {
            let device = encode_device(rustix::fs::major(device), rustix::fs::minor(device));
            known.images.get(&device).is_some_and(|image| image.is_whole())
        };
        known.image_of(attrs).map_or(0, |image| image.identity(is_on_image, mount_id))
    }

    pub fn set_root(&self, root_device: u32, root: Description) {
        let _table = self.table.lock();
        self.known.store(Arc::new(Known { root_device, root, ..Known::clone(&self.known()) }));
    }

    /// Learns of new mounts. Having met a device before proves nothing, since the next mount reuses its number.
    pub fn update(&self) {
        self.update_from(&mut self.table.lock());
    }

    /// For each lookup, which must not wait for another that is doing the same.
    pub fn update_unless_busy(&self) {
        if let Some(mut table) = self.table.try_lock() {
            self.update_from(&mut table);
        }
    }

    fn update_from(&self, table: &mut MountTable) {
        if table.has_changed()
            && let Err(error) = self.learn(table)
        {
            log::warn!("cannot read /proc/self/mountinfo: {error}");
        }
    }

    pub fn mounts(&self) -> io::Result<Vec<Mount>> {
        self.learn(&mut self.table.lock())
    }

    fn learn(&self, table: &mut MountTable) -> io::Result<Vec<Mount>> {
        let mounts = table.read()?;
        let mut known = Known::clone(&self.known());
        // Devices that have left the table stay: files may be open on them still.
        known.others.extend(mounts.iter().map(|mount| (mount.device, Description::of(mount))));
        known.has_coherent = known.others.values().any(|description| description.is_coherent);
        // Each is identified anew, since another image may have taken its place and its device's number.
        for (index, mount) in mounts.iter().enumerate() {
            match Image::of(&mounts, index) {
                Some(image) => known.images.insert(mount.device, Arc::new(image)),
                None => known.images.remove(&mount.device),
            };
        }
        known.unlisted = Arc::new(Image::unknown());
        known.mounted = mounts.iter().map(|mount| mount.device).collect();
        known.mount_points = mounts.iter().map(|mount| mount.mountpoint.clone()).collect();
        self.known.store(Arc::new(known));
        Ok(mounts)
    }
}
