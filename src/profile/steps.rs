//! A profile: the steps of one job's start, in the order in which each was first taken, and how they are stored.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::cache::BLOCK_SIZE;

/// `import torch, torchvision` takes about a quarter of these.
pub const MAX_STEPS: usize = 32_768;
/// Of all its paths together, once decoded.
const MAX_PATH_BYTES: usize = 8 << 20;

/// The variants never move.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Action {
    /// Whether the name was there or not.
    LookUp,
    List,
    /// Within one block. Empty for a file that was opened, and read from the kernel's cache if at all.
    Read(Range<u64>),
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
            Action::Read(range) => 2 + range.start / BLOCK_SIZE,
        };
        let mut hasher = blake3::Hasher::new();
        let hash = hasher.update(&action.to_le_bytes()).update(self.path.as_os_str().as_bytes()).finalize();
        u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
    }

    pub fn is_read(&self) -> bool {
        matches!(self.action, Action::Read(_))
    }

    pub fn bytes(&self) -> u64 {
        if let Action::Read(range) = &self.action { range.end - range.start } else { 0 }
    }

    /// Whether a job could have taken it. No path may lead out of the source.
    fn is_possible(&self) -> bool {
        let path = self.path.as_os_str().as_bytes();
        let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
        let is_below_root = path.len() < libc::PATH_MAX as usize && path.split(|byte| *byte == b'/').all(is_name);
        match &self.action {
            Action::LookUp => is_below_root,
            Action::List => is_below_root || path.is_empty(),
            Action::Read(Range { start, end }) => {
                let is_in_one_block = start <= end && end - start <= BLOCK_SIZE - start % BLOCK_SIZE;
                is_below_root && is_in_one_block && *end <= i64::MAX as u64
            }
        }
    }
}

/// How many bytes its path shares with the one before, the rest of its path, and its action.
type StoredStep<'a> = (usize, &'a [u8], Action);

/// As many of the steps as fit in one record.
pub fn encode(steps: &[Step]) -> Vec<u8> {
    let mut record = Vec::new();
    let mut previous = &b""[..];
    let mut path_bytes = 0;
    for step in steps.iter().filter(|step| step.is_possible()).take(MAX_STEPS) {
        let path = step.path.as_os_str().as_bytes();
        let shared = path.iter().zip(previous).take_while(|(one, other)| one == other).count();
        let stored: StoredStep = (shared, &path[shared..], step.action.clone());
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
    let mut steps = Vec::new();
    let mut path = Vec::new();
    let mut path_bytes = 0;
    while !record.is_empty() {
        let ((shared, suffix, action), rest) = postcard::take_from_bytes::<StoredStep>(record).ok()?;
        if shared > path.len() {
            return None;
        }
        path.truncate(shared);
        path.extend_from_slice(suffix);
        path_bytes += path.len();
        let step = Step { path: Path::new(OsStr::from_bytes(&path)).into(), action };
        if !step.is_possible() || steps.len() == MAX_STEPS || path_bytes > MAX_PATH_BYTES {
            return None;
        }
        steps.push(step);
        record = rest;
    }
    Some(steps)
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
        let steps = [step("", Action::List), step("lib/a", Action::LookUp), step("lib/b", Action::Read(1..300))];
        let record = b"\0\0\x01\0\x05lib/a\0\x04\x01b\x02\x01\xac\x02";
        assert_eq!(encode(&steps), record);
        assert_eq!(decode(record).unwrap(), steps);
        assert_eq!(steps[2].fingerprint(), 1_410_673_520_054_349_067);
    }

    #[test]
    fn steps_that_no_job_could_take_are_refused() {
        let record = |path: &str, action| postcard::to_stdvec::<StoredStep>(&(0, path.as_bytes(), action)).unwrap();
        assert!(decode(&record("a/b", Action::Read(0..BLOCK_SIZE))).is_some());
        for path in ["", "/etc/passwd", "../a", "a/../../b", "a//b", "a/", "a\0"] {
            assert_eq!(decode(&record(path, Action::LookUp)), None, "{path}");
        }
        for (start, end) in [(0, BLOCK_SIZE + 1), (BLOCK_SIZE - 1, BLOCK_SIZE + 1), (5, 4), (u64::MAX, u64::MAX)] {
            assert_eq!(decode(&record("a", Action::Read(start..end))), None);
        }
        assert_eq!(decode(&record("a", Action::List).repeat(MAX_STEPS + 1)), None);
    }

    #[test]
    fn long_profile_is_cut_to_one_record() {
        let steps: Vec<_> = (0..MAX_STEPS).map(|number| step(format!("{number:x<200}"), Action::LookUp)).collect();
        let decoded = decode(&encode(&steps)).unwrap();
        assert!(decoded.len() > 4000 && decoded.len() < MAX_STEPS && steps.starts_with(&decoded));
    }
}
