//! One list of hints, and how far its job has read in it. Pure: the caller brings the time.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use rustc_hash::FxBuildHasher;

use super::Hint;
use crate::fetch::budget::Budget;
use crate::fetch::tuning::{HINT_LEAD, HINT_REORDERING, HINTS, LEAST_COST, LEAST_HINTS_AHEAD, OPENS_WITHOUT_READ};

/// What a list may take of the daemon's memory: some 8,000 hints.
const MAX_FOOTPRINT: usize = 2 << 20;
const ENTRY_FOOTPRINT: usize = 200;

/// A hash of the path, and the offset. Two paths with one hash only misjudge the job's progress.
type Start = (u64, u64);

fn hash(path: &Path) -> u64 {
    FxBuildHasher.hash_one(path.as_os_str())
}

struct Entry {
    hint: Hint,
    start: Start,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Waiting,
    Fetching { cost: u64 },
    Ready { cost: u64 },
}

impl Stage {
    fn cost(self) -> u64 {
        match self {
            Self::Waiting => 0,
            Self::Fetching { cost } | Self::Ready { cost } => cost,
        }
    }
}

/// How a job came to a file.
#[derive(Clone, Copy)]
pub enum Access<'a> {
    Open,
    Read(&'a Range<u64>),
}

pub enum Begin {
    Go,
    /// The job has to read more first.
    Wait,
    /// The job has read it or gone past it.
    Skip,
}

pub struct Order {
    /// By position in the list. An entry leaves when the job comes to it or has gone past it.
    entries: BTreeMap<u64, Entry>,
    positions: BTreeMap<Start, u64>,
    next_position: u64,
    next_to_look_up: u64,
    footprint: usize,
    ready: usize,
    /// The cost of the entries that are on their way or ready, and how many of them have one.
    unread: u64,
    ahead: usize,
    /// When the job came to each entry, over the [`HINT_LEAD`] before the latest.
    recent_reads: VecDeque<Instant>,
    budget: Budget,
    /// What an entry that has not been looked up is taken to cost.
    latest_cost: u64,
    progress: Progress,
    opens_without_read: u32,
}

/// Where the job has read, over periods of [`HINT_REORDERING`].
struct Progress {
    period_began: Instant,
    /// Where the job had come by the start of this period.
    before: u64,
    /// The furthest entry read in this period of those that had been started, and the nearest of the others.
    furthest_started: Option<u64>,
    nearest_waiting: Option<u64>,
}

impl Order {
    pub fn new(now: Instant) -> Self {
        Self {
            entries: BTreeMap::new(),
            positions: BTreeMap::new(),
            next_position: 0,
            next_to_look_up: 0,
            footprint: 0,
            ready: 0,
            unread: 0,
            ahead: 0,
            recent_reads: VecDeque::new(),
            budget: Budget::new(HINTS),
            latest_cost: 0,
            progress: Progress { period_began: now, before: 0, furthest_started: None, nearest_waiting: None },
            opens_without_read: 0,
        }
    }

    /// How many hints are not fetched yet, and how many are fetched but not read.
    pub fn counts(&self) -> (usize, usize) {
        (self.entries.len() - self.ready, self.ready)
    }

    /// Whether the job's files are worth fetching, and not only looking up.
    pub fn sees_reads(&self) -> bool {
        self.opens_without_read < OPENS_WITHOUT_READ
    }

    /// False if the list is full.
    pub fn add(&mut self, hint: &Hint) -> bool {
        let start = (hash(&hint.path), hint.bytes.start);
        // The kernel will have it from the first time.
        if self.positions.contains_key(&start) {
            return true;
        }
        while self.footprint + footprint(hint) > MAX_FOOTPRINT {
            // A file that was here already holds nothing back, and its read may never reach us.
            let Some((&oldest, Entry { stage: Stage::Ready { cost: 0 }, .. })) = self.entries.first_key_value() else {
                return false;
            };
            self.remove(oldest);
        }
        self.footprint += footprint(hint);
        self.positions.insert(start, self.next_position);
        self.entries.insert(self.next_position, Entry { hint: hint.clone(), start, stage: Stage::Waiting });
        self.next_position += 1;
        true
    }

