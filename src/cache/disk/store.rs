//! The disk as one of the pipeline's tiers.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use super::directory::Directory;
use super::locks::{Contended, FileLock};
use super::{Disk, Found, has, large, small};
use crate::cache::store::{Item, Lease, Leasing, Lookup, PutError, PutErrorKind, Store};
use crate::cache::{Address, Block};
use crate::stats::{Op, Tier};
use crate::trace::Span;

fn miss(lease: Option<FileLock>) -> Lookup {
    Lookup::Miss(lease.filter(FileLock::is_worth_holding).map(|lease| Box::new(lease) as Lease))
}

impl Disk {
    /// `None` if the disk failed or is bypassed.
    pub(super) fn find(&self, address: &Address) -> Option<Found<Block>> {
        let directory = self.directory.load();
        let directory = directory.as_ref()?;
        let read = || match address.large_file_size() {
            Some(size) => large::read(directory, &self.space, address, size),
            None => small::read(directory, &self.space, address),
        };
        self.guarded(&self.reads, read).ok()
    }

    /// Tells other processes that this one is fetching the block, unless one of them is.
    pub(super) fn try_lease(&self, address: &Address) -> Result<Option<FileLock>, Contended> {
        self.if_working(|directory| directory.locks.try_lock_block(address)).transpose()
    }

    /// Waits for the process that is fetching the block, but not for one that is stopped or stuck.
    pub(super) fn wait_for_lease(&self, address: &Address, path: &Path) -> Option<FileLock> {
        let _span = Span::on(Op::DiskGetLock, path);
        self.if_working(|directory| directory.locks.lock_block(address))?
    }

    fn look_up(&self, item: &Item, wants_lease: bool) -> Lookup {
        let (mut span, address) = (Span::on(Op::DiskGet, &item.path), &item.address);
        // Where a miss is likely the lease comes first, so that one read is enough.
        let mut lease = (wants_lease && !self.may_have(address.key)).then(|| self.try_lease(address));
        let mut found = self.find(address);
        if wants_lease && lease.is_none() && matches!(found, Some(Found::Nothing | Found::Damaged)) {
            // Whoever held it a moment ago may have stored the block.
            if matches!((lease.insert(self.try_lease(address)), &found), (Ok(Some(_)), Some(Found::Nothing))) {
                found = self.find(address);
            }
        }
        match found {
            Some(Found::Sound(block)) => {
                Tier::Disk.count_hit(block.data().len());
                span.describe(|args| args.size = Some(block.data().len() as u64));
                return Lookup::Hit(block);
            }
            Some(Found::Nothing) => Tier::Disk.count_miss(),
            Some(Found::Damaged) if item.path.as_os_str().is_empty() => self.report_damage("the top directory"),
            Some(Found::Damaged) => self.report_damage(item.path.display()),
            None => return Lookup::Miss(None),
        }
        lease.unwrap_or(Ok(None)).map_or(Lookup::Busy, miss)
    }
}

impl Store for Disk {
    fn tier(&self) -> Tier {
        Tier::Disk
    }

    fn get(&self, item: &Item, leasing: Leasing) -> Lookup {
        if leasing != Leasing::Wait {
            return self.look_up(item, leasing == Leasing::Try);
        }
        let lease = self.wait_for_lease(&item.address, &item.path);
        // The miss has been counted.
        let is_stored = self.if_working(|directory| has(directory, &item.address)) == Some(true);
        is_stored.then(|| self.look_up(item, false).block()).flatten().map_or_else(|| miss(lease), Lookup::Hit)
    }

    fn put(&self, item: &Item, block: &Block) -> Result<(), PutError> {
        let (mut span, address) = (Span::on(Op::DiskPut, &item.path), &item.address);
        let write = |directory: &Directory| match address.large_file_size() {
            Some(size) => large::write(directory, &self.space, address, size, block, item.admission),
            None => small::write(directory, &self.space, address, block, item.admission),
        };
        self.has_written.store(true, Relaxed);
        let stored = self.guarded(&self.writes, || match self.directory.load().as_deref().map(write) {
            Some(result) if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) => result,
            _ => write(&*self.repaired_directory()?),
        });
        if matches!(stored, Ok(true)) {
            Tier::Disk.count_written(block.data().len());
            span.describe(|args| args.size = Some(block.data().len() as u64));
            return Ok(());
        }
        Tier::Disk.count_dropped();
        stored?;
        Err(PutError { kind: PutErrorKind::Refused, message: "the disk cache has no room for it".into() })
    }

    fn is_hung(&self) -> bool {
        self.watchdog.is_hung()
    }

    fn read_back(&self, item: &Item) -> Option<Block> {
        if let Found::Sound(block) = self.find(&item.address)? { Some(block) } else { None }
    }

    fn would_keep(&self, item: &Item) -> bool {
        let address = &item.address;
        let bytes = match address.large_file_size() {
            Some(_) => large::most_bytes(address.length()),
            None => small::bytes(address.file_size.map_or(0, |_| address.length())),
        };
        if self.watchdog.is_hung() {
            return false;
        }
        if self.writes.is_tripped() || self.is_incomplete.load(Relaxed) {
            // Only a put can find that the disk works again, or bring back a deleted directory. One now and then will do.
            return !self.has_written.load(Relaxed);
        }
        self.space.would_admit(address.key, bytes, item.admission) || self.space.index.is_damaged(address)
    }
}
