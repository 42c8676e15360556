//! State that is split by CPU, so that threads which run at the same time seldom share a cache line.
//!
//! Unlike state for each thread, it does not grow with their number, and needs no care when one ends.

/// Each holds a histogram of about 20 KiB for every operation in use, so larger machines share them.
const SLOTS: usize = 32;

/// Two cache lines, since CPUs fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Slot<T>(T);

#[derive(Default)]
pub struct PerCpu<T>([Slot<T>; SLOTS]);

impl<T> PerCpu<T> {
    /// The thread may move at any moment, so `T` still needs its own lock or atomics.
    pub fn local(&self) -> &T {
        &self.0[rustix::thread::sched_getcpu() % SLOTS].0
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|slot| &slot.0)
    }
}
