//! The pipeline, over a real disk and a scripted source. The suite has what needs a remote or a disk that hangs.

use std::sync::atomic::Ordering::SeqCst;

use futures_util::FutureExt;

use super::testing::*;
use super::*;
use crate::cache::block::PIECE_SIZE;
use crate::runtime;

const MIB: u64 = BLOCK_SIZE;
const ADMISSION: Admission = Admission::Policy { pass: 1 };

struct Rig {
    fetcher: Arc<Fetcher>,
    disk: TestDisk,
    source: Arc<FakeSource>,
}

impl Rig {
    fn new() -> Self {
        let disk = TestDisk::new();
        Self { fetcher: fetcher(0, Some(&disk)), disk, source: Arc::default() }
    }

    fn start(&self, file: &Arc<CachedFile>, range: Range<u64>) -> Pending<Result<Tier, FetchError>> {
        let (done, pending) = Pending::new();
        let expected = content(range.start..range.end.min(file.size));
        let check = move |served: Served| {
            assert!(bytes_of(&served) == expected);
            served.tier
        };
        self.fetcher.read(file, range, ADMISSION, Box::new(move |served, _| done(served.map(check))));
        pending
    }

    /// Returns once the block is stored, too.
    fn read(&self, file: &Arc<CachedFile>, range: Range<u64>) -> Result<Tier, FetchError> {
        let result = self.start(file, range).wait();
        assert!(self.fetcher.drain(Instant::now() + PATIENCE));
        result
    }

    fn want(&self, file: &Arc<CachedFile>, producer: Producer) -> Want {
        let place = self.fetcher.queue.place(producer);
        let (file, address) = (file.clone(), file.address(0));
        Want { file, address, place, admission: ADMISSION, reach: Reach::Source, cancel: None }
    }

    /// Nothing that is queued starts until this is dropped.
    fn fill_window(&self) -> impl Sized + use<> {
        let queue = &self.fetcher.queue;
        std::iter::from_fn(|| queue.turn(queue.place(Producer::Hint)).now_or_never()).collect::<Vec<_>>()
    }

    fn source_reads(&self) -> usize {
        self.source.reads.calls.load(SeqCst)
    }

    fn source_bytes(&self) -> u64 {
        self.source.bytes_read.load(SeqCst) as u64
    }
}

fn wait<T>(future: impl Future<Output = T>) -> T {
    runtime::handle().block_on(async { tokio::time::timeout(PATIENCE, future).await }).expect("it ends")
}

#[test]
fn source_answers_once_and_the_disk_after_that() {
    let rig = Rig::new();
    let file = rig.source.file("a", 1000);
    assert_eq!([rig.read(&file, 0..4096), rig.read(&file, 0..4096)], [Ok(Tier::Source), Ok(Tier::Disk)]);
    assert_eq!(rig.source_reads(), 1);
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
fn read_of_a_large_file_fetches_and_keeps_only_its_pieces_of_each_block_together() {
    let rig = Rig::new();
    let file = rig.source.file("a", 3 * MIB);
    rig.source.reads.set_shut(true);
    let read = rig.start(&file, MIB - 10..2 * MIB + 10);
    rig.source.reads.wait_for_calls(3);
    rig.source.reads.set_shut(false);
    assert_eq!(read.wait(), Ok(Tier::Source));
    assert!(rig.fetcher.drain(Instant::now() + PATIENCE));
    assert_eq!(rig.read(&file, MIB + 70_000..MIB + 70_010), Ok(Tier::Disk));
    assert_eq!(rig.source_bytes(), MIB + 2 * PIECE_SIZE);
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
fn read_ahead_that_fails_or_stops_at_the_disk_fails_no_reader_who_joined_it() {
    for reach in [Reach::Source, Reach::Disk] {
        let rig = Rig::new();
        let _full = rig.fill_window();
        let file = rig.source.file("a", 1000);
        *rig.source.error.lock() = (reach == Reach::Source).then_some(Errno::IO.into());
        let ahead = rig.fetcher.fetch_ahead(Want { reach, ..rig.want(&file, Producer::Stream) });
        assert_eq!((rig.start(&file, 0..1000).wait(), wait(ahead)), (Ok(Tier::Source), None));
    }
}

#[test]
fn reader_takes_a_want_out_of_the_queue_and_the_others_can_be_cancelled() {
    let rig = Rig::new();
    let full = rig.fill_window();
    let cancel = Some(Arc::new(true.into()));
    let files = ["unwanted", "wanted"].map(|name| rig.source.file(name, 3 * MIB));
    let queue = |file| rig.fetcher.fetch_ahead(Want { cancel: cancel.clone(), ..rig.want(file, Producer::Guess) });
    let ahead = files.each_ref().map(queue);
    assert_eq!(rig.read(&files[1], 500_000..500_001), Ok(Tier::Source));
    drop(full);
    assert_eq!((ahead.map(|outcome| wait(outcome).is_some()), rig.source_bytes()), ([false, true], MIB));
}

#[test]
fn block_that_fails_the_strict_check_is_kept_nowhere() {
    let rig = Rig::new();
    let file = rig.source.file("a", 1000);
    rig.source.fails_strict_check.store(true, SeqCst);
    assert_eq!(wait(rig.fetcher.fetch_ahead(rig.want(&file, Producer::Hint))), None);
    assert_eq!(rig.read(&file, 0..10), Ok(Tier::Source));
    assert_eq!((rig.disk.count(), rig.fetcher.tiers.memory.contains(&file.address(0))), (0, false));
}

#[test]
fn prefetch_waits_for_a_readers_flight_instead_of_repeating_it() {
    let rig = Rig::new();
    let file = rig.source.file("a", 1000);
    rig.source.reads.set_shut(true);
    let reader = rig.start(&file, 0..1000);
    let mut stored = Box::pin(rig.fetcher.store(rig.want(&file, Producer::Prefetch), None));
    assert!((&mut stored).now_or_never().is_none());
    rig.source.reads.set_shut(false);
    assert_eq!(wait(stored), Ok(Outcome { from: Tier::Disk, is_on_disk: true, remote: Ok(false) }));
    assert_eq!((reader.wait(), rig.source_reads()), (Ok(Tier::Source), 1));
}

#[test]
fn large_memory_tier_keeps_a_block_from_the_source_only_if_no_disk_does() {
    let rig = Rig::new();
    let file = rig.source.file("file", 40 * MIB);
    for (disk, kept) in [(Some(&rig.disk), 32), (None, 40)] {
        let rig = Rig { fetcher: fetcher(1 << 30, disk), ..Rig::new() };
        let is_kept = |index: &u64| {
            rig.read(&file, index * MIB..(index + 1) * MIB).unwrap();
            rig.fetcher.tiers.memory.contains(&file.address(*index))
        };
        assert_eq!((0..40).filter(is_kept).count(), kept);
    }
}
