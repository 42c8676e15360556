//! From a name to a node, and from a node to its attributes.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{OFlags, StatVfs};

use super::node::Pages;
use super::nodes::Nodes;
use super::reach::Intent;
use super::{Caller, Entry, FOREVER, Fs, NodeId, Result, Stat};
use crate::cache::listing;
use crate::clock::monotonic_ns;
use crate::source::{Attrs, Errno, User};

impl Fs {
    pub fn try_lookup(&self, parent: NodeId, name: &OsStr) -> Option<Entry> {
        let path = self.config.immutable.then(|| self.nodes.lock().path(parent).ok())??;
        let listing = self.listings.loaded(&path)?;
        match listing.find(name) {
            Some(entry) => self.enter_listed(parent, &path, &entry),
            None => Some(Entry { stat: None, ttl: FOREVER }),
        }
    }

    pub fn lookup(&self, caller: Caller, parent: NodeId, name: &OsStr) -> Result<Entry> {
        let user = self.user(caller);
        if self.config.immutable {
            let path = self.nodes.lock().path(parent)?;
            self.listings.load_if_quick(&user, &path)?;
            if let Some(entry) = self.try_lookup(parent, name) {
                return Ok(entry);
            }
        }
        let began = monotonic_ns();
        let dir = self.open_dir(&user, parent)?;
        match dir.stat_child(name) {
            Ok(attrs) if !self.config.immutable && self.retries.is_retrying(caller) => {
                // It may be replaced faster than the kernel can look it up and use it, so the lookup opens it.
                let held = dir.open_child(name, attrs.kind()).and_then(|file| Ok((file.stat()?, file))).ok();
                let entry = self.enter(parent, name, held.as_ref().map_or(&attrs, |(attrs, _)| attrs), began);
                if let Some((stat, (_, file))) = entry.stat.zip(held) {
                    self.retries.hold(caller, stat.node, file);
                }
                Ok(entry)
            }
            Ok(attrs) => Ok(self.enter(parent, name, &attrs, began)),
            Err(Errno::NOENT) => {
                self.nodes.lock().missed(parent, name, began);
                Ok(Entry { stat: None, ttl: self.ttl_since(began) })
            }
            Err(errno) => Err(errno),
        }
    }

    /// Makes an entry of what a stat of the source, begun at `began`, found.
    pub(super) fn enter(&self, parent: NodeId, name: &OsStr, attrs: &Attrs, began: u64) -> Entry {
        let node = self.nodes.lock().found(parent, name, attrs, began);
        self.prepare_for_attrs(node);
        self.entry_after(node, attrs, began)
    }

    /// Like [`Self::stat_after`], for a reply that also gives the node its name.
    pub(super) fn entry_after(&self, node: NodeId, attrs: &Attrs, began: u64) -> Entry {
        Entry { stat: Some(self.stat_after(node, attrs)), ttl: self.ttl_since(began) }
    }

    /// `None` if the listing has only the name.
    pub(super) fn enter_listed(&self, parent: NodeId, parent_path: &Path, entry: &listing::Entry) -> Option<Entry> {
        if entry.is_name_only() {
            return None;
        }
        // A directory can change without its parent, so only a stat of its own counts.
        let checked = entry.attrs.is_dir().then(|| self.listings.checked(&parent_path.join(entry.name())));
        let attrs = checked.flatten().unwrap_or(entry.attrs);
        let is_vouched_for = !self.source.is_settled(&attrs, Duration::ZERO)
            && self.listings.known(parent_path).is_some_and(|directory| directory.is_settled());
        let mut nodes = self.nodes.lock();
        let node = nodes.found(parent, entry.name(), &attrs, monotonic_ns());
        let is_unchecked = checked == Some(None);
        if let Ok(node) = nodes.get_mut(node) {
            node.is_vouched_for = is_vouched_for;
            (node.is_expired, node.lacks_xattrs) =
                (is_unchecked, !entry.may_have_xattrs && attrs.ctime == entry.attrs.ctime && !is_unchecked);
        }
        Some(Entry {
            stat: Some(Stat { node, attrs, ttl: if is_unchecked { Duration::ZERO } else { FOREVER } }),
            ttl: FOREVER,
        })
    }

    pub fn forget(&self, node: NodeId, lookups: u64) {
        self.nodes.lock().release(node, lookups);
    }

    /// The node's attributes, if they are within the TTL and the kernel may have them.
    pub(super) fn fresh(&self, nodes: &Nodes, id: NodeId) -> Option<Stat> {
        let node =
            nodes.get(id).ok().filter(|node| !node.is_expired && !node.is_resized && node.pages != Pages::Stale)?;
        Some(Stat { node: id, attrs: node.attrs, ttl: self.ttl_since(node.checked) }).filter(|stat| !stat.ttl.is_zero())
    }

    /// What to tell the kernel after a stat that found `attrs`, which a change may have overtaken.
    pub(super) fn stat_after(&self, node: NodeId, attrs: &Attrs) -> Stat {
        self.try_stat(node).unwrap_or(Stat { node, attrs: *attrs, ttl: Duration::ZERO })
    }

    pub fn try_stat(&self, node: NodeId) -> Option<Stat> {
        self.fresh(&self.nodes.lock(), node)
    }

    pub fn stat(&self, caller: Caller, node: NodeId) -> Result<Stat> {
        let attrs = match self.try_stat(node) {
            Some(stat) => stat.attrs,
            None => self.check(&self.user(caller), node).inspect_err(|_| self.retries.expect(caller, node))?,
        };
        self.prepare_for_attrs(node);
        Ok(self.stat_after(node, &attrs))
    }

