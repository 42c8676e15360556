//! A profile: the steps of one job's start, in the order in which each was first taken, and how they are stored.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::reads::BlockReads;
use crate::cache::BLOCK_SIZE;

/// `import torch, torchvision` takes about a quarter of these.
pub const MAX_STEPS: usize = 32_768;
/// Of all its paths together, once decoded.
const MAX_PATH_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Whether the name was there or not.
    LookUp,
    List,
    Read(BlockReads),
}

impl Action {
    /// The range must lie within one block.
    pub fn read(range: Range<u64>) -> Self {
        Self::Read(BlockReads::new(range))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub path: Arc<Path>,
    pub action: Action,
}

/// Stands for a step in any profile. Reads of one block have the same.
pub type Fingerprint = u64;

impl Step {
    pub fn fingerprint(&self) -> Fingerprint {
        let action = match &self.action {
            Action::LookUp => 0,
            Action::List => 1,
            Action::Read(reads) => 2 + reads.block(),
        };
        let mut hasher = blake3::Hasher::new();
        let hash = hasher.update(&action.to_le_bytes()).update(self.path.as_os_str().as_bytes()).finalize();
        u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
    }

    pub fn is_read(&self) -> bool {
        matches!(self.action, Action::Read(_))
    }

    pub fn bytes(&self) -> u64 {
        if let Action::Read(reads) = &self.action { reads.bytes() } else { 0 }
    }

    /// Takes in the reads of a step that has the same fingerprint.
    pub fn merge(&mut self, other: &Self) {
        if let (Action::Read(reads), Action::Read(more)) = (&mut self.action, &other.action) {
            reads.add(more);
        }
    }

    fn is_of_same_block(&self, other: &Self) -> bool {
        let (Action::Read(reads), Action::Read(others)) = (&self.action, &other.action) else { return false };
        reads.block() == others.block() && self.path == other.path
    }

    /// One for each range that was read.
    fn stored_actions(&self) -> Vec<StoredAction> {
        match &self.action {
            Action::LookUp => vec![StoredAction::LookUp],
            Action::List => vec![StoredAction::List],
            Action::Read(reads) => reads.ranges().iter().cloned().map(StoredAction::Read).collect(),
        }
    }
}

/// The variants never move.
#[derive(Deserialize, Serialize)]
enum StoredAction {
    LookUp,
    List,
    Read(Range<u64>),
}

impl StoredAction {
    /// Whether a job could have taken it. No path may lead out of the source.
    fn is_possible_at(&self, path: &[u8]) -> bool {
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        let is_below_root = path.len() < libc::PATH_MAX as usize && path.split(|byte| *byte == b'/').all(is_name);
        match self {
            Self::LookUp => is_below_root,
            Self::List => is_below_root || path.is_empty(),
            Self::Read(Range { start, end }) => {
                let is_in_one_block = start <= end && end - start <= BLOCK_SIZE - start % BLOCK_SIZE;
                is_below_root && is_in_one_block && *end <= i64::MAX as u64
            }
        }
    }
}

impl From<StoredAction> for Action {
    fn from(stored: StoredAction) -> Self {
        match stored {
            StoredAction::LookUp => Self::LookUp,
            StoredAction::List => Self::List,
            StoredAction::Read(range) => Self::read(range),
        }
    }
}

/// How many bytes its path shares with the one before, the rest of its path, and its action.
type StoredStep<'a> = (usize, &'a [u8], StoredAction);

/// As many of the steps as fit in one record.
pub fn encode(steps: &[Step]) -> Vec<u8> {
    let mut record = Vec::new();
    let mut previous = &b""[..];
    let mut path_bytes = 0;
    let actions = steps.iter().flat_map(|step| {
        let path = step.path.as_os_str().as_bytes();
        step.stored_actions().into_iter().map(move |action| (path, action))
    });
    for (path, action) in actions.filter(|(path, action)| action.is_possible_at(path)).take(MAX_STEPS) {
        let shared = path.iter().zip(previous).take_while(|(one, other)| one == other).count();
        let stored: StoredStep = (shared, &path[shared..], action);
        let bytes = postcard::to_stdvec(&stored).unwrap_or_default();
        path_bytes += path.len();
        if path_bytes > MAX_PATH_BYTES || record.len() + bytes.len() > BLOCK_SIZE as usize {
            break;
        }
        record.extend(bytes);
        previous = path;
    }
    record
}

