//! The pipeline, over scripted tiers and a scripted source.

use std::sync::atomic::Ordering::SeqCst;

use super::testing::*;
use super::*;
use crate::cache::memory::Purpose;
use crate::source::Errno;

const MIB: u64 = BLOCK_SIZE;
const ADMISSION: Admission = Admission::Policy { pass: 1 };

struct Rig {
    fetcher: Arc<Fetcher>,
    disk: Arc<FakeStore>,
    remote: Arc<FakeStore>,
    source: Arc<FakeSource>,
}

impl Rig {
    fn new() -> Self {
        let (disk, remote) = (FakeStore::new(Tier::Disk), FakeStore::new(Tier::Http));
        Self { fetcher: fetcher(0, &[&disk, &remote]), disk, remote, source: Arc::default() }
    }

    fn start(&self, file: &Arc<CachedFile>, range: Range<u64>) -> Pending<Result<Tier, FetchError>> {
        let ((done, pending), expected) = (Pending::new(), content(range.start..range.end.min(file.size)));
        let check =
            move |served: Served| Some(served.tier).filter(|_| bytes_of(&served) == expected).expect("right bytes");
        let access = Access { admission: ADMISSION, is_sequential: false };
        self.fetcher.read(file, range, access, Box::new(move |served, _| done(served.map(check))));
        pending
    }

    /// Returns once the block is stored, too.
    fn read(&self, file: &Arc<CachedFile>, range: Range<u64>) -> Result<Tier, FetchError> {
        let result = self.start(file, range).wait();
        assert!(self.fetcher.drain(Instant::now() + PATIENCE));
        result
    }

    fn speculate(&self, file: &Arc<CachedFile>, ticket: Ticket) -> (Step, Pending<Outcome>) {
        let (done, outcome) = Pending::new();
        let memory = self.fetcher.tiers.memory.reserve(Purpose::SpeculativeFill, file.size as usize, None).unwrap();
        (self.fetcher.begin((file, 0), (Goal::Speculate, ADMISSION), (ticket, memory), done).unwrap(), outcome)
    }

    fn store(&self, file: &Arc<CachedFile>) -> Pending<Outcome> {
        let (done, outcome) = Pending::new();
        self.fetcher.store(
            (file.clone(), 0),
            (Some(Arc::default()), ADMISSION),
            Ticket::new(Priority::Prefetch),
            Box::new(done),
        );
        outcome
    }

    fn source_reads(&self) -> usize {
        self.source.reads.calls.load(SeqCst)
    }
}

#[test]
fn nearest_tier_answers_and_those_above_it_are_filled() {
    let rig = Rig::new();
    let file = rig.source.file("a", 1000);
    assert_eq!([rig.read(&file, 0..4096), rig.read(&file, 0..4096)], [Ok(Tier::Source), Ok(Tier::Disk)]);
    rig.disk.blocks.lock().clear();
    assert_eq!([rig.read(&file, 0..4096), rig.read(&file, 0..4096)], [Ok(Tier::Http), Ok(Tier::Disk)]);
    assert_eq!((rig.source_reads(), rig.remote.puts.calls.load(SeqCst)), (1, 1));
}

#[test]
fn herd_makes_one_fetch() {
    let rig = Rig::new();
    let file = rig.source.file("a", 1000);
    rig.source.reads.set_shut(true);
    let herd: Vec<_> = (0..20).map(|_| rig.start(&file, 0..1000)).collect();
    rig.source.reads.set_shut(false);
    assert!(herd.into_iter().all(|reader| reader.wait() == Ok(Tier::Source)));
    assert_eq!(rig.source_reads(), 1);
}

#[test]
fn blocks_of_one_read_are_fetched_together() {
    let rig = Rig::new();
    rig.source.reads.set_shut(true);
    let read = rig.start(&rig.source.file("a", 3 * MIB), MIB - 10..2 * MIB + 10);
    rig.source.reads.wait_for_calls(3);
    rig.source.reads.set_shut(false);
    assert_eq!(read.wait(), Ok(Tier::Source));
}

#[test]
fn reader_who_comes_while_the_block_is_being_stored_finds_it() {
    let rig = Rig::new();
    let file = rig.source.file("a", 1000);
    rig.disk.puts.set_shut(true);
    assert_eq!([(); 2].map(|()| rig.start(&file, 0..1000).wait()), [Ok(Tier::Source); 2]);
    assert_eq!(rig.source_reads(), 1);
    rig.disk.puts.set_shut(false);
}

