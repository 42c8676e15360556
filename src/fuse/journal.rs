//! The requests that have been read and not yet answered, in memory that outlives the process.
//!
//! From it a successor learns which changes had begun, which requests were there at every death, and, where the
//! kernel cannot resend, what to answer. The first line of words is a header, and each other line one request.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::words::Words;

const LINE: usize = 8;
const MAX_LINES: u64 = 16_384;
/// Requests look here first, so that the processor's cache holds all that a calm mount uses.
const FIRST_CHOICES: usize = 512;
/// The kernel sets this in the id of a request that it sends again.
const RESENT: u64 = 1 << 63;
/// An entry that so many workers have not been sent again was answered just before its worker died.
const MAX_AGE: u32 = 64;
/// After this many deaths a request runs alone, so that others are not blamed with it.
const DEATHS_TO_ISOLATE: u8 = 2;
/// One death fewer than ends the mount.
const DEATHS_TO_REFUSE: u8 = 4;
/// The verdict may be wrong, or the shortage may pass, and a file must not stay unreadable for good.
const REFUSAL_TIME: Duration = Duration::from_secs(5);
const LONGEST_TURN: Duration = Duration::from_millis(200);

/// What it would mean to do a request again. The numbers are part of the layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Repeatable = 0,
    /// A change that may have reached the source.
    Change = 1,
    Flush = 2,
    Release = 3,
    /// May last as long as its holder likes.
    LockWait = 4,
}

/// Enough of a request to know its like, and to close a file on its behalf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub op: u8,
    pub node: u64,
    /// A handle, or the hash of a name.
    pub detail: u64,
    pub lock_owner: u64,
}

pub struct Running {
    pub id: u64,
    pub op: u8,
    pub effect: Effect,
}

/// A request that an earlier worker had read.
#[derive(Clone, Copy, Debug)]
pub struct Lost {
    pub effect: Effect,
    pub summary: Summary,
    strikes: u8,
    line: usize,
}

#[derive(Clone, Copy)]
struct State {
    effect: Effect,
    op: u8,
    strikes: u8,
    generation: u32,
}

impl State {
    fn pack(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.strikes) << 16 | u64::from(self.op) << 8 | self.effect as u64
    }

    fn unpack(word: u64) -> Self {
        use Effect::*;
        let effect = [Repeatable, Change, Flush, Release, LockWait].get(usize::from(word as u8)).map_or(Change, |e| *e);
        Self { effect, op: (word >> 8) as u8, strikes: (word >> 16) as u8, generation: (word >> 32) as u32 }
    }
}

pub struct Journal {
    words: Words,
    /// Counts the workers of this mount.
    generation: u32,
    lost: Mutex<HashMap<u64, Lost>>,
    poisonous: Vec<Summary>,
    opened: Instant,
    suspects_running: Mutex<usize>,
    suspect_ended: Condvar,
}

/// One request's line, which is freed when this is dropped. Drop it after the reply.
pub struct Entry<'a> {
    journal: &'a Journal,
    line: usize,
    state: State,
    /// What it was when an earlier worker died with it.
    pub earlier: Option<Effect>,
}

impl Journal {
    pub fn create() -> io::Result<OwnedFd> {
        Words::create("warmfs-requests", MAX_LINES * LINE as u64)
    }

    /// Takes the journal over. With `blames`, the requests of the last worker may be what killed it.
    pub fn open(memfd: BorrowedFd, blames: bool) -> io::Result<Self> {
        let words = Words::map(&File::from(memfd.try_clone_to_owned()?))?;
        // Never 0, which marks a free line.
        let generation = (words[0].fetch_add(1, SeqCst) % u64::from(u32::MAX)) as u32 + 1;
        let mut lost = HashMap::new();
        let mut poisonous = Vec::new();
        for (line, entry) in words.chunks_exact(LINE).enumerate().skip(1) {
            let id = entry[0].load(Acquire);
            let mut state = State::unpack(entry[1].load(Acquire));
            if id == 0 {
                continue;
            }
            let age = generation.wrapping_sub(state.generation);
            if state.generation == 0 || age > MAX_AGE {
                free(entry);
                continue;
            }
            let [node, detail, lock_owner] = [2, 3, 4].map(|word| entry[word].load(Relaxed));
            let summary = Summary { op: state.op, node, detail, lock_owner };
            if age == 1 {
                state.strikes =
                    if blames && state.effect != Effect::LockWait { state.strikes.saturating_add(1) } else { 0 };
                entry[1].store(state.pack(), Release);
                if state.strikes >= DEATHS_TO_REFUSE {
                    poisonous.push(summary);
                }
            }
            lost.insert(id, Lost { effect: state.effect, summary, strikes: state.strikes, line });
        }
        Ok(Self {
            words,
            generation,
            lost: Mutex::new(lost),
            poisonous,
            opened: Instant::now(),
            suspects_running: Mutex::new(0),
            suspect_ended: Condvar::new(),
        })
    }

    fn line(&self, line: usize) -> &[AtomicU64] {
        &self.words[line * LINE..][..LINE]
    }