/// Takes bytes from outside, and checks every step.
pub fn decode(mut record: &[u8]) -> Option<Vec<Step>> {
    let mut steps: Vec<Step> = Vec::new();
    let mut path = Vec::new();
    let mut path_bytes = 0;
    for _ in 0..MAX_STEPS {
        if record.is_empty() {
            break;
        }
        let ((shared, suffix, action), rest) = postcard::take_from_bytes::<StoredStep>(record).ok()?;
        if shared > path.len() {
            return None;
        }
        path.truncate(shared);
        path.extend_from_slice(suffix);
        path_bytes += path.len();
        if !action.is_possible_at(&path) || path_bytes > MAX_PATH_BYTES {
            return None;
        }
        let step = Step { path: Path::new(OsStr::from_bytes(&path)).into(), action: action.into() };
        match steps.last_mut() {
            Some(last) if last.is_of_same_block(&step) => last.merge(&step),
            _ => steps.push(step),
        }
        record = rest;
    }
    record.is_empty().then_some(steps)
}

#[cfg(test)]
pub fn step(path: impl AsRef<Path>, action: Action) -> Step {
    Step { path: path.as_ref().into(), action }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Caches and servers hold such records. Other bytes need another format version.
    #[test]
    fn profile_and_fingerprint_are_those_of_version_1() {
        let steps = [step("", Action::List), step("lib/a", Action::LookUp), step("lib/b", Action::read(1..300))];
        let record = b"\0\0\x01\0\x05lib/a\0\x04\x01b\x02\x01\xac\x02";
        assert_eq!(encode(&steps), record);
        assert_eq!(decode(record).unwrap(), steps);
        assert_eq!(steps[2].fingerprint(), 1_410_673_520_054_349_067);
    }

    #[test]
    fn steps_that_no_job_could_take_are_refused() {
        let record = |path: &str, action| postcard::to_stdvec::<StoredStep>(&(0, path.as_bytes(), action)).unwrap();
        assert!(decode(&record("a/b", StoredAction::Read(0..BLOCK_SIZE))).is_some());
        for path in ["", "/etc/passwd", "../a", "a/../../b", "a//b", "a/", "a\0"] {
            assert_eq!(decode(&record(path, StoredAction::LookUp)), None, "{path}");
        }
        for (start, end) in [(0, BLOCK_SIZE + 1), (BLOCK_SIZE - 1, BLOCK_SIZE + 1), (5, 4), (u64::MAX, u64::MAX)] {
            assert_eq!(decode(&record("a", StoredAction::Read(start..end))), None);
        }
        assert_eq!(decode(&record("a", StoredAction::List).repeat(MAX_STEPS + 1)), None);
    }

    #[test]
    fn reads_of_one_block_are_stored_apart_and_come_back_as_one_step() {
        let mut first = step("a", Action::read(0..10));
        first.merge(&step("a", Action::read(500..600)));
        let steps = [first, step("a", Action::read(BLOCK_SIZE..BLOCK_SIZE + 1)), step("b", Action::read(0..0))];
        assert_eq!(decode(&encode(&steps)).unwrap(), steps);
    }

    #[test]
    fn long_profile_is_cut_to_one_record() {
        let steps: Vec<_> = (0..MAX_STEPS).map(|number| step(format!("{number:x<200}"), Action::LookUp)).collect();
        let decoded = decode(&encode(&steps)).unwrap();
        assert!(decoded.len() > 4000 && decoded.len() < MAX_STEPS && steps.starts_with(&decoded));
    }
}
