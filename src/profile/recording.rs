//! What one job has done so far, and which part of that is a start-up.
//!
//! A start-up searches: it asks for names that it never reads, such as a module in the wrong directory, or the source
//! beside its bytecode. An epoch only reads one file after another, in an order that will not come again.

use std::collections::hash_map::Entry;
use std::ffi::OsStr;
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
                self.steps[*known.get()].merge(&step);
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

/// Whether a run of many files is a program going through its own code, a directory at a time, as one does that looks
/// for plugins. Unlike an epoch's, that order comes again.
fn is_scan_of_code(run: &[Step], searched_kinds: &FxHashSet<&OsStr>) -> bool {
    let is_code = |step: &Step| step.path.extension().is_some_and(|kind| searched_kinds.contains(kind));
    let (code, data): (Vec<_>, Vec<_>) = run.iter().filter(|step| step.is_read()).partition(|step| is_code(step));
    let reads_few = |part: &[Step]| part.iter().filter(|step| step.is_read()).count() < EPOCH_FILES;
    let parts: Vec<_> = run.split(|step| step.action == Action::List).collect();
    data.len() < FINAL_EPOCH_READS.min(code.len()) && parts.len() > MIN_SEARCHES && parts.into_iter().all(reads_few)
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
    let searched_kinds = steps.iter().filter(|step| is_search(step)).filter_map(|step| step.path.extension()).collect();
    let mut kept: Vec<Step> = Vec::new();
    let mut files = FxHashSet::<&Path>::default();
    for run in steps.split_inclusive(is_search) {
        let new_reads: Vec<_> = run.iter().filter(|step| step.is_read() && !files.contains(&*step.path)).collect();
        let new_files: FxHashSet<&Path> = new_reads.iter().map(|step| &*step.path).collect();
        let is_final = !run.last().is_some_and(is_search);
        let is_long = new_files.len() >= EPOCH_FILES || (is_final && new_reads.len() >= FINAL_EPOCH_READS);
        if is_long && !is_scan_of_code(run, &searched_kinds) {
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
        [step(&path, Action::LookUp), step(&path, Action::read(0..10))]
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
    fn scan_of_code_is_kept_and_samples_that_are_directories_are_not() {
        let scan = |kind: &str| -> Vec<Step> {
            let directory = |number| {
                let files = (0..5).flat_map(move |file| read(format!("scanned/{number}/{file}.{kind}")));
                [step(format!("scanned/{number}"), Action::List)].into_iter().chain(files)
            };
            (0..100).flat_map(directory).collect()
        };
        let with_code = [imports(200), scan("py")].concat();
        assert_eq!(start_up_of(&with_code), Some(with_code));
        assert!(imports(200).starts_with(&start_up_of(&[imports(200), scan("jpg")].concat()).unwrap()));
    }

    #[test]
    fn reads_of_one_block_are_one_step_that_has_each_of_them() {
        let mut recording = Recording::default();
        let ranges = [0..0, 50..60, 10..20, 52..54, 1 << 20..(1 << 20) + 1];
        let added = ranges.map(|range| recording.add(step("a", Action::read(range))));
        assert_eq!(added, [true, false, false, false, true]);
        let Action::Read(reads) = &recording.steps()[0].action else { panic!("it is no read") };
        assert_eq!(reads.ranges(), [50..60, 10..20]);
    }
}
