//! Changes to a file's attributes, and its extended attributes, which only the source holds.

use std::ffi::OsStr;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::reach::Intent;
use super::{Caller, Fs, HandleId, NodeId, Result, Stat};
use crate::clock::monotonic_ns;
use crate::source::{AttrChanges, Errno, SourceFile, User};

fn is_acl(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"system.posix_acl_")
}

impl Fs {
    pub fn set_attrs(
        self: &Arc<Self>,
        caller: Caller,
        node: NodeId,
        handle: Option<HandleId>,
        changes: &AttrChanges,
    ) -> Result<Stat> {
        let user = self.writer(caller)?;
        let AttrChanges { mode, uid, gid, size, times } = changes;
        let changes_access = mode.is_some() || uid.is_some() || gid.is_some();
        if changes_access {
            self.pin_if_open(&user, node);
        }
        let writable = handle.and_then(|handle| self.handles.files.get(handle).ok()?.writer.clone());
        let is_writable = writable.is_some();
        let file = writable.map_or_else(|| self.metadata_of(caller, &user, node).map(Arc::new), Ok)?;
        let result = if changes_access || size.is_some() || times.is_some() {
            file.change(&user, changes, is_writable)
        } else {
            // Also sent before a write to a set-id file, which must not fail for a writer who does not own it.
            file.chown_to_same(&user).or_else(|errno| if errno == Errno::PERM { Ok(()) } else { Err(errno) })
        };
        self.nodes.lock().expire(node);
        result?;
        let (began, attrs) = (monotonic_ns(), file.stat()?);
        let mut nodes = self.nodes.lock();
        nodes.observe(node, &attrs, began);
        // The kernel takes the size in this reply whatever else we tell it.
        nodes.get_mut(node)?.is_resized = false;
        drop(nodes);
        self.drop_stale_pages_soon(node);
        Ok(self.stat_after(node, &attrs))
    }

    pub(super) fn metadata_of(&self, caller: Caller, user: &User, node: NodeId) -> Result<SourceFile> {
        Ok(self.open_node(caller, user, node, OFlags::PATH, Intent::Change)?.0)
    }

    /// Whether the file's listing says that it has no extended attributes.
    pub fn lacks_xattrs(&self, node: NodeId) -> bool {
        self.nodes.lock().get(node).is_ok_and(|node| node.lacks_xattrs)
    }

    pub fn xattr(&self, caller: Caller, node: NodeId, name: &OsStr) -> Result<Vec<u8>> {
        let user = self.user(caller);
        match self.xattr_holder(caller, &user, node)?.xattr(&user, name) {
            // The kernel fails the permission check that asked, unless told that there is no ACL.
            Err(Errno::NOTSUP) if is_acl(name) => Err(Errno::NODATA),
            value => value,
        }
    }

    pub fn xattr_names(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>> {
        let user = self.user(caller);
        self.xattr_holder(caller, &user, node)?.xattr_names(&user)
    }

    /// The kernel reads extended attributes before writes too, so an open file must always answer.
    fn xattr_holder(&self, caller: Caller, user: &User, node: NodeId) -> Result<Arc<SourceFile>> {
        self.held(node).map_or_else(|| self.metadata_of(caller, user, node).map(Arc::new), Ok)
    }

    /// Sets the attribute, or with `None` removes it.
    pub fn set_xattr(&self, caller: Caller, node: NodeId, name: &OsStr, value: Option<(&[u8], u32)>) -> Result<()> {
        let user = self.writer(caller)?;
        if is_acl(name) {
            self.pin_if_open(&user, node);
        }
        let file = self.metadata_of(caller, &user, node)?;
        let result = match value {
            Some((value, flags)) => file.set_xattr(&user, name, value, flags),
            None => file.remove_xattr(&user, name),
        };
        self.nodes.lock().expire(node);
        result
    }
}
