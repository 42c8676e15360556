//! The memory of the table: pages of equal cells, each page in the hands of one shard.
//!
//! Page 0 holds the magic. Any other begins with the size of its cells, 0 if it is free. A cell is three
//! words and a value: a head of kind, length and generation (0 if free), then the key and the count.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::*};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rustix::fs::FallocateFlags;

use super::Kind;
use super::shard_of;

const MAGIC: [u8; 8] = *b"warmtab\x01";
const PAGE: usize = 8 << 10;
const PAGES_PER_SEGMENT: usize = 512;
const SEGMENT: usize = PAGE * PAGES_PER_SEGMENT;
/// 64 GiB, which is as far as a [`Cell`] reaches.
const MAX_SEGMENTS: usize = 16_384;
/// Cells start at multiples of this, after one that is the page's header.
const UNIT: usize = 16;
const CELL_HEADER: usize = 24;
pub const MAX_VALUE: usize = 2040 / UNIT * UNIT - CELL_HEADER;

/// An offset in units.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell(u32);

impl Cell {
    fn offset(self) -> usize {
        self.0 as usize * UNIT
    }
}

pub struct Pages {
    memfd: File,
    segments: Box<[OnceLock<MmapRaw>]>,
    /// The free pages, and how many segments there are.
    free: Mutex<(Vec<usize>, usize)>,
}

pub fn check_version(memfd: &OwnedFd) -> io::Result<()> {
    let mut magic = [0; 8];
    rustix::io::pread(memfd, &mut magic, 0)?;
    if magic == MAGIC || magic == [0; 8] {
        return Ok(());
    }
    Err(io::Error::other(format!("the mount's table has layout {}, which this release cannot read", magic[7])))
}

impl Pages {
    pub fn open(memfd: OwnedFd) -> io::Result<Self> {
        check_version(&memfd)?;
        let segments = (0..MAX_SEGMENTS).map(|_| OnceLock::new()).collect();
        let pages = Self { memfd: memfd.into(), segments, free: Mutex::default() };
        let count = (pages.memfd.metadata()?.len() as usize / SEGMENT).max(1);
        (0..count).try_for_each(|segment| pages.map(segment))?;
        pages.free.lock().1 = count;
        pages.word(0).store(u64::from_le_bytes(MAGIC), Relaxed);
        Ok(pages)
    }

    fn map(&self, segment: usize) -> io::Result<()> {
        let place = self.segments.get(segment).ok_or(io::ErrorKind::OutOfMemory)?;
        let end = ((segment + 1) * SEGMENT) as u64;
        // `ulimit -f` holds for a memfd too. Past it the mount works on, but those records die with the process.
        let is_shared = self.memfd.metadata()?.len() >= end
            || (rustix::process::getrlimit(rustix::process::Resource::Fsize).current.is_none_or(|most| most >= end)
                && self.memfd.set_len(end).is_ok());
        let mut options = MmapOptions::new();
        options.len(SEGMENT);
        let mapping = if is_shared {
            options.offset((segment * SEGMENT) as u64).map_raw(&self.memfd)?
        } else {
            log::warn!("the table of open files has outgrown `ulimit -f`; some would not survive a crash");
            options.map_anon()?.into()
        };
        place.get_or_init(|| mapping);
        Ok(())
    }

    /// Calls `each` with the shard of every page that is in use, and frees the rest.
    pub fn recover(&self, mut each: impl FnMut(usize, usize)) {
        let count = self.free.lock().1 * PAGES_PER_SEGMENT;
        let mut next_data = 0;
        let mut free = Vec::new();
        for page in 1..count {
            // Reading a hole would fill it.
            if next_data < page {
                let data = rustix::fs::seek(&self.memfd, rustix::fs::SeekFrom::Data((page * PAGE) as u64));
                next_data = data.map_or(count, |offset| offset as usize / PAGE);
            }
            let first = (next_data == page).then(|| self.cells(page).find(|cell| self.is_used(*cell))).flatten();
            match first {
                Some(cell) => each(shard_of(self.name(cell)), page),
                None => free.push(page),
            }
        }
        self.free.lock().0.extend(free.iter().rev());
    }

    fn address(&self, offset: usize) -> *mut u8 {
        let segment = self.segments[offset / SEGMENT].get().expect("a page is mapped before it is handed out");
        segment.as_mut_ptr().wrapping_add(offset % SEGMENT)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: it is aligned, mapped for as long as `self`, and only used atomically while its page is in use.
        unsafe { AtomicU64::from_ptr(self.address(offset).cast()) }
    }

    /// 0 unless it is a size that we could have written.
    fn cell_size(&self, page: usize) -> usize {
        let size = self.word(page * PAGE).load(Relaxed) as usize;
        if size.is_multiple_of(UNIT) && (2 * UNIT..=CELL_HEADER + MAX_VALUE).contains(&size) { size } else { 0 }
    }

    fn cells(&self, page: usize) -> impl DoubleEndedIterator<Item = Cell> + use<> {
        let size = self.cell_size(page);
        let count = (PAGE - UNIT).checked_div(size).unwrap_or(0);
        (0..count).map(move |index| Cell(((page * PAGE + UNIT + index * size) / UNIT) as u32))
    }

