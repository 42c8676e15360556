//! Keys: hashes of what an entry is for. Names never appear in a cache path or a URL.

use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, ensure};

use super::token::read_trimmed;
use crate::source::Version;

const MIN_SECRET_LENGTH: usize = 32;
/// Begins a secret that warmfs made, so that a copy under any name gives the same keys as the original.
pub(super) const GENERATED_SECRET_PREFIX: &str = "warmfs-own-secret-1:";

/// The content of `--secret-file`. No `Debug`, so that it cannot reach a log.
pub struct Secret(Vec<u8>);

impl Secret {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        read_trimmed(path).and_then(|bytes| Self::parse(&bytes)).with_context(|| {
            let command = "(umask 077; openssl rand -hex 32 > FILE)";
            format!("cannot use the secret file {} (`{command}` makes a good one)", path.display())
        })
    }

    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        // A secret of several lines is the same whatever ends them.
        let lines = bytes.split(|byte| matches!(byte, b'\r' | b'\n')).map(<[u8]>::trim_ascii);
        let secret = lines.collect::<Vec<_>>().concat();
        ensure!(secret.len() >= MIN_SECRET_LENGTH, "it holds fewer than {MIN_SECRET_LENGTH} bytes");
        Ok(Self(secret))
    }

    pub fn is_generated(&self) -> bool {
        self.0.starts_with(GENERATED_SECRET_PREFIX.as_bytes())
    }

    pub(super) fn derive(&self, context: &str) -> [u8; 32] {
        blake3::derive_key(context, &self.0)
    }
}

/// The first 128 bits of a BLAKE3 hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) [u8; 16]);

/// Turns a key into one that only holders of a secret can compute, and back. The default changes nothing.
#[derive(Clone, Copy, Default)]
pub(super) struct KeyMask([u8; 16]);

impl KeyMask {
    pub fn of(secret: &Secret) -> Self {
        Self(Key::from_hash(&secret.derive("warmfs sealed v1 key mask")).0)
    }

    pub fn toggle(self, key: Key) -> Key {
        Key(std::array::from_fn(|index| key.0[index] ^ self.0[index]))
    }
}

/// Mounts with one namespace share entries.
#[derive(Clone)]
pub struct Namespace {
    root: [u8; 32],
    is_sealed: bool,
    /// Every key must pass through it.
    mask: KeyMask,
}

impl Namespace {
    pub fn new(name: &[u8]) -> Self {
        Self { root: blake3::derive_key("warmfs v1 namespace", name), is_sealed: false, mask: KeyMask::default() }
    }

    /// The keys of [`Namespace::new`], hidden from mounts that lack the secret.
    pub fn masked(name: &[u8], secret: &Secret) -> Self {
        Self { mask: KeyMask::of(secret), ..Self::new(name) }
    }

    /// Its keys cannot be computed without the secret. Otherwise a plain mount on the same cache
    /// directory could store what a forger sent it under a key that this mount believes.
    pub fn sealed(name: &[u8], secret: &Secret) -> Self {
        Self {
            root: blake3::keyed_hash(&secret.derive("warmfs sealed v1 namespace"), name).into(),
            is_sealed: true,
            mask: KeyMask::default(),
        }
    }

    pub fn file(&self, path: &Path, version: &Version) -> Key {
        self.key(b'f', path, version)
    }

    /// For a file with several names, which its inode number identifies whichever name came first.
    pub fn inode(&self, version: &Version) -> Key {
        self.key(b'i', Path::new(""), version)
    }

    pub fn listing(&self, path: &Path, version: &Version) -> Key {
        self.key(b'l', path, version)
    }

    /// For the record of which entries have an ACL, in the listing with this hash.
    pub fn acls(&self, listing: &[u8; 32]) -> Key {
        self.key_of_hash(b'a', listing)
    }

    /// For what a machine found under these names, in the directory whose listing has this key.
    pub fn checks(&self, listing: Key, names: &[&OsStr]) -> Key {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&listing.0);
        for name in names {
            hasher.update(name.as_bytes()).update(b"/");
        }
        self.key_of_hash(b'k', hasher.finalize().as_bytes())
    }

    pub fn profile_index(&self) -> Key {
        self.key_of_hash(b'x', &[0; 32])
    }

    pub fn profile(&self, slot: u8) -> Key {
        self.key_of_hash(b'p', &[slot; 32])
    }

    /// For the blocks of the long listing with this hash.
    pub fn content(&self, listing: &[u8; 32]) -> Key {
        if self.is_sealed { self.key_of_hash(b'c', listing) } else { self.mask.toggle(Key::from_hash(listing)) }
    }

    fn key_of_hash(&self, purpose: u8, hash: &[u8; 32]) -> Key {
        let hash = blake3::Hasher::new_keyed(&self.root).update(&[purpose]).update(hash).finalize();
        self.mask.toggle(Key::from_hash(hash.as_bytes()))
    }

    fn key(&self, purpose: u8, path: &Path, version: &Version) -> Key {
        let mut hasher = blake3::Hasher::new_keyed(&self.root);
        hasher.update(&[purpose]).update(&version.size.to_le_bytes()).update(&version.inode.to_le_bytes());
        for time in [version.mtime, version.ctime] {
            hasher.update(&time.seconds.to_le_bytes()).update(&time.nanoseconds.to_le_bytes());
        }
        self.mask.toggle(Key::from_hash(hasher.update(path.as_os_str().as_bytes()).finalize().as_bytes()))
    }
}

