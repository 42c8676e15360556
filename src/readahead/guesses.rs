//! Guesses across files. A shuffle cannot be guessed, but an epoch reads everything, so whichever file is fetched early
//! is one less to wait for. Guesses go into free room only, and stop when they go unread.

use std::num::NonZeroUsize;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures_util::{StreamExt, stream};
use lru::LruCache;
use parking_lot::{Mutex, RwLock};

use super::frontier::{Folder, Frontier, Guess, Siblings};
use super::guess_budget::GuessBudget;
use super::hints::Hints;
use super::requester::{Pace, Requester};
use crate::cache::store::Admission;
use crate::fetch::tuning::{JOB_ENDED, JOB_PAUSED, LATENCY_WORTH_A_GUESS, LEAST_COST, MIN_WINDOW};
use crate::fetch::{CachedFile, Feedback, FetchedAhead, Place, Producer};
use crate::runtime;
use crate::source::User;

const MAX_JOBS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

pub struct Guesses {
    requester: Arc<Requester>,
    hints: Arc<Hints>,
    siblings: OnceLock<Box<dyn Siblings>>,
    /// Guesses are made as the user whose reads paid for them, so that they fetch nothing that user may not read.
    jobs: RwLock<LruCache<User, Arc<Mutex<UserReads>>>>,
}

/// The reads of one user's processes.
struct UserReads {
    frontier: Frontier,
    budget: GuessBudget,
    last_read: Instant,
    files_read: u64,
    bytes_read: u64,
    /// The guesses on their way, and what was set aside for them.
    running: usize,
    running_bytes: u64,
}

impl UserReads {
    fn new() -> Self {
        Self {
            frontier: Frontier::default(),
            budget: GuessBudget::new(),
            last_read: Instant::now(),
            files_read: 0,
            bytes_read: 0,
            running: 0,
            running_bytes: 0,
        }
    }

    fn note_read(&mut self, file: &CachedFile, bytes: u64, was_guessed: bool) {
        let cost = bytes.max(LEAST_COST);
        let is_first_read = self.frontier.note_read(file);
        if is_first_read && !was_guessed {
            self.frontier.note_miss(file);
        }
        self.last_read = Instant::now();
        self.files_read += u64::from(is_first_read);
        self.bytes_read += cost;
        if self.frontier.is_worth_guessing() {
            self.budget.note_read(cost);
        }
        if was_guessed {
            self.budget.note_guess_read(cost);
        }
    }

    /// A guess is paid for before its size is known.
    fn usual_cost(&self) -> u64 {
        self.bytes_read / self.files_read.max(1)
    }
}

impl Guesses {
    pub fn new(requester: Arc<Requester>, hints: Arc<Hints>) -> Arc<Self> {
        Arc::new(Self { requester, hints, siblings: OnceLock::new(), jobs: RwLock::new(LruCache::new(MAX_JOBS)) })
    }

    pub fn attach(&self, siblings: Box<dyn Siblings>) {
        self.siblings.get_or_init(|| siblings);
    }

    pub fn note_read(self: &Arc<Self>, file: &CachedFile, user: &User, feedback: Feedback) {
        // What hints and profiles bring needs no guess.
        let ahead = feedback.ahead.filter(|ahead| ahead.producer >= Producer::Stream);
        let new_bytes = feedback.missed + ahead.map_or(0, |ahead| ahead.bytes.into());
        if new_bytes == 0 || self.siblings.get().is_none() || self.hints.are_holding() {
            return;
        }
        let was_guessed = matches!(ahead, Some(FetchedAhead { producer: Producer::Guess, .. }));
        let job = self.job_of(user);
        job.lock().note_read(file, new_bytes, was_guessed);
        self.start_guesses(&job, user);
    }

    fn job_of(&self, user: &User) -> Arc<Mutex<UserReads>> {
        let known = self.jobs.read().peek(user).cloned();
        let job = known.unwrap_or_else(|| {
            self.jobs.write().get_or_insert(user.clone(), || Mutex::new(UserReads::new()).into()).clone()
        });
        let mut state = job.lock();
        if state.last_read.elapsed() > JOB_ENDED && state.running == 0 {
            *state = UserReads::new();
        }
        drop(state);
        job
    }

