//! The directories of a dataset, by path. Each is checked by one stat of the source.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::OFlags;

use super::child::{Child, Known};
use super::directory::{Directory, FirstStat};
use super::freshness::{CheckTime, Freshness};
use super::mount_points::MountPoints;
use crate::clock::monotonic_ns;
use crate::fs::{Context, Result};
use crate::sharded::Sharded;
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Attrs, Errno, SourceDir, User};

/// How much is kept of directories that the kernel has forgotten.
const IDLE_BYTES: usize = 32 << 20;
const EMPTY_SLOT_BYTES: usize = 256;

pub struct Directories {
    context: Context,
    pub freshness: Freshness,
    mount_points: MountPoints,
    slots: Sharded<FxHashMap<Arc<Path>, UsedSlot>>,
}

struct UsedSlot {
    slot: Arc<Slot>,
    last_used: u64,
}

#[derive(Default)]
struct Slot {
    directory: OnceLock<Arc<Directory>>,
    checking: Mutex<()>,
    is_suspect: bool,
}

impl From<Slot> for UsedSlot {
    fn from(slot: Slot) -> Self {
        Self { slot: Arc::new(slot), last_used: monotonic_ns() }
    }
}

impl Directories {
    pub fn new(context: Context) -> Self {
        Self {
            freshness: Freshness::new(&context.config),
            context,
            mount_points: MountPoints::default(),
            slots: Sharded::default(),
        }
    }

    /// The directory, if it has had its stat.
    pub fn known(&self, path: &Path) -> Option<Arc<Directory>> {
        let mut slots = self.slots.lock(path);
        let used = slots.get_mut(path)?;
        used.last_used = monotonic_ns();
        used.slot.directory.get().cloned()
    }

    /// Stats the directory, unless that has been done.
    pub fn get(&self, user: &User, path: &Path) -> Result<Arc<Directory>> {
        if let Some(directory) = self.known(path) {
            return Ok(directory);
        }
        let parent = self.parent(user, path)?;
        let path = Arc::<Path>::from(path);
        let slot = self.slots.lock(&*path).entry(path.clone()).or_insert_with(|| Slot::default().into()).slot.clone();
        let _checking = slot.checking.lock();
        if let Some(directory) = slot.directory.get() {
            return Ok(directory.clone());
        }
        let directory = self.check(user, parent.as_deref(), path, slot.is_suspect)?;
        Ok(slot.directory.get_or_init(|| directory).clone())
    }

    /// From the top down and in a loop, since a tree may be deeper than a thread's stack.
    fn parent(&self, user: &User, path: &Path) -> Result<Option<Arc<Directory>>> {
        let unchecked: Vec<_> = path.ancestors().skip(1).take_while(|above| self.known(above).is_none()).collect();
        for above in unchecked.iter().rev() {
            self.get(user, above)?;
        }
        path.parent().map(|parent| self.get(user, parent)).transpose()
    }

    /// The directory as it is now, past every cache. It is not kept unless it is passed to `replace`.
    pub fn check_anew(&self, user: &User, path: &Path) -> Result<Arc<Directory>> {
        self.check(user, self.parent(user, path)?.as_deref(), path.into(), true)
    }

    fn check(
        &self,
        user: &User,
        parent: Option<&Directory>,
        path: Arc<Path>,
        is_suspect: bool,
    ) -> Result<Arc<Directory>> {
        let in_parent = parent.filter(|_| !is_suspect).and_then(|parent| self.checked_in(parent, &path));
        let (attrs, checked) = match in_parent {
            Some(child) => (child.attrs, child.checked),
            None => self.stat(user, &path, is_suspect)?,
        };
        let is_reachable = parent.is_none_or(Directory::is_searchable);
        let stat = FirstStat { attrs, checked, is_reachable, is_suspect };
        Ok(Arc::new(Directory::new(&self.context.source, path, stat)))
    }

    /// A check of its name in the parent is as good as a stat of its own, unless a filesystem comes or goes there.
    fn checked_in(&self, parent: &Directory, path: &Path) -> Option<Child> {
        let Known::Present(child) = parent.child(path.file_name()?) else { return None };
        let source = &self.context.source;
        let is_usable = child.attrs.is_dir()
            && child.attrs.device == parent.attrs.device
            && self.freshness.is_up_to_date(child.checked)
            && !source.is_mount_point(path)
            && !self.mount_points.is_away(source, path);
        is_usable.then_some(child)
    }

    /// Stats the directory again if its last check no longer counts.
    pub fn renew(&self, user: &User, directory: &Directory) -> Result<()> {
        if !self.freshness.counts(directory.latest().1) {
            let (attrs, checked) = self.stat(user, &directory.path, false)?;
            directory.note_stat(attrs, checked);
        }
        Ok(())
    }

