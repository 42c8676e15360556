//! `warmfs status`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde::Serialize;

use super::target::{CacheFlags, Runs, Target};
use crate::control::{Request, Tally};
use crate::text::{printable, size, table};

const BAR_WIDTH: usize = 20;

/// Show how much of a file or tree is cached on this machine
///
/// Counts what the mount's memory and the disk cache hold, with a row for each subdirectory. Reads no
/// file data. Exits 1 if it could not look at some of the tree.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs status /nfs/imagenet")]
pub struct Args {
    /// A file or directory in a mount or a run, or a directory that `warmfs run` is given
    path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheFlags,
}

#[derive(Serialize)]
struct Status {
    #[serde(flatten)]
    total: Tally,
    directories: Vec<Row>,
    #[serde(skip)]
    failed_paths: u64,
}

#[derive(Serialize)]
struct Row {
    name: String,
    #[serde(flatten)]
    tally: Tally,
}

impl Args {
    pub fn run(self, matches: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
        super::exit_on_interrupt()?;
        let target = self.cache.locate(matches, &[self.path], Runs::Latest)?.remove(0);
        let status = Status::as_the_job_sees(&target)?;
        if status.failed_paths == 0 || status.total.files > 0 {
            super::print(&if self.json { serde_json::to_string_pretty(&status)? + "\n" } else { status.table() })?;
        }
        Ok(if status.failed_paths == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl Status {
    /// Each directory of a run has entries of its own, so an inner one's figures replace those of the one around it.
    fn as_the_job_sees(target: &Target) -> anyhow::Result<Self> {
        let path = &target.paths[0];
        let top = target.source().join(path);
        let mut status = Self::ask(target, path)?;
        let inner = target.inner_directories(path)?;
        for (index, directory) in inner.iter().enumerate() {
            let place = directory.source();
            let outer = inner[..index].iter().rfind(|outer| place.starts_with(outer.source())).unwrap_or(target);
            let covered = Self::ask(outer, place.strip_prefix(outer.source())?)?;
            let own = Self::ask(directory, Path::new(""))?;
            status.failed_paths += own.failed_paths;
            status.total.replace(covered.total, own.total);
            let name = place.strip_prefix(&top)?.iter().next().unwrap_or_default().to_string_lossy();
            if let Some(row) = status.directories.iter_mut().find(|row| row.name == name) {
                row.tally.replace(covered.total, own.total);
            }
        }
        Ok(status)
    }

    fn ask(target: &Target, path: &Path) -> anyhow::Result<Self> {
        let mut daemon = target.connect()?;
        daemon.connection.send(&Request::Status { path: path.into() })?;
        let mut directories = Vec::new();
        let add_row =
            |name: &std::ffi::OsStr, tally| directories.push(Row { name: name.to_string_lossy().into(), tally });
        let findings = super::survey::follow(&mut daemon.connection, add_row)?;
        Ok(Self { total: findings.total, directories, failed_paths: findings.failed_paths })
    }

    fn table(&self) -> String {
        let header = ["", "files", "size", "cached", "pinned", "share"].map(String::from).to_vec();
        let rows = self.directories.iter().map(|row| cells(printable(&row.name) + "/", &row.tally));
        table(&[header].into_iter().chain(rows).chain([cells("total".into(), &self.total)]).collect::<Vec<_>>())
    }
}

fn cells(name: String, tally: &Tally) -> Vec<String> {
    // Rounded down, so that 100% means every byte.
    let percent =
        (u128::from(tally.cached_bytes) * 100).checked_div(tally.bytes.into()).map(|percent| percent.min(100));
    let bar = percent.map(|percent| format!("[{:.<BAR_WIDTH$}]", "#".repeat(percent as usize * BAR_WIDTH / 100)));
    let share = percent.map_or("-".into(), |percent| format!("{percent}%"));
    let sizes = [tally.bytes, tally.cached_bytes, tally.pinned_bytes].map(size);
    [name, tally.files.to_string()].into_iter().chain(sizes).chain([share]).chain(bar).collect()
}
