//! `--background-rate`: how fast read-ahead across files and prefetch may take bytes from the source.
//!
//! Nobody knows beforehand which tier will answer, so a block is paid for first, and refunded if another did.

use std::num::{NonZeroU32, NonZeroU64};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota};
use tokio::sync::{Mutex, Notify};

/// The limiter counts in these many bytes, and in whole nanoseconds for each.
const CELL: u64 = 256;
/// How much of an idle time can be made up for.
const BURST: Duration = Duration::from_millis(100);

pub struct Rate(Option<Limit>);

struct Limit {
    limiter: DefaultDirectRateLimiter,
    burst: u64,
    /// Payers go in turn, or each would wait for all the others' bytes.
    payer: Mutex<()>,
    refunded_cells: AtomicU64,
    refund_came: Notify,
}

fn cells(count: u64) -> NonZeroU32 {
    NonZeroU32::new(u32::try_from(count).unwrap_or(u32::MAX)).unwrap_or(NonZeroU32::MIN)
}

impl Rate {
    pub fn new(bytes_per_second: Option<NonZeroU64>) -> Self {
        Self(bytes_per_second.and_then(|rate| {
            let period = Duration::from_nanos(CELL * 1_000_000_000 / rate);
            let quota = Quota::with_period(period)?;
            let burst = cells((BURST.as_nanos() / period.as_nanos()) as u64);
            Some(Limit {
                limiter: DefaultDirectRateLimiter::direct(quota.allow_burst(burst)),
                burst: burst.get().into(),
                payer: Mutex::default(),
                refunded_cells: AtomicU64::new(0),
                refund_came: Notify::new(),
            })
        }))
    }

    pub async fn take(&self, bytes: u64) {
        let Some(limit) = &self.0 else { return };
        let _turn = limit.payer.lock().await;
        let mut owed = bytes.div_ceil(CELL);
        loop {
            let refund_came = pin!(limit.refund_came.notified());
            let refunded = limit.refunded_cells.update(Relaxed, Relaxed, |refunded| refunded.saturating_sub(owed));
            owed -= refunded.min(owed);
            if owed == 0 {
                return;
            }
            let instalment = owed.min(limit.burst);
            tokio::select! {
                _ = limit.limiter.until_n_ready(cells(instalment)) => owed -= instalment,
                () = refund_came => {}
            }
        }
    }

    pub fn refund(&self, bytes: u64) {
        if let Some(limit) = &self.0 {
            limit.refunded_cells.fetch_add(bytes.div_ceil(CELL), Relaxed);
            limit.refund_came.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn bytes_past_the_burst_wait_unless_others_were_refunded() {
        let rate = Rate::new(NonZeroU64::new(1));
        let takes = |bytes| rate.take(bytes).now_or_never().is_some();
        assert_eq!([takes(CELL), takes(CELL)], [true, false]);
        rate.refund(1 << 20);
        assert_eq!([takes(1 << 20), takes(CELL)], [true, false]);
    }
}
