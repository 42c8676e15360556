//! `warmfs mount`: getting a connection to the kernel for a mount point, and becoming its keeper.

use std::os::fd::{AsRawFd, OwnedFd};
use std::process::ExitCode;

use anyhow::{Context, ensure};

use super::detach::{self, Side};
use super::keeper::{Events, Keeper, Ties};
use super::mountpoint::claim;
use super::settings::{Parse, Plan, Settings};
use super::state::{Attachment, MountState, Origin, State};
use super::sweeper;
use crate::control::Connection;
use crate::fuse::device::{self, KernelOption};
use crate::fuse::mounts::{Mount, WhenBusy, resolve};
use crate::fuse::sees_one_user;
use crate::logging;

/// Mounts, and serves until the mount ends. Unless in the foreground, this process returns once it answers.
pub fn mount(plan: Plan, foreground: bool, parse: Parse) -> anyhow::Result<ExitCode> {
    let settings = parse(&plan)?;
    if settings.kernel_options.contains(&KernelOption::Remount) {
        return remount(settings);
    }
    let given = device::number_in(&settings.mountpoint).map(device::adopt).transpose()?;
    let mut waiting_parent = None;
    if !foreground {
        match detach::fork(given.as_ref().map(AsRawFd::as_raw_fd))? {
            Side::Parent(outcome) => return Ok(outcome),
            Side::Daemon(parent) => waiting_parent = Some(parent),
        }
    }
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
    let attachment = Attachment { device, device_number, maps_owners: sees_one_user(), is_roots_run: false };
    let mount = MountState::new(plan, &Origin::Foreign, &source, attachment)?;
    Keeper::new(State::new(Origin::Foreign, vec![mount]), Ties::default(), parse, Events::new()?)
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
    let attachment = Attachment { device, device_number, maps_owners: sees_one_user(), is_roots_run: false };
    let ties = Ties { watched, ..Ties::default() };
    let keeper = MountState::new(plan, &Origin::Own, &source, attachment)
        .and_then(|state| Keeper::new(State::new(Origin::Own, vec![state]), ties, parse, events));
    keeper.inspect_err(|_| drop(mount.unmount(WhenBusy::Abort)))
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
