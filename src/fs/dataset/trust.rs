//! Which listings may be stored, and which stored ones may be believed.
//!
//! A stored listing is keyed by its directory's version, so it needs a directory whose times move when its names do.

use std::collections::HashSet;
use std::path::Path;

use parking_lot::Mutex;

use crate::cache::listing::Listing;
use crate::fs::Context;
use crate::source::Attrs;

/// A file that is this much younger than its directory was most likely added without the directory showing it.
const SUSPICIOUS_LEAD_S: i64 = 3600;
/// What the kernel shows for an owner that a user namespace does not map.
const UNMAPPED: u32 = 65534;

/// How this process sees owners.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
enum Owners {
    Real,
    /// Real or unmapped.
    Some,
    Shifted,
}

impl Owners {
    fn of(id_map: &str) -> Self {
        let ranges: Vec<Vec<_>> = id_map.lines().map(|line| line.split_whitespace().collect()).collect();
        match &ranges[..] {
            [only] if only[..] == ["0", "0", "4294967295"] => Self::Real,
            _ if ranges.iter().all(|range| range.first() == range.get(1)) => Self::Some,
            _ => Self::Shifted,
        }
    }
}

pub struct Trust {
    owners: Owners,
    /// The devices on which directory times have turned out to say nothing.
    undated: Mutex<HashSet<u32>>,
}

impl Default for Trust {
    fn default() -> Self {
        let owners = |map| std::fs::read_to_string(map).map_or(Owners::Real, |map| Owners::of(&map));
        Self { owners: owners("/proc/self/uid_map").max(owners("/proc/self/gid_map")), undated: Mutex::default() }
    }
}

impl Trust {
    pub fn sees_real_owners(&self) -> bool {
        self.owners == Owners::Real
    }

    /// Whether a listing of this directory is worth looking for.
    pub fn may_be_stored(&self, context: &Context, path: &Path, directory: &Attrs) -> bool {
        let config = &context.config;
        let filesystem = context.source.filesystem(directory);
        if self.owners == Owners::Shifted || filesystem.is_autofs || !config.keys.has_version(directory) {
            return false;
        }
        if config.trust_listings {
            return true;
        }
        if !filesystem.has_directory_times {
            self.note_undated(context, path, directory);
        }
        !self.undated.lock().contains(&directory.device)
    }

    pub fn may_believe(&self, context: &Context, path: &Path, directory: &Attrs, listing: &Listing) -> bool {
        let dated = directory.mtime.seconds.max(directory.ctime.seconds).saturating_add(SUSPICIOUS_LEAD_S);
        let is_suspicious = !context.config.trust_listings
            && context.source.filesystem(directory).is_fuse
            && listing.entries_from(0).any(|entry| !entry.attrs.is_dir() && entry.attrs.mtime.seconds > dated);
        if is_suspicious {
            self.note_undated(context, path, directory);
        }
        self.may_be_stored(context, path, directory)
    }

    pub fn may_store(&self, context: &Context, path: &Path, directory: &Attrs, listing: &Listing) -> bool {
        let has_real_owners =
            || listing.entries_from(0).all(|entry| entry.attrs.uid != UNMAPPED && entry.attrs.gid != UNMAPPED);
        self.may_believe(context, path, directory, listing) && (self.sees_real_owners() || has_real_owners())
    }

    fn note_undated(&self, context: &Context, path: &Path, directory: &Attrs) {
        if self.undated.lock().insert(directory.device) {
            log::warn!(
                "the times of {} do not show when its files change, as on a bucket mount, so each mount lists it anew; \
                 if it never changes, --trust-listings saves that",
                context.source.full_path(path).display()
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Owners;

    #[test]
    fn owners_are_real_only_outside_a_user_namespace() {
        let maps = ["         0          0 4294967295\n", "1000 1000 1\n", "0 1000 1\n1 100000 65536\n"];
        assert_eq!(maps.map(Owners::of), [Owners::Real, Owners::Some, Owners::Shifted]);
    }
}
