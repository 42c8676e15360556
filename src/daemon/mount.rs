//! `warmfs mount`: getting a connection to the kernel for a mount point, and becoming its keeper.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::detach::{self, Side};
use super::keeper::{Events, Keeper, Ties};
use super::state::{Attachment, MountState, Origin};
use super::{Parse, Plan, Settings, sweeper};
use crate::control::Connection;
use crate::fuse::device::{self, KernelOption};
use crate::fuse::mounts::{Mount, WhenBusy, resolve};
use crate::fuse::sees_one_user;
use crate::logging;

/// Any user can take the name of the lock, so the wait for it is bounded.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// Mounts, and serves until the mount ends. Unless in the foreground, this process returns once it answers.
pub fn mount(plan: Plan, foreground: bool, parse: Parse) -> anyhow::Result<ExitCode> {
    let settings = parse(&plan)?;
    if settings.kernel_options.contains(&KernelOption::Remount) {
        return remount(settings);
    }
    let given = device::number_in(&settings.mountpoint).map(device::adopt).transpose()?;
    let waiting_parent =
        match (!foreground).then(|| detach::fork(given.as_ref().map(AsRawFd::as_raw_fd))).transpose()? {
            Some(Side::Parent(outcome)) => return Ok(outcome),
            Some(Side::Daemon(parent)) => Some(parent),
            None => None,
        };
    logging::set_starting(true);
    let keeper = match given {
        Some(device) => serve_descriptor(plan, device, parse)?,
        None => mount_on_directory(plan, settings, parse)?,
    };
    keeper.releasing(waiting_parent).keep()
}

fn serve_descriptor(mut plan: Plan, device: OwnedFd, parse: Parse) -> anyhow::Result<Keeper> {
    let source = parse(&plan)?.open_source()?;
    plan.source = source.path().into();
    // Whoever mounted it may have let them in.
    plan.flags.push("--allow-other".into());
    parse(&plan)?.open_log()?;
    let device_number = device::device_number(&device);
    let attachment = Attachment { origin: Origin::Foreign, device, device_number, maps_owners: sees_one_user() };
    Keeper::new(MountState::new(plan, source, attachment)?, Ties::default(), parse, Events::new()?)
}

fn mount_on_directory(plan: Plan, mut settings: Settings, parse: Parse) -> anyhow::Result<Keeper> {
    settings.mountpoint = resolve(&settings.mountpoint)
        .with_context(|| format!("cannot use the mount point {}", settings.mountpoint.display()))?;
    // First, since a dead mount may cover the source. The lock is not held while we wait for that.
    drop(claim(&settings.mountpoint)?);
    let source = settings.open_source()?;
    settings.source = source.path().into();
    settings.check_mountpoint(&source)?;
    settings.open_log()?;
    let plan = Plan { source: settings.source.clone().into(), mountpoint: settings.mountpoint.clone().into(), ..plan };

    // Held to the end, so that what a failed start takes away is its own mount.
    let _lock = claim(&settings.mountpoint)?;
    warn_of_hidden_entries(&settings);
    // Not earlier, so that a start that hangs on the source can be ended; not later, or the mount would be left dead.
    let events = Events::new()?;
    let is_swept = settings.kernel_options.contains(&KernelOption::AutoUnmount);
    let watched = is_swept.then(|| sweeper::start(&settings.mountpoint)).transpose()?;
    let device = settings.mount_options().mount()?;
    let mount = Mount::at(&settings.mountpoint)?.context("the new mount is missing from /proc/self/mountinfo")?;
    let device_number = Some(mount.device.clone());
    let attachment = Attachment { origin: Origin::Own, device, device_number, maps_owners: sees_one_user() };
    let ties = Ties { watched, ..Ties::default() };
    let keeper = MountState::new(plan, source, attachment).and_then(|state| Keeper::new(state, ties, parse, events));
    keeper.inspect_err(|_| drop(mount.unmount(WhenBusy::Abort)))
}

/// Clears dead mounts away, and refuses a live one. While the result is held, no other command mounts there.
pub(super) fn claim(mountpoint: &Path) -> anyhow::Result<Option<UnixDatagram>> {
    // A lock on the directory itself would be covered by the first mount.
    let namespace = std::fs::metadata("/proc/self/ns/mnt").map_or(0, |link| link.ino());
    let name = format!("warmfs-mounting/{namespace}/{}", blake3::hash(mountpoint.as_os_str().as_encoded_bytes()));
    let (address, began) = (SocketAddr::from_abstract_name(name)?, Instant::now());
    let lock = loop {
        match UnixDatagram::bind_addr(&address) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse && began.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(Duration::from_millis(2));
            }
            bound => break bound.ok(),
        }
    };
    while let Some(mount) = Mount::at(mountpoint)? {
        let is_dead = !answers(&mount) && mount.is_dead();
        ensure!(is_dead, "{} is already mounted; run `warmfs unmount` on it first", mountpoint.display());
        mount.unmount(WhenBusy::Detach)?;
    }
    Ok(lock)
}

/// The mount itself would hang with its source, and pass on the error of one that has died.
fn answers(mount: &Mount) -> bool {
    let connection = Connection::over_socket(mount).ok().flatten();
    connection.is_some_and(|connection| connection.with_patience(LOCK_PATIENCE).and_then(Connection::stats).is_ok())
}

fn warn_of_hidden_entries(settings: &Settings) {
    let first = settings.mountpoint.read_dir().ok().and_then(|mut entries| entries.next()?.ok());
    if let Some(entry) = first.filter(|_| settings.mountpoint != settings.source) {
        log::warn!(
            "{} is not empty, and the mount hides what is there, such as {}; a job may have written it while nothing was mounted",
            settings.mountpoint.display(),
            entry.file_name().display()
        );
    }
}

fn remount(mut settings: Settings) -> anyhow::Result<ExitCode> {
    settings.mountpoint = resolve(&settings.mountpoint)?;
    let place = settings.mountpoint.display();
    let mount = Mount::at(&settings.mountpoint)?.with_context(|| format!("{place} is not a warmfs mount point"))?;
    let described = Connection::open(mount.clone()).and_then(Connection::describe);
    ensure!(
        settings.refuses_writes() || !described.map_or(mount.is_read_only, |described| described.read_only),
        "{place} was mounted read-only, and cannot become writable; unmount it, and mount it again"
    );
    settings.mount_options().remount().with_context(|| format!("cannot remount {place}"))?;
    Ok(ExitCode::SUCCESS)
}
