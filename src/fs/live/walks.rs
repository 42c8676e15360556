//! Read-ahead for directory walks on an immutable mount.
//!
//! A walk lists one directory at a time, and so waits for each in turn. Once a directory and two
//! of its subdirectories have been listed, the next ones are loaded meanwhile.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::Path;

use lru::LruCache;
use parking_lot::Mutex;

use super::{Caller, Fs, NodeId};

/// How many entries of the parent, past the one being listed, are loaded.
const WINDOW: usize = 16;

/// By the directory that was listed. Positions are in its listing.
pub struct Walks(Mutex<LruCache<NodeId, Walk>>);

#[derive(Default)]
struct Walk {
    last: Option<usize>,
    /// The window of the step before, which has been seen to.
    window: Range<usize>,
}

impl Default for Walks {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(NonZeroUsize::MIN.saturating_add(4095))))
    }
}

impl Walks {
    /// The positions to load now that `position` is being listed, the nearest first. Walkers that keep
    /// a stack go backwards.
    fn step(&self, parent: NodeId, position: usize) -> Vec<usize> {
        let mut walks = self.0.lock();
        let Some(walk) = walks.get_mut(&parent) else { return Vec::new() };
        let window = match position.cmp(&walk.last.replace(position).unwrap_or(position)) {
            std::cmp::Ordering::Greater => position + 1..position + 1 + WINDOW,
            std::cmp::Ordering::Less => position.saturating_sub(WINDOW)..position,
            std::cmp::Ordering::Equal => return Vec::new(),
        };
        let before = std::mem::replace(&mut walk.window, window.clone());
        let mut ahead: Vec<usize> = window.filter(|ahead| !before.contains(ahead)).collect();
        ahead.sort_by_key(|ahead| ahead.abs_diff(position));
        ahead
    }
}

impl Fs {
    /// Notes that the directory at `path` is being listed from its start. Never waits.
    pub(super) fn walk_ahead(&self, caller: Caller, node: NodeId, path: &Path) -> Option<()> {
        self.walks.0.lock().put(node, Walk::default());
        let parent = self.nodes.lock().links(node).next()?.parent;
        let (parent_path, name) = path.parent().zip(path.file_name())?;
        let siblings = self.listings.loaded(parent_path)?;
        let ahead = self.walks.step(parent, siblings.position(name)?);
        let mut user = None;
        for sibling in ahead.into_iter().filter_map(|position| siblings.entries_from(position).next()) {
            if sibling.attrs.is_dir() {
                self.listings
                    .load_soon(user.get_or_insert_with(|| self.user(caller)), parent_path.join(sibling.name()));
            }
        }
        Some(())
    }
}
