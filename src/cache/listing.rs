//! The names, attributes and link targets of one directory, sorted by name.
//!
//! It is held in memory as it is stored: postcard records back to back, about 60 bytes a file.

pub mod checks;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};

use crate::source::{Attrs, Kind, Timestamp};

/// About 15 million entries.
pub const MAX_SIZE: usize = 1 << 30;
const MAX_NAME: usize = 1024;

/// Attributes as version 1 stores them. The fields never move.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct StoredAttrs {
    mode: u32,
    size: u64,
    blocks: u64,
    inode: u64,
    device: u32,
    birth: u32,
    links: u32,
    uid: u32,
    gid: u32,
    rdev: u32,
    /// atime, mtime and ctime.
    times: [(i64, u32); 3],
}

impl From<Attrs> for StoredAttrs {
    fn from(attrs: Attrs) -> Self {
        let Attrs { mode, size, blocks, inode, device, birth, links, uid, gid, rdev, atime, mtime, ctime } = attrs;
        let times = [atime, mtime, ctime].map(|time| (time.seconds, time.nanoseconds));
        Self { mode, size, blocks, inode, device, birth, links, uid, gid, rdev, times }
    }
}

impl From<StoredAttrs> for Attrs {
    fn from(stored: StoredAttrs) -> Self {
        let StoredAttrs { mode, size, blocks, inode, device, birth, links, uid, gid, rdev, times } = stored;
        let [atime, mtime, ctime] = times.map(|(seconds, nanoseconds)| Timestamp { seconds, nanoseconds });
        Self { mode, size, blocks, inode, device, birth, links, uid, gid, rdev, atime, mtime, ctime }
    }
}

/// An [`Entry`] as it is stored. The name is first, so that a search decodes nothing else.
type Record<'a> = (&'a [u8], StoredAttrs, &'a [u8], bool);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub attrs: Attrs,
    /// Empty unless it is a symbolic link.
    pub target: &'a [u8],
    pub may_have_xattrs: bool,
}

impl<'a> Entry<'a> {
    /// The first entry in `bytes`, and the bytes after it.
    fn decode(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let ((name, attrs, target, may_have_xattrs), rest) = postcard::take_from_bytes::<Record>(bytes).ok()?;
        Some((Self { name, attrs: attrs.into(), target, may_have_xattrs }, rest))
    }

    pub fn name(&self) -> &'a OsStr {
        OsStr::from_bytes(self.name)
    }

    /// For a name that could not be looked at, and must be looked up in the source. Never stored.
    pub fn name_only(name: &'a OsStr, kind: Kind) -> Self {
        let attrs = Attrs { mode: kind.as_raw_mode(), ..Attrs::default() };
        Self { name: name.as_bytes(), attrs, target: b"", may_have_xattrs: true }
    }

    pub fn is_name_only(&self) -> bool {
        *self == Self::name_only(self.name(), self.attrs.kind())
    }

    /// Whether a filesystem could hold it. A name with a slash would lead out of its directory.
    fn is_possible(&self) -> bool {
        let Attrs { size, atime, mtime, ctime, .. } = self.attrs;
        !matches!(self.name, b"" | b"." | b"..")
            && self.name.len() <= MAX_NAME
            && !self.name.iter().any(|byte| matches!(byte, b'/' | 0))
            && self.attrs.kind() != Kind::Unknown
            && size <= i64::MAX as u64
            && [atime, mtime, ctime].iter().all(|time| time.nanoseconds < 1_000_000_000)
            && self.target.is_empty() == (self.attrs.kind() != Kind::Symlink)
            && self.target.len() < libc::PATH_MAX as usize
            && !self.target.contains(&0)
    }
}

#[derive(Default)]
pub struct Listing {
    bytes: Vec<u8>,
    offsets: Vec<u32>,
}

impl Listing {
    /// Takes bytes from outside, and checks every entry.
    pub fn decode(bytes: Vec<u8>) -> Option<Self> {
        let (mut offsets, mut rest, mut previous) = (Vec::new(), &bytes[..], &b""[..]);
        while !rest.is_empty() {
            offsets.push(u32::try_from(bytes.len() - rest.len()).ok()?);
            let (entry, after) = Entry::decode(rest)?;
            if !entry.is_possible() || entry.name <= previous {
                return None;
            }
            (rest, previous) = (after, entry.name);
        }
        Some(Self { bytes, offsets }.shrunk())
    }

    /// Adds an entry whose name sorts after all the others. False if the listing is full.
    pub fn push(&mut self, entry: &Entry) -> bool {
        self.offsets.push(self.bytes.len() as u32);
        let record: Record = (entry.name, entry.attrs.into(), entry.target, entry.may_have_xattrs);
        postcard::to_io(&record, &mut self.bytes).is_ok() && self.bytes.len() <= MAX_SIZE
    }

    pub fn shrunk(mut self) -> Self {
        self.bytes.shrink_to_fit();
        self.offsets.shrink_to_fit();
        self
    }

    pub fn len(&self) -> usize {
        self.offsets.len()
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn position(&self, name: &OsStr) -> Option<usize> {
        let name_at = |offset: &u32| postcard::from_bytes::<&[u8]>(&self.bytes[*offset as usize..]).unwrap_or_default();
        self.offsets.binary_search_by_key(&name.as_bytes(), name_at).ok()
    }

    pub fn entries_from(&self, index: usize) -> impl Iterator<Item = Entry<'_>> {
        let offsets = self.offsets.get(index..).unwrap_or_default();
        offsets.iter().map_while(|offset| Some(Entry::decode(&self.bytes[*offset as usize..])?.0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;

    use super::*;

    fn listing_of<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> Listing {
        let mut listing = Listing::default();
        for name in names {
            let attrs = Attrs { mode: libc::S_IFREG, size: name.len() as u64, ..Attrs::default() };
            assert!(listing.push(&Entry { name, attrs, target: b"", may_have_xattrs: false }));
        }
        listing
    }

    #[test]
    fn names_that_no_directory_could_hold_are_refused() {
        let cases: [&[&[u8]]; 7] = [&[b".."], &[b"."], &[b""], &[b"a/b"], &[b"a\0"], &[b"b", b"a"], &[b"a", b"a"]];
        for names in cases {
            assert!(Listing::decode(listing_of(names.iter().copied()).bytes).is_none(), "{names:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn every_name_is_found_after_a_round_trip(names in btree_set(vec(b'0'..=255, 1..20), 0..30)) {
            let listing = Listing::decode(listing_of(names.iter().map(Vec::as_slice)).bytes).unwrap();
            for name in &names {
                prop_assert_eq!(listing.entries_from(listing.position(OsStr::from_bytes(name)).unwrap()).next().unwrap().attrs.size, name.len() as u64);
            }
            prop_assert!(listing.position(OsStr::new("!")).is_none());
        }

        #[test]
        fn whatever_decodes_is_possible(at: prop::sample::Index, byte: u8, noise: Vec<u8>) {
            let mut damaged = listing_of([&b"a"[..], b"bb", b"ccc"]).bytes;
            prop_assert!(Listing::decode(damaged.clone()).is_some());
            *at.get_mut(&mut damaged) = byte;
            for listing in [damaged, noise].into_iter().filter_map(Listing::decode) {
                prop_assert_eq!(listing.entries_from(0).filter(Entry::is_possible).count(), listing.offsets.len());
            }
        }
    }
}
