//! The counters are the process's, so these use what no other unit test counts, or allow for the others.

use super::*;

#[test]
fn threads_that_come_and_go_on_every_cpu_lose_no_sample() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus = Vec::from_iter((0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
    let before = read_ahead::totals();
    std::thread::scope(|scope| {
        for (microseconds, &cpu) in (1..=500).zip(cpus.iter().cycle()) {
            scope.spawn(move || {
                let mut only = rustix::thread::CpuSet::new();
                only.set(cpu);
                rustix::thread::sched_setaffinity(None, &only).unwrap();
                (0..10).for_each(|_| record(Op::Mknod, microseconds * 1000));
                read_ahead::count_fetched(3);
                read_ahead::count_used(2);
            });
        }
    });
    let snapshot = Snapshot::take();
    let found = snapshot.operations["fs:mknod"];
    assert_eq!((found.count, found.min_us, found.max_us, found.mean_us), (5000, 1.0, 500.0, 250.5));
    assert!((found.p50_us / 250.0 - 1.0).abs() < 0.004 && (found.p99_us / 495.0 - 1.0).abs() < 0.004, "{found:?}");
    let ahead = snapshot.read_ahead;
    assert!(ahead.bytes_fetched >= before.bytes_fetched + 1500 && ahead.bytes_used >= before.bytes_used + 1000);
}

#[test]
fn last_error_is_kept_and_bounded() {
    Tier::Memory.note_error(&"é".repeat(5000));
    assert_eq!(Snapshot::take().tier(Tier::Memory).last_error, Some("é".repeat(512)));
}
