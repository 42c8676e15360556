//! A new worker's way from the keeper's state to mounts that it can serve.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde_json::json;

use super::parent::{KeeperOfMount, Parent};
use crate::control::{Handler, Server, Supervisor};
use crate::daemon::assemble::Caches;
use crate::daemon::child::Briefing;
use crate::daemon::link::Report;
use crate::daemon::settings::{Parse, Settings};
use crate::daemon::state::{MountState, Origin, State};
use crate::fs::table::Table;
use crate::fs::{Fs, Handover};
use crate::fuse::{Connection, Journal, Negotiated, Session};
use crate::service::within;
use crate::source::Source;
use crate::{logging, stats, trace};

/// Every request waits while a successor opens the caches. If they hang, the next one goes without.
const CACHE_PATIENCE: Duration = Duration::from_secs(5);

pub struct Served {
    pub fs: Arc<Fs>,
    pub session: Session,
    pub server: Arc<Server>,
}

/// What all mounts of a starting worker share.
struct Startup<'a> {
    origin: Origin,
    briefing: Briefing,
    is_new: bool,
    caches: Caches,
    mountpoints: Vec<PathBuf>,
    trace_settings: serde_json::Value,
    parent: &'a Arc<Parent>,
}

/// Takes over every mount, and tells the keeper that we are ready. No request or command is heard yet.
pub fn join_mounts(
    state: State,
    briefing: Briefing,
    parse: Parse,
    parent: &Arc<Parent>,
) -> anyhow::Result<Vec<Served>> {
    let is_new = !state.has_served();
    logging::set_starting(is_new);
    if briefing.is_detached {
        logging::detach();
    }
    let read_settings = |mount: &MountState| parse(&mount.plan).map(|settings| limited(settings, briefing));
    let all_settings = state.mounts.iter().map(read_settings).collect::<anyhow::Result<Vec<_>>>()?;
    let settings = &all_settings[0];
    if let Some(path) = &settings.log_file {
        logging::to_path(path);
    }
    stats::set_restarts(state.restarts);
    if let Some(number) = &state.first().device_number {
        crate::source::never_enter(number);
    }
    let caches = if is_new {
        Caches::open(settings, true)?
    } else {
        let settings = read_settings(state.first())?;
        within(CACHE_PATIENCE, move || Caches::open(&settings, false)).context("cannot open the caches")??
    };

    let trace_settings = trace_settings(&all_settings, &state.origin);
    if let Some(path) = settings.trace.as_ref().filter(|_| is_new) {
        start_trace(path, settings, &state.origin, trace_settings.clone())?;
    } else if let Some((handover, file)) = state.trace
        && let Err(error) = trace::resume(handover, file.0.into())
    {
        log::warn!("cannot go on with the trace: {error}");
    }
    parent.note_trace();

    let mountpoints = all_settings.iter().map(|settings| settings.mountpoint.clone()).collect();
    let startup = Startup { origin: state.origin, briefing, is_new, caches, mountpoints, trace_settings, parent };
    let mut mounts = Vec::new();
    let mut all_negotiated = Vec::new();
    for (index, (mount, settings)) in state.mounts.into_iter().zip(&all_settings).enumerate() {
        // Root's command may have unmounted one of its directories.
        if !is_new && !mount.is_connected() {
            all_negotiated.push(None);
            continue;
        }
        let (served, negotiated) = startup.join(index, mount, settings)?;
        mounts.push(served);
        all_negotiated.push(Some(negotiated));
    }
    anyhow::ensure!(!mounts.is_empty(), "the mount has gone");

    // The keeper saves and upgrades only a mount that it knows to be ready, so this comes before any request.
    if is_new {
        log::logger().flush();
    }
    logging::set_starting(false);
    parent.link.tell(&Report::Ready(all_negotiated));
    Ok(mounts)
}

/// A bare worker opens no file but the source, since one of the others kept its predecessor from starting.
fn limited(settings: Settings, briefing: Briefing) -> Settings {
    if briefing.is_bare {
        Settings { cache_dir: None, remote: None, token_file: None, secret_file: None, own_secret: false, ..settings }
    } else {
        settings
    }
}

fn trace_settings(all: &[Settings], origin: &Origin) -> serde_json::Value {
    let mut described = all[0].for_trace(origin.run());
    if all.len() > 1 {
        let describe = |one: &Settings| json!({"source": one.source.to_string_lossy(), "immutable": one.immutable});
        described["directories"] = all.iter().map(describe).collect();
    }
    described
}

fn start_trace(path: &Path, settings: &Settings, origin: &Origin, described: serde_json::Value) -> anyhow::Result<()> {
    match trace::start(path, settings.trace_max_size, described) {
        // The job's ranks on another machine have the same command line.
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy && origin.run().is_some_and(|run| run.is_shared) => {
            log::warn!("going on without the trace {}: {error}", path.display());
            Ok(())
        }
        started => started.with_context(|| format!("cannot write the trace {}", path.display())),
    }
}

impl Startup<'_> {
    fn join(&self, index: usize, state: MountState, settings: &Settings) -> anyhow::Result<(Served, Negotiated)> {
        let journal = Journal::open(state.journal.as_fd(), self.briefing.blames_requests)?;
        let source = Arc::new(Source::from_root(state.source_root.0, settings.source.clone())?);
        let table = Arc::new(Table::open(state.table.0)?);
        let descriptors = state.held.into_iter().map(|(id, descriptor)| (id, descriptor.0)).collect();
        let keeper = Arc::new(KeeperOfMount { parent: self.parent.clone(), mount: index });
        let handover = Handover { table: table.clone(), descriptors, keeper };
        let fs = self.caches.filesystem(settings, &source, handover, state.is_roots_run)?;

        let is_foreign = self.origin == Origin::Foreign;
        let negotiated =
            state.negotiated.unwrap_or_else(|| Negotiated::new(&*fs, &state.init, is_foreign, state.maps_owners));
        let handler = Handler {
            fs: fs.clone(),
            supervisor: self.parent.clone(),
            description: settings.describe(self.origin.run()),
            device_number: state.device_number.clone(),
            trace_settings: self.trace_settings.clone(),
            shows_opens: negotiated.gets_opens,
        };
        let server = Server::new(state.control_socket.0.into(), state.device.0.try_clone()?, handler);
        let below = self.mountpoints.iter().filter_map(|path| path.strip_prefix(&settings.mountpoint).ok());
        let connection = Connection {
            device: state.device.0,
            init: &state.init,
            negotiated,
            is_new: self.is_new,
            journal,
            table,
            index,
            mounts_in_process: self.mountpoints.len(),
            inner_mounts: below.filter(|path| !path.as_os_str().is_empty()).map(Path::to_owned).collect(),
        };
        let session =
            Session::join(&fs, connection, server.tunnels()?).context("cannot join the kernel's connection")?;
        Ok((Served { fs, session, server }, negotiated))
    }
}