    fn take_page(&self, cell_size: usize) -> io::Result<usize> {
        let (free, segments) = &mut *self.free.lock();
        if free.is_empty() {
            self.map(*segments)?;
            *segments += 1;
            free.extend(((*segments - 1) * PAGES_PER_SEGMENT..*segments * PAGES_PER_SEGMENT).rev());
        }
        let page = free.pop().ok_or(io::ErrorKind::OutOfMemory)?;
        // Freed first, so that a kill cannot leave old bytes under a new cell size.
        self.word(page * PAGE).store(0, SeqCst);
        // SAFETY: the page is mapped, and nobody else has it.
        unsafe { self.address(page * PAGE).write_bytes(0, PAGE) };
        self.word(page * PAGE).store(cell_size as u64, Release);
        Ok(page)
    }

    fn give_back(&self, page: usize) {
        self.word(page * PAGE).store(0, SeqCst);
        // Not `MADV_REMOVE`, which rounds up to the machine's own pages and so would erase our neighbours. If this
        // fails, the page only keeps its memory.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(&self.memfd, punch, (page * PAGE) as u64, PAGE as u64);
        self.free.lock().0.push(page);
    }

    fn head(&self, cell: Cell) -> u64 {
        self.word(cell.offset()).load(Acquire)
    }

    fn is_used(&self, cell: Cell) -> bool {
        self.head(cell) as u8 != 0
    }

    pub fn name(&self, cell: Cell) -> (Kind, u64) {
        (Kind(self.head(cell) as u8), self.word(cell.offset() + 8).load(Relaxed))
    }

    pub fn is_later(&self, cell: Cell, other: Cell) -> bool {
        ((self.head(cell) >> 32) as i32).wrapping_sub((self.head(other) >> 32) as i32) > 0
    }

    pub fn count(&self, cell: Cell) -> u64 {
        self.word(cell.offset() + 16).load(Relaxed)
    }

    pub fn set_count(&self, cell: Cell, count: u64) {
        self.word(cell.offset() + 16).store(count, Relaxed);
    }

    /// Valid while the cell's shard stays locked.
    pub fn value(&self, cell: Cell) -> &[u8] {
        let room = self.cell_size(cell.offset() / PAGE).saturating_sub(CELL_HEADER);
        let length = usize::from((self.head(cell) >> 16) as u16).min(room);
        // SAFETY: the bytes are within the cell, and are written only before it is published.
        unsafe { std::slice::from_raw_parts(self.address(cell.offset() + CELL_HEADER), length) }
    }

    /// Fills a cell that was allocated for a value of this length.
    pub fn publish(&self, cell: Cell, (kind, key): (Kind, u64), value: &[u8], replaces: Option<Cell>) {
        let generation = replaces.map_or(0, |old| (self.head(old) >> 32) + 1);
        self.word(cell.offset() + 8).store(key, Relaxed);
        self.set_count(cell, replaces.map_or(0, |old| self.count(old)));
        // SAFETY: the cell is the caller's alone, and large enough.
        unsafe { self.address(cell.offset() + CELL_HEADER).copy_from_nonoverlapping(value.as_ptr(), value.len()) };
        self.word(cell.offset()).store(generation << 32 | (value.len() as u64) << 16 | u64::from(kind.0), Release);
    }
}

/// The free cells of one shard: by cell size, then by page.
#[derive(Default)]
pub struct Arena(HashMap<usize, BTreeMap<usize, Vec<Cell>>>);

impl Arena {
    /// Takes over a page, and returns its records. One of another shard can only be damage, and is dropped.
    pub fn adopt(&mut self, pages: &Pages, shard: usize, page: usize) -> Vec<Cell> {
        let is_record = |cell: &Cell| pages.is_used(*cell) && shard_of(pages.name(*cell)) == shard;
        let (records, free): (Vec<_>, Vec<_>) = pages.cells(page).partition(is_record);
        for cell in &free {
            pages.word(cell.offset()).store(0, Release);
        }
        if !free.is_empty() {
            self.0.entry(pages.cell_size(page)).or_default().insert(page, free);
        }
        records
    }

    pub fn allocate(&mut self, pages: &Pages, length: usize) -> io::Result<Cell> {
        let needed = (CELL_HEADER + length).next_multiple_of(UNIT);
        // Few sizes, since each shard keeps a partly filled page of each.
        let size = if needed <= 256 { needed } else { needed.next_power_of_two().min(CELL_HEADER + MAX_VALUE) };
        let with_room = self.0.entry(size).or_default();
        loop {
            if let Some(mut page) = with_room.first_entry() {
                let cell = page.get_mut().pop();
                if page.get().is_empty() {
                    page.remove();
                }
                return cell.ok_or(io::ErrorKind::OutOfMemory.into());
            }
            let page = pages.take_page(size)?;
            with_room.insert(page, pages.cells(page).rev().collect());
        }
    }

    pub fn free(&mut self, pages: &Pages, cell: Cell) {
        pages.word(cell.offset()).store(0, Release);
        let page = cell.offset() / PAGE;
        let size = pages.cell_size(page);
        let with_room = self.0.entry(size).or_default();
        let free = with_room.entry(page).or_default();
        free.push(cell);
        // The last one stays, or a record that comes and goes would cost a page each time.
        if free.len() == (PAGE - UNIT) / size && with_room.len() > 1 {
            with_room.remove(&page);
            pages.give_back(page);
        }
    }
}
