//! Which stored profile a job is following, and which part of it is due.
//!
//! Only the job moves a profile on, by taking two of its steps in order. So one that has stopped matching stops there.

use rustc_hash::FxHashMap;

use super::index::{Index, Summary};
use super::steps::{Fingerprint, Step};

/// Profiles are replayed in fixed segments, so that machines ask the same questions and can share the answers.
const SEGMENT_STEPS: usize = 128;
/// How far a replay runs ahead for each step and each byte that has matched, which bounds what a wrong one can waste.
const LEAD_PER_MATCH: usize = 2;
const FIRST_LEAD_BYTES: u64 = 4 << 20;
const MAX_LEAD_BYTES: u64 = 128 << 20;

/// What to replay next.
#[derive(Default)]
pub struct Due {
    /// For their names.
    pub segments: Vec<Vec<Step>>,
    /// Of these segments and earlier ones.
    pub reads: Vec<Step>,
}

pub struct Follower {
    candidates: Vec<Candidate>,
    current: Option<usize>,
    /// The job's steps so far.
    taken: Vec<Fingerprint>,
    max_lead: usize,
}

struct Candidate {
    summary: Summary,
    /// How many steps the job had taken when it last took one that this profile lacks.
    last_miss: usize,
    /// Loaded when it is first followed. Empty if that fails.
    replay: Option<Replay>,
}

struct Replay {
    steps: Vec<Step>,
    positions: FxHashMap<Fingerprint, usize>,
    matched_steps: usize,
    matched_bytes: u64,
    last_match: Option<usize>,
    /// For each segment.
    is_looked_up: Vec<bool>,
    /// For each step.
    is_fetched: Vec<bool>,
}

impl Follower {
    pub fn new(index: &Index, max_lead: usize) -> Self {
        let candidate = |summary: &Summary| Candidate { summary: summary.clone(), last_miss: 0, replay: None };
        Self {
            candidates: index.summaries().iter().map(candidate).collect(),
            current: None,
            taken: Vec::new(),
            max_lead,
        }
    }

    pub fn has_candidates(&self) -> bool {
        !self.candidates.is_empty()
    }

    pub fn steps_taken(&self) -> usize {
        self.taken.len()
    }

    /// Takes the job's next steps, and returns what is now due.
    pub fn follow(&mut self, steps: &[Fingerprint], load: impl Fn(&Summary) -> Option<Vec<Step>>) -> Due {
        let mut due = Due::default();
        for &step in steps {
            let current = self.current.and_then(|current| self.candidates[current].replay.as_ref());
            if !current.is_some_and(|replay| replay.positions.contains_key(&step)) {
                self.switch(step, &load);
            }
            self.taken.push(step);
            for candidate in self.candidates.iter_mut().filter(|candidate| candidate.has(step) == Some(false)) {
                candidate.last_miss = self.taken.len();
            }
            if let Some(replay) = self.current.and_then(|current| self.candidates[current].replay.as_mut()) {
                replay.advance(step, self.max_lead, &mut due);
            }
        }
        due
    }

    /// Of the profiles that have this step, follows the one that has matched the longest, and of those the latest.
    fn switch(&mut self, step: Fingerprint, load: impl Fn(&Summary) -> Option<Vec<Step>>) {
        let matching =
            self.candidates.iter_mut().enumerate().filter(|(_, candidate)| candidate.has(step) == Some(true));
        let Some((best, candidate)) = matching.min_by_key(|(_, candidate)| candidate.last_miss) else { return };
        if candidate.replay.is_none() {
            candidate.replay = Some(Replay::new(load(&candidate.summary).unwrap_or_default(), &self.taken));
        }
        self.current = Some(best);
    }
}

impl Candidate {
    fn has(&self, step: Fingerprint) -> Option<bool> {
        match &self.replay {
            Some(replay) => Some(replay.positions.contains_key(&step)),
            None => self.summary.sample.has(step),
        }
    }
}

impl Replay {
    fn new(steps: Vec<Step>, taken: &[Fingerprint]) -> Self {
        let positions: FxHashMap<_, _> = steps.iter().map(Step::fingerprint).zip(0..).collect();
        let matched: Vec<_> = taken.iter().filter_map(|step| steps.get(*positions.get(step)?)).collect();
        Self {
            matched_steps: matched.len(),
            matched_bytes: matched.iter().map(|step| step.bytes()).sum(),
            last_match: None,
            is_looked_up: vec![false; steps.len().div_ceil(SEGMENT_STEPS)],
            is_fetched: vec![false; steps.len()],
            steps,
            positions,
        }
    }