    /// `None` if the journal is full.
    pub fn enter(&self, id: u64, summary: Summary, effect: Effect) -> Option<Entry<'_>> {
        let earlier = (id & RESENT != 0).then(|| self.lost.lock().remove(&(id & !RESENT))).flatten();
        let line = earlier.map(|lost| lost.line).or_else(|| self.claim(id & !RESENT))?;
        let strikes = earlier.map_or(0, |lost| lost.strikes);
        if strikes >= DEATHS_TO_ISOLATE {
            let mut running = self.suspects_running.lock();
            self.suspect_ended.wait_while_for(&mut running, |running| *running > 0, LONGEST_TURN);
            *running += 1;
        }
        // A change that has begun stays one, however often it is sent.
        let earlier = earlier.map(|lost| lost.effect);
        let effect = earlier.filter(|earlier| *earlier == Effect::Change).unwrap_or(effect);
        let words = self.line(line);
        let state = State { effect, op: summary.op, strikes, generation: self.generation };
        for (word, value) in words[2..].iter().zip([summary.node, summary.detail, summary.lock_owner]) {
            word.store(value, Relaxed);
        }
        words[1].store(state.pack(), SeqCst);
        Some(Entry { journal: self, line, state, earlier })
    }

    fn claim(&self, id: u64) -> Option<usize> {
        let lines = self.words.len() / LINE;
        let first = (id / 2) as usize % FIRST_CHOICES;
        // An odd stride reaches each of a power of two.
        let mut candidates = (0..lines).map(|step| (first + step * (FIRST_CHOICES + 1)) & (lines - 1));
        candidates.find(|line| *line != 0 && self.line(*line)[0].compare_exchange(0, id, Acquire, Relaxed).is_ok())
    }

    /// Whether a request like this one was running at each of the last deaths.
    pub fn is_poisonous(&self, summary: &Summary) -> bool {
        self.poisonous.contains(summary) && self.opened.elapsed() < REFUSAL_TIME
    }

    /// This worker's requests.
    pub fn running(&self) -> impl Iterator<Item = Running> {
        self.words.chunks_exact(LINE).skip(1).filter_map(|entry| {
            let State { effect, op, generation, .. } = State::unpack(entry[1].load(SeqCst));
            (generation == self.generation).then(|| Running { id: entry[0].load(Acquire), op, effect })
        })
    }

    /// For a kernel that cannot resend: hands each lost request to `answer`, and forgets it.
    pub fn take_lost(&self, mut answer: impl FnMut(u64, &Lost)) {
        for (id, lost) in self.lost.lock().drain() {
            answer(id, &lost);
            free(self.line(lost.line));
        }
    }

    pub fn note_id(&self, id: u64) {
        self.words[1].fetch_max(id, Relaxed);
    }

    /// The highest that any worker has noted.
    pub fn highest_id(&self) -> u64 {
        self.words[1].load(Relaxed)
    }
}

fn free(entry: &[AtomicU64]) {
    entry[1].store(0, Release);
    entry[0].store(0, Release);
}

impl Entry<'_> {
    pub fn set_effect(&self, effect: Effect) {
        self.journal.line(self.line)[1].store(State { effect, ..self.state }.pack(), SeqCst);
    }

    pub fn effect(&self) -> Effect {
        State::unpack(self.journal.line(self.line)[1].load(Relaxed)).effect
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        free(self.journal.line(self.line));
        if self.state.strikes >= DEATHS_TO_ISOLATE {
            *self.journal.suspects_running.lock() -= 1;
            self.journal.suspect_ended.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::forget;
    use std::os::fd::AsFd;

    use super::*;

    fn about(node: u64) -> Summary {
        Summary { op: 1, node, detail: 0, lock_owner: 0 }
    }

    #[test]
    fn change_that_began_is_known_through_several_deaths_and_one_that_did_not_is_not() {
        let memfd = Journal::create().unwrap();
        let successor = || Journal::open(memfd.as_fd(), false).unwrap();
        let first = successor();
        let [begun, queued] = [2, 4].map(|id| first.enter(id, about(id), Effect::Repeatable).unwrap());
        begun.set_effect(Effect::Change);
        forget((begun, queued));
        drop(successor());
        forget(successor().enter(2 | RESENT, about(2), Effect::Repeatable));
        let last = successor();
        let earlier = |id| last.enter(id | RESENT, about(id), Effect::Repeatable).unwrap().earlier;
        assert_eq!([2, 4, 6].map(earlier), [Some(Effect::Change), Some(Effect::Repeatable), None]);
    }

    #[test]
    fn only_a_request_that_ran_at_four_suspicious_deaths_in_a_row_is_poisonous() {
        let memfd = Journal::create().unwrap();
        let deaths = [true, true, true, true, false, true, true, true, true];
        for (index, blames) in deaths.into_iter().enumerate() {
            let journal = Journal::open(memfd.as_fd(), blames).unwrap();
            assert_eq!(journal.is_poisonous(&about(2)), index == deaths.len() - 1, "at start {index}");
            assert!(!journal.is_poisonous(&about(4)));
            forget(journal.enter(4 | RESENT, about(4), Effect::LockWait));
            forget(journal.enter(2 | RESENT, about(2), Effect::Repeatable));
        }
    }

    #[test]
    fn every_line_can_be_used_and_is_given_back() {
        let journal = Journal::open(Journal::create().unwrap().as_fd(), false).unwrap();
        let enter = |index: u64| journal.enter(2 * index + 2, about(index), Effect::Repeatable);
        let entries: Vec<_> = (0..).map_while(enter).collect();
        assert_eq!((entries.len() as u64, journal.running().count() as u64), (MAX_LINES - 1, MAX_LINES - 1));
        drop(entries);
        assert_eq!(journal.running().count(), 0);
    }

    #[test]
    fn inherited_generation_at_its_limit_starts_over() {
        let memfd = Journal::create().unwrap();
        let successor = || Journal::open(memfd.as_fd(), false).unwrap();
        successor().words[0].store(u64::from(u32::MAX) - 1, Relaxed);
        forget(successor().enter(2, about(2), Effect::Change));
        let next = successor();
        assert_eq!(next.running().count(), 0);
        assert_eq!(next.enter(2 | RESENT, about(2), Effect::Repeatable).unwrap().earlier, Some(Effect::Change));
    }
}
