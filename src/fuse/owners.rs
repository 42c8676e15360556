//! Owners, for a mount made in a user namespace that maps only the user's own ids: a nested run, or one without fusermount3.
//!
//! The kernel refuses any write to an inode whose owner or group has no mapping, and does not see the user's other
//! groups in it. So every file is shown as the user's, and the owner's bits of another's file show the access
//! that the user really has. Their write bit stays, since a copy would otherwise become read-only, and the source
//! refuses a write by itself. Ids that come in can only be the user's own, and mean the same outside.

use rustix::process::{getegid, geteuid, getgroups};

use crate::source::Attrs;

pub const ACL: &str = "system.posix_acl_access";

pub struct Owners {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    /// The bits that are worth asking for an ACL.
    useful: u32,
}

/// Whether this process is in a user namespace that maps one user.
pub fn sees_one_user() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    matches!(map.split_whitespace().collect::<Vec<_>>()[..], [_, _, "1"])
}

impl Owners {
    pub fn of_this_process(read_only: bool) -> Self {
        let groups = getgroups().unwrap_or_default().into_iter().chain([getegid()]).map(|gid| gid.as_raw()).collect();
        Self { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups, useful: if read_only { 0o5 } else { 0o7 } }
    }

    fn access_by_mode(&self, attrs: &Attrs) -> u32 {
        attrs.mode >> if self.groups.contains(&attrs.gid) { 3 } else { 0 } & 0o7
    }

    /// Whether an ACL could allow more than the mode does. One that allows less is enforced by the source.
    pub fn needs_acl(&self, attrs: &Attrs) -> bool {
        // With an ACL, the group's bits are the most that any entry gives.
        attrs.uid != self.uid && attrs.mode >> 3 & self.useful & !self.access_by_mode(attrs) != 0
    }

    fn access_by_acl(&self, attrs: &Attrs, acl: &[u8]) -> Option<u32> {
        const USER: u16 = 2;
        const OWNING_GROUP: u16 = 4;
        const GROUP: u16 = 8;
        let entries = acl.get(4..)?.as_chunks::<8>().0.iter().map(|&[tag, tag_high, bits, _, id @ ..]| {
            (u16::from_le_bytes([tag, tag_high]), u32::from(bits), u32::from_le_bytes(id))
        });
        let as_user = entries.clone().find(|(tag, _, id)| (*tag, *id) == (USER, self.uid)).map(|(_, bits, _)| bits);
        let as_member = entries.filter(|(tag, _, id)| match *tag {
            OWNING_GROUP => self.groups.contains(&attrs.gid),
            GROUP => self.groups.contains(id),
            _ => false,
        });
        Some(as_user.or(as_member.map(|(_, bits, _)| bits).reduce(|all, bits| all | bits))? & attrs.mode >> 3 & 0o7)
    }

    pub fn show(&self, attrs: &Attrs, acl: Option<&[u8]>) -> Attrs {
        let mut shown = Attrs { uid: self.uid, gid: self.gid, ..*attrs };
        if attrs.uid != self.uid {
            let access = acl.and_then(|acl| self.access_by_acl(attrs, acl)).unwrap_or(self.access_by_mode(attrs));
            shown.mode = attrs.mode & !0o500 | access << 6;
        }
        shown
    }
}
