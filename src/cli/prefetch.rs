//! `warmfs prefetch`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use clap::error::ErrorKind;
use indicatif::{ProgressBar, ProgressStyle};

use crate::control::{Connection, Reply, Request};
use crate::fuse::mounts::Mount;
use crate::readahead::Progress;
use crate::text::{printable, size};

const MAX_LINE: usize = 64 << 10;

/// Fill the disk and the remote for paths in a mount
///
/// Returns when they are stored. Goes on past a file that fails, and then exits 1, as it does when a
/// PUT failed or some data fitted in no tier.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  warmfs prefetch /mnt/imagenet/train\n  warmfs prefetch /mnt/imagenet --files-from train.txt"
)]
pub struct Args {
    /// Files or directories in a mount
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Only the files in this list, one a line, relative to the one PATH; - is standard input
    #[arg(long, value_name = "FILE")]
    files_from: Option<PathBuf>,
    /// Only the files below PATH that this trace's run read, in its order
    #[arg(long, value_name = "TRACE")]
    from_trace: Option<PathBuf>,
    /// How many blocks to fetch at once
    #[arg(short, long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: u16,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        if self.files_from.is_some() && self.paths.len() > 1 {
            clap::Error::raw(
                ErrorKind::ArgumentConflict,
                "--files-from takes one PATH, which its lines are relative to\n",
            )
            .exit();
        }
        super::exit_on_interrupt()?;
        let mut by_mount: Vec<(Mount, Vec<PathBuf>)> = Vec::new();
        for path in &self.paths {
            let (mount, relative) = Connection::locate(path)?;
            match by_mount.iter_mut().find(|(known, _)| known.device == mount.device) {
                Some((_, paths)) => paths.push(relative),
                None => by_mount.push((mount, vec![relative])),
            }
        }
        let mut is_complete = true;
        for (mount, tops) in by_mount {
            is_complete &= prefetch(mount, self.select(tops)?, self.jobs.into())?;
        }
        Ok(if is_complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn select(&self, tops: Vec<PathBuf>) -> anyhow::Result<Vec<PathBuf>> {
        if self.files_from.is_none() && self.from_trace.is_none() {
            return Ok(tops);
        }
        let mut paths = self.from_trace.as_deref().map(crate::report::files_read).transpose()?.unwrap_or_default();
        paths.retain(|path| tops.iter().any(|top| path.starts_with(top)));
        if let Some(trace) = self.from_trace.as_ref().filter(|_| paths.is_empty()) {
            bail!(
                "{} has no read at or below that PATH; record one with `warmfs mount --trace` on the same source",
                trace.display()
            );
        }
        if let Some(list) = &self.files_from {
            let lines = read_list(list).with_context(|| format!("cannot read the list {}", list.display()))?;
            if lines.is_empty() {
                log::warn!("the list {} names no file", list.display());
            }
            paths.extend(lines.iter().map(|line| tops[0].join(without_stray_spaces(line, &self.paths[0]))));
        }
        Ok(paths)
    }
}

/// Spaces around a line are part of the name only if there is such a file in `directory`.
fn without_stray_spaces<'a>(line: &'a Path, directory: &Path) -> &'a Path {
    let trimmed = OsStr::from_bytes(line.as_os_str().as_bytes().trim_ascii());
    if trimmed == line.as_os_str() || directory.join(line).symlink_metadata().is_ok() {
        line
    } else {
        Path::new(trimmed)
    }
}

fn read_list(list: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut input: Box<dyn BufRead> =
        if list == "-" { Box::new(io::stdin().lock()) } else { Box::new(BufReader::new(File::open(list)?)) };
    let mut paths = Vec::new();
    for number in 1.. {
        let mut line = Vec::new();
        if (&mut input).take(MAX_LINE as u64).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        ensure!(
            line.len() < MAX_LINE && !line.contains(&0),
            "line {number} is no path; save the list as UTF-8, one path a line"
        );
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        let names = line.split(|byte| matches!(byte, b'\r' | b'\n')).filter(|name| !name.trim_ascii().is_empty());
        paths.extend(names.map(|name| PathBuf::from(OsStr::from_bytes(name))));
    }
    Ok(paths)
}

/// False if something is not stored.
fn prefetch(mount: Mount, paths: Vec<PathBuf>, jobs: usize) -> anyhow::Result<bool> {
    let (began, mut connection) = (Instant::now(), Connection::open(mount)?);
    connection.send(&Request::Prefetch { jobs })?;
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
    done.messages.iter().for_each(|message| drop(writeln!(io::stderr(), "warmfs: {}", printable(message))));
    super::print(&summary(&done, began.elapsed().as_secs_f64()))?;
    Ok(done.failed_paths + done.failed_puts + done.bytes_in_no_tier == 0)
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
    shortfalls.iter().filter(|(count, _)| *count > 0).for_each(|(_, line)| text += &format!("{line}\n"));
    text
}
