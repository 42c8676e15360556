//! `warmfs list`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use serde::Serialize;

use crate::control::{Connection, Description, is_warmfs, runs};
use crate::fuse::mounts::Mount;
use crate::text::{printable, table};

/// For all mounts together, so that one that hangs does not hide the others.
const PATIENCE: Duration = Duration::from_secs(5);

/// Show the mounts that you can see, and your runs
///
/// What a mount's daemon does not tell is null, or a dash: it has died, or is another user's.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs list --json")]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Row {
    mountpoint: String,
    source: String,
    immutable: Option<bool>,
    cache_dir: Option<String>,
    remote: Option<String>,
    pid: Option<u32>,
    version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    run: Option<Run>,
}

#[derive(Serialize)]
struct Run {
    program: String,
    job: Option<String>,
}

impl Row {
    fn from_mount_table(mount: &Mount) -> Self {
        let [mountpoint, source] = [&mount.mountpoint, &mount.source].map(|path| path.to_string_lossy().into_owned());
        Self { mountpoint, source, ..Self::default() }
    }

    fn of_mount(mount: Mount) -> Option<Self> {
        if !is_warmfs(&mount) {
            return None;
        }
        let mountpoint = mount.mountpoint.to_string_lossy().into_owned();
        Some(Self::described(mountpoint, Connection::open(mount).ok()?.describe().ok()?))
    }

    fn of_run(socket_name: &str) -> Option<Self> {
        let described = Connection::to_own_socket(socket_name)?.describe().ok()?;
        Some(Self::described(described.source.to_string_lossy().into_owned(), described))
    }

    fn described(mountpoint: String, described: Description) -> Self {
        Self {
            mountpoint,
            source: described.source.to_string_lossy().into_owned(),
            immutable: Some(described.immutable),
            cache_dir: described.cache_dir.map(|path| path.to_string_lossy().into_owned()),
            remote: described.remote,
            pid: Some(described.pid),
            version: Some(described.version),
            run: described.run.map(|run| Run { program: run.program, job: run.job }),
        }
    }

    fn cells(self) -> Vec<String> {
        let mode = self.immutable.map(|immutable| if immutable { "immutable" } else { "live" }.to_owned());
        let pid = self.pid.map(|pid| pid.to_string());
        let run = self.run.map(|run| run.job.unwrap_or(run.program));
        let cells =
            [Some(self.mountpoint), Some(self.source), mode, self.cache_dir, self.remote, pid, self.version, run];
        cells.iter().map(|cell| printable(cell.as_deref().unwrap_or("-"))).collect()
    }
}

/// Asks on a thread of its own.
fn ask(question: impl FnOnce() -> Option<Row> + Send + 'static) -> std::io::Result<Receiver<Option<Row>>> {
    let (answer, answered) = crossbeam_channel::bounded(1);
    std::thread::Builder::new().spawn(move || drop(answer.send(question())))?;
    Ok(answered)
}

fn rows() -> anyhow::Result<Vec<Row>> {
    let deadline = Instant::now() + PATIENCE;
    let mounts = Mount::all()?;
    let mut runs = runs::all();
    // A run that we are in is among the mounts.
    runs.retain(|run| mounts.iter().all(|mount| mount.device != run.device));

    let mut asked = Vec::new();
    for mount in mounts {
        let unanswered = mount.is_named_warmfs.then(|| Row::from_mount_table(&mount));
        asked.push((ask(move || Row::of_mount(mount))?, unanswered));
    }
    for run in runs.into_iter().rev() {
        asked.push((ask(move || Row::of_run(&run.name))?, None));
    }
    let mut rows = Vec::new();
    for (answered, unanswered) in asked {
        rows.extend(answered.recv_deadline(deadline).ok().flatten().or(unanswered));
    }
    Ok(rows)
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let rows = rows()?;
        if self.json {
            super::print(&(serde_json::to_string_pretty(&rows)? + "\n"))?;
        } else if !rows.is_empty() {
            let header = ["mount point", "source", "mode", "cache", "remote", "pid", "version", "run"];
            let mut lines = vec![header.map(String::from).to_vec()];
            lines.extend(rows.into_iter().map(Row::cells));
            super::print(&table(&lines))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
