//! What it takes to run a filesystem without a mount.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::table::Table;
use super::{Caller, Config, Context, Fs, HandleId, Kernel, Keys, NodeId, Notifier, Result, Stat};
use crate::cache::Namespace;
use crate::fetch::testing::{Pending, TestDisk, bytes_of, fetcher};
use crate::readahead::{ReadAhead, ReadAheadMode};
use crate::source::{Errno, Source};

pub const CALLER: Caller = Caller { uid: 0, gid: 0, tid: 1 };

/// With no memory tier, no read-ahead, and a TTL of an hour.
pub fn context(source: Arc<Source>, disk: &TestDisk, immutable: bool) -> Context {
    let hour = Duration::from_secs(3600);
    let config = Config {
        mountpoint: "/mount".into(),
        read_only: immutable,
        allow_other: false,
        allows_only_own_command: false,
        passthrough: false,
        ttl: Some(hour),
        listing_max_age: hour,
        trust_listings: false,
        keys: Keys { namespace: Namespace::new(b"test"), is_explicit: false },
    };
    let (fetcher, table) = (fetcher(0, Some(disk)), Arc::new(Table::open(Table::create().unwrap()).unwrap()));
    let kernel = Notifier::new(&fetcher.scheduler);
    Context {
        config,
        source,
        kernel,
        read_ahead: ReadAhead::new(ReadAheadMode::Off, None, fetcher.clone()),
        fetcher,
        table,
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Told {
    ExpireAttrs(NodeId),
    DropPages(NodeId),
    ForgetName(NodeId, OsString),
}

/// Remembers what it is told.
#[derive(Clone, Default)]
pub struct FakeKernel(pub Arc<Mutex<Vec<Told>>>);

impl FakeKernel {
    pub fn was_told(&self, what: &Told) -> bool {
        self.0.lock().contains(what)
    }
}

impl Kernel for FakeKernel {
    fn expire_attrs(&self, node: NodeId) {
        self.0.lock().push(Told::ExpireAttrs(node));
    }

    fn drop_pages(&self, node: NodeId) {
        self.0.lock().push(Told::DropPages(node));
    }

    fn forget_name(&self, parent: NodeId, name: &OsStr) {
        self.0.lock().push(Told::ForgetName(parent, name.to_owned()));
    }
}

/// Looks each name of a path up, as the kernel would.
pub fn look_up(fs: &Fs, path: impl AsRef<Path>) -> Result<Stat> {
    path.as_ref().iter().try_fold(fs.stat(CALLER, NodeId::ROOT)?, |parent, name| {
        let entry =
            fs.try_lookup(CALLER, parent.node, name).map_or_else(|| fs.lookup(CALLER, parent.node, name), Ok)?;
        entry.stat.ok_or(Errno::NOENT)
    })
}

pub fn start_read(fs: &Fs, node: NodeId, handle: HandleId, range: (u64, u32)) -> Pending<Result<Vec<u8>>> {
    let (done, pending) = Pending::new();
    fs.read(CALLER, node, handle, range, Box::new(|read| done(read.map(|(served, _)| bytes_of(&served)))));
    pending
}
