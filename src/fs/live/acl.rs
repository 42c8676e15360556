//! A file's access ACL, as we last gave it to the kernel.

use crate::fs::Result;

const NAMED_GROUP: u16 = 8;

pub struct Acl {
    /// ENODATA if the file has none.
    pub value: Result<Vec<u8>>,
    /// When the call that read it began.
    pub began: u64,
}

impl Acl {
    /// The groups that it names, and that have whatever a file of this `mode` lets others do.
    pub fn favoured_groups(&self, mode: u32) -> impl Iterator<Item = u32> {
        // After a version come the entries: a tag, the permissions and an id.
        let entries = self.value.as_deref().ok().and_then(|acl| acl.get(4..)).unwrap_or_default().as_chunks::<8>().0;
        let (mask, others) = (mode >> 3 & 0o7, mode & 0o7);
        entries.iter().filter_map(move |&[low, high, bits, _, id @ ..]| {
            let is_favoured =
                u16::from_le_bytes([low, high]) == NAMED_GROUP && u32::from(bits) & mask & others == others;
            is_favoured.then(|| u32::from_le_bytes(id))
        })
    }
}
