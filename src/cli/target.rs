//! Where `status`, `prefetch`, `evict` and `refresh` do their work: in a mount, in a run, or else on the cache itself.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use super::mount_flags::{self, Flags};
use crate::control::{Connection, Endpoint};
use crate::daemon::{Plan, Unmounted};
use crate::fuse::mounts::{Mount, resolve};

/// The rest of the mount flags are taken too, so that a script can pass one set to every command.
const SHOWN_FLAGS: [&str; 7] =
    ["cache_dir", "disk_size", "namespace", "remote", "remote_plain", "secret_file", "token_file"];

/// The flags that say which cache is meant, where no daemon does.
pub struct CacheFlags(Flags);

/// Which runs are meant, if several have the path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Runs {
    /// The latest of those that hold the path, and have the cache that the flags name.
    Latest,
    /// All with that cache which have anything at or below the path.
    AllOnCache,
    /// The same, whatever their cache.
    All,
}

#[derive(Clone)]
pub struct Target {
    server: Server,
    /// Relative to its source. There is at least one.
    pub paths: Vec<PathBuf>,
}

#[derive(Clone)]
enum Server {
    Daemon(Endpoint),
    ThisProcess(Plan),
}

pub struct Connected {
    pub connection: Connection,
    _unmounted: Option<Unmounted>,
}

impl CacheFlags {
    /// Groups the paths by who serves them. Each path is in at least one target.
    pub fn locate(&self, matches: &ArgMatches, paths: &[PathBuf], runs: Runs) -> anyhow::Result<Vec<Target>> {
        let mut targets: Vec<Target> = Vec::new();
        for path in paths {
            for (server, relative) in self.servers_of(matches, path, runs)? {
                match targets.iter_mut().find(|target| target.server.is_same(&server)) {
                    Some(target) => target.paths.push(relative),
                    None => targets.push(Target { server, paths: vec![relative] }),
                }
            }
        }
        Ok(targets)
    }

    fn servers_of(&self, matches: &ArgMatches, path: &Path, runs: Runs) -> anyhow::Result<Vec<(Server, PathBuf)>> {
        let endpoints =
            if runs == Runs::Latest { Endpoint::all_holding(path)? } else { Endpoint::all_overlapping(path)? };
        if endpoints.is_empty() {
            return Ok(vec![self.unmounted(matches, path)?]);
        }
        let is_in_mount = endpoints.iter().any(|(endpoint, _)| endpoint.run_socket.is_none());
        if is_in_mount && !Flags::typed(matches)?.is_empty() {
            log::warn!("{} is in a mount, whose own cache flags count", path.display());
        }
        let flags = if is_in_mount { None } else { Some(self.0.with_environment(matches)?) };
        let resolved = resolve(path)?;

        let mut servers = Vec::new();
        let mut is_held = false;
        for (endpoint, relative) in endpoints {
            let has_the_cache = match &flags {
                Some(flags) => !flags.name_another_cache(&endpoint.describe()?),
                None => true,
            };
            is_held |= has_the_cache && resolved.starts_with(&endpoint.mount.mountpoint);
            if has_the_cache || runs == Runs::All {
                servers.push((Server::Daemon(endpoint), relative));
            }
            if is_held && runs == Runs::Latest {
                break;
            }
        }
        if servers.is_empty() {
            log::warn!("the run on {} is left out: the flags or WARMFS_ variables name another cache", path.display());
        }
        // A path that has gone is news only to the runs.
        if !is_held && (servers.is_empty() || path.exists()) {
            servers.push(self.unmounted(matches, path)?);
        }
        Ok(servers)
    }

