//! `warmfs list`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::control::{Connection, is_warmfs};
use crate::fuse::mounts::Mount;
use crate::text::{printable, table};

/// For all mounts together, so that one that hangs does not hide the others.
const PATIENCE: Duration = Duration::from_secs(5);

/// Show the mounts that you can see
///
/// What a mount's daemon does not tell is null, or a dash: it has died, is another user's, or is too old.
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
}

impl Row {
    fn from_mount_table(mount: &Mount) -> Self {
        let [mountpoint, source] = [&mount.mountpoint, &mount.source].map(|path| path.to_string_lossy().into_owned());
        Self { mountpoint, source, ..Self::default() }
    }

    fn from_daemon(mount: Mount) -> Option<Self> {
        let row = Self::from_mount_table(&mount);
        let connection = Connection::open(Some(mount).filter(is_warmfs)?).ok()?;
        let pid = connection.daemon().map(|pid| pid.as_raw_pid() as u32);
        let Ok(described) = connection.describe() else { return Some(Self { pid, ..row }) };
        Some(Self {
            source: described.source.to_string_lossy().into_owned(),
            immutable: Some(described.immutable),
            cache_dir: described.cache_dir.map(|path| path.to_string_lossy().into_owned()),
            remote: described.remote,
            pid: Some(described.pid),
            version: Some(described.version),
            ..row
        })
    }

    fn cells(self) -> Vec<String> {
        let mode = self.immutable.map(|immutable| if immutable { "immutable" } else { "live" }.to_owned());
        let pid = self.pid.map(|pid| pid.to_string());
        let cells = [Some(self.mountpoint), Some(self.source), mode, self.cache_dir, self.remote, pid, self.version];
        cells.iter().map(|cell| printable(cell.as_deref().unwrap_or("-"))).collect()
    }
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (deadline, mut asked) = (Instant::now() + PATIENCE, Vec::new());
        for mount in Mount::all()? {
            let (answer, answered) = crossbeam_channel::bounded(1);
            asked.push((answered, mount.is_named_warmfs.then(|| Row::from_mount_table(&mount))));
            std::thread::Builder::new().spawn(move || answer.send(Row::from_daemon(mount)).is_ok())?;
        }
        let rows =
            asked.into_iter().filter_map(|(answered, bare)| answered.recv_deadline(deadline).ok().flatten().or(bare));
        let rows: Vec<_> = rows.collect();
        if self.json {
            super::print(&(serde_json::to_string_pretty(&rows)? + "\n"))?;
        } else if !rows.is_empty() {
            let header =
                ["mount point", "source", "mode", "cache", "remote", "pid", "version"].map(String::from).to_vec();
            super::print(&table(&[header].into_iter().chain(rows.into_iter().map(Row::cells)).collect::<Vec<_>>()))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}
