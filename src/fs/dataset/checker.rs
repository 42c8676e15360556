//! Asking the source what is under names, alone or together with the other machines on a server.
//!
//! The first machine to want a batch of names gets the server's lease, stats them and PUTs what it found. That counts
//! for every mount that started before the lease was granted, which the server can tell by its own clock.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::child::{Child, Known};
use super::directories::Directories;
use super::directory::Directory;
use super::freshness::CheckTime;
use super::trust::Trust;
use crate::cache::http::{Http, Wanted};
use crate::cache::listing::checks::{self, Finding};
use crate::cache::store::{Admission, Item, Lease, Lookup};
use crate::cache::{Address, Block};
use crate::clock;
use crate::fetch::background::Background;
use crate::fetch::scheduler::{Lane, Priority};
use crate::fs::{Context, Result};
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Errno, Kind, SourceDir, User, Xattrs};

/// How long another machine may take over a batch before this one checks it too.
const LEASE_PATIENCE: Duration = Duration::from_secs(2);

/// What is under a name. `None` is an absence.
pub type Checked = Result<Option<Child>>;

pub struct Checker {
    pub context: Context,
    pub directories: Directories,
    pub trust: Trust,
    /// What is on its way to the tiers.
    pub writes: Background,
}

impl Checker {
    pub fn new(context: Context) -> Arc<Self> {
        Arc::new(Self {
            directories: Directories::new(context.clone()),
            trust: Trust::default(),
            writes: Background::new(&context.fetcher.scheduler, Lane::Wait),
            context,
        })
    }

    /// What is under the name, if no check is needed to say. The inner `None` is an absence.
    pub fn known(&self, directory: &Directory, name: &OsStr) -> Option<Option<Child>> {
        match directory.child(name) {
            Known::Present(child) if self.directories.freshness.counts(child.checked) => Some(Some(child)),
            Known::Absent => Some(None),
            Known::Present(_) | Known::Nothing => None,
        }
    }

    /// Checks one name now, and records what it finds.
    pub fn check(&self, user: &User, directory: &Directory, name: &OsStr) -> Checked {
        let found = or_as_daemon(user, Reason::Metadata, |user| match self.directories.open(user, directory) {
            Ok(dir) => self.stat(directory, &dir, name),
            Err(Errno::NOENT) => Ok(None),
            Err(errno) => Err(errno),
        })?;
        directory.note_checked(&self.context.source, name, found.as_ref());
        Ok(found)
    }

    /// Checks those of the sorted names that need it, and records what it finds. A failure is left for whoever needs
    /// the name.
    pub fn check_batch(self: &Arc<Self>, user: &User, directory: &Directory, names: &[&OsStr], priority: Priority) {
        let all_found = self.look_at(user, directory, names, priority).unwrap_or_default();
        for (name, found) in names.iter().zip(all_found) {
            if let Ok(found) = found {
                directory.note_checked(&self.context.source, name, found.as_ref());
            }
        }
    }

    /// What is under each of the sorted names. Machines that pass the same names share the work.
    pub fn look_at(
        self: &Arc<Self>,
        user: &User,
        directory: &Directory,
        names: &[&OsStr],
        priority: Priority,
    ) -> Result<Vec<Checked>> {
        let mut known: Vec<_> = names.iter().map(|name| self.known(directory, name)).collect();
        let mut leased = None;
        if let Some(remote) = self.remote_for(directory).filter(|_| known.iter().any(Option::is_none)) {
            let item = self.shared_item(directory, names);
            let earliest = self.directories.freshness.earliest_shared();
            match ask_remote(remote, &item, earliest) {
                Lookup::Hit(record) => {
                    if let Some(findings) = checks::if_made_since(record.data(), earliest_wall_time(earliest)) {
                        take_shared(directory, names, findings, earliest, &mut known);
                    }
                }
                Lookup::Miss(Some(lease)) if self.trust.sees_real_owners() => {
                    // Our earlier checks may be older than the mounts that wait for this one.
                    known.fill(None);
                    leased = Some((item, lease));
                }
                Lookup::Miss(_) | Lookup::Busy => {}
            }
        }
        let unknown: Vec<_> =
            names.iter().zip(&known).filter(|(_, known)| known.is_none()).map(|(name, _)| *name).collect();
        let mut looked_at = self.stat_all(user, directory, &unknown, priority)?.into_iter();
        let found: Vec<_> = known.into_iter().filter_map(|known| known.map(Ok).or_else(|| looked_at.next())).collect();
        if let Some((item, lease)) = leased {
            self.share(item, lease, checks::dated(clock::wall_ns(), &encode_shared(directory, names, &found)));
        }
        Ok(found)
    }

