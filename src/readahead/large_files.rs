//! Follows the reads of each file of several blocks, and has the producer that fits them fetch more of it.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;

use super::ReadAheadMode;
use super::models::{self, ModelReads, Models};
use super::requester::Requester;
use super::sampling::Sampling;
use super::streams::{Stream, Streams};
use crate::cache::store::Admission;
use crate::cache::{BLOCK_SIZE, Key};
use crate::clock;
use crate::fetch::budget::Budget;
use crate::fetch::tuning::{BULK_READ, FEW_BLOCKS, FILE_STARTS, STREAM_DEPTH_ON_DISK};
use crate::fetch::{CachedFile, Feedback, Producer, Reach};
use crate::sharded::Sharded;
use crate::source::User;

const MAX_FILES_PER_SHARD: NonZeroUsize = NonZeroUsize::new(32).unwrap();
/// The streams that read in one such period share the staging memory.
const PERIOD_NS: u64 = 250_000_000;

pub struct LargeFiles {
    mode: ReadAheadMode,
    requester: Arc<Requester>,
    files: Sharded<LruCache<Key, FileReads>>,
    file_starts: Budget,
    active_streams: Mutex<ActiveStreams>,
    models: Arc<Models>,
}

/// What a read has shown, once it is answered.
pub struct Learned {
    pub feedback: Feedback,
    pub is_from_source: bool,
    pub begins_model: bool,
}

struct FileReads {
    /// Nothing is fetched from beyond the disk for a job whose own reads never go there.
    reach: Reach,
    pass: Pass,
    sampling: Sampling,
    model: ModelReads,
}

/// One way through the file, which the disk's eviction counts as one use.
#[derive(Default)]
struct Pass {
    /// In wall-clock nanoseconds.
    began: u64,
    bytes_read: u64,
    has_read_start: bool,
    /// How many of its first blocks have been asked for at once.
    first_blocks: u64,
    streams: Streams,
}

/// How many streams have read ahead in this period and the one before.
#[derive(Default)]
struct ActiveStreams {
    period: u64,
    now: u64,
    before: u64,
}

impl LargeFiles {
    pub fn new(mode: ReadAheadMode, requester: Arc<Requester>) -> Self {
        Self {
            mode,
            files: Sharded::new(|| LruCache::sparse(MAX_FILES_PER_SHARD)),
            file_starts: Budget::new(FILE_STARTS),
            active_streams: Mutex::default(),
            models: Models::new(requester.clone(), mode == ReadAheadMode::Auto),
            requester,
        }
    }

    /// Queues the blocks ahead of a sequential reader. Returns what the read's bytes may displace on the disk.
    pub fn before_read(&self, file: &Arc<CachedFile>, read: &Range<u64>) -> Admission {
        let now = clock::wall_ns();
        // Held until the blocks are queued, or the stream's next read would fetch a part of one for itself.
        let mut files = self.files.lock(&file.key);
        let reads = files.get_or_insert_mut(file.key, || FileReads::new(file));
        reads.pass.note_read(file, read, now);
        reads.model.note_read(file, read);
        self.file_starts.note_read(read.end - read.start);

        let Pass { began, first_blocks, streams, .. } = &mut reads.pass;
        let stream = streams.note_read(read);
        let admission = Admission::Policy { pass: *began };
        let tiers = &self.requester.fetcher.tiers;
        let first_block = file.address(read.start / BLOCK_SIZE);
        let mut blocks = 0..0;
        let mut reach = reads.reach;
        if let Some(start) = self.pay_for_start(file, read, *first_blocks) {
            blocks = start;
            *first_blocks = blocks.end;
            stream.skip_to(blocks.end);
            if !tiers.may_be_on_disk(file) {
                reach = Reach::Source;
            }
        } else if stream.is_sequential() {
            let depth = self.depth(stream, reach, file.size - read.end, now);
            blocks = stream.advance(read, depth, file.blocks());
        } else if reads.model.is_being_fetched() && tiers.would_keep(file, first_block, admission) {
            // Its pieces alone would come a second time with their block.
            blocks = file.blocks_of(read);
        } else {
            reads.sampling.note_read(file, read.end - read.start, &self.requester);
        }

        // The reader gets a block from the disk sooner by itself than through the queue.
        let has_no_use = |index: &u64| reach == Reach::Disk && file.blocks_of(read).contains(index);
        for index in blocks.filter(|index| !has_no_use(index)) {
            let place = self.requester.place(Producer::Stream);
            drop(self.requester.want(file, file.address(index), place, admission, reach));
        }
        admission
    }