    /// A file counts as being in its directory.
    fn unmounted(&self, matches: &ArgMatches, path: &Path) -> anyhow::Result<(Server, PathBuf)> {
        let path = path.canonicalize().with_context(|| format!("cannot use the path '{}'", path.display()))?;
        let directory = path.parent().filter(|_| !path.is_dir()).unwrap_or(&path);
        // A dataset has the same entries as a live mount, and stored listings besides.
        let mut flags = vec!["--immutable".into()];
        flags.extend(self.0.given(matches)?);
        let plan = Plan { source: directory.into(), mountpoint: directory.into(), flags };
        Ok((Server::ThisProcess(plan), path.strip_prefix(directory)?.to_owned()))
    }
}

impl Server {
    fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Daemon(one), Self::Daemon(other)) => one.mount.device == other.mount.device,
            (Self::ThisProcess(one), Self::ThisProcess(other)) => one.source == other.source,
            _ => false,
        }
    }
}

impl Target {
    pub fn connect(&self) -> anyhow::Result<Connected> {
        match &self.server {
            Server::Daemon(endpoint) => {
                Ok(Connected { connection: Connection::to(endpoint.clone())?, _unmounted: None })
            }
            Server::ThisProcess(plan) => {
                if std::io::stderr().is_terminal() {
                    log::info!("working on the cache of `warmfs run {}`", plan.source.display());
                }
                let unmounted = Unmounted::open(&mount_flags::parse(plan)?)?;
                Ok(Connected { connection: unmounted.connect()?, _unmounted: Some(unmounted) })
            }
        }
    }

    pub fn source(&self) -> &Path {
        match &self.server {
            Server::Daemon(endpoint) => &endpoint.mount.source,
            Server::ThisProcess(plan) => plan.source.as_ref(),
        }
    }

    /// Where its users find the source's files.
    pub fn mountpoint(&self) -> &Path {
        match &self.server {
            Server::Daemon(endpoint) => &endpoint.mount.mountpoint,
            Server::ThisProcess(plan) => plan.mountpoint.as_ref(),
        }
    }

    /// The other directories of its run that lie below one of its paths, the outer ones first.
    pub fn inner_directories(&self, path: &Path) -> anyhow::Result<Vec<Self>> {
        let Server::Daemon(endpoint) = &self.server else { return Ok(Vec::new()) };
        let inner = endpoint.inner_directories(&self.source().join(path))?;
        Ok(inner.into_iter().map(|endpoint| Self::whole(Server::Daemon(endpoint))).collect())
    }

    /// Whoever stores the files of `directory` under the keys that the job looks for, if a run is given that directory.
    pub fn for_directory(&self, directory: &Path) -> anyhow::Result<Self> {
        if let Server::ThisProcess(plan) = &self.server {
            let plan = Plan { source: directory.into(), mountpoint: directory.into(), flags: plan.flags.clone() };
            return Ok(Self::whole(Server::ThisProcess(plan)));
        }
        let inner = self.inner_directories(Path::new(""))?;
        Ok(inner.into_iter().rfind(|inner| directory.starts_with(inner.source())).unwrap_or_else(|| self.clone()))
    }

    fn whole(server: Server) -> Self {
        Self { server, paths: vec![PathBuf::new()] }
    }

    /// The mount, if this process sees it.
    pub fn visible_mount(&self) -> Option<&Mount> {
        match &self.server {
            Server::Daemon(Endpoint { mount, run_socket: None }) => Some(mount),
            _ => None,
        }
    }
}

impl FromArgMatches for CacheFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Flags::from_arg_matches(matches).map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.update_from_arg_matches(matches)
    }
}

impl Args for CacheFlags {
    fn augment_args(command: Command) -> Command {
        let own: Vec<_> = command.get_arguments().map(|argument| argument.get_id().clone()).collect();
        let present = |argument: Arg| {
            if own.contains(argument.get_id()) {
                return argument;
            }
            let is_shown = SHOWN_FLAGS.contains(&argument.get_id().as_str());
            argument.hide(!is_shown).help_heading("Which cache, with no mount or run")
        };
        Flags::augment_args(command).mut_args(present)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
