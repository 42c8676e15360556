//! Carries work on without a call to the disk that has hung. Calls to the remote have deadlines of their own.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::scheduler::{Lane, Scheduler, Step, Ticket};
use crate::sharded::Sharded;

const TICK: Duration = Duration::from_millis(250);

/// How long a step of this lane may take, its wait in the queue included.
fn patience(lane: Lane) -> Option<Duration> {
    match lane {
        Lane::Disk => Some(Duration::from_secs(4)),
        // Another process's fetch is waited for first.
        Lane::Wait => Some(Duration::from_secs(8)),
        Lane::DiskWrite => Some(Duration::from_secs(15)),
        _ => None,
    }
}

/// Goes on without the call's result, unless that has come.
type GiveUp = dyn Fn() -> Option<Step> + Send + Sync;
type Watched = Sharded<Vec<(Instant, Weak<GiveUp>)>>;

pub struct Watchdog(Arc<Watched>);

impl Watchdog {
    pub fn start(scheduler: Scheduler) -> Self {
        let watched = Arc::<Watched>::default();
        let weak = Arc::downgrade(&watched);
        let watch = move || {
            while weak.upgrade().map(|watched| give_up_overdue(&watched, &scheduler, Instant::now())).is_some() {
                std::thread::sleep(TICK);
            }
        };
        if let Err(error) = std::thread::Builder::new().name("watchdog".into()).spawn(watch) {
            log::error!("cannot start a thread, so a cache disk that hangs would block its readers: {error}");
        }
        Self(watched)
    }

    /// A step that makes `call` and gives `then` its result, or `None` from another thread if it takes too long.
    pub fn step<T: 'static>(
        &self,
        lane: Lane,
        ticket: &Ticket,
        call: impl FnOnce() -> T + Send + 'static,
        then: impl FnOnce(Option<T>) -> Option<Step> + Send + 'static,
    ) -> Step {
        let Some(patience) = patience(lane) else { return Step::new(lane, ticket, || then(Some(call()))) };
        let halves = Arc::new(Mutex::new((Some(call), Some(then))));
        let unanswered = halves.clone();
        let give_up: Arc<GiveUp> = Arc::new(move || {
            // A call that is still queued goes too, or its block would stay in memory for as long as the disk hangs.
            let (_, then) = std::mem::take(&mut *unanswered.lock());
            then?(None)
        });
        let mut watched = self.0.lock(&std::thread::current().id());
        watched.pop_if(|(_, earlier)| earlier.strong_count() == 0);
        watched.push((Instant::now() + patience, Arc::downgrade(&give_up)));
        Step::new(lane, ticket, move || {
            let _watched = give_up;
            let call = halves.lock().0.take()?;
            let result = call();
            let then = halves.lock().1.take()?;
            then(Some(result))
        })
    }

    #[cfg(test)]
    pub fn give_up_now(&self, scheduler: &Scheduler) {
        give_up_overdue(&self.0, scheduler, Instant::now() + Duration::from_secs(3600));
    }
}

fn give_up_overdue(watched: &Watched, scheduler: &Scheduler, now: Instant) {
    let mut overdue = Vec::new();
    for mut shard in watched.each() {
        let is_over = |(deadline, step): &mut (Instant, Weak<GiveUp>)| *deadline < now || step.strong_count() == 0;
        overdue.extend(shard.extract_if(.., is_over).filter_map(|(_, step)| step.upgrade()));
    }
    for give_up in overdue {
        // Not on this thread, since ending the work may touch the disk too.
        let ticket = Ticket::new(super::scheduler::Priority::Reader);
        scheduler.submit(Step::new(Lane::Rescue, &ticket, move || give_up()));
    }
}
