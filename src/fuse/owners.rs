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
}

/// Whether this process is in a user namespace that maps one user.
pub fn sees_one_user() -> bool {
    let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    matches!(map.split_whitespace().collect::<Vec<_>>()[..], [_, _, "1"])
}

impl Owners {
    pub fn of_this_process() -> Self {
        let groups = getgroups().unwrap_or_default().into_iter().chain([getegid()]).map(|gid| gid.as_raw()).collect();
        Self { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups }
    }

    fn access_by_mode(&self, attrs: &Attrs) -> u32 {
        let shift = if self.groups.contains(&attrs.gid) { 3 } else { 0 };
        (attrs.mode >> shift) & 0o7
    }

    /// Whether an ACL could give other access than the mode does. A cache hit would pass one that gives less.
    pub fn needs_acl(&self, attrs: &Attrs) -> bool {
        // The group's bits are then the ACL's mask, and the kernel ignores an ACL whose mask is empty.
        attrs.uid != self.uid && attrs.mode & 0o070 != 0
    }

    /// `None` if no entry is about this user.
    fn access_by_acl(&self, attrs: &Attrs, acl: &[u8]) -> Option<u32> {
        const USER: u16 = 2;
        const OWNING_GROUP: u16 = 4;
        const GROUP: u16 = 8;
        let mask = (attrs.mode >> 3) & 0o7;
        let mut as_member = None;
        for &[tag, tag_high, bits, _, id @ ..] in acl.get(4..)?.as_chunks::<8>().0 {
            let id = u32::from_le_bytes(id);
            let bits = u32::from(bits) & mask;
            let is_member = match u16::from_le_bytes([tag, tag_high]) {
                USER if id == self.uid => return Some(bits),
                OWNING_GROUP => self.groups.contains(&attrs.gid),
                GROUP => self.groups.contains(&id),
                _ => false,
            };
            if is_member {
                as_member = Some(as_member.unwrap_or(0) | bits);
            }
        }
        as_member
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
