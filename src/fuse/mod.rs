//! The only code that names fuser: mounting, and the adapter between the kernel's requests and [`Fs`].

mod adapter;
mod answer;
mod dispatch;
pub mod mounts;
mod passthrough;

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use fuser::{INodeNo, MountOption, Notifier, SessionACL};

use crate::fs::{Fs, Kernel, NodeId};
use mounts::Mount;

/// One block, so that a sequential reader asks for each block once.
const READ_AHEAD_KIB: u32 = 1024;

/// An option of mount(8) that the kernel acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum KernelOption {
    Dev,
    NoDev,
    Suid,
    NoSuid,
    Exec,
    NoExec,
    Atime,
    NoAtime,
    Sync,
    Async,
    DirSync,
}

/// Whether a mount made now hears of opens. One that does not costs no request for a warm file.
pub fn gets_opens(fs: &Fs) -> bool {
    fs.needs().sees_changes || fs.config().passthrough || crate::trace::enabled()
}

/// A mount whose requests are not being read yet.
pub struct Session {
    session: fuser::Session<adapter::Adapter>,
    pub mount: Mount,
}

impl Session {
    pub fn mount(fs: &Arc<Fs>, source: &Path, options: &[KernelOption]) -> anyhow::Result<Self> {
        let mountpoint = &fs.config().mountpoint;
        let mut config = fuser::Config::default();
        config.mount_options = mount_options(source, fs.config().read_only, options);
        config.acl = if fs.config().allow_other { SessionACL::All } else { SessionACL::Owner };
        // More than the cores, since a disk hit waits for the disk on its thread.
        config.n_threads = Some(std::thread::available_parallelism().map_or(8, |cores| (2 * cores.get()).clamp(8, 32)));
        let session = fuser::Session::new(adapter::Adapter::new(fs.clone()), mountpoint, &config)
            .map_err(|error| anyhow::anyhow!("{}", error.to_string().trim()))
            .with_context(|| {
                format!(
                    "cannot mount on {} (it needs /dev/fuse, and fusermount3 unless you are root)",
                    mountpoint.display()
                )
            })?;
        fs.attach(Box::new(session.notifier()));
        let mount = Mount::at(mountpoint)?.context("the new mount is missing from /proc/self/mountinfo")?;
        crate::source::never_enter(&mount.device);
        // Only root may, and the daemon reads ahead either way.
        let _ = std::fs::write(format!("/sys/class/bdi/{}/read_ahead_kb", mount.device), READ_AHEAD_KIB.to_string());
        Ok(Self { session, mount })
    }

    /// Answers requests until the mount is gone.
    pub fn run(self) -> io::Result<()> {
        self.session.run()
    }
}

fn mount_options(source: &Path, read_only: bool, given: &[KernelOption]) -> Vec<MountOption> {
    use KernelOption as Given;
    let last_of = |pair: [Given; 2]| given.iter().rfind(|option| pair.contains(option)) == Some(&pair[0]);
    let flags = [
        (read_only, MountOption::RO),
        (last_of([Given::Dev, Given::NoDev]), MountOption::Dev),
        (last_of([Given::Suid, Given::NoSuid]), MountOption::Suid),
        (last_of([Given::NoExec, Given::Exec]), MountOption::NoExec),
        (last_of([Given::NoAtime, Given::Atime]), MountOption::NoAtime),
        (last_of([Given::Sync, Given::Async]), MountOption::Sync),
        (given.contains(&Given::DirSync), MountOption::DirSync),
    ];
    let always = [
        MountOption::FSName(source.to_string_lossy().into_owned()),
        // Not `Subtype`, which fuser passes to fusermount3 but not to the kernel.
        MountOption::CUSTOM("subtype=warmfs".into()),
        // A cache hit skips the source's permission checks, so the kernel must make them.
        MountOption::DefaultPermissions,
    ];
    always.into_iter().chain(flags.into_iter().filter_map(|(is_set, option)| is_set.then_some(option))).collect()
}

/// A notification fails only if the kernel has forgotten the node or the mount, which is just as good.
impl Kernel for Notifier {
    fn expire_attrs(&self, node: NodeId) {
        let _ = self.inval_inode(INodeNo(node.0), -1, 0);
    }

    fn drop_pages(&self, node: NodeId) {
        let _ = self.inval_inode(INodeNo(node.0), 0, 0);
    }

    fn forget_name(&self, parent: NodeId, name: &OsStr) {
        let _ = self.inval_entry(INodeNo(parent.0), name);
    }
}