    pub fn after_read(&self, file: &Arc<CachedFile>, user: &User, learned: Learned) {
        let Learned { feedback, is_from_source, begins_model } = learned;
        // A profile has the job's ranges already, so what it brings calls for nothing more.
        let was_ahead = feedback.ahead.is_some_and(|ahead| ahead.producer != Producer::Profile);
        let went_past_disk = feedback.missed > 0 || was_ahead;
        if !went_past_disk && !begins_model {
            return;
        }
        let mut files = self.files.lock(&file.key);
        let Some(reads) = files.get_mut(&file.key) else { return };
        if begins_model {
            reads.model.recognise();
        }
        if !went_past_disk {
            return;
        }
        if reads.reach == Reach::Disk {
            reads.reach = Reach::Source;
            reads.pass.streams.ask_again();
        }
        if self.mode == ReadAheadMode::Off {
            return;
        }
        if reads.model.is_model() {
            self.models.note_read(file, user, &mut reads.model, Admission::Policy { pass: reads.pass.began });
        } else if is_from_source {
            // A job whose pieces are on the remote is no reason to take the rest from the source.
            reads.sampling.note_miss(feedback.missed);
        }
    }

    /// The blocks to ask for at once, past the first `asked`, if the read looks like the start of reading it all.
    fn pay_for_start(&self, file: &CachedFile, read: &Range<u64>, asked: u64) -> Option<Range<u64>> {
        // The kernel may send the first two reads of a file in either order.
        let is_bulk = read.start < BLOCK_SIZE / 2 && read.end - read.start >= BULK_READ;
        let is_short = file.size <= FEW_BLOCKS;
        let end = if is_bulk && is_short && self.mode != ReadAheadMode::Off {
            // Several readers may be starting a file each.
            file.blocks().min(self.requester.staging_room() / 8 / BLOCK_SIZE)
        } else {
            u64::from(is_bulk || (is_short && read.start == 0))
        };
        if end <= asked || models::has_model_name(&file.path) {
            return None;
        }
        let bytes = file.size.min(end * BLOCK_SIZE) - asked * BLOCK_SIZE;
        self.file_starts.try_spend(bytes).then_some(asked..end)
    }

    /// How far ahead of its reader a stream may be.
    fn depth(&self, stream: &mut Stream, reach: Reach, bytes_left: u64, now: u64) -> u64 {
        if self.mode == ReadAheadMode::Off {
            return 0;
        }
        let period = now / PERIOD_NS;
        let share = match stream.depth {
            // A stream that is nearly over needs no more than it has.
            Some((share, of_period)) if of_period == period || bytes_left <= FEW_BLOCKS => share,
            None if bytes_left <= FEW_BLOCKS => self.requester.staging_room() / 4,
            _ => self.requester.staging_room() / self.active_streams.lock().add_one(period),
        };
        stream.depth = Some((share, period));
        if reach == Reach::Disk { share.min(STREAM_DEPTH_ON_DISK) } else { share }
    }
}

impl FileReads {
    fn new(file: &CachedFile) -> Self {
        Self { reach: Reach::Disk, pass: Pass::default(), sampling: Sampling::new(file), model: ModelReads::new(file) }
    }
}

impl Pass {
    fn note_read(&mut self, file: &CachedFile, read: &Range<u64>, now: u64) {
        let starts_over = read.start == 0 && self.has_read_start;
        if self.began == 0 || self.bytes_read >= file.size || starts_over {
            *self = Self { began: now, ..Self::default() };
        }
        self.bytes_read += read.end - read.start;
        self.has_read_start |= read.start == 0;
    }
}

impl ActiveStreams {
    /// Returns how many there seem to be.
    fn add_one(&mut self, period: u64) -> u64 {
        if period != self.period {
            let before = if period == self.period + 1 { self.now } else { 0 };
            *self = Self { period, now: 0, before };
        }
        self.now += 1;
        self.now.max(self.before)
    }
}
