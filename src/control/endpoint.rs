//! Which daemon a path belongs to: that of a mount which we see, or else those of the caller's runs.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use rustix::process::geteuid;

use super::Connection;
use super::runs::{self, RunSocket};
use super::tunnel::Entrance;
use crate::fuse::mounts::{self, Mount};

/// Picks one of several runs on a directory, by its `--job` or by the pid that `warmfs list` shows.
const CHOICE_VARIABLE: &str = "WARMFS_RUN";
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Endpoint {
    pub mount: Mount,
    /// For a run that we are not in, and whose mount we therefore cannot see.
    pub run_socket: Option<String>,
}

/// A mount that someone else made for us, as `/dev/fd/N`, need not bear our name, so it is asked.
pub fn is_warmfs(mount: &Mount) -> bool {
    mount.is_named_warmfs || Entrance::find(&mount.mountpoint).is_some()
}

pub(super) fn mount_holding(path: &Path) -> io::Result<Option<Mount>> {
    Ok(Mount::any_containing(path)?.filter(is_warmfs))
}

impl From<Mount> for Endpoint {
    fn from(mount: Mount) -> Self {
        Self { mount, run_socket: None }
    }
}

impl Endpoint {
    pub fn of_run(socket_name: &str, directory: &Path) -> Option<Self> {
        let run = RunSocket::parse(socket_name)?;
        let mount = Mount {
            mountpoint: directory.into(),
            source: directory.into(),
            device: run.device,
            owner: geteuid().as_raw(),
            ..Mount::default()
        };
        Some(Self { mount, run_socket: Some(run.name) })
    }

    /// Each with the path relative to its source. Of runs, the latest comes first.
    pub fn all_holding(path: &Path) -> anyhow::Result<Vec<(Self, PathBuf)>> {
        let resolved = mounts::resolve(path).with_context(|| format!("cannot use the path '{}'", path.display()))?;
        let endpoints = match mount_holding(&resolved)? {
            Some(mount) => vec![Self::from(mount)],
            None => Self::runs_holding(&resolved)?,
        };
        let with_path = |endpoint: Self| endpoint.mount.relative(&resolved).map(|relative| (endpoint, relative));
        Ok(endpoints.into_iter().filter_map(with_path).collect())
    }

    pub fn first_holding(path: &Path) -> anyhow::Result<(Self, PathBuf)> {
        let all = Self::all_holding(path)?;
        if all.len() > 1 {
            log::warn!(
                "{} runs have {}, and this is the latest; set {CHOICE_VARIABLE} to another's job or pid in `warmfs list`",
                all.len(),
                path.display()
            );
        }
        all.into_iter().next().with_context(|| match path.canonicalize() {
            Ok(target) if path.is_symlink() => {
                format!("{} leads to {}, which is not in a warmfs mount or run", path.display(), target.display())
            }
            _ => format!("{} is not in a warmfs mount, nor in a run of yours", path.display()),
        })
    }

    /// Those of the innermost directory that any run has.
    fn runs_holding(path: &Path) -> anyhow::Result<Vec<Self>> {
        let choice = std::env::var(CHOICE_VARIABLE).ok().filter(|choice| !choice.is_empty());
        let runs = runs::all();
        for directory in path.ancestors() {
            let serving = runs.iter().filter(|run| run.serves(directory) && run.is_ours());
            let mut found: Vec<_> = serving.filter_map(|run| Self::of_run(&run.name, directory)).collect();
            if let Some(choice) = &choice {
                found.retain(|endpoint| endpoint.is_called(choice));
            }
            if !found.is_empty() {
                return Ok(found);
            }
        }
        ensure!(choice.is_none(), "{CHOICE_VARIABLE} names no run that has {}; see `warmfs list`", path.display());
        Ok(Vec::new())
    }

    fn is_called(&self, name: &str) -> bool {
        let connection = Connection::to(self.clone()).and_then(|connection| connection.with_patience(PATIENCE));
        let Ok(described) = connection.and_then(Connection::describe) else { return false };
        name == described.pid.to_string() || described.run.is_some_and(|run| run.job.as_deref() == Some(name))
    }
}
