//! `warmfs evict`.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::control::{Connection, Request};
use crate::text::size;

/// Unpin paths in a mount, and drop them from this machine's caches
///
/// The source and the remote keep their copies, and a job that is reading goes on. Goes on past a path
/// that fails, and then exits 1.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs evict /mnt/datasets/coco")]
pub struct Args {
    /// Files or directories in a mount
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Instead, keep the data and drop every pin in the mount's cache directory, also of files that are gone
    #[arg(long)]
    unpin_all: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        super::exit_on_interrupt()?;
        let by_mount = Connection::locate_all(&self.paths)?;
        if self.unpin_all {
            for (mount, _) in by_mount {
                Connection::open(mount)?.request(&Request::UnpinAll)?;
            }
            return Ok(ExitCode::SUCCESS);
        }
        let (mut dropped, mut unpinned, mut failed) = (0, 0, 0);
        for (mount, paths) in by_mount {
            let mut connection = Connection::open(mount)?;
            connection.send(&Request::Evict)?;
            connection.send_paths(paths)?;
            let findings = super::survey::follow(&mut connection, |_, _| {})?;
            dropped += findings.total.cached_bytes;
            unpinned += findings.total.pinned_bytes;
            failed += findings.failed_paths;
        }
        super::print(&format!("{} evicted, {} unpinned\n", size(dropped), size(unpinned)))?;
        Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
