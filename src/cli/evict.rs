//! `warmfs evict`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::target::{CacheFlags, Runs};
use crate::control::Request;
use crate::text::size;

/// Unpin paths, and drop them from this machine's caches
///
/// The source and the remote keep their copies, and a job that is reading goes on. Goes on past a path
/// that fails, and then exits 1.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs evict /mnt/datasets/coco")]
pub struct Args {
    /// Files or directories in a mount or a run, or directories that `warmfs run` is given
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Instead, keep the data and drop every pin in the mount's cache directory, also of files that are gone
    #[arg(long)]
    unpin_all: bool,
    #[command(flatten)]
    cache: CacheFlags,
}

impl Args {
    pub fn run(self, matches: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
        super::exit_on_interrupt()?;
        let targets = self.cache.locate(matches, &self.paths, Runs::AllOnCache)?;
        if self.unpin_all {
            for target in targets {
                target.connect()?.connection.request(&Request::UnpinAll)?;
            }
            return Ok(ExitCode::SUCCESS);
        }
        let mut dropped = 0;
        let mut unpinned = 0;
        let mut failed = 0;
        for target in targets {
            let mut daemon = target.connect()?;
            let connection = &mut daemon.connection;
            connection.send(&Request::Evict)?;
            connection.send_paths(target.paths)?;
            let findings = super::survey::follow(connection, |_, _| {})?;
            dropped += findings.total.cached_bytes;
            unpinned += findings.total.pinned_bytes;
            failed += findings.failed_paths;
        }
        super::print(&format!("{} evicted, {} unpinned\n", size(dropped), size(unpinned)))?;
        Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