    fn start_guesses(self: &Arc<Self>, job: &Arc<Mutex<UserReads>>, user: &User) {
        while let Some((guess, paid)) = self.next_guess(job) {
            let (guesses, job, user) = (self.clone(), job.clone(), user.clone());
            runtime::handle().spawn(async move {
                guesses.follow(guess, paid, &job, &user).await;
                let mut state = job.lock();
                state.running -= 1;
                state.running_bytes -= paid;
                drop(state);
                guesses.start_guesses(&job, &user);
            });
        }
    }

    /// With what was paid for it.
    fn next_guess(&self, job: &Mutex<UserReads>) -> Option<(Guess, u64)> {
        let fetcher = &self.requester.fetcher;
        let mut job = job.lock();
        let cost = job.usual_cost();
        let is_wanted = job.frontier.is_worth_guessing()
            && job.last_read.elapsed() < JOB_PAUSED
            && !self.hints.are_holding()
            && !self.requester.is_stopped();
        let is_worth_it =
            is_wanted && fetcher.queue.has_time_to_spare() && fetcher.queue.base_latency() >= LATENCY_WORTH_A_GUESS;
        // Some are being stored and hold no turn, so that twice the window keeps it full.
        let has_room = || {
            job.running < 2 * fetcher.queue.window_size()
                && fetcher.tiers.free_bytes_for(cost) >= job.running_bytes + cost
        };
        if !is_worth_it || !has_room() || !job.budget.try_spend(cost) {
            return None;
        }
        let Some(guess) = job.frontier.next() else {
            job.budget.refund(cost);
            return None;
        };
        job.running += 1;
        job.running_bytes += cost;
        Some((guess, cost))
    }

    async fn follow(self: &Arc<Self>, guess: Guess, paid: u64, job: &Mutex<UserReads>, user: &User) {
        let place = self.requester.place(Producer::Guess);
        let cost = match guess {
            Guess::Open(path) => {
                let (guesses, user, directory) = (self.clone(), user.clone(), path.clone());
                let open = move || guesses.siblings.get()?.open(&user, &directory);
                let folder = self.requester.fetcher.call_source(place, open).await.flatten();
                job.lock().frontier.opened(path, folder);
                LEAST_COST
            }
            Guess::Entry(folder, index) => self.fetch_entry(folder, index, place, paid, job, user).await,
        };
        job.lock().budget.settle(paid, cost);
    }

    /// Returns what it cost.
    async fn fetch_entry(
        &self,
        folder: Arc<dyn Folder>,
        index: usize,
        place: Place,
        paid: u64,
        job: &Mutex<UserReads>,
        user: &User,
    ) -> u64 {
        let fetcher = &self.requester.fetcher;
        let lookup_cost = if folder.is_listed() { 0 } else { LEAST_COST };
        let user = user.clone();
        let Some(file) = fetcher.call_source(place, move || folder.file(&user, index)).await.flatten() else {
            return lookup_cost;
        };
        let extra = file.size.saturating_sub(paid);
        let is_wanted = fetcher.tiers.free_bytes_for(file.size) >= file.size && job.lock().frontier.is_likely(&file);
        if !is_wanted {
            return lookup_cost;
        }

        job.lock().budget.hold(extra);
        let file = &file;
        let fetch = |index| async move {
            let is_fetched = self.requester.guess_block(file, index, place, Admission::FREE_ROOM, Pace::Limited).await;
            if is_fetched { (file.address(index).length() as u64).max(LEAST_COST) } else { 0 }
        };
        let blocks = stream::iter(0..file.blocks()).map(fetch).buffer_unordered(MIN_WINDOW);
        let fetched = blocks.fold(0, async |sum, bytes| sum + bytes).await;
        job.lock().budget.release(extra);
        fetched.max(lookup_cost)
    }
}
