//! A file's access ACL, as we last read it.
//!
//! The kernel forgets an ACL at each lookup, and then asks again. Setting one moves the file's ctime, so we can answer
//! for as long as the version stays.

use crate::fs::Result;
use crate::source::Errno;

const NAMED_GROUP: u16 = 8;

#[derive(Default)]
pub struct Acl {
    /// `None` if the file has none. A thin pointer, since most have none.
    #[expect(clippy::box_collection)]
    value: Option<Box<Vec<u8>>>,
    validity: Validity,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Validity {
    #[default]
    Expired,
    /// The file could change again without its version showing it.
    UntilNextStat,
    UntilNextVersion,
}

impl Acl {
    /// From the source's answer. A failure says nothing.
    pub fn new(answer: &Result<Vec<u8>>, is_settled: bool) -> Option<Self> {
        let value = match answer {
            Ok(value) => Some(Box::new(value.clone())),
            Err(Errno::NODATA) => None,
            Err(_) => return None,
        };
        Some(Self { value, validity: if is_settled { Validity::UntilNextVersion } else { Validity::UntilNextStat } })
    }

    /// What the source would answer, if we know.
    pub fn answer(&self) -> Option<Result<Vec<u8>>> {
        if self.validity == Validity::Expired {
            return None;
        }
        Some(self.value.as_deref().cloned().ok_or(Errno::NODATA))
    }

    pub fn expire(&mut self) {
        self.validity = Validity::Expired;
    }

    pub fn note_stat(&mut self, is_changed: bool) {
        if is_changed || self.validity == Validity::UntilNextStat {
            self.expire();
        }
    }

    /// The groups that it names, and that have whatever a file of this `mode` lets others do.
    pub fn favoured_groups(&self, mode: u32) -> Vec<u32> {
        // After a version come the entries: a tag, the permissions and an id.
        let entries = self.value.as_ref().and_then(|acl| acl.get(4..)).unwrap_or_default();
        let mask = (mode >> 3) & 0o7;
        let others = mode & 0o7;
        let mut groups = Vec::new();
        for &[tag_low, tag_high, bits, _, id @ ..] in entries.as_chunks::<8>().0 {
            let is_group = u16::from_le_bytes([tag_low, tag_high]) == NAMED_GROUP;
            if is_group && u32::from(bits) & mask & others == others {
                groups.push(u32::from_le_bytes(id));
            }
        }
        groups
    }
}
