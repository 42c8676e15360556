//! What turning a result into a reply needs to know of the mount.

use std::sync::Arc;

use super::owners::{ACL, Owners};
use super::passthrough::Passthrough;
use crate::fs::{Caller, Fs, Stat};
use crate::source::Attrs;

pub struct Context {
    pub fs: Arc<Fs>,
    pub passthrough: Option<Passthrough>,
    pub owners: Option<Owners>,
    /// Which of a run's directories it is, if there are several.
    pub directory: Option<u16>,
}

impl Context {
    /// Whether [`shown`](Self::shown) would have to ask the source.
    pub fn waits_to_show(&self, stat: &Stat) -> bool {
        self.owners.as_ref().is_some_and(|owners| owners.needs_acl(&stat.attrs))
            && self.fs.try_xattr(stat.node, ACL.as_ref()).is_none()
    }

    /// The attributes as the kernel is to see them.
    pub fn shown(&self, stat: &Stat) -> Attrs {
        let Some(owners) = &self.owners else { return stat.attrs };
        let ask = || {
            let uid = rustix::process::geteuid().as_raw();
            let gid = rustix::process::getegid().as_raw();
            self.fs.xattr(Caller { uid, gid, tid: std::process::id() }, stat.node, ACL.as_ref())
        };
        let acl = || self.fs.try_xattr(stat.node, ACL.as_ref()).unwrap_or_else(ask).ok();
        owners.show(&stat.attrs, owners.needs_acl(&stat.attrs).then(acl).flatten().as_deref())
    }
}
