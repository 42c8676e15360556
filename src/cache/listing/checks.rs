//! What one machine found under a batch of names in one directory, for the others on its server.
//!
//! The key covers the names. The record has its time, a byte for each name, and then those that are there as in a listing.

use std::ffi::OsStr;

use super::{Entry, Listing};

const UNKNOWN: u8 = 0;
const ABSENT: u8 = 1;
const PRESENT: u8 = 2;
const HAS_ACL: u8 = 4;
const IS_SETTLED: u8 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding<'a> {
    /// Each machine must look for itself.
    Unknown,
    Absent,
    Present {
        entry: Entry<'a>,
        has_acl: bool,
        is_settled: bool,
    },
}

/// The record of these findings, made at this wall-clock time.
pub fn dated(made_ns: u64, findings: &[u8]) -> Vec<u8> {
    [&made_ns.to_le_bytes(), findings].concat()
}

/// The findings of a record, unless it is older.
pub fn if_made_since(record: &[u8], earliest_ns: u64) -> Option<&[u8]> {
    let (made, findings) = record.split_first_chunk()?;
    (u64::from_le_bytes(*made) >= earliest_ns).then_some(findings)
}

pub fn encode<'a>(findings: impl Iterator<Item = Finding<'a>>) -> Vec<u8> {
    let mut record = Vec::new();
    let mut entries = Listing::default();
    for finding in findings {
        record.push(match finding {
            Finding::Unknown => UNKNOWN,
            Finding::Absent => ABSENT,
            Finding::Present { entry, has_acl, is_settled } => {
                entries.push(&entry);
                PRESENT | if has_acl { HAS_ACL } else { 0 } | if is_settled { IS_SETTLED } else { 0 }
            }
        });
    }
    record.extend_from_slice(entries.bytes());
    record
}

/// One finding for each of `names`. Takes bytes from outside, and checks every entry.
pub fn decode<'a>(record: &'a [u8], names: &[&OsStr]) -> Option<Vec<Finding<'a>>> {
    let (states, mut rest) = record.split_at_checked(names.len())?;
    let mut findings = Vec::with_capacity(names.len());
    for (&state, &name) in states.iter().zip(names) {
        findings.push(match state {
            UNKNOWN => Finding::Unknown,
            ABSENT => Finding::Absent,
            _ if state & !(HAS_ACL | IS_SETTLED) == PRESENT => {
                let entry;
                (entry, rest) = Entry::decode(rest).filter(|(entry, _)| entry.is_possible() && entry.name() == name)?;
                Finding::Present { entry, has_acl: state & HAS_ACL != 0, is_settled: state & IS_SETTLED != 0 }
            }
            _ => return None,
        });
    }
    rest.is_empty().then_some(findings)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Attrs;

    /// Servers hold such records. Other bytes need another format version.
    const VERSION_1: &[u8] = b"\x00\x01\x0e\x01c\xa4\x83\x02\x05\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01";

    #[test]
    fn record_from_before_the_earliest_time_is_not_believed() {
        let record = dated(1000, &[ABSENT]);
        assert_eq!([1000, 1001].map(|earliest| if_made_since(&record, earliest)), [Some(&[ABSENT][..]), None]);
        assert_eq!(if_made_since(&record[..7], 0), None);
    }

    #[test]
    fn record_of_version_1_decodes_for_exactly_its_names() {
        let attrs = Attrs { mode: libc::S_IFREG | 0o644, size: 5, ..Attrs::default() };
        let entry = Entry { name: b"c", attrs, target: b"", may_have_xattrs: true };
        let findings = [Finding::Unknown, Finding::Absent, Finding::Present { entry, has_acl: true, is_settled: true }];
        assert_eq!(encode(findings.into_iter()), VERSION_1);
        assert_eq!(decode(VERSION_1, &["a", "b", "c"].map(OsStr::new)), Some(findings.to_vec()));
        assert_eq!(decode(VERSION_1, &["a", "b", "d"].map(OsStr::new)), None);
        assert_eq!(decode(VERSION_1, &["a", "b"].map(OsStr::new)), None);
        for length in 0..VERSION_1.len() {
            assert_eq!(decode(&VERSION_1[..length], &["a", "b", "c"].map(OsStr::new)), None);
        }
    }
}
