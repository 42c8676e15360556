//! What the keeper holds for a mount, and gives to each worker.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::Plan;
use super::exec::Fd;
use crate::fs::table::Table;
use crate::fuse::{Init, Journal, Terms, Users};
use crate::source::Source;
use crate::{control, trace};

/// Who made the mount.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub enum Origin {
    /// The keeper, which can also take it away.
    Own,
    /// Whoever passed `/dev/fd/N`.
    Foreign,
    /// `warmfs run`, in the command's mount namespace.
    Run,
}

/// A new connection to the kernel.
pub struct Attachment {
    pub origin: Origin,
    pub device: OwnedFd,
    pub device_number: Option<String>,
    /// Whether the mount is in a user namespace that maps only our own ids.
    pub maps_owners: bool,
}

#[derive(Deserialize, Serialize)]
pub struct MountState {
    pub plan: Plan,
    pub origin: Origin,
    pub device: Fd,
    pub device_number: Option<String>,
    pub maps_owners: bool,
    pub init: Init,
    /// `None` until the first worker is ready.
    pub terms: Option<Terms>,
    /// The mount may cover the source's path.
    pub source_root: Fd,
    pub control_socket: Fd,
    pub table: Fd,
    pub journal: Fd,
    pub users: Fd,
    /// What the filesystem has asked us to keep open.
    pub held: HashMap<u64, Fd>,
    /// Its path may have been moved, or be a container's.
    pub trace: Option<(trace::Handover, Fd)>,
    pub restarts: u64,
}

impl MountState {
    pub fn new(plan: Plan, source: Source, attachment: Attachment) -> anyhow::Result<Self> {
        let Attachment { origin, device, device_number, maps_owners } = attachment;
        Ok(Self {
            init: Init::read(device.as_fd()).context("cannot begin the connection to the kernel")?,
            control_socket: Fd(control::socket::listen(device_number.as_deref())
                .context("cannot open the control socket")?
                .into()),
            source_root: Fd(source.root().try_clone_to_owned()?),
            table: Fd(Table::create()?),
            journal: Fd(Journal::create()?),
            users: Fd(Users::create()?),
            device: Fd(device),
            terms: None,
            held: HashMap::new(),
            trace: None,
            restarts: 0,
            plan,
            origin,
            device_number,
            maps_owners,
        })
    }
}