#[test]
fn refusal_of_whoever_fetched_is_not_passed_on_but_a_failure_is() {
    for (errno, second) in [(Errno::ACCESS, Ok(Tier::Source)), (Errno::IO, Err(Errno::IO.into()))] {
        let rig = Rig::new();
        let file = rig.source.file("a", 1000);
        *rig.source.error.lock() = Some(errno.into());
        rig.source.reads.set_shut(true);
        let readers = [(); 2].map(|()| rig.start(&file, 0..1000));
        rig.source.reads.set_shut(false);
        assert_eq!(readers.map(Pending::wait), [Err(errno.into()), second]);
    }
}

#[test]
fn read_ahead_that_fails_or_is_dropped_fails_no_reader_who_joined_it() {
    for is_run in [true, false] {
        let rig = Rig::new();
        let file = rig.source.file("a", 1000);
        let (step, outcome) = rig.speculate(&file, Ticket::new(Priority::ReadAhead));
        let reader = rig.start(&file, 0..1000);
        *rig.source.error.lock() = is_run.then_some(Errno::IO.into());
        is_run.then_some(step).into_iter().for_each(|step| rig.fetcher.scheduler.submit(step));
        assert!(outcome.wait().from.is_err());
        assert_eq!(reader.wait(), Ok(Tier::Source));
    }
}

#[test]
fn cancelled_read_ahead_is_not_fetched_unless_a_reader_has_asked_for_it() {
    let (rig, cancel) = (Rig::new(), Arc::new(true.into()));
    let files = ["unwanted", "wanted"].map(|name| rig.source.file(name, 1000));
    let begun = files.each_ref().map(|file| rig.speculate(file, Ticket::cancellable(Priority::ReadAhead, &cancel)));
    let reader = rig.start(&files[1], 0..1000);
    let fetched = begun.map(|(step, outcome)| (rig.fetcher.scheduler.submit(step), outcome.wait().from.is_ok()).1);
    assert_eq!((fetched, reader.wait(), rig.source_reads()), ([false, true], Ok(Tier::Source), 1));
}

#[test]
fn block_that_fails_the_strict_check_is_kept_nowhere() {
    let rig = Rig::new();
    let file = rig.source.file("a", 1000);
    rig.source.fails_strict_check.store(true, SeqCst);
    assert_eq!(rig.read(&file, 0..10), Ok(Tier::Source));
    assert_eq!(
        (rig.disk.count(), rig.remote.count(), rig.fetcher.tiers.memory.contains(&file.address(0))),
        (0, 0, false)
    );
}

#[test]
fn block_that_no_tier_would_keep_is_read_only_in_part() {
    let rig = Rig::new();
    let file = rig.source.file("a", 8 * MIB);
    rig.disk.is_full.store(true, SeqCst);
    assert_eq!(
        (rig.read(&file, MIB..MIB + 100), rig.source.bytes_read.swap(0, SeqCst)),
        (Ok(Tier::Source), MIB as usize)
    );
    rig.remote.is_full.store(true, SeqCst);
    assert_eq!(
        (rig.read(&file, 3 * MIB - 50..3 * MIB + 50), rig.source.bytes_read.load(SeqCst)),
        (Ok(Tier::Source), 100)
    );
}

#[test]
fn reader_goes_on_to_the_next_tier_when_the_disk_hangs() {
    let rig = Arc::new(Rig::new());
    let file = rig.source.file("a", MIB + 1000);
    rig.disk.gets.set_shut(true);
    let (done, answer) = Pending::new();
    // The thread that asks may be the one that hangs.
    std::thread::spawn({
        let rig = rig.clone();
        let access = Access { admission: ADMISSION, is_sequential: true };
        move || {
            rig.fetcher.read(
                &file,
                MIB - 9..MIB + 9,
                access,
                Box::new(|served, _| done(served.map(|served| served.tier))),
            )
        }
    });
    rig.disk.gets.wait_for_calls(2);
    rig.fetcher.watchdog.give_up_now(&rig.fetcher.scheduler);
    assert_eq!(answer.wait(), Ok(Tier::Source));
    rig.disk.gets.set_shut(false);
}