    fn advance(&mut self, step: Fingerprint, max_lead: usize, due: &mut Due) {
        let Some(&position) = self.positions.get(&step) else { return };
        self.matched_steps += 1;
        self.matched_bytes += self.steps[position].bytes();
        let last_match = self.last_match.replace(position);
        if last_match.is_none_or(|last| last.abs_diff(position) > SEGMENT_STEPS) {
            return;
        }
        let lead = (self.matched_steps * LEAD_PER_MATCH).min(max_lead);
        let end = self.steps.len().min(position + 1 + lead);
        let segments = self.steps.chunks(SEGMENT_STEPS).zip(&mut self.is_looked_up);
        for (segment, is_looked_up) in segments.take(end.div_ceil(SEGMENT_STEPS)).skip(position / SEGMENT_STEPS) {
            if !std::mem::replace(is_looked_up, true) {
                due.segments.push(segment.to_vec());
            }
        }
        let lead_bytes = (FIRST_LEAD_BYTES + self.matched_bytes * LEAD_PER_MATCH as u64).min(MAX_LEAD_BYTES);
        let mut bytes = 0;
        for (step, is_fetched) in self.steps[..end].iter().zip(&mut self.is_fetched).skip(position + 1) {
            bytes += step.bytes();
            if bytes > lead_bytes {
                break;
            }
            if step.is_read() && !std::mem::replace(is_fetched, true) {
                due.reads.push(step.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::index::Sample;
    use super::super::steps::{Action, step};
    use super::*;

    fn program(parts: &[(&str, usize)]) -> Vec<Step> {
        let steps_of = |&(name, count)| (0..count).map(move |number| step(format!("{name}/{number}"), Action::LookUp));
        parts.iter().flat_map(steps_of).collect()
    }

    /// How many of the job's steps had not been replayed when it took them, and how many were replayed in vain.
    fn late_and_wasted(profiles: &[&[Step]], job: &[Step]) -> (usize, usize) {
        let summary = |(steps, slot): (&&[Step], u8)| Summary {
            slot,
            used: slot.into(),
            hash: [0; 32],
            is_shared: true,
            sample: Sample::of(steps),
        };
        let mut follower = Follower::new(&Index::new(profiles.iter().zip(0..).map(summary)), 512);
        let mut replayed = rustc_hash::FxHashSet::default();
        let mut late = 0;
        for step in job.iter().map(Step::fingerprint) {
            late += usize::from(!replayed.contains(&step));
            let due = follower.follow(&[step], |summary| Some(profiles[usize::from(summary.slot)].to_vec()));
            replayed.extend(due.segments.concat().iter().map(Step::fingerprint));
        }
        job.iter().for_each(|step| _ = replayed.remove(&step.fingerprint()));
        (late, replayed.len())
    }

    #[test]
    fn programs_that_begin_alike_each_follow_their_own_profile() {
        let (one, other) = (program(&[("python", 300), ("torch", 3000)]), program(&[("python", 300), ("jax", 3000)]));
        for job in [&one, &other] {
            let (late, wasted) = late_and_wasted(&[&one, &other], job);
            assert!(late < 30 && wasted <= 512 + SEGMENT_STEPS, "{late} late, {wasted} wasted");
        }
    }

    #[test]
    fn profile_that_stops_matching_stops() {
        let profile = program(&[("python", 30), ("torch", 3000)]);
        let (_, wasted) = late_and_wasted(&[&profile], &program(&[("python", 30), ("other", 3000)]));
        assert!((1..=2 * SEGMENT_STEPS).contains(&wasted), "{wasted}");
    }

    #[test]
    fn bytes_are_fetched_ahead_only_as_the_job_reads_them() {
        let block = |number: u64| step("library", Action::read(number << 20..(number + 1) << 20));
        let profile = [program(&[("python", 300)]), (0..300).map(block).collect()].concat();
        let summary = Summary { slot: 0, used: 0, hash: [0; 32], is_shared: true, sample: Sample::of(&profile) };
        let mut follower = Follower::new(&Index::new([summary]), 512);
        let fingerprints: Vec<_> = profile.iter().map(Step::fingerprint).collect();
        let mut blocks_due = |steps| follower.follow(steps, |_| Some(profile.clone())).reads.len();
        assert_eq!([blocks_due(&fingerprints[..300]), blocks_due(&fingerprints[300..310])], [4, 30]);
    }

    #[test]
    fn profile_is_followed_past_a_package_that_has_changed() {
        let profile = program(&[("python", 300), ("old", 1000), ("torch", 2000)]);
        let (late, _) = late_and_wasted(&[&profile], &program(&[("python", 300), ("new", 100), ("torch", 2000)]));
        assert!((100..130).contains(&late), "{late}");
    }
}
