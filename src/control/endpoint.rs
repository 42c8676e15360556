//! Which daemon a path belongs to: that of a mount which we see, or else those of the caller's runs.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::geteuid;

use super::runs::{self, RunSocket};
use super::tunnel::Entrance;
use super::{Connection, Description};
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

fn resolve(path: &Path) -> anyhow::Result<PathBuf> {
    mounts::resolve(path).with_context(|| format!("cannot use the path '{}'", path.display()))
}

fn chosen_run() -> Option<String> {
    std::env::var(CHOICE_VARIABLE).ok().filter(|choice| !choice.is_empty())
}

fn no_such_run(path: &Path) -> String {
    format!("{CHOICE_VARIABLE} names no run that has {}; see `warmfs list`", path.display())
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
        let resolved = resolve(path)?;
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

    /// Whoever serves anything at or below `path`, each with the part that it has, relative to its source.
    /// A mount comes first, and then the earliest run, since the later ones may read through it.
    pub fn all_overlapping(path: &Path) -> anyhow::Result<Vec<(Self, PathBuf)>> {
        let resolved = resolve(path)?;
        let visible = mount_holding(&resolved)?;
        let mut runs = Self::runs_overlapping(&resolved);
        if let Some(choice) = chosen_run() {
            runs.retain(|(_, described)| described.is_called(&choice));
            ensure!(visible.is_some() || !runs.is_empty(), no_such_run(path));
        }
        let mut endpoints: Vec<Self> = runs.into_iter().map(|(endpoint, _)| endpoint).collect();
        if let Some(mount) = visible {
            match endpoints.iter_mut().find(|endpoint| endpoint.mount.device == mount.device) {
                Some(endpoint) => *endpoint = mount.into(),
                None if runs::has_mount(&mount) => endpoints.push(mount.into()),
                None => endpoints.insert(0, mount.into()),
            }
        }
        let with_path = |endpoint: Self| {
            let relative = endpoint.mount.relative(&resolved).unwrap_or_default();
            (endpoint, relative)
        };
        Ok(endpoints.into_iter().map(with_path).collect())
    }

    /// The other directories of this one's run that lie below `path`, the outer ones first.
    pub fn inner_directories(&self, path: &Path) -> anyhow::Result<Vec<Self>> {
        if !runs::has_mount(&self.mount) {
            return Ok(Vec::new());
        }
        let worker = self.describe()?.pid;
        let mut inner = Vec::new();
        for (endpoint, described) in Self::runs_overlapping(path) {
            let is_below = endpoint.mount.source.starts_with(path) && endpoint.mount.device != self.mount.device;
            if described.pid == worker && is_below {
                inner.push(endpoint);
            }
        }
        inner.sort_by(|one, other| one.mount.source.cmp(&other.mount.source));
        Ok(inner)
    }

    pub fn describe(&self) -> anyhow::Result<Description> {
        Connection::to(self.clone())?.describe()
    }

    /// Those of the innermost directory that any run has.
    fn runs_holding(path: &Path) -> anyhow::Result<Vec<Self>> {
        let choice = chosen_run();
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
        ensure!(choice.is_none(), no_such_run(path));
        Ok(Vec::new())
    }

    /// Of each run, the innermost directory that holds `path`, and those below it. The earliest come first.
    fn runs_overlapping(path: &Path) -> Vec<(Self, Description)> {
        // A socket's name has only a hash of its directory, so every run is asked.
        let all: Vec<_> = runs::all().iter().rev().filter_map(|run| Self::ask_run(run, path)).collect();
        let is_covered = |directory: &Path, worker: u32| {
            all.iter().any(|(other, described)| {
                let inner = &other.mount.source;
                described.pid == worker && inner != directory && inner.starts_with(directory) && path.starts_with(inner)
            })
        };
        let overlaps = |(endpoint, described): &&(Self, Description)| {
            let directory = &endpoint.mount.source;
            directory.starts_with(path) || (path.starts_with(directory) && !is_covered(directory, described.pid))
        };
        all.iter().filter(overlaps).cloned().collect()
    }

    /// `None` if it has ended. Only one that is known to hold `path` is waited for without a limit.
    fn ask_run(run: &RunSocket, path: &Path) -> Option<(Self, Description)> {
        let mut connection = Connection::to_own_socket(&run.name)?;
        if !path.ancestors().any(|directory| run.serves(directory)) {
            connection = connection.with_patience(PATIENCE).ok()?;
        }
        let asked = Instant::now();
        match connection.describe() {
            Ok(described) => Some((Self::of_run(&run.name, described.source.as_ref())?, described)),
            Err(_) if asked.elapsed() < PATIENCE || !run.is_ours() => None,
            Err(_) => {
                log::warn!("a run of yours does not answer, and is left out even if it lies below {}", path.display());
                None
            }
        }
    }

    fn is_called(&self, name: &str) -> bool {
        let connection = Connection::to(self.clone()).and_then(|connection| connection.with_patience(PATIENCE));
        connection.and_then(Connection::describe).is_ok_and(|described| described.is_called(name))
    }
}