#[test]
fn disk_that_is_known_to_hang_is_not_called() {
    let rig = Rig::new();
    rig.disk.is_hung.store(true, SeqCst);
    assert_eq!(rig.read(&rig.source.file("a", 1000), 0..1000), Ok(Tier::Source));
    assert_eq!([&rig.disk.gets, &rig.disk.puts].map(|gate| gate.calls.load(SeqCst)), [0, 0]);
}

#[test]
fn queued_call_is_given_up_with_all_that_it_holds_though_every_other_lane_is_full() {
    let scheduler = Scheduler::with_limits(64, |lane| if lane == Lane::Rescue { (1, 1) } else { (0, 0) });
    let (watchdog, block, (done, answer)) = (Watchdog::start(scheduler.clone()), Arc::new(()), Pending::new());
    let (held, ticket) = (block.clone(), Ticket::new(Priority::Reader));
    let then = |result| {
        done(result);
        None
    };
    scheduler.submit(watchdog.step(Lane::DiskWrite, &ticket, move || drop(held), then));
    watchdog.give_up_now(&scheduler);
    assert_eq!((answer.wait(), Arc::strong_count(&block)), (None, 1));
}

#[test]
fn block_that_another_process_is_fetching_is_waited_for() {
    let rig = Rig::new();
    let file = rig.source.file("a", 1000);
    rig.disk.is_busy.store(true, SeqCst);
    rig.disk.gets.set_shut(true);
    let reader = rig.start(&file, 0..1000);
    rig.disk
        .blocks
        .lock()
        .insert(file.address(0), crate::cache::Block::from_source(&file.address(0), content(0..1000)));
    rig.disk.gets.set_shut(false);
    assert_eq!((reader.wait(), rig.source_reads()), (Ok(Tier::Disk), 0));
}

#[test]
fn lease_is_held_until_the_put_and_given_back_after_a_failure() {
    let rig = Rig::new();
    let leases = || Arc::strong_count(&rig.remote.leases) - 1;
    rig.remote.puts.set_shut(true);
    assert_eq!(rig.start(&rig.source.file("a", 10), 0..10).wait(), Ok(Tier::Source));
    rig.remote.puts.wait_for_calls(1);
    assert_eq!(leases(), 1);
    rig.remote.puts.set_shut(false);
    *rig.source.error.lock() = Some(Errno::IO.into());
    assert!(rig.read(&rig.source.file("b", 10), 0..10).is_err());
    assert_eq!(leases(), 0);
}

#[test]
fn prefetch_waits_for_a_readers_flight_and_then_sends_what_the_remote_lacks() {
    let rig = Rig::new();
    let file = rig.source.file("a", 1000);
    rig.remote.is_full.store(true, SeqCst);
    rig.disk.puts.set_shut(true);
    rig.start(&file, 0..1000).wait().unwrap();
    rig.disk.puts.wait_for_calls(1);
    let stored = rig.store(&file);
    rig.remote.is_full.store(false, SeqCst);
    rig.disk.puts.set_shut(false);
    let Outcome { from, is_on_disk, remote, .. } = stored.wait();
    assert_eq!(
        (from, is_on_disk, remote, rig.remote.count(), rig.source_reads()),
        (Ok(Tier::Disk), true, Ok(true), 1, 1)
    );
}

#[test]
fn prefetch_tells_what_each_tier_refused() {
    let rig = Rig::new();
    [&rig.disk, &rig.remote].iter().for_each(|store| store.is_full.store(true, SeqCst));
    let Outcome { from, is_on_disk, remote, .. } = rig.store(&rig.source.file("a", 1000)).wait();
    assert_eq!((from, is_on_disk, remote), (Ok(Tier::Source), false, Err("full".into())));
}

#[test]
fn large_memory_tier_keeps_a_block_from_the_source_only_if_the_disk_does_not() {
    let rig = Rig::new();
    let rig = Rig { fetcher: fetcher(1 << 30, &[&rig.disk]), ..rig };
    let file = rig.source.file("file", 40 * MIB);
    let is_kept = |index: u64| {
        rig.read(&file, index * MIB..(index + 1) * MIB).unwrap();
        rig.fetcher.tiers.memory.contains(&file.address(index))
    };
    assert!((0..32).all(is_kept) && !is_kept(32));
    rig.disk.is_full.store(true, SeqCst);
    assert!(is_kept(33));
}
