//! Changes to directories: each goes to the source first, and the table of nodes follows.

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, RenameFlags};

use super::Live;
use super::open::SOURCE_FLAGS;
use crate::clock::monotonic_ns;
use crate::fs::{Caller, Entry, NodeId, Opened, Result, Stat};
use crate::source::{Attrs, Errno, Kind, NewEntry, SourceDir, User};

/// How long a directory's removal waits for us to close files that were removed from it.
const CLOSE_PATIENCE: Duration = Duration::from_secs(1);

impl Live {
    /// Runs a change that takes `name` from whatever has it. `close` returns before we hear of it, and until
    /// we have closed the file too, NFS keeps it in its directory under a hidden name.
    fn take_name(
        &self,
        dir: &SourceDir,
        name: &OsStr,
        moved: &[NodeId],
        change: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let mut deadline = None;
        loop {
            let result = self.while_moving(moved, &change);
            let is_patient = Instant::now() < *deadline.get_or_insert_with(|| Instant::now() + CLOSE_PATIENCE);
            if result != Err(Errno::NOTEMPTY) || !is_patient || !dir.holds_only_leftovers(name) {
                return result;
            }
            self.retries.end_older_than(CLOSE_PATIENCE / 4);
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Runs a change to `name` in a directory.
    fn change_name<T>(
        &self,
        (caller, user): (Caller, &User),
        (parent, name): (NodeId, &OsStr),
        change: impl FnOnce(&SourceDir) -> Result<T>,
    ) -> Result<T> {
        self.order_after_lost_replies(caller, parent)?;
        if !name.is_empty() {
            self.end_hints(parent, Some(name));
        }
        let result = self.by_name(caller, parent, self.open_dir(user, parent).and_then(|dir| change(&dir)));
        self.nodes.read().expire(parent);
        if matches!(result, Err(Errno::EXIST | Errno::NOENT)) {
            // The kernel would not have asked if it knew.
            self.context.kernel.forget_name_soon(parent, name);
        }
        result
    }

    /// A name that the kernel has just found missing has been created outside. On ESTALE it looks again,
    /// and so has the name by the time its caller gets EEXIST. Forgetting it from here would come too late.
    fn taken_meanwhile(&self, caller: Caller, parent: NodeId, errno: Errno) -> Errno {
        if errno != Errno::EXIST || self.retries.is_retrying(caller) { errno } else { self.stale(caller, parent) }
    }

    pub(super) fn create_file(
        &self,
        caller: Caller,
        (parent, name): (NodeId, Option<&OsStr>),
        flags: OFlags,
        (mode, umask): (u32, u32),
    ) -> Result<(Entry, Opened)> {
        let user = self.writer(caller, &[parent])?;
        let source_flags = flags & (SOURCE_FLAGS | OFlags::EXCL | OFlags::TRUNC);
        let create = |dir: &SourceDir| dir.create_file(name, source_flags, mode, umask);
        let file = match self.change_name((caller, &user), (parent, name.unwrap_or_default()), create) {
            Err(errno @ (Errno::ISDIR | Errno::NXIO)) if self.retries.is_retrying(caller) => return Err(errno),
            // Something else has the name by now, and the kernel must look it up.
            Err(Errno::LOOP | Errno::ISDIR | Errno::NXIO) => return Err(self.stale(caller, parent)),
            created => created.map_err(|errno| self.taken_meanwhile(caller, parent, errno))?,
        };
        let began = monotonic_ns();
        let attrs = file.stat()?;
        if attrs.kind() != Kind::RegularFile {
            return Err(self.stale(caller, parent));
        }
        let mut nodes = self.nodes.write();
        let node = match name {
            Some(name) => nodes.made(parent, name, &attrs, began),
            None => nodes.made_nameless(&attrs, began),
        };
        drop(nodes);
        let opened =
            self.open_with(caller, node, user, file, flags).inspect_err(|_| _ = self.nodes.write().forget(node, 1))?;
        Ok((self.entry_after(node, &attrs, began), opened))
    }

    pub(super) fn make_entry(&self, caller: Caller, parent: NodeId, name: &OsStr, entry: &NewEntry) -> Result<Entry> {
        let began = monotonic_ns();
        let made = self.change_name((caller, &self.writer(caller, &[parent])?), (parent, name), |dir| {
            dir.create(name, entry)?;
            Ok(dir.stat_child(name).ok().filter(|attrs| attrs.kind() == entry.kind()))
        });
        // Binding a socket makes a special file too, and does not try again.
        let is_retried = !matches!(entry, NewEntry::Special { .. });
        let attrs =
            made.map_err(|errno| if is_retried { self.taken_meanwhile(caller, parent, errno) } else { errno })?;
        let mut nodes = self.nodes.write();
        // Whatever had this name, and perhaps this inode number, is not the new file.
        nodes.detach(parent, name);
        let Some(attrs) = attrs else {
            // Another machine has taken it away already. The call has succeeded, and its reply needs a node.
            let attrs = Attrs { mode: entry.kind().as_raw_mode(), ..Attrs::default() };
            let stat = Stat { node: nodes.made_nameless(&attrs, began), attrs, ttl: Duration::ZERO };
            return Ok(Entry { stat: Some(stat), ttl: Duration::ZERO });
        };
        let node = nodes.made(parent, name, &attrs, began);
        drop(nodes);
        Ok(self.entry_after(node, &attrs, began))
    }

    pub(super) fn add_name(&self, caller: Caller, node: NodeId, parent: NodeId, name: &OsStr) -> Result<Entry> {
        let user = self.writer(caller, &[node, parent])?;
        let file = self.metadata_of(caller, &user, node)?;
        self.change_name((caller, &user), (parent, name), |dir| dir.link(name, &file))
            .map_err(|errno| self.taken_meanwhile(caller, parent, errno))?;
        self.nodes.read().expire(node);
        let began = monotonic_ns();
        let attrs = file.stat_uncached()?;
        self.nodes.write().linked(node, parent, name);
        self.observe(node, &attrs, began);
        self.drop_stale_pages_soon(node, &self.state(node)?);
        Ok(self.entry_after(node, &attrs, began))
    }

    pub(super) fn remove_name(&self, caller: Caller, parent: NodeId, name: &OsStr, is_dir: bool) -> Result<()> {
        let user = self.writer(caller, &[parent])?;
        let doomed = self.prepare_to_lose(caller, &user, parent, name);
        self.change_name((caller, &user), (parent, name), |dir| {
            self.take_name(dir, name, doomed.as_slice(), || {
                dir.remove(name, is_dir)?;
                let mut nodes = self.nodes.write();
                nodes.detach(parent, name);
                if let Some(node) = doomed {
                    nodes.lost_a_name(node);
                }
                Ok(())
            })
        })
    }

    pub(super) fn move_name(
        &self,
        caller: Caller,
        from: (NodeId, &OsStr),
        to: (NodeId, &OsStr),
        flags: RenameFlags,
    ) -> Result<()> {
        let user = self.writer(caller, &[from.0, to.0])?;
        self.order_after_lost_replies(caller, to.0)?;
        self.end_hints(to.0, Some(to.1));
        let exchange = flags.contains(RenameFlags::EXCHANGE);
        // Taken beforehand, since a lookup during the rename may find the old name gone.
        let (moved, other) = {
            let nodes = self.nodes.read();
            (nodes.child(from.0, from.1), nodes.child(to.0, to.1))
        };
        let doomed = (!exchange).then(|| self.prepare_to_lose(caller, &user, to.0, to.1)).flatten();
        let _noted = (self.moves.begin(moved, from, to), self.moves.begin(other.filter(|_| exchange), to, from));
        let destination = self.by_name(caller, to.0, self.open_dir(&user, to.0))?;
        self.change_name((caller, &user), from, |dir| {
            self.take_name(&destination, to.1, &Vec::from_iter(moved.into_iter().chain(other)), || {
                dir.rename(from.1, &destination, to.1, flags).inspect_err(|_| self.forget_if_missing(to))?;
                let mut nodes = self.nodes.write();
                nodes.detach(from.0, from.1);
                nodes.detach(to.0, to.1);
                for (node, (parent, name)) in [(moved, to), (other.filter(|_| exchange), from)] {
                    if let Some(node) = node {
                        nodes.move_to(node, parent, name);
                    }
                }
                nodes.expire(to.0);
                if let Some(node) = doomed {
                    nodes.lost_a_name(node);
                }
                Ok(())
            })
        })
    }

    /// A rename that failed may have met something under a name that the kernel has as missing.
    fn forget_if_missing(&self, (parent, name): (NodeId, &OsStr)) {
        if self.nodes.read().child(parent, name).is_none() {
            self.context.kernel.forget_name_soon(parent, name);
        }
    }

    fn prepare_to_lose(&self, caller: Caller, user: &User, parent: NodeId, name: &OsStr) -> Option<NodeId> {
        let node = self.nodes.read().child(parent, name)?;
        self.pin_if_open(user, node);
        // On NFS, a descriptor that we merely pooled would leave a hidden file in the directory.
        let id = self.file_id(node).ok()?;
        self.close_unless_open(id);
        self.just_looked_up.take(id);
        self.retries.let_go(caller, id);
        Some(node)
    }
}