impl Key {
    pub fn from_hash(hash: &[u8; 32]) -> Self {
        Self(std::array::from_fn(|index| hash[index]))
    }

    /// For the pieces from `first` up to `end` of any block of this file.
    pub(super) fn of_part(self, first: u8, end: u8) -> Self {
        Self::from_hash(
            blake3::Hasher::new().update(b"part").update(&self.0).update(&[first, end]).finalize().as_bytes(),
        )
    }

    pub(super) fn from_hex(text: &str) -> Option<Self> {
        let key = Self(hex::FromHex::from_hex(text).ok()?);
        (key.to_string() == text).then_some(key)
    }

    /// The key is a hash already, so any part of it will do as a smaller one.
    pub(super) fn prefix(self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.0[index]))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:032x}", u128::from_be_bytes(self.0))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::source::Timestamp;

    /// These are in caches and on servers already. Other values need another format version.
    #[test]
    fn keys_are_those_of_format_version_1() {
        let time = |seconds, nanoseconds| Timestamp { seconds, nanoseconds };
        let version = Version { size: 1000, inode: 42, mtime: time(1_700_000_000, 1), ctime: time(1_700_000_002, 3) };
        let (namespace, path) = (Namespace::new(b"/data"), Path::new("train/cat.jpg"));
        assert_eq!(namespace.file(path, &version).to_string(), "403f67445f86dc01644a79a28bb3c612");
        assert_eq!(namespace.inode(&version).to_string(), "ec96bd9b886bfa7f202afca7e6784028");
        assert_eq!(namespace.listing(Path::new("train"), &version).to_string(), "b5ca9c6ac76c0d1e420ff531675ba188");
        assert_eq!(
            namespace.checks(Key([1; 16]), &["a", "b"].map(OsStr::new)).to_string(),
            "998bd01680cb9dfd44d31f12713e5f3d"
        );
        assert_eq!(namespace.profile_index().to_string(), "bd2967fc4cc7c01262f3f4a095ca65cb");
        assert_eq!(namespace.profile(3).to_string(), "60d125e4cf6088cf1cd4ce3a82d1d651");
    }

    #[test]
    fn every_kind_of_key_depends_on_the_secret() {
        let secret = |byte| Secret::parse(&[byte; 32]).unwrap();
        let version = Version { size: 0, mtime: Timestamp::default(), ctime: Timestamp::default(), inode: 0 };
        let (path, hash) = (Path::new("a"), [1; 32]);
        let keys = [
            Namespace::new(b"a"),
            Namespace::sealed(b"a", &secret(1)),
            Namespace::sealed(b"a", &secret(2)),
            Namespace::masked(b"a", &secret(1)),
        ]
        .map(|of| {
            [
                of.file(path, &version),
                of.inode(&version),
                of.listing(path, &version),
                of.acls(&hash),
                of.content(&hash),
                of.profile_index(),
                of.profile(0),
                of.checks(Key([1; 16]), &[]),
            ]
        });
        assert_eq!(keys.as_flattened().iter().collect::<HashSet<_>>().len(), 32);
    }

    #[test]
    fn every_part_of_a_version_changes_the_key() {
        let (zero, one) = (Timestamp::default(), Timestamp { seconds: 0, nanoseconds: 1 });
        let base = Version { size: 0, mtime: zero, ctime: zero, inode: 0 };
        let (namespace, path) = (Namespace::new(b"a"), Path::new("file"));
        let keys = [
            namespace.file(path, &base),
            namespace.listing(path, &base),
            namespace.inode(&base),
            namespace.file(Path::new("other"), &base),
            Namespace::new(b"b").file(path, &base),
            namespace.file(path, &Version { size: 1, ..base }),
            namespace.file(path, &Version { mtime: one, ..base }),
            namespace.file(path, &Version { ctime: one, ..base }),
            namespace.file(path, &Version { inode: 1, ..base }),
        ];
        assert_eq!(HashSet::from(keys).len(), keys.len());
    }
}
