//! What a mount means, in plain `Result`s: one trait, and the two filesystems that implement it.
//!
//! A live mount asks the source, and writes through. A dataset checks each file once, and trusts that
//! until a refresh, or until a file that it opens turns out to differ.

mod context;
pub mod dataset;
mod filesystem;
mod handover;
pub mod ids;
pub mod live;
mod notifier;
mod source_tree;
pub mod table;
#[cfg(test)]
pub mod testing;
mod types;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::OFlags;

pub use context::{Context, Opener};
pub use filesystem::{Filesystem, Kernel, Needs, ReadDone};
pub use handover::{Handover, Keeper};
pub use notifier::Notifier;
pub use source_tree::SourceTree;
pub use types::{Caller, DirEntry, Entry, HandleId, Lock, LockRequest, NodeId, Opened, Room, Stat, Touched};

use crate::cache::{Key, Namespace};
pub use crate::source::Result;
use crate::source::access::ACCESS_ACL;
use crate::source::{Attrs, Errno, Source, SourceFile, Timestamp, User, Version};

pub type Fs = dyn Filesystem;

fn is_writing(flags: OFlags) -> bool {
    flags.intersects(OFlags::WRONLY | OFlags::RDWR)
}

fn is_acl(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"system.posix_acl_")
}

fn read_xattr(file: &SourceFile, user: &User, name: &OsStr) -> Result<Vec<u8>> {
    match file.xattr(user, name) {
        // The kernel fails the permission check that asked, unless told that there is no ACL.
        Err(Errno::NOTSUP) if is_acl(name) => Err(Errno::NODATA),
        value => value,
    }
}

#[derive(Clone)]
pub struct Config {
    pub mountpoint: PathBuf,
    pub read_only: bool,
    pub allow_other: bool,
    /// Whether that is only so that the command of root's `warmfs run` can go on as another user.
    pub allows_only_own_command: bool,
    pub passthrough: bool,
    /// Zero for the source's own answer.
    pub ttl: Option<Duration>,
    pub listing_max_age: Duration,
    pub trust_listings: bool,
    pub keys: Keys,
}

impl Config {
    /// Whether a user needs the source's leave to open a file before they may have its cached bytes.
    pub fn checks_hits(&self) -> bool {
        self.allow_other && !self.allows_only_own_command
    }

    /// Whether the kernel must be told of ACLs. A root with all its powers gets past them anyway.
    pub fn checks_acls(&self) -> bool {
        self.allow_other || !crate::source::daemon_overrides_permissions()
    }
}

/// Decides what may be cached, and under which key.
#[derive(Clone)]
pub struct Keys {
    pub namespace: Namespace,
    /// Whether the user named the namespace, and so vouches for files whose ctime is 0.
    pub is_explicit: bool,
}

impl Keys {
    /// Reproducible images give every file a ctime of 0, whatever its content.
    fn has_version(&self, attrs: &Attrs) -> bool {
        self.is_explicit || attrs.ctime != Timestamp::default()
    }

    /// The version as keys cover it. A namespace that the user named is their word for which image this is.
    fn version(&self, source: &Source, attrs: &Attrs) -> Version {
        self.with_image(source, attrs, source.version(attrs))
    }

    fn with_image(&self, source: &Source, attrs: &Attrs, version: Version) -> Version {
        let image = if self.is_explicit { 0 } else { source.image_identity(attrs) };
        Version { inode: version.inode ^ image, ..version }
    }

    /// For the listing of the directory at `path`, which has `attrs` and is stored as `version`.
    pub fn of_listing(&self, source: &Source, path: &Path, attrs: &Attrs, version: &Version) -> Key {
        self.namespace.listing(path, &self.with_image(source, attrs, *version))
    }

    fn of_file(&self, source: &Source, path: &Path, attrs: &Attrs) -> Key {
        let by_inode = attrs.is_hard_linked() && attrs.device == 0 && source.filesystem(attrs).has_stable_inodes;
        let version = self.version(source, attrs);
        if by_inode { self.namespace.inode(&version) } else { self.namespace.file(path, &version) }
    }
}
