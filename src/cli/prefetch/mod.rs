//! `warmfs prefetch`.

mod follow;
mod lines;
pub mod list;
mod page_cache;
mod traced;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use clap::error::ErrorKind;
use indicatif::{ProgressBar, ProgressStyle};

use lines::LineResolver;

use super::target::{CacheFlags, Runs, Target};
use crate::control::{Reply, Request};
use crate::readahead::Progress;
use crate::report::{FilesRead, files_read_in};
use crate::text::size;

type Paths = Box<dyn Iterator<Item = PathBuf> + Send>;

/// Fill the disk and the remote for some paths
///
/// Returns when they are stored. Goes on past a file that fails, and then exits 1, as it does when a
/// PUT failed or some data fitted in no tier.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  warmfs prefetch /mnt/imagenet/train\n  warmfs prefetch /mnt/imagenet --files-from train.txt"
)]
pub struct Args {
    /// Files or directories in a mount or a run, or directories that `warmfs run` is given
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Only the files in this list, one a line, relative to the one PATH; - is standard input
    #[arg(long, value_name = "FILE")]
    files_from: Option<PathBuf>,
    /// Only the files below PATH that this trace's run read, in its order
    #[arg(long, value_name = "TRACE")]
    from_trace: Option<PathBuf>,
    /// Keep a window ahead of whoever reads the listed files in this order, and end with the list
    #[arg(long, requires = "files_from", conflicts_with_all = ["pin", "from_trace", "jobs"])]
    follow: bool,
    /// Also keep them on the disk, across remounts, until `warmfs evict`; refused if they cannot all fit
    #[arg(long)]
    pin: bool,
    /// The most blocks to fetch at once
    #[arg(short, long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: u16,
    #[command(flatten)]
    cache: CacheFlags,
}

impl Args {
    pub fn run(self, matches: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
        if self.files_from.is_some() && self.paths.len() > 1 {
            clap::Error::raw(
                ErrorKind::ArgumentConflict,
                "--files-from takes one PATH, which its lines are relative to\n",
            )
            .exit();
        }
        if let Some(list) = self.files_from.as_ref().filter(|_| self.follow) {
            return follow::run(&self.paths[0], list);
        }
        super::exit_on_interrupt()?;
        let mut is_complete = true;
        let (report, list_errors) = mpsc::channel();
        let traced = self.from_trace.as_deref().map(files_read_in).transpose()?.unwrap_or_default();
        for target in self.cache.locate(matches, &self.paths, Runs::Latest)? {
            for (target, paths) in self.select(target, &traced, report.clone())? {
                is_complete &= prefetch(&target, paths, self.jobs.into(), self.pin)?;
            }
        }
        if let Ok(error) = list_errors.try_recv() {
            return Err(error);
        }
        Ok(if is_complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// What to fetch of a target's paths, and who does it.
    fn select(
        &self,
        target: Target,
        traced: &[FilesRead],
        report: Sender<anyhow::Error>,
    ) -> anyhow::Result<Vec<(Target, Paths)>> {
        let mut selected: Vec<(Target, Paths)> = Vec::new();
        if let Some(trace) = &self.from_trace {
            for (target, files) in traced::select(traced, &target)? {
                selected.push((target, Box::new(files.into_iter())));
            }
            ensure!(
                !selected.is_empty(),
                "{} has no read at or below that PATH; record one with --trace on the same source",
                trace.display()
            );
        }
        if let Some(list) = &self.files_from {
            let listed = listed(list, &self.paths[0], &target, report)?;
            selected.push((target, listed));
        } else if selected.is_empty() {
            let tops = target.paths.clone();
            selected.push((target, Box::new(tops.into_iter())));
        }
        Ok(selected)
    }
}

/// A list is read only as fast as the daemon takes its paths. A bad line ends it, and goes to `report`.
fn listed(list: &Path, directory: &Path, target: &Target, report: Sender<anyhow::Error>) -> anyhow::Result<Paths> {
    let unreadable = format!("cannot read the list {}", list.display());
    let mut lines = list::open(list).context(unreadable.clone())?.map(move |line| line.context(unreadable.clone()));
    let first = lines.next().transpose()?;
    if first.is_none() {
        warn_of_empty(list);
    }
    let rest = lines.map_while(move |line| line.map_err(|error| report.send(error)).ok());
    let top = target.paths[0].clone();
    let mut resolver = LineResolver::new(directory, [target.mountpoint(), target.source()]);
    Ok(Box::new(first.into_iter().chain(rest).map(move |line| top.join(resolver.resolve(&line)))))
}

fn warn_of_empty(list: &Path) {
    log::warn!("the list {} names no file", list.display());
}

/// False if something is not stored.
fn prefetch(target: &Target, paths: Paths, jobs: usize, pins: bool) -> anyhow::Result<bool> {
    let began = Instant::now();
    let mut daemon = target.connect()?;
    let connection = &mut daemon.connection;
    connection.send(&if pins { Request::Pin { jobs } } else { Request::Prefetch { jobs } })?;
    connection.send_paths(paths)?;
    let style = ProgressStyle::with_template("{wide_bar} {msg}, {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left")?;
    let bar = ProgressBar::new(0).with_style(style).with_finish(indicatif::ProgressFinish::AndClear);
    let done = loop {
        match connection.reply()? {
            Reply::Prefetching(progress) => {
                bar.set_length(progress.bytes_found);
                bar.set_position(progress.bytes_done);
                bar.set_message(format!("{}/{} files", progress.files_done, progress.files_found));
            }
            Reply::Prefetched(progress) => break progress,
            _ => bail!("the mount's daemon sent no progress"),
        }
    };
    drop(bar);
    super::print_messages(&done.messages);
    super::print(&summary(&done, began.elapsed().as_secs_f64()))?;
    let missing_bytes = if pins { done.bytes_not_on_disk } else { done.bytes_in_no_tier };
    Ok(done.failed_paths + done.failed_puts + missing_bytes == 0)
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn summary(done: &Progress, seconds: f64) -> String {
    let mut text = format!(
        "{}, {} in {seconds:.1} s ({}/s): {} from the source, {} from the remote, {} already on disk\n",
        counted(done.files_done, "file"),
        size(done.bytes_done),
        size((done.bytes_done as f64 / seconds) as u64),
        size(done.bytes_from_source),
        size(done.bytes_from_remote),
        size(done.bytes_from_disk),
    );
    let shortfalls = [
        (
            done.bytes_not_on_disk * u64::from(done.has_disk),
            format!(
                "{} did not fit in the disk cache; see --disk-size, --min-free and --max-file-size",
                size(done.bytes_not_on_disk)
            ),
        ),
        (done.bytes_in_no_tier, format!("{} is stored in no tier", size(done.bytes_in_no_tier))),
        (
            done.bytes_kept_private,
            format!(
                "{} was not sent to the remote, since others may not read it; see --remote-private",
                size(done.bytes_kept_private)
            ),
        ),
        (done.failed_puts, format!("{} to the remote failed", counted(done.failed_puts, "PUT"))),
        (done.failed_paths, format!("{} failed", counted(done.failed_paths, "path"))),
    ];
    for (count, line) in shortfalls {
        if count > 0 {
            text += &format!("{line}\n");
        }
    }
    text
}
