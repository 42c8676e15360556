//! How the first rank's command process and the new keeper make the mounts between them.
//!
//! The keeper stays outside the namespace, where it sees the real source and its real owners.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::ExitCode;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::directories::Directory;
use super::job::Job;
use super::namespace::{Namespace, Place};
use super::staging::{self, Staged};
use crate::control::RunDetails;
use crate::daemon::detach;
use crate::daemon::keeper::ranks::{FromRank, Ranks, ToRank};
use crate::daemon::keeper::{Events, Keeper, Ties};
use crate::daemon::link::Link;
use crate::daemon::settings::Parse;
use crate::daemon::state::{Attachment, MountState, Origin, State};
use crate::fuse::sees_one_user;
use crate::logging;

/// From the keeper: where it has mounted each directory, if it could.
type StagedPaths = Vec<Option<OsString>>;

/// From the command's process, for each directory in turn.
#[derive(Deserialize, Serialize)]
enum Attached {
    Bound,
    /// Carries the connection.
    Mounted {
        device_number: String,
        is_unprivileged: bool,
    },
}

/// What the keeper of a run starts with.
pub struct NewKeeper<'a> {
    pub directories: &'a [Directory],
    pub details: RunDetails,
    pub job: Option<&'a Job>,
    pub first_rank: Link,
    pub listener: Option<OwnedFd>,
    pub parse: Parse,
}

impl NewKeeper<'_> {
    /// Signals stay blocked in the keeper and its workers: whatever a scheduler sends, the command needs them to the end.
    pub fn keep(self) -> anyhow::Result<ExitCode> {
        let mut kept = vec![self.first_rank.as_fd().as_raw_fd()];
        kept.extend(self.listener.as_ref().map(AsRawFd::as_raw_fd));
        // SAFETY: this process exits without returning to those who own the others.
        unsafe { detach::close_inherited(&kept) };
        detach::silence_input_and_output()?;
        rustix::process::setsid()?;
        logging::set_starting(true);
        self.directories[0].settings.open_log()?;

        let origin = Origin::Run(self.details.clone());
        let mut staged = Vec::new();
        let Some(mounts) = self.attach(&origin, &mut staged)? else { return Ok(ExitCode::FAILURE) };
        let (rank, expected) = self.job.map_or((None, 0), |job| (job.rank.clone(), job.expected_ranks));
        let ties = Ties { ranks: Some(Ranks::new(self.first_rank, rank, self.listener, expected)), ..Ties::default() };
        let keeper = Keeper::new(State::new(origin, mounts), ties, self.parse, Events::new()?)?;
        // While the worker starts.
        drop(staged);
        keeper.keep()
    }

    /// `None` if the command's process has failed, and has said why.
    fn attach(&self, origin: &Origin, staged: &mut Vec<Staged>) -> anyhow::Result<Option<Vec<MountState>>> {
        let sources = self.directories.iter().map(|directory| directory.settings.open_source());
        let sources = sources.collect::<anyhow::Result<Vec<_>>>()?;
        let mut paths = StagedPaths::new();
        let mut attachments = Vec::new();
        for directory in self.directories {
            match stage(directory) {
                Some((mount, attachment)) => {
                    paths.push(Some(mount.path().into()));
                    attachments.push(Some(attachment));
                    staged.push(mount);
                }
                None => {
                    paths.push(None);
                    attachments.push(None);
                }
            }
        }
        self.first_rank.tell(&paths);

        let mut mounts = Vec::new();
        for ((directory, source), staged_attachment) in self.directories.iter().zip(sources).zip(attachments) {
            let attachment = match self.first_rank.receive() {
                Some((Some(Attached::Bound), _)) => staged_attachment,
                Some((Some(Attached::Mounted { device_number, is_unprivileged }), mut devices)) => {
                    let is_roots_run = !is_unprivileged;
                    let maps_owners = is_unprivileged || sees_one_user();
                    devices.pop().map(|device| Attachment {
                        device,
                        device_number: Some(device_number),
                        maps_owners,
                        is_roots_run,
                    })
                }
                _ => return Ok(None),
            };
            let attachment = attachment.context("the mount's connection did not arrive")?;
            mounts.push(MountState::new(directory.plan.clone(), origin, &source, attachment)?);
        }
        Ok(Some(mounts))
    }
}

fn stage(directory: &Directory) -> Option<(Staged, Attachment)> {
    if !staging::is_useful() {
        return None;
    }
    match Staged::mount(&directory.settings) {
        Ok((staged, device, number)) => {
            Some((staged, Attachment { device, device_number: Some(number), maps_owners: false, is_roots_run: false }))
        }
        Err(error) => {
            // Standard error is the command's.
            if directory.settings.log_file.is_some() {
                log::info!("every file in {} will show as yours: {error:#}", directory.path().display());
            }
            None
        }
    }
}

/// The command's side. Gives the files that keep the namespace alive, or `None` if the keeper has failed and said why.
pub fn make_namespace(directories: &[Directory], keeper: &Link) -> anyhow::Result<Option<Vec<OwnedFd>>> {
    let Some((Some::<StagedPaths>(paths), _)) = keeper.receive() else { return Ok(None) };
    let namespace = Namespace::create()?;
    let staged = paths.iter().map(|path| path.as_ref().map(|path| Place::of(path.as_ref())).transpose());
    let staged = staged.collect::<anyhow::Result<Vec<_>>>()?;

    // Inner directories first, since no path leads through a mount until the worker serves it.
    let mut inner_first: Vec<_> = directories.iter().zip(staged).enumerate().collect();
    inner_first.sort_by_key(|(_, (directory, _))| Reverse(directory.path()));
    let mut messages = Vec::new();
    let mut covered = Vec::new();
    for (index, (directory, staged)) in inner_first {
        if let Some(staged) = staged {
            namespace.bind(&staged, directory.path())?;
            messages.push((index, Attached::Bound, None));
        } else {
            let (device, device_number) = namespace.mount(&directory.settings)?;
            let mounted = Attached::Mounted { device_number, is_unprivileged: namespace.is_unprivileged };
            messages.push((index, mounted, Some(device)));
        }
        if directories
            .iter()
            .any(|outer| outer.path() != directory.path() && directory.path().starts_with(outer.path()))
        {
            covered.push((Place::of(directory.path())?, directory.path()));
        }
    }
    messages.sort_by_key(|(index, ..)| *index);
    for (_, message, device) in messages {
        // A keeper that has gone shows below.
        let _ = keeper.send_with(&message, device.as_ref().map(AsFd::as_fd).as_slice());
    }
    let Some((Some(ToRank::Serving), _)) = keeper.receive() else { return Ok(None) };

    for (mount, path) in covered.iter().rev() {
        namespace.move_mount(mount, path)?;
    }
    let files = namespace.files()?;
    keeper.send_with(&FromRank::Namespaces, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    Ok(Some(files))
}