    pub fn next_to_look_up(&mut self) -> Option<(u64, Hint)> {
        let (position, entry) = self.entries.range(self.next_to_look_up..).next()?;
        self.next_to_look_up = position + 1;
        Some((*position, entry.hint.clone()))
    }

    /// Reads come under the path that a hint's links lead to.
    pub fn found_at(&mut self, position: u64, path: &Path) {
        let Some(entry) = self.entries.get_mut(&position) else { return };
        let start = (hash(path), entry.start.1);
        if start == entry.start {
            return;
        }
        if self.positions.contains_key(&start) {
            self.remove(position);
            return;
        }
        self.positions.remove(&std::mem::replace(&mut entry.start, start));
        self.positions.insert(start, position);
    }

    /// Pays for an entry, if the budget, the job's pace and `room` bytes of memory allow.
    pub fn begin(&mut self, position: u64, cost: u64, room: u64) -> Begin {
        let Some(entry) = self.entries.get_mut(&position) else { return Begin::Skip };
        self.latest_cost = cost;
        let fits = self.unread == 0 || self.unread + cost <= room;
        // The job's pace is known once it has begun.
        let is_due = self.recent_reads.is_empty() || self.ahead < LEAST_HINTS_AHEAD + self.recent_reads.len();
        if cost > 0 && !(fits && is_due && self.budget.has(1)) {
            return Begin::Wait;
        }
        self.budget.spend(cost);
        self.unread += cost;
        self.ahead += usize::from(cost > 0);
        entry.stage = Stage::Fetching { cost };
        Begin::Go
    }

    pub fn finish(&mut self, position: u64) {
        if let Some(entry) = self.entries.get_mut(&position) {
            entry.stage = Stage::Ready { cost: entry.stage.cost() };
            self.ready += 1;
        }
    }

    /// If the job has come to an entry, whether that was ready.
    pub fn note_access(&mut self, path: &Path, access: Access, now: Instant) -> Option<bool> {
        if matches!(access, Access::Read(_)) {
            self.opens_without_read = 0;
        }
        let position = self.position_of(hash(path), access)?;
        if matches!(access, Access::Open) {
            self.opens_without_read = self.opens_without_read.saturating_add(1);
        }
        let stage = self.remove(position)?;
        self.note_progress(position, stage, now);
        self.recent_reads.push_back(now);
        while self.recent_reads.pop_front_if(|read| now.duration_since(*read) > HINT_LEAD).is_some() {}
        let cost = if matches!(stage, Stage::Waiting) { self.latest_cost } else { stage.cost() };
        self.budget.note_read(cost.max(LEAST_COST));
        Some(matches!(stage, Stage::Ready { .. }))
    }

    fn position_of(&self, path: u64, access: Access) -> Option<u64> {
        let is_whole_file =
            |position: &&u64| self.entries.get(position).is_some_and(|entry| entry.hint.is_whole_file());
        let within_read = match access {
            Access::Read(read) if !read.is_empty() => self.positions.range((path, read.start)..(path, read.end)).next(),
            _ => None,
        };
        within_read.map(|(_, position)| position).or(self.positions.get(&(path, 0)).filter(is_whole_file)).copied()
    }

    /// Drops the entries that the job had gone past a whole period ago.
    fn note_progress(&mut self, position: u64, stage: Stage, now: Instant) {
        let progress = &mut self.progress;
        if matches!(stage, Stage::Waiting) {
            progress.nearest_waiting = Some(progress.nearest_waiting.map_or(position, |nearest| nearest.min(position)));
        } else {
            progress.furthest_started = progress.furthest_started.max(Some(position));
        }
        if now.duration_since(progress.period_began) < HINT_REORDERING {
            return;
        }
        // A read far down the list may be another job's. It counts only if nothing that was started is being read.
        let reached = progress.furthest_started.or(progress.nearest_waiting).unwrap_or_default();
        let passed = progress.before;
        *progress = Progress { period_began: now, before: reached, furthest_started: None, nearest_waiting: None };
        while let Some((&oldest, _)) = self.entries.first_key_value().filter(|(oldest, _)| **oldest < passed) {
            self.remove(oldest);
        }
    }

    /// What it has cost is not given back.
    pub fn discard(&mut self, position: u64) {
        self.remove(position);
    }

