//! Spends what each user's job has earned: takes guesses from its frontier while the throttle has room.

use std::num::NonZeroUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use lru::LruCache;
use parking_lot::Mutex;

use super::credit::Credit;
use super::frontier::{Frontier, Guess, Siblings};
use super::rate::Rate;
use super::throttle::Throttle;
use crate::cache::memory::{Purpose, Reservation};
use crate::cache::store::Admission;
use crate::fetch::scheduler::{Cancel, Lane, Priority, Step, Ticket};
use crate::fetch::{CachedFile, Feedback, Fetcher, Goal, Outcome};
use crate::source::User;
use crate::stats::Tier;

const MAX_JOBS: NonZeroUsize = NonZeroUsize::new(16).unwrap();
/// What an entry on disk may take besides its bytes.
const ENTRY_SLACK: u64 = 8192;

pub struct Earned {
    fetcher: Arc<Fetcher>,
    rate: Arc<Rate>,
    siblings: OnceLock<Box<dyn Siblings>>,
    is_stopped: Cancel,
    state: Mutex<State>,
}

struct State {
    /// Read-ahead acts as the user who earned it, so that it fetches nothing that they may not read.
    jobs: LruCache<User, Job>,
    throttle: Throttle,
    /// The blocks on their way, which have not taken their room yet.
    bytes_in_flight: u64,
}

struct Job {
    credit: Credit,
    frontier: Frontier,
}

/// A place in the throttle's window. Giving it up starts the next guess.
struct Slot {
    earned: Arc<Earned>,
    user: User,
    block: Option<Paid>,
    outcome: Outcome,
}

/// What a block has cost before it is fetched.
struct Paid {
    bytes: u64,
    /// Whether it counts against the rate too.
    is_rated: bool,
    memory: Option<Reservation>,
}

impl Earned {
    pub fn new(fetcher: Arc<Fetcher>, rate: Arc<Rate>) -> Arc<Self> {
        let state = State { jobs: LruCache::new(MAX_JOBS), throttle: Throttle::default(), bytes_in_flight: 0 };
        Arc::new(Self {
            fetcher,
            rate,
            siblings: OnceLock::new(),
            is_stopped: Cancel::default(),
            state: Mutex::new(state),
        })
    }

    pub fn attach(&self, siblings: Box<dyn Siblings>) {
        self.siblings.get_or_init(|| siblings);
    }

    pub fn set_stopped(&self, is_stopped: bool) {
        self.is_stopped.store(is_stopped, Relaxed);
    }

    /// For a read that got bytes which this machine did not have before the job.
    pub fn note_read(
        self: &Arc<Self>,
        user: &User,
        file: &Arc<CachedFile>,
        offset: u64,
        is_sequential: bool,
        feedback: Feedback,
    ) {
        let now = Instant::now();
        let new_job = || Job { credit: Credit::new(now), frontier: Frontier::default() };
        let mut state = self.state.lock();
        if feedback.miss.is_some() || feedback.was_read_ahead {
            state.throttle.note_read(now, feedback.miss);
        }
        let job = state.jobs.get_or_insert_mut(user.clone(), new_job);
        if job.credit.has_ended(feedback.miss.and_then(|miss| now.checked_sub(miss.took)).unwrap_or(now)) {
            *job = new_job();
        }
        if feedback.miss.is_some() {
            job.credit.note_miss(file.key);
            if self.siblings.get().is_some() {
                job.frontier.note_missed_file(file);
            }
            // A sequential reader has its window.
            if !is_sequential {
                job.frontier.note_missed_block(file);
            }
        }
        job.frontier.note_read(file);
        job.credit.earn(now, feedback.new_bytes, offset == 0);
        drop(state);
        self.start_guesses(user);
    }

    fn start_guesses(self: &Arc<Self>, user: &User) {
        while let Some((slot, guess)) = self.next_slot(user) {
            self.fetcher.scheduler.submit(Step::new(Lane::Source, &self.ticket(), move || slot.run(guess)));
        }
    }

    fn ticket(&self) -> Ticket {
        Ticket::cancellable(Priority::ReadAhead, &self.is_stopped)
    }

