//! What a mount means: nodes, open files, listings and writes, in plain `Result`s.
//!
//! A method named `try_…` answers from memory or the cache, or returns `None`; it is fit for a FUSE
//! thread. Every other method may wait for the source.
//!
//! A live mount trusts what it has seen for the TTL. An immutable one trusts its listings until a
//! refresh, or until a file that it opens turns out to differ from them.

mod attributes;
mod directories;
pub mod fetch;
mod filesystem;
mod handles;
mod listings;
mod locks;
mod lookup;
mod names;
mod node;
mod nodes;
mod open;
pub mod prefetch;
mod reach;
mod read;
mod refresh;
mod retries;
mod siblings;
mod walks;
mod write;

use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::*;
use crate::fs::live::fetch::Fetcher;
use crate::source::{Descriptors, Errno, Source, User};
use crate::workers::Pool;

/// What an immutable mount tells the kernel.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(2);

pub struct Fs {
    this: std::sync::Weak<Self>,
    pub config: Config,
    source: Arc<Source>,
    fetcher: Arc<Fetcher>,
    /// Never held across I/O. Only the lock in `descriptors` may be taken under it.
    nodes: Mutex<nodes::Nodes>,
    /// Goes with `nodes`.
    move_ended: Condvar,
    handles: handles::Handles,
    descriptors: Descriptors<NodeId>,
    listings: Arc<listings::Listings>,
    snapshots: directories::Snapshots,
    walks: walks::Walks,
    siblings: siblings::Siblings,
    locks: locks::Locks,
    retries: retries::Retries,
    kernel: OnceLock<Box<dyn Kernel>>,
    /// For notifications that a handler must not wait for.
    notifier: Pool,
}

impl Fs {
    pub fn new(config: Config, source: Arc<Source>, fetcher: Arc<Fetcher>) -> anyhow::Result<Arc<Self>> {
        let listings = listings::Listings::new(&config, source.clone(), fetcher.stores.clone());
        let (began, root, user) = (crate::clock::monotonic_ns(), Path::new(""), User::default());
        let attrs = if config.immutable { listings.directory(&user, root)?.attrs } else { source.stat(&user, root)? };
        let fs = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            nodes: Mutex::new(nodes::Nodes::new(source.clone(), config.immutable, attrs, began)),
            config,
            source,
            fetcher,
            move_ended: Condvar::new(),
            handles: handles::Handles::default(),
            descriptors: Descriptors::new(),
            listings,
            snapshots: directories::Snapshots::default(),
            walks: walks::Walks::default(),
            siblings: siblings::Siblings::default(),
            locks: locks::Locks::default(),
            retries: retries::Retries::default(),
            kernel: OnceLock::new(),
            notifier: Pool::new("notify", 4),
        });
        let weak = Arc::downgrade(&fs);
        std::thread::Builder::new().name("housekeeping".into()).spawn(move || {
            while weak.upgrade().map(|fs| fs.keep_house()).is_some() {
                std::thread::sleep(HOUSEKEEPING_INTERVAL);
            }
        })?;
        Ok(fs)
    }

    pub fn attach(&self, kernel: Box<dyn Kernel>) {
        self.kernel.get_or_init(|| kernel);
    }

    /// Waits for what is on its way to the disk and the remote. False if time ran out.
    pub fn drain(&self, deadline: Instant) -> bool {
        self.listings.drain(deadline) & self.fetcher.drain(deadline)
    }

    /// The path of a node, or of a name in it, for the trace.
    pub fn path_of(&self, node: NodeId, name: Option<&OsStr>) -> Option<Arc<Path>> {
        let mut path = self.nodes.lock().path(node).ok()?;
        path.extend(name);
        Some(path.into())
    }

    fn user(&self, caller: Caller) -> User {
        if self.config.allow_other { User::of(caller.uid, caller.gid, caller.tid) } else { User::default() }
    }

    /// The user to change the source as.
    fn writer(&self, caller: Caller) -> Result<User> {
        if self.config.read_only {
            Err(Errno::ROFS)
        } else if self.config.allow_other && !User::can_stand_for(caller.uid) {
            Err(Errno::ACCESS)
        } else {
            Ok(self.user(caller))
        }
    }

    /// What is left of the TTL of something that the source said after `began`.
    fn ttl_since(&self, began: u64) -> Duration {
        if self.config.immutable { FOREVER } else { self.config.ttl.saturating_sub(crate::clock::since(began)) }
    }

    fn tell_kernel(&self, tell: impl FnOnce(&dyn Kernel)) {
        if let Some(kernel) = self.kernel.get() {
            tell(kernel.as_ref());
        }
    }

    fn forget_name_soon(self: &Arc<Self>, parent: NodeId, name: &OsStr) {
        let (fs, name) = (self.clone(), name.to_owned());
        self.notifier.run(move || fs.tell_kernel(|kernel| kernel.forget_name(parent, &name)));
    }

    fn keep_house(&self) {
        self.descriptors.idle_for(HOUSEKEEPING_INTERVAL).into_iter().for_each(|node| self.close_unless_open(node));
        self.retries.end_older_than(2 * retries::RETRY_WINDOW);
        self.snapshots.expire(self.config.ttl);
        self.listings.trim(|path| self.nodes.lock().find(path).is_some());
    }
}
