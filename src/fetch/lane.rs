//! What a blocking call can wait for, and how many threads each such lane gets.

/// What a call waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Data and listings of the source.
    Source,
    Disk,
    /// Apart from `Disk`, since a disk that takes no writes may still serve hits.
    DiskWrite,
    /// Another process's fetch, or the calls of other lanes.
    Wait,
    /// Requests about names and attributes. They may wait for reads and writes to finish.
    Metadata,
    Write,
    FileLock,
    /// The kernel, to drop pages and names.
    Notify,
}

pub(super) const LANES: [Lane; 8] = {
    use Lane::*;
    [Source, Disk, DiskWrite, Wait, Metadata, Write, FileLock, Notify]
};

impl Lane {
    /// How many calls are worth running at once: in all, and of those that no reader waits for.
    fn limits(self, cores: usize) -> (usize, usize) {
        let local = cores.clamp(4, 64);
        match self {
            Self::Source => (256, 192),
            Self::Disk => (4 * local, 2 * local),
            Self::DiskWrite => (local + 1, local),
            Self::Wait => (128, 64),
            Self::Metadata => (256.max(4 * cores), 64),
            Self::Write => (64.max(cores), 16),
            Self::FileLock => (1024, 16),
            Self::Notify => (4, 4),
        }
    }

    /// Its share of a pool that is too small for that, in sixteenths. The shares never pass the pool, since calls of one
    /// lane may wait for those of another.
    fn sixteenths(self) -> usize {
        match self {
            Self::Source => 5,
            Self::Metadata => 3,
            Self::Disk | Self::FileLock => 2,
            Self::DiskWrite | Self::Wait | Self::Write | Self::Notify => 1,
        }
    }

    pub(super) fn limits_within(self, cores: usize, threads: usize) -> (usize, usize) {
        let (all, background) = self.limits(cores);
        // Each has one thread of its own.
        let share = 1 + threads.saturating_sub(LANES.len()) * self.sixteenths() / 16;
        (all.min(share), background.min(share * 3 / 4).max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_lane_can_be_full_at_once_in_a_pool_of_any_size() {
        for threads in LANES.len()..3000 {
            let limits = LANES.map(|lane| lane.limits_within(64, threads));
            assert!(limits.iter().map(|(all, _)| all).sum::<usize>() <= threads);
            assert!(limits.iter().all(|(all, background)| (1..=*all).contains(background)));
        }
    }
}
