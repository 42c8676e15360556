//! Whether everyone may read a path, as they must before it goes to a remote that anyone can read.
//!
//! A file's own mode does not say so: a directory above it, or an ACL, may keep somebody out. Whatever cannot be found
//! out counts as private.

use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;
use rustix::buffer::spare_capacity;
use rustix::fs::OFlags;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use crate::cache::store::Item;
use crate::source::access::ACCESS_ACL;
use crate::source::{Errno, Result, Source, User};

const READ: u32 = 0o4;
const SEARCH: u32 = 0o1;
const NFS4_ACL: &str = "system.nfs4_acl";
const MAX_ACL_SIZE: usize = 64 << 10;
/// Long enough that the files of a directory, or the blocks of a file, share their checks.
const VERDICT_LIFETIME: Duration = Duration::from_secs(1);
const MAX_VERDICTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_CHECKS_AT_ONCE: usize = 8;

pub struct Privacy {
    trees: Mutex<Vec<Arc<Tree>>>,
    slots: Arc<Semaphore>,
}

/// One source, and what was lately found out about it.
struct Tree {
    source: Arc<Source>,
    verdicts: Mutex<LruCache<Question, (Result<bool>, Instant)>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Question {
    /// May everyone search the directories above the source?
    Above,
    Search(PathBuf),
    Read(PathBuf),
}

impl Privacy {
    pub fn new() -> Self {
        Self { trees: Mutex::default(), slots: Arc::new(Semaphore::new(MAX_CHECKS_AT_ONCE)) }
    }

    pub fn add_source(&self, source: Arc<Source>) {
        self.trees.lock().push(Arc::new(Tree { source, verdicts: Mutex::new(LruCache::new(MAX_VERDICTS)) }));
    }

    /// An item that does not say which source it is from must be public in each that has its path.
    pub async fn is_public(&self, item: &Item) -> bool {
        let path = item.path.clone();
        let mut trees = self.trees.lock().clone();
        if let Some(source) = &item.source {
            trees.retain(|tree| tree.source.shared_path() == *source);
        }
        let slot = self.slots.clone().acquire_owned().await;
        let check = move || {
            let _slot = slot;
            let mut verdicts: Vec<_> = trees.iter().map(|tree| tree.is_public(&path)).collect();
            verdicts.retain(|verdict| *verdict != Err(Errno::NOENT));
            !verdicts.is_empty() && verdicts.iter().all(|verdict| *verdict == Ok(true))
        };
        spawn_blocking(check).await.unwrap_or(false)
    }
}

impl Tree {
    fn is_public(&self, path: &Path) -> Result<bool> {
        if !self.answer(Question::Read(path.into()))? {
            return Ok(false);
        }
        for directory in path.ancestors().skip(1) {
            if !self.answer(Question::Search(directory.into()))? {
                return Ok(false);
            }
        }
        self.answer(Question::Above)
    }

    fn answer(&self, question: Question) -> Result<bool> {
        let now = Instant::now();
        if let Some((verdict, asked)) = self.verdicts.lock().get(&question)
            && now < *asked + VERDICT_LIFETIME
        {
            return *verdict;
        }
        let verdict = match &question {
            Question::Above => Ok(self.source.path().ancestors().skip(1).all(everyone_may_search)),
            Question::Search(path) => self.everyone_may(SEARCH, path),
            Question::Read(path) => self.everyone_may(READ, path),
        };
        self.verdicts.lock().put(question, (verdict, now));
        verdict
    }