    fn remove(&mut self, position: u64) -> Option<Stage> {
        let entry = self.entries.remove(&position)?;
        self.positions.remove(&entry.start);
        self.footprint -= footprint(&entry.hint);
        self.unread -= entry.stage.cost();
        self.ahead -= usize::from(entry.stage.cost() > 0);
        self.ready -= usize::from(matches!(entry.stage, Stage::Ready { .. }));
        Some(entry.stage)
    }
}

fn footprint(hint: &Hint) -> usize {
    ENTRY_FOOTPRINT + hint.path.as_os_str().len()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SIZE: u64 = 128 << 10;
    const ROOM: u64 = 200 * SIZE;

    /// A list of 5,000 files, which are fetched in no time.
    struct Rig {
        order: Order,
        now: Instant,
        next: Option<u64>,
        fetched: u64,
    }

    impl Rig {
        fn new() -> Self {
            let now = Instant::now();
            let mut rig = Self { order: Order::new(now), now, next: None, fetched: 0 };
            assert!((0..5000).all(|file| rig.order.add(&Hint::whole_file(Path::new(&file.to_string())))));
            rig.fetch();
            rig
        }

        fn fetch(&mut self) {
            while let Some(position) = self.next.take().or_else(|| Some(self.order.next_to_look_up()?.0)) {
                match self.order.begin(position, SIZE, ROOM) {
                    Begin::Go => {
                        self.order.finish(position);
                        self.fetched += 1;
                    }
                    Begin::Wait => return self.next = Some(position),
                    Begin::Skip => {}
                }
            }
        }

        /// How many of the files were ready, read this many milliseconds apart.
        fn read(&mut self, files: impl IntoIterator<Item = u64>, milliseconds: u64) -> usize {
            let read = |file: &u64| {
                self.now += Duration::from_millis(milliseconds);
                let was_ready =
                    self.order.note_access(Path::new(&file.to_string()), Access::Read(&(0..SIZE)), self.now);
                self.fetch();
                was_ready == Some(true)
            };
            files.into_iter().filter(read).count()
        }
    }

    #[test]
    fn list_that_is_never_read_costs_its_start() {
        assert_eq!(Rig::new().fetched, HINTS.start / SIZE);
    }

    #[test]
    fn quick_job_gets_all_the_room_and_a_slow_one_a_short_lead() {
        let mut rig = Rig::new();
        assert_eq!((rig.read(0..1000, 1), rig.order.unread), (1000, ROOM));
        assert_eq!(rig.read(1000..2000, 200), 1000);
        assert!(rig.order.unread <= 80 * SIZE, "{} files ahead", rig.order.unread / SIZE);
    }

    #[test]
    fn lead_never_passes_what_the_job_reads_in_a_few_seconds() {
        let mut rig = Rig::new();
        for file in 0..1000 {
            rig.read([file], 50);
            assert!(rig.order.ahead <= LEAST_HINTS_AHEAD + 61, "{} ahead of {file}", rig.order.ahead);
        }
    }

    #[test]
    fn workers_that_read_their_batches_side_by_side_find_them_ready() {
        let side_by_side = (0..4096).map(|step| step / 128 * 128 + step % 4 * 32 + step % 128 / 4);
        assert!(Rig::new().read(side_by_side, 2) > 4050);
    }

    #[test]
    fn job_that_begins_far_down_the_list_is_caught_up_with() {
        let mut rig = Rig::new();
        rig.read(2000..3000, 10);
        assert_eq!(rig.read(3000..4000, 10), 1000);
        assert!(rig.fetched < 2200, "{}", rig.fetched);
    }

    #[test]
    fn reads_of_another_job_do_not_move_the_list_on() {
        let mut rig = Rig::new();
        let both = (0..2000).flat_map(|step| [step, 4999 - step]);
        assert_eq!(rig.read(both, 5), 2000);
    }

    #[test]
    fn endless_list_is_refused_once_it_is_full() {
        let mut order = Order::new(Instant::now());
        let taken = (0..).take_while(|file: &u64| order.add(&Hint::whole_file(Path::new(&file.to_string())))).count();
        assert!((8000..MAX_FOOTPRINT / ENTRY_FOOTPRINT).contains(&taken), "{taken}");
    }
}