    /// Asks the source for the node's attributes.
    pub(super) fn check(&self, user: &User, node: NodeId) -> Result<Attrs> {
        let began = monotonic_ns();
        let attrs =
            if self.config.immutable { self.check_listed_directory(user, node)? } else { self.check_live(user, node)? };
        self.nodes.lock().observe(node, &attrs, began);
        Ok(attrs)
    }

    fn check_listed_directory(&self, user: &User, id: NodeId) -> Result<Attrs> {
        let (listed, path) = {
            let nodes = self.nodes.lock();
            (nodes.get(id)?.attrs, nodes.path(id)?)
        };
        if !listed.is_dir() {
            return Ok(listed);
        }
        let attrs = self.listings.directory(user, &path)?.attrs;
        let has_none = self.with_listed(id, |entry| !entry.may_have_xattrs && entry.attrs.ctime == attrs.ctime);
        self.nodes.lock().get_mut(id)?.lacks_xattrs = has_none == Some(true);
        Ok(attrs)
    }

    fn check_live(&self, user: &User, node: NodeId) -> Result<Attrs> {
        let (writer, is_open_from_cache) = match self.nodes.lock().open.get(&node) {
            Some(open) => (open.writers.first().cloned(), open.cached_as.is_some()),
            None => (None, false),
        };
        if let Some(writer) = writer {
            return self.or_as_last_seen(node, writer.stat());
        }
        match self.by_path(node, |path| Ok(((), self.source.stat(user, path)?))) {
            Ok(((), attrs)) => {
                if is_open_from_cache {
                    // It stays open, so follow it wherever it is moved. If we cannot, the cache still has it.
                    let _ = self.reader(user, node);
                }
                Ok(attrs)
            }
            Err(errno @ (Errno::STALE | Errno::ACCESS)) => self.held(node).map_or_else(
                || {
                    // What we removed ourselves, such as someone's working directory, can still be looked at.
                    let known = self.nodes.lock().get(node).map_err(|_| errno)?.attrs;
                    if known.links == 0 || (is_open_from_cache && errno == Errno::STALE) {
                        Ok(known)
                    } else {
                        Err(errno)
                    }
                },
                |file| self.or_as_last_seen(node, file.stat()),
            ),
            Err(errno) => Err(errno),
        }
    }

    /// For the stat of an open file. NFSv4 goes on reading one that another machine has removed, but refuses its stat.
    pub(super) fn or_as_last_seen(&self, node: NodeId, stat: Result<Attrs>) -> Result<Attrs> {
        if !matches!(stat, Err(Errno::STALE)) {
            return stat;
        }
        let nodes = self.nodes.lock();
        let known = nodes.get(node)?;
        let has_changed_since = known.is_expired && known.changed >= known.checked;
        if nodes.is_open(node) && !has_changed_since { Ok(known.attrs) } else { stat }
    }

    /// Sees to it that stale pages are gone by the time the kernel has the attributes we are about to send.
    fn prepare_for_attrs(&self, id: NodeId) {
        let mut nodes = self.nodes.lock();
        let Ok(node) = nodes.get_mut(id) else { return };
        if std::mem::take(&mut node.is_resized) {
            // A new size makes the kernel drop them. If we did, it would ignore that size and cut reads at the old.
            node.pages = Pages::Unknown;
        } else if node.pages == Pages::Stale {
            drop(nodes);
            self.drop_stale_pages(id);
        }
    }

    /// The kernel itself drops pages only for a new size or mtime, and only on some replies.
    pub(super) fn drop_stale_pages(&self, node: NodeId) {
        let stale_since =
            |nodes: &Nodes| nodes.get(node).ok().filter(|node| node.pages == Pages::Stale).map(|node| node.changed);
        let Some(changed) = stale_since(&self.nodes.lock()) else { return };
        self.tell_kernel(|kernel| kernel.drop_pages(node));
        let mut nodes = self.nodes.lock();
        if stale_since(&nodes) == Some(changed)
            && let Ok(node) = nodes.get_mut(node)
        {
            node.pages = Pages::Unknown;
        }
    }

    /// The same, for handlers that the kernel may hold the file's pages for. Until it is done, the
    /// next `read` asks for attributes, and that request waits for the pages to go.
    pub(super) fn drop_stale_pages_soon(self: &Arc<Self>, node: NodeId) {
        if self.nodes.lock().get(node).is_ok_and(|node| node.pages == Pages::Stale) {
            self.tell_kernel(|kernel| kernel.expire_attrs(node));
            let fs = self.clone();
            self.notifier.run(move || fs.drop_stale_pages(node));
        }
    }

    /// Looks at the node's entry in its parent's listing, if that is in memory.
    fn with_listed<T>(&self, node: NodeId, look: impl FnOnce(listing::Entry) -> T) -> Option<T> {
        let path = self.config.immutable.then(|| self.nodes.lock().path(node).ok())??;
        self.listings.loaded(path.parent()?)?.find(path.file_name()?).map(look)
    }

    pub fn try_read_link(&self, node: NodeId) -> Option<Vec<u8>> {
        self.with_listed(node, |entry| entry.target.to_vec()).filter(|target| !target.is_empty())
    }

    pub fn read_link(&self, caller: Caller, node: NodeId) -> Result<Vec<u8>> {
        let (link, _) = self.open_node(caller, &self.user(caller), node, OFlags::PATH, Intent::Look)?;
        link.read_link().map(OsString::into_vec)
    }

    pub fn statfs(&self) -> Result<StatVfs> {
        self.source.statfs()
    }
}
