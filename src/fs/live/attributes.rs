//! Changes to a file's attributes, and its extended attributes, which only the source holds.

use std::ffi::OsStr;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::Live;
use super::acl::Acl;
use super::reach::Intent;
use crate::clock::monotonic_ns;
use crate::fs::{ACCESS_ACL, Caller, HandleId, NodeId, Result, Stat, is_acl, read_xattr};
use crate::source::{AttrChanges, Errno, SourceFile, User};

impl Live {
    pub(super) fn change_attrs(
        &self,
        caller: Caller,
        node: NodeId,
        handle: Option<HandleId>,
        changes: &AttrChanges,
    ) -> Result<Stat> {
        let AttrChanges { mode, uid, gid, size, times } = changes;
        // The kernel has checked that the caller is in the new group, which we may be unable to see.
        let user = self.writer(caller, &[node])?.with_groups(gid.filter(|_| caller.tid == 0));
        if size.is_some() && handle.is_none() {
            self.order_after_lost_replies(caller, node)?;
        }
        self.end_hints(node, None);
        let changes_access = mode.is_some() || uid.is_some() || gid.is_some();
        if changes_access {
            self.pin_if_open(&user, node);
        }
        let writable = handle.and_then(|handle| self.handles.get(handle).ok()?.writer.clone());
        let is_writable = writable.is_some();
        let file = writable.map_or_else(|| self.metadata_of(caller, &user, node).map(Arc::new), Ok)?;
        let result = if changes_access || size.is_some() || times.is_some() {
            file.change(&user, changes, is_writable)
        } else {
            // Also sent before a write to a set-id file, which must not fail for a writer who does not own it.
            file.chown_to_same(&user).or_else(|errno| if errno == Errno::PERM { Ok(()) } else { Err(errno) })
        };
        self.nodes.read().expire(node);
        let began = monotonic_ns();
        let attrs = self.by_name(caller, node, result.and_then(|()| file.stat()))?;
        self.observe(node, &attrs, began);
        let state = self.state(node)?;
        state.lock().pages.note_size_set(attrs.size);
        self.drop_stale_pages_soon(node, &state);
        Ok(self.stat_after(node, &attrs))
    }

    pub(super) fn metadata_of(&self, caller: Caller, user: &User, node: NodeId) -> Result<SourceFile> {
        Ok(self.open_node(caller, user, node, OFlags::PATH, Intent::Change)?.0)
    }

    /// The kernel reads extended attributes before writes too, so an open file must always answer.
    pub(super) fn read_xattrs(
        &self,
        caller: Caller,
        node: NodeId,
        read: impl FnOnce(&SourceFile, &User) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let user = self.user(caller, &[node]);
        let file = match self.held(node).or_else(|| self.take_just_looked_up(node)) {
            Some(file) => file,
            None => Arc::new(self.metadata_of(caller, &user, node)?),
        };
        self.by_name(caller, node, read(&file, &user))
    }

    pub(super) fn get_xattr(&self, caller: Caller, id: NodeId, name: &OsStr) -> Result<Vec<u8>> {
        // Only the kernel's own checks need "no ACL" for "no ACLs here", on which `ls` stops asking.
        if !self.context.config.checks_acls() {
            return self.read_xattrs(caller, id, |file, user| file.xattr(user, name));
        }
        let began = monotonic_ns();
        let value = self.read_xattrs(caller, id, |file, user| read_xattr(file, user, name));
        if name == ACCESS_ACL {
            self.update(id, |state| {
                if let Some(acl) = Acl::new(&value, self.is_settled(state)) {
                    state.acl = acl;
                }
                if began <= state.changed {
                    state.acl.expire();
                }
            });
        }
        value
    }

    pub(super) fn known_acl(&self, node: NodeId) -> Option<Result<Vec<u8>>> {
        self.update(node, |state| state.acl.answer().filter(|_| self.is_fresh(state)))?
    }

    pub(super) fn change_xattr(
        &self,
        caller: Caller,
        node: NodeId,
        name: &OsStr,
        value: Option<(&[u8], u32)>,
    ) -> Result<()> {
        let user = self.writer(caller, &[node])?;
        self.end_hints(node, None);
        if is_acl(name) {
            self.pin_if_open(&user, node);
        }
        let file = self.metadata_of(caller, &user, node)?;
        let result = match value {
            Some((value, flags)) => file.set_xattr(&user, name, value, flags),
            None => file.remove_xattr(&user, name),
        };
        self.nodes.read().expire(node);
        self.by_name(caller, node, result)
    }
}