    fn next_slot(self: &Arc<Self>, user: &User) -> Option<(Slot, Guess)> {
        let mut state = self.state.lock();
        if !state.throttle.begin(Instant::now()) {
            return None;
        }
        let Some((guess, block)) = self.next_guess(&mut state, user) else {
            state.throttle.cancel();
            return None;
        };
        Some((Slot { earned: self.clone(), user: user.clone(), block, outcome: Outcome::default() }, guess))
    }

    fn next_guess(&self, state: &mut State, user: &User) -> Option<(Guess, Option<Paid>)> {
        let (now, mut block) = (Instant::now(), None);
        let has_room =
            |size, bytes| self.fetcher.tiers.free_bytes_for(size) >= state.bytes_in_flight + bytes + ENTRY_SLACK;
        let may_go_on = state.throttle.is_open(now) && !self.is_stopped.load(Relaxed) && has_room(0, 0);
        let Job { credit, frontier } = state.jobs.peek_mut(user).filter(|_| may_go_on)?;
        credit.lapse(now);
        let admit = |file: &CachedFile, bytes, is_sibling: bool| {
            let reserve = || self.fetcher.tiers.memory.reserve(Purpose::SpeculativeFill, bytes as usize, None);
            let memory = has_room(file.size, bytes).then(reserve).flatten();
            let is_paid = memory.is_some() && (!is_sibling || self.rate.take(bytes).is_ok());
            block = is_paid.then_some(Paid { bytes, is_rated: is_sibling, memory });
            block.is_some()
        };
        let guess = frontier.next(credit, admit)?;
        state.bytes_in_flight += block.as_ref().map_or(0, |paid| paid.bytes + ENTRY_SLACK);
        Some((guess, block))
    }
}

impl Slot {
    /// Works through guesses until one is a block to fetch, and returns that fetch.
    fn run(mut self, mut guess: Guess) -> Option<Step> {
        let (earned, user) = (self.earned.clone(), self.user.clone());
        let tiers = &earned.fetcher.tiers;
        loop {
            let mut state = match guess {
                Guess::Block { file, index }
                    if !tiers.has(&file, index) && !earned.fetcher.is_fetching(&file.address(index)) =>
                {
                    let memory = self.block.as_mut()?.memory.take()?;
                    let on_end = move |outcome| self.end_with(outcome);
                    return earned.fetcher.begin(
                        (&file, index),
                        (Goal::Speculate, Admission::FREE_ROOM),
                        (earned.ticket(), memory),
                        on_end,
                    );
                }
                Guess::Block { .. } => earned.state.lock(),
                Guess::Open(path) => {
                    let folder = earned.siblings.get().and_then(|siblings| siblings.open(&user, &path));
                    let mut state = earned.state.lock();
                    state.jobs.peek_mut(&user)?.frontier.opened(path, folder);
                    state
                }
                Guess::Entry(folder, index) => {
                    let is_wanted = |file: &Arc<CachedFile>| {
                        tiers.free_bytes_for(file.size) >= file.size
                            && !earned.fetcher.may_have_whole(file.key, file.size)
                    };
                    let file = folder.file(&user, index).filter(is_wanted);
                    let mut state = earned.state.lock();
                    let job = state.jobs.peek_mut(&user)?;
                    if !file.is_some_and(|file| job.frontier.add_sibling(file)) && folder.is_listed() {
                        job.credit.refund(1, 0);
                    }
                    state
                }
            };
            self.settle(&mut state);
            (guess, self.block) = earned.next_guess(&mut state, &user)?;
        }
    }

    fn end_with(mut self, outcome: Outcome) {
        self.outcome = outcome;
    }

    /// Gives back what was paid for a block that did not have to be fetched after all.
    fn settle(&mut self, state: &mut State) {
        let Some(Paid { bytes, is_rated, .. }) = self.block.take() else { return };
        state.bytes_in_flight -= bytes + ENTRY_SLACK;
        let was_tried = self.outcome.from != Outcome::default().from;
        if is_rated && (!was_tried || self.outcome.from.is_ok_and(|tier| tier != Tier::Source)) {
            self.earned.rate.refund(bytes);
        }
        if let Some(job) = state.jobs.peek_mut(&self.user).filter(|_| !was_tried) {
            job.credit.refund(0, bytes);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let earned = self.earned.clone();
        let mut state = earned.state.lock();
        self.settle(&mut state);
        state.throttle.end(Instant::now(), self.outcome.sample);
        drop(state);
        earned.start_guesses(&self.user);
    }
}
