//! The waste rule: a producer begins only the fetches that its budget holds, and the budget grows as the job reads. A cost
//! that shows only afterwards is a debt, which reads repay first.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

/// So a producer fetches `start + factor × the bytes that were read`, and at most one file more.
#[derive(Clone, Copy)]
pub struct WasteRule {
    pub start: u64,
    pub factor: u64,
    /// The most that can be saved up.
    pub max: u64,
}

pub struct Budget {
    rule: WasteRule,
    /// Below zero after a cost that was known only afterwards.
    bytes: AtomicI64,
}

fn signed(bytes: u64) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}

impl Budget {
    pub fn new(rule: WasteRule) -> Self {
        Self { rule, bytes: AtomicI64::new(signed(rule.start)) }
    }

    pub fn note_read(&self, bytes: u64) {
        self.refund(bytes.saturating_mul(self.rule.factor));
    }

    pub fn has(&self, bytes: u64) -> bool {
        self.bytes.load(Relaxed) >= signed(bytes)
    }

    pub fn try_spend(&self, bytes: u64) -> bool {
        let spend = |held: i64| (held >= signed(bytes)).then(|| held - signed(bytes));
        self.bytes.fetch_update(Relaxed, Relaxed, spend).is_ok()
    }

    /// For what is fetched whether the budget holds it or not.
    pub fn spend(&self, bytes: u64) {
        self.bytes.update(Relaxed, Relaxed, |held| held.saturating_sub(signed(bytes)));
    }

    pub fn refund(&self, bytes: u64) {
        // A full budget is only read, so that readers on many cores do not take turns at it.
        let max = signed(self.rule.max);
        let add = |held: i64| (held < max).then(|| held.saturating_add(signed(bytes)).min(max));
        let _ = self.bytes.fetch_update(Relaxed, Relaxed, add);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spend_all(budget: &Budget) -> u64 {
        (0..).take_while(|_| budget.try_spend(1)).count() as u64
    }

    #[test]
    fn producer_gets_its_start_and_a_multiple_of_what_is_read_up_to_the_most() {
        let budget = Budget::new(WasteRule { start: 5, factor: 3, max: 100 });
        assert_eq!([spend_all(&budget), spend_all(&budget)], [5, 0]);
        budget.note_read(10);
        assert_eq!(spend_all(&budget), 30);
        budget.note_read(u64::MAX);
        assert_eq!(spend_all(&budget), 100);
    }

    #[test]
    fn debt_is_paid_first() {
        let budget = Budget::new(WasteRule { start: 0, factor: 3, max: u64::MAX });
        budget.spend(20);
        budget.note_read(10);
        assert_eq!(spend_all(&budget), 10);
    }
}
