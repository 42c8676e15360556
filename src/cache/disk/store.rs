//! The disk as one of the pipeline's tiers.

use std::io::{self, ErrorKind};
use std::path::Path;

use super::directory::Directory;
use super::health::Direction;
use super::locks::{Contended, FileLock};
use super::space::{NoRoom, Written};
use super::{Disk, Found, has, large, small};
use crate::cache::store::{Admission, Item, Lease, Leasing, Lookup, PutError, PutErrorKind};
use crate::cache::{Address, Block};
use crate::stats::{Op, Tier};
use crate::trace::Span;

fn miss(lease: Option<FileLock>) -> Lookup {
    Lookup::Miss(lease.filter(FileLock::is_worth_holding).map(|lease| Box::new(lease) as Lease))
}

/// The most that storing `length` bytes at this address can take.
fn most_bytes(address: &Address, length: usize) -> u64 {
    if address.large_file_size().is_some() { large::most_bytes(length) } else { small::bytes(length) }
}

fn is_guess(item: &Item) -> bool {
    matches!(item.admission, Admission::Displace { before: 0 })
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
        self.health.attempt(Direction::Read, read)?.ok()
    }

    /// Tells other processes that this one is fetching the bytes, unless one of them is.
    fn try_lease(&self, address: &Address) -> Result<Option<FileLock>, Contended> {
        self.if_working(|directory| directory.locks.try_lock_block(address)).transpose()
    }

    /// Waits for the process that is fetching the bytes, but not for one that is stopped or stuck.
    fn wait_for_lease(&self, address: &Address, path: &Path) -> Option<FileLock> {
        let _span = Span::on(Op::DiskGetLock, path);
        self.if_working(|directory| directory.locks.lock_block(address))?
    }

    fn look_up(&self, item: &Item, wants_lease: bool) -> Lookup {
        let mut span = Span::on(Op::DiskGet, &item.path);
        let address = &item.address;
        let mut found = self.find(address);
        let mut lease = Ok(None);
        if wants_lease && matches!(found, Some(Found::Nothing | Found::Damaged)) {
            lease = self.try_lease(address);
            // Whoever held it a moment ago may have stored the bytes.
            if matches!((&lease, &found), (Ok(Some(_)), Some(Found::Nothing))) {
                found = self.find(address);
            }
        }
        match found {
            Some(Found::Sound(block)) => {
                // A guess that finds its bytes there has not used them.
                if !is_guess(item) {
                    self.space.note_hit(address.key, address.file_size.is_some(), item.source.clone());
                }
                Tier::Disk.count_hit(block.data().len());
                span.describe(|args| args.size = Some(block.data().len() as u64));
                return Lookup::Hit(block);
            }
            Some(Found::Nothing) => Tier::Disk.count_miss(),
            Some(Found::Damaged) if item.path.as_os_str().is_empty() => self.report_damage("the top directory"),
            Some(Found::Damaged) => self.report_damage(item.path.display()),
            None => return Lookup::Miss(None),
        }
        lease.map_or(Lookup::Busy, miss)
    }

    /// The inner error is a refusal, which is no fault of the disk.
    fn store(&self, item: &Item, block: &Block) -> io::Result<Result<(), NoRoom>> {
        let address = &item.address;
        let directory = match self.directory.load_full() {
            Some(directory) => directory,
            None => self.repair_directory()?,
        };
        let wanted_bytes = most_bytes(address, block.data().len());
        let reserved_bytes = match self.space.reserve(address.key, wanted_bytes, item.admission) {
            Ok(()) => wanted_bytes,
            Err(NoRoom::Failed(error)) => return Err(error),
            Err(_) if large::needs_repair(&directory, address) => 0,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let write = |directory: &Directory| match address.large_file_size() {
            Some(size) => large::write(directory, &self.space, address, size, block),
            None => small::write(directory, address, block).map(Some),
        };
        let written = match write(&directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.repair_directory().and_then(|new| write(&new)),
            written => written,
        };
        // A write that failed may have left something too.
        let added_bytes = written.as_ref().ok().copied().flatten();
        self.space.note_written(Written {
            key: address.key,
            reserved_bytes,
            added_bytes: added_bytes.unwrap_or(0),
            is_new: false,
            is_wanted: !is_guess(item) || self.touched.contains(address.key, 0),
            source: item.source.clone(),
        });
        Ok(written?.map(drop).ok_or_else(|| NoRoom::Unavailable("its entry cannot be written now".into())))
    }

    fn is_known_to_need_repair(&self, address: &Address) -> bool {
        self.directory.load().as_ref().is_some_and(|directory| directory.repairs.contains(address.key, address.index))
    }

    /// Blocks until the disk has answered. A disk that is damaged or failing answers with a miss.
    pub fn get(&self, item: &Item, leasing: Leasing) -> Lookup {
        if leasing != Leasing::Wait {
            return self.look_up(item, leasing == Leasing::Try);
        }
        let lease = self.wait_for_lease(&item.address, &item.path);
        // The miss has been counted, and a second look must not count it again.
        let is_stored = self.if_working(|directory| has(directory, &item.address)) == Some(true);
        if is_stored && let Lookup::Hit(block) = self.look_up(item, false) {
            return Lookup::Hit(block);
        }
        miss(lease)
    }

    /// Blocks until the block is stored or refused.
    pub fn put(&self, item: &Item, block: &Block) -> Result<(), PutError> {
        let mut span = Span::on(Op::DiskPut, &item.path);
        let length = block.data().len();
        let (kind, message) = match self.health.attempt(Direction::Write, || self.store(item, block)) {
            Some(Ok(Ok(()))) => {
                Tier::Disk.count_written(length);
                span.describe(|args| args.size = Some(length as u64));
                return Ok(());
            }
            Some(Ok(Err(NoRoom::Full(_)))) => {
                if !is_guess(item) {
                    Tier::Disk.count_no_room(item.address, length);
                }
                (PutErrorKind::Refused, "the disk cache has no room for it".into())
            }
            Some(Ok(Err(refusal))) => (PutErrorKind::Transient, format!("the disk cache cannot take it: {refusal}")),
            Some(Err(error)) => {
                self.space.note_write_error(&error);
                (PutErrorKind::Transient, error.to_string())
            }
            None => (PutErrorKind::Bypassed, "the disk cache is bypassed".into()),
        };
        Tier::Disk.count_dropped();
        Err(PutError { kind, message })
    }

    /// Whether a call is known to hang, so that another would only queue behind it.
    pub fn is_hung(&self) -> bool {
        self.health.is_hung()
    }

    /// Gets a block for our own ends, which counts as neither a hit nor a miss.
    pub fn read_back(&self, item: &Item) -> Option<Block> {
        if let Found::Sound(block) = self.find(&item.address)? { Some(block) } else { None }
    }

    /// Whether a put may succeed. No I/O.
    pub fn would_keep(&self, item: &Item) -> bool {
        if self.health.is_paused(Direction::Write) {
            return false;
        }
        let address = &item.address;
        let length = if address.file_size.is_some() { address.length() } else { 0 };
        self.space.may_admit(address.key, most_bytes(address, length), item.admission)
            || self.is_pinned(address.key)
            || self.is_known_to_need_repair(address)
    }
}
