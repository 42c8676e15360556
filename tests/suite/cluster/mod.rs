//! One machine reads, and the whole cluster has it: shared listings, refresh, prefetch and the cache servers.

mod checks;
mod defaults;
mod leases;
mod listings;
mod prefetch;
mod recipes;
mod refresh;
mod sealed;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::support::*;

/// An immutable mount with the mount point and the cache of the machine `name`.
#[track_caller]
fn node(sandbox: &Sandbox, source: &Path, name: &str, flags: &[&str]) -> Mount {
    let (mountpoint, cache) = (sandbox.directory(format!("{name}-mount")), sandbox.path(format!("{name}-cache")));
    // The tests share a busy machine, on which the default deadline could pass.
    sandbox.mount_with(source, &mountpoint, &cache, &[&["--immutable", "--remote-timeout", "30s"], flags].concat())
}

/// The attributes and the link target of everything below `root`.
#[track_caller]
fn describe(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut found, mut directories) = (BTreeMap::new(), vec![PathBuf::new()]);
    while let Some(directory) = directories.pop() {
        for name in names_in(&root.join(&directory)) {
            let relative = directory.join(name);
            let of = fs::symlink_metadata(root.join(&relative)).unwrap();
            let target = of.is_symlink().then(|| fs::read_link(root.join(&relative)).unwrap());
            let attributes = (of.mode(), of.uid(), of.gid(), of.nlink(), of.len(), of.modified().unwrap(), target);
            directories.extend(of.is_dir().then(|| relative.clone()));
            found.insert(relative, format!("{attributes:?}"));
        }
    }
    found
}
