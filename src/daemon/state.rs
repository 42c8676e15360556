//! What the keeper holds, and gives to each worker.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::exec::Fd;
use super::settings::Plan;
use crate::control::{self, RunDetails};
use crate::fs::table::Table;
use crate::fuse::{self, Init, Journal, Negotiated};
use crate::source::Source;
use crate::trace;

/// Who made the mounts.
#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
pub enum Origin {
    /// The keeper, which can also take its mount away.
    Own,
    /// Whoever passed `/dev/fd/N`.
    Foreign,
    /// `warmfs run`, in the command's mount namespace.
    Run(RunDetails),
}

impl Origin {
    pub fn run(&self) -> Option<&RunDetails> {
        match self {
            Self::Run(details) => Some(details),
            Self::Own | Self::Foreign => None,
        }
    }
}

#[derive(Deserialize, Serialize)]
pub struct State {
    pub origin: Origin,
    /// One, or one for each directory of a run. They have the same flags for the caches, the trace and the log.
    pub mounts: Vec<MountState>,
    /// Its path may have been moved, or be a container's.
    pub trace: Option<(trace::Handover, Fd)>,
    pub restarts: u64,
}

impl State {
    pub fn new(origin: Origin, mounts: Vec<MountState>) -> Self {
        Self { origin, mounts, trace: None, restarts: 0 }
    }

    pub fn first(&self) -> &MountState {
        &self.mounts[0]
    }

    /// Whether any worker has been ready yet.
    pub fn has_served(&self) -> bool {
        self.first().negotiated.is_some()
    }

    pub fn is_connected(&self) -> bool {
        self.mounts.iter().any(MountState::is_connected)
    }

    pub fn held(&self) -> impl Iterator<Item = &Fd> {
        self.mounts.iter().flat_map(|mount| mount.held.values())
    }
}

/// A new connection to the kernel.
pub struct Attachment {
    pub device: OwnedFd,
    pub device_number: Option<String>,
    /// Whether the mount was made in a user namespace that maps only our own ids.
    pub maps_owners: bool,
    /// Its mounts let every user in, since the command may go on as another.
    pub is_roots_run: bool,
}

#[derive(Deserialize, Serialize)]
pub struct MountState {
    pub plan: Plan,
    pub device: Fd,
    pub device_number: Option<String>,
    pub maps_owners: bool,
    pub is_roots_run: bool,
    pub init: Init,
    /// `None` until the first worker is ready.
    pub negotiated: Option<Negotiated>,
    /// The mount may cover the source's path.
    pub source_root: Fd,
    pub control_socket: Fd,
    pub control_socket_name: String,
    pub table: Fd,
    pub journal: Fd,
    /// What the filesystem has asked us to keep open.
    pub held: HashMap<u64, Fd>,
}

impl MountState {
    pub fn new(plan: Plan, origin: &Origin, source: &Source, attachment: Attachment) -> anyhow::Result<Self> {
        let Attachment { device, device_number, maps_owners, is_roots_run } = attachment;
        let label = origin.run().map(|_| control::runs::label(Path::new(&plan.mountpoint))).unwrap_or_default();
        let control_socket_name = control::socket::new_name(device_number.as_deref(), &label);
        let listener = control::socket::listen(&control_socket_name).context("cannot open the control socket")?;
        Ok(Self {
            init: Init::read(device.as_fd()).context("cannot begin the connection to the kernel")?,
            control_socket: Fd(listener.into()),
            control_socket_name,
            source_root: Fd(source.root().try_clone_to_owned()?),
            table: Fd(Table::create()?),
            journal: Fd(Journal::create()?),
            device: Fd(device),
            negotiated: None,
            held: HashMap::new(),
            plan,
            device_number,
            maps_owners,
            is_roots_run,
        })
    }

    pub fn is_connected(&self) -> bool {
        fuse::is_connected(&self.device)
    }
}