    fn everyone_may(&self, wanted: u32, path: &Path) -> Result<bool> {
        let daemon = User::default();
        let file = self.source.open_file(&daemon, &path.into(), OFlags::PATH)?;
        let attrs = file.stat()?;
        // A listing shows the attributes of its entries too.
        let wanted = if attrs.is_dir() { wanted | SEARCH } else { wanted };
        Ok(grants_everyone(wanted, attrs.mode, |name| file.xattr(&daemon, name.as_ref())))
    }
}

fn everyone_may_search(directory: &Path) -> bool {
    let read_acl = |name: &str| {
        let mut value = Vec::with_capacity(MAX_ACL_SIZE);
        rustix::fs::getxattr(directory, name, spare_capacity(&mut value))?;
        Ok(value)
    };
    directory.metadata().is_ok_and(|metadata| grants_everyone(SEARCH, metadata.mode(), read_acl))
}

/// Whether nobody but the owner, who could change that, lacks the permission bits `wanted`.
fn grants_everyone(wanted: u32, mode: u32, read_acl: impl Fn(&str) -> Result<Vec<u8>>) -> bool {
    // With a POSIX ACL, the group's bits are the mask of its entries.
    if mode & (mode >> 3) & wanted != wanted {
        return false;
    }
    match read_acl(ACCESS_ACL) {
        Ok(acl) => posix_acl_grants(wanted, &acl),
        Err(Errno::NODATA) => true,
        Err(Errno::NOTSUP) => match read_acl(NFS4_ACL) {
            Ok(acl) => nfs4_acl_grants(wanted, &acl) == Some(true),
            Err(errno) => matches!(errno, Errno::NODATA | Errno::NOTSUP),
        },
        Err(_) => false,
    }
}

/// After a version come the entries: a tag, the permissions and an id.
fn posix_acl_grants(wanted: u32, acl: &[u8]) -> bool {
    const OWNER: u16 = 1;
    let Some((entries, [])) = acl.get(4..).map(<[u8]>::as_chunks::<8>) else { return false };
    entries.iter().all(|&[tag_low, tag_high, permissions, ..]| {
        u16::from_le_bytes([tag_low, tag_high]) == OWNER || u32::from(permissions) & wanted == wanted
    })
}

/// In XDR: a count, and for each entry its type, flags, access mask and principal. The first entry to name a
/// permission decides it. `None` if the ACL is malformed.
fn nfs4_acl_grants(wanted: u32, mut acl: &[u8]) -> Option<bool> {
    const ALLOW: u32 = 0;
    const DENY: u32 = 1;
    const INHERIT_ONLY: u32 = 0x8;
    const READ_DATA: u32 = 0x1;
    const EXECUTE: u32 = 0x20;
    let number = |bytes: &mut &[u8]| Some(u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?));

    let read = if wanted & READ != 0 { READ_DATA } else { 0 };
    let search = if wanted & SEARCH != 0 { EXECUTE } else { 0 };
    let mut undecided = read | search;
    for _ in 0..number(&mut acl)? {
        let kind = number(&mut acl)?;
        let flags = number(&mut acl)?;
        let mask = number(&mut acl)?;
        let length = number(&mut acl)? as usize;
        let principal = &acl.split_off(..length.next_multiple_of(4))?[..length];
        if flags & INHERIT_ONLY != 0 || principal == b"OWNER@" {
            continue;
        }
        if kind == DENY && mask & undecided != 0 {
            return Some(false);
        }
        if kind == ALLOW && principal == b"EVERYONE@" {
            undecided &= !mask;
        }
    }
    Some(undecided == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry is a type, flags, a mask and a principal.
    fn nfs4_acl(entries: &[(u32, u32, u32, &str)]) -> Vec<u8> {
        let mut acl = (entries.len() as u32).to_be_bytes().to_vec();
        for (kind, flags, mask, principal) in entries {
            acl.extend([*kind, *flags, *mask, principal.len() as u32].map(u32::to_be_bytes).as_flattened());
            acl.extend(principal.as_bytes());
            acl.resize(acl.len().next_multiple_of(4), 0);
        }
        acl
    }

    fn is_readable(acl: &[u8]) -> bool {
        grants_everyone(READ, 0o644, |name| if name == NFS4_ACL { Ok(acl.to_vec()) } else { Err(Errno::NOTSUP) })
    }

    #[test]
    fn nfs4_acl_is_public_only_if_it_lets_everyone_in_before_it_keeps_anyone_out() {
        let everyone = (0, 0, 0x81, "EVERYONE@");
        let not_bob = (1, 0, 0x1, "bob@site");
        assert!(is_readable(&nfs4_acl(&[(0, 0, 0x3, "OWNER@"), everyone])));
        assert!(is_readable(&nfs4_acl(&[everyone, not_bob])));
        assert!(is_readable(&nfs4_acl(&[(1, 0x8, 0x1, "bob@site"), (1, 0, 0x2, "eve@site"), everyone])));
        assert!(!is_readable(&nfs4_acl(&[not_bob, everyone])));
        assert!(!is_readable(&nfs4_acl(&[(0, 0, 0x1, "GROUP@")])));
        let whole = nfs4_acl(&[everyone]);
        assert!((0..whole.len()).all(|length| !is_readable(&whole[..length])));
    }
}