    fn stat_all(
        &self,
        user: &User,
        directory: &Directory,
        names: &[&OsStr],
        priority: Priority,
    ) -> Result<Vec<Checked>> {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let dir = or_as_daemon(user, Reason::Metadata, |user| self.directories.open(user, directory))?;
        // The caller may list the directory but not search it. The kernel keeps the attributes from them.
        let stat = |name: &&OsStr| {
            or_as_daemon(user, Reason::Metadata, |acting| {
                if acting == user {
                    self.stat(directory, &dir, name)
                } else {
                    self.stat(directory, &self.directories.open(acting, directory)?, name)
                }
            })
        };
        Ok(self.context.fetcher.scheduler.map(Lane::Source, priority, names, stat))
    }

    fn stat(&self, directory: &Directory, dir: &SourceDir, name: &OsStr) -> Checked {
        let source = &self.context.source;
        let checked = CheckTime::now();
        let attrs = match dir.stat_child(name) {
            Err(Errno::NOENT) => return Ok(None),
            attrs => attrs?,
        };
        let is_settled = source.is_settled(&attrs, Duration::ZERO);
        // A new target or extended attribute would have moved the ctime.
        if let Known::Present(known) = directory.child(name)
            && known.is_settled
            && known.is_confirmed_by(source, &attrs)
        {
            return Ok(Some(Child { attrs, checked, ..known }));
        }
        let target = if attrs.kind() == Kind::Symlink { dir.read_link(name)? } else { OsString::new() };
        // A mount point's own filesystem may have them though the directory's has none.
        let may_have_xattrs =
            attrs.device != directory.attrs.device || directory.supports_xattrs(|| dir.supports_xattrs());
        let xattrs = if may_have_xattrs { dir.xattr_presence(name) } else { Xattrs::None };
        Ok(Some(Child { attrs, target, xattrs, is_settled, checked }))
    }

    /// The server through which checks in this directory can be shared.
    pub fn remote_for(&self, directory: &Directory) -> Option<&Http> {
        // Only its version shows that another machine has the same directory under this path.
        let is_shared = || {
            self.context.source.filesystem(&directory.attrs).has_directory_times
                && self.trust.may_be_stored(&self.context, &directory.path, &directory.attrs)
        };
        self.context
            .fetcher
            .tiers
            .remote()
            .map(Arc::as_ref)
            .filter(|remote| remote.knows_leases() && !directory.is_suspect && is_shared())
    }

    fn shared_item(&self, directory: &Directory, names: &[&OsStr]) -> Item {
        let key = self.context.config.keys.namespace.checks(directory.listing_key(&self.context), names);
        Item {
            address: Address::record(key),
            source: None,
            path: directory.path.clone(),
            is_public: directory.is_public(),
            admission: Admission::ALWAYS,
        }
    }

    fn share(self: &Arc<Self>, item: Item, lease: Lease, record: Vec<u8>) {
        let this = self.clone();
        self.writes.run(move || {
            // The tier counts and logs its own failures.
            let _ = this.context.fetcher.put_on_remote(&item, &Block::from_source(&item.address, record));
            drop(lease);
        });
    }
}

/// The server's word on a check's age is not sealed, so this bounds a replay. A clock that is further off costs only stats.
fn earliest_wall_time(earliest: CheckTime) -> u64 {
    const MAX_CLOCK_SKEW: Duration = Duration::from_secs(3600);
    clock::wall_ns().saturating_sub((clock::since(earliest.0) + MAX_CLOCK_SKEW).as_nanos() as u64)
}

fn ask_remote(remote: &Http, item: &Item, earliest: CheckTime) -> Lookup {
    let now = Instant::now();
    let begun_after = now.checked_sub(clock::since(earliest.0)).unwrap_or(now);
    let wanted = Wanted { patience: Some(LEASE_PATIENCE), begun_after: Some(begun_after) };
    crate::runtime::handle().block_on(remote.fetch_with(item, wanted))
}

fn encode_shared(directory: &Directory, names: &[&OsStr], found: &[Checked]) -> Vec<u8> {
    let findings = names.iter().zip(found).map(|(name, found)| match found {
        Ok(None) => Finding::Absent,
        // What is mounted there is this machine's alone.
        Ok(Some(child)) if child.attrs.device == directory.attrs.device => {
            Finding::Present { entry: child.to_entry(name), has_acl: child.has_acl(), is_settled: child.is_settled }
        }
        _ => Finding::Unknown,
    });
    checks::encode(findings)
}

/// Fills in what is not `known` yet.
fn take_shared(
    directory: &Directory,
    names: &[&OsStr],
    record: &[u8],
    checked: CheckTime,
    known: &mut [Option<Option<Child>>],
) {
    let findings = checks::decode(record, names).unwrap_or_default();
    for (known, finding) in known.iter_mut().zip(findings).filter(|(known, _)| known.is_none()) {
        *known = match finding {
            Finding::Unknown => None,
            Finding::Absent => Some(None),
            Finding::Present { mut entry, has_acl, is_settled } => {
                entry.attrs.device = directory.attrs.device;
                Some(Some(Child::from_entry(&entry, has_acl, is_settled, checked)))
            }
        };
    }
}