    fn stat(&self, user: &User, path: &Arc<Path>, is_uncached: bool) -> Result<(Attrs, CheckTime)> {
        let source = &self.context.source;
        let began = CheckTime::now();
        let stat = |user: &User| {
            // A stat wakes no automounter, and would describe a mount point in place of what belongs there.
            if self.mount_points.is_away(source, path) {
                source.open_dir(user, path)?;
            }
            if is_uncached {
                source.open_file(user, path, OFlags::PATH)?.stat_uncached()
            } else {
                source.stat_like_open(user, path)
            }
        };
        let attrs = self.while_mounted(path, || or_as_daemon(user, Reason::Metadata, stat))?;
        if !attrs.is_dir() {
            return Err(Errno::NOTDIR);
        }
        self.mount_points.note(source, path);
        Ok((attrs, began))
    }

    /// Opens it for calls about its entries, which the source's client answers as it would an open.
    pub fn open(&self, user: &User, directory: &Directory) -> Result<SourceDir> {
        let source = &self.context.source;
        let dir = self.while_mounted(&directory.path, || source.open_dir(user, &directory.path))?;
        if directory.is_suspect { dir.uncached() } else { Ok(dir.like_open()) }
    }

    /// Whether a filesystem has been mounted on the directory since its stat, which then describes what is covered.
    pub fn is_covered(&self, directory: &Directory) -> bool {
        !directory.is_mount_point && self.context.source.is_mount_point(&directory.path)
    }

    /// For after an open, which may have woken an automounter.
    pub fn note_if_mount_point(&self, path: &Arc<Path>) {
        self.mount_points.note(&self.context.source, path);
    }

    pub fn while_mounted<T>(&self, path: &Path, call: impl Fn() -> Result<T>) -> Result<T> {
        self.mount_points.guard(&self.context.source, path, call)
    }

    /// Of two builds that overlap, the one that began later has seen more, and stays.
    pub fn replace(&self, directory: &Arc<Directory>) {
        let mut slots = self.slots.lock(&*directory.path);
        let current = slots.get(&directory.path).and_then(|used| used.slot.directory.get()?.built_here());
        if current < directory.built_here() {
            let slot = Slot { directory: directory.clone().into(), ..Slot::default() };
            slots.insert(directory.path.clone(), slot.into());
        }
    }

    /// Forgets the directory if `is_wrong` says so, and has its next stat pass every cache. `is_wrong` gets what is
    /// known of it, and whether that was suspect already.
    pub fn suspect_if(&self, path: &Arc<Path>, is_wrong: impl FnOnce(Option<&Arc<Directory>>, bool) -> bool) -> bool {
        let mut slots = self.slots.lock(&**path);
        let slot = slots.get(path).map(|used| &used.slot);
        let is_wrong = is_wrong(slot.and_then(|slot| slot.directory.get()), slot.is_some_and(|slot| slot.is_suspect));
        if is_wrong {
            self.freshness.note_change();
            slots.insert(path.clone(), Slot { is_suspect: true, ..Slot::default() }.into());
        }
        is_wrong
    }

    /// Forgets the directories at and below `top`, so that each is checked again when next used.
    pub fn forget_below(&self, top: &Path) {
        self.freshness.note_change();
        self.mount_points.forget_below(top);
        // A directory is checked only after those above it, and `trim` takes it no later.
        if self.slots.lock(top).contains_key(top) {
            for mut slots in self.slots.each() {
                slots.retain(|path, _| !path.starts_with(top));
            }
        }
    }

    /// Drops the oldest of the directories that are not `in_use`, down to a fixed size.
    pub fn trim(&self, in_use: impl Fn(&Path) -> bool) {
        let mut all = Vec::new();
        for slots in self.slots.each() {
            for (path, used) in slots.iter() {
                let bytes = used.slot.directory.get().map_or(EMPTY_SLOT_BYTES, |directory| directory.footprint());
                all.push((used.last_used, path.clone(), bytes));
            }
        }
        if all.iter().map(|(.., bytes)| bytes).sum::<usize>() <= IDLE_BYTES {
            return;
        }
        all.sort_unstable_by_key(|(last_used, ..)| std::cmp::Reverse(*last_used));
        let mut idle_bytes = 0;
        let mut kept = HashSet::<&Path>::new();
        for (_, path, bytes) in &all {
            let is_in_use = in_use(path);
            if !is_in_use {
                idle_bytes += bytes;
            }
            if is_in_use || idle_bytes <= IDLE_BYTES {
                for above in path.ancestors() {
                    if !kept.insert(above) {
                        break;
                    }
                }
            }
        }
        for (_, path, _) in all.iter().filter(|(_, path, _)| !kept.contains(&**path)) {
            self.slots.lock(&**path).remove(path);
        }
    }
}
