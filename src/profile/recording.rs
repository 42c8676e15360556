//! What one job has done so far, and which part of that is a start-up.
//!
//! A start-up searches: it asks for names that it never reads, such as a module in the wrong directory, or the source
//! beside its bytecode. An epoch only reads one file after another, in an order that will not come again.

use std::collections::hash_map::Entry;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use super::steps::{Action, Fingerprint, MAX_STEPS, Step};

/// With fewer of either, there is too little to gain.
const MIN_SEARCHES: usize = 4;
const MIN_FILES: usize = 8;
/// This many files with no search among them are data. A compiler finds dozens of headers at the first try.
const EPOCH_FILES: usize = 128;
/// The same for the reads after the last search, which is where a job turns to its data.
const FINAL_EPOCH_READS: usize = 32;
/// What comes long after the last read is most likely a walk of a dataset.
const MAX_FINAL_STEPS: usize = 32;

#[derive(Default)]
pub struct Recording {
    steps: Vec<Step>,
    /// Of the same steps.
    fingerprints: Vec<Fingerprint>,
    positions: FxHashMap<Fingerprint, usize>,
    /// Lookups after which the job went elsewhere.
    likely_searches: usize,
    listings: usize,
    has_read: bool,
}

impl Recording {
    /// True if the job has not taken this step before.
    pub fn add(&mut self, step: Step) -> bool {
        let fingerprint = step.fingerprint();
        let is_full = self.is_full();
        match self.positions.entry(fingerprint) {
            Entry::Occupied(known) => {
                widen(&mut self.steps[*known.get()].action, &step.action);
                return false;
            }
            Entry::Vacant(_) if is_full => return false,
            Entry::Vacant(new) => new.insert(self.steps.len()),
        };
        if self.steps.last().is_some_and(|last| last.action == Action::LookUp && !step.path.starts_with(&last.path)) {
            self.likely_searches += 1;
        }
        self.listings += usize::from(step.action == Action::List);
        self.has_read |= step.is_read();
        self.fingerprints.push(fingerprint);
        self.steps.push(step);
        true
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn fingerprints(&self) -> &[Fingerprint] {
        &self.fingerprints
    }

    pub fn is_full(&self) -> bool {
        self.steps.len() == MAX_STEPS
    }

    pub fn may_be_start_up(&self) -> bool {
        self.likely_searches >= MIN_SEARCHES
    }

    /// Whether the job seems to be walking a tree, and not starting.
    pub fn is_walk(&self) -> bool {
        self.listings > if self.has_read { MAX_STEPS / 16 } else { MIN_SEARCHES }
    }
}

fn widen(known: &mut Action, new: &Action) {
    let (Action::Read(known), Action::Read(new)) = (known, new) else { return };
    if known.start == known.end {
        *known = new.clone();
    } else if !new.is_empty() {
        *known = known.start.min(new.start)..known.end.max(new.end);
    }
}

/// The steps that are worth replaying, if any are.
pub fn start_up_of(steps: &[Step]) -> Option<Vec<Step>> {
    let mut used = FxHashSet::<&Path>::default();
    for step in steps {
        used.extend(step.path.parent());
        if step.action != Action::LookUp {
            used.insert(&step.path);
        }
    }
    let is_search = |step: &Step| step.action == Action::LookUp && !used.contains(&*step.path);
    let mut kept: Vec<Step> = Vec::new();
    let mut files = FxHashSet::<&Path>::default();
    for run in steps.split_inclusive(is_search) {
        let new_reads: Vec<_> = run.iter().filter(|step| step.is_read() && !files.contains(&*step.path)).collect();
        let new_files: FxHashSet<&Path> = new_reads.iter().map(|step| &*step.path).collect();
        let is_final = !run.last().is_some_and(is_search);
        if new_files.len() >= EPOCH_FILES || (is_final && new_reads.len() >= FINAL_EPOCH_READS) {
            kept.extend(run.iter().filter(|step| files.contains(&*step.path)).cloned());
        } else {
            kept.extend_from_slice(run);
            files.extend(new_files);
        }
    }
    kept.truncate(kept.iter().rposition(Step::is_read)? + 1 + MAX_FINAL_STEPS);
    let searches = kept.iter().filter(|step| is_search(step)).count();
    (files.len() >= MIN_FILES && searches >= MIN_SEARCHES).then_some(kept)
}

#[cfg(test)]
mod tests {
    use super::super::steps::step;
    use super::*;

    fn read(path: String) -> [Step; 2] {
        [step(&path, Action::LookUp), step(&path, Action::Read(0..10))]
    }

    fn imports(count: usize) -> Vec<Step> {
        let import = |number| {
            [&[step(format!("lib/{number}.py"), Action::LookUp)][..], &read(format!("lib/{number}.pyc"))].concat()
        };
        (0..count).flat_map(import).collect()
    }

    fn epoch(count: usize) -> Vec<Step> {
        let walk = (0..100).map(|class| step(format!("data/{class}"), Action::List));
        walk.chain((0..count).flat_map(|number| read(format!("data/{}/{number}.jpg", number * 37 % 100)))).collect()
    }

    #[test]
    fn start_up_is_kept_and_an_epoch_before_or_after_it_is_not() {
        assert_eq!(start_up_of(&imports(200)), Some(imports(200)));
        assert_eq!(start_up_of(&imports(MIN_FILES - 1)), None);
        for count in [40, 1000] {
            assert_eq!(start_up_of(&epoch(count)), None);
            let kept = start_up_of(&[imports(200), epoch(count)].concat()).unwrap();
            assert!(kept.len() > 590 && imports(200).starts_with(&kept));
        }
        let kept = start_up_of(&[epoch(1000), imports(200)].concat()).unwrap();
        assert!(kept.len() > 590 && imports(200).ends_with(&kept));
    }

    #[test]
    fn reads_of_one_block_are_one_step_that_covers_them() {
        let mut recording = Recording::default();
        let added =
            [0..0, 50..60, 10..20, 1 << 20..(1 << 20) + 1].map(|range| recording.add(step("a", Action::Read(range))));
        assert_eq!(added, [true, false, false, true]);
        assert_eq!(recording.steps()[0].action, Action::Read(10..60));
    }
}
