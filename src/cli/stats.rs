//! `warmfs stats`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use crate::control::Connection;
use crate::stats::{Snapshot, Tier, hints_ready, latency_table};
use crate::text::{self, size};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// Show where the reads of a mount or run came from, and what is amiss
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs stats /mnt/imagenet --watch")]
pub struct Args {
    /// A mount, a run's directory, or any path in one
    mountpoint: PathBuf,
    /// Also show every counter, and the latency of each operation
    #[arg(long, conflicts_with_all = ["json", "prometheus"])]
    all: bool,
    /// Print JSON, with everything
    #[arg(long, group = "form")]
    json: bool,
    /// Print the Prometheus text format
    #[arg(long, group = "form")]
    prometheus: bool,
    /// Show throughput too, anew each second, until interrupted
    #[arg(long, group = "form")]
    watch: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let take = || Connection::for_path(&self.mountpoint)?.0.stats();
        let mut snapshot = take()?;
        if !self.watch {
            let text = match (self.json, self.prometheus) {
                (true, _) => serde_json::to_string_pretty(&snapshot)? + "\n",
                (_, true) => snapshot.prometheus_of_mount(),
                _ => text(&snapshot, self.all, None),
            };
            super::print(&text)?;
            return Ok(ExitCode::SUCCESS);
        }
        super::exit_on_interrupt()?;
        let clear = if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
        let (mut earlier, mut seconds) = (snapshot.clone(), 1.0);
        loop {
            // Not `print`, which hides that the reader has gone.
            match write!(io::stdout(), "{clear}{}", text(&snapshot, self.all, Some((&earlier, seconds)))) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
                written => written?,
            }
            let began = Instant::now();
            std::thread::sleep(WATCH_INTERVAL);
            (earlier, snapshot) = (snapshot, take()?);
            seconds = began.elapsed().as_secs_f64();
        }
    }
}

/// `earlier` is a snapshot and how many seconds ago it was taken, for the throughput.
fn text(now: &Snapshot, shows_all: bool, earlier: Option<(&Snapshot, f64)>) -> String {
    let mut text = tier_table(now, shows_all, earlier);
    for note in notes(now, shows_all) {
        text += &format!("{}\n", text::printable(&note));
    }
    if shows_all {
        text += &format!("\n{}", latency_table(&now.operations));
    }
    text
}

fn tier_table(now: &Snapshot, shows_all: bool, earlier: Option<(&Snapshot, f64)>) -> String {
    let mut titles = vec!["tier"];
    if shows_all {
        titles.extend(["hits", "misses", "errors", "dropped"]);
    }
    titles.extend(["read", "written", "holds"]);
    titles.extend(earlier.map(|_| "throughput"));
    let mut rows = vec![titles.into_iter().map(String::from).collect::<Vec<_>>()];
    for tier in Tier::ALL {
        let totals = now.tier(tier);
        let mut row = vec![tier.name().to_owned()];
        if shows_all {
            row.extend([totals.hits, totals.misses, totals.errors, totals.dropped].map(|count| count.to_string()));
        }
        let holds = if tier <= Tier::Disk { size(totals.used_bytes) } else { "-".into() };
        row.extend([size(totals.bytes_read), size(totals.bytes_written), holds]);
        if let Some((earlier, seconds)) = earlier {
            let bytes = totals.bytes_read.saturating_sub(earlier.tier(tier).bytes_read);
            row.push(format!("{}/s", size((bytes as f64 / seconds) as u64)));
        }
        rows.push(row);
    }
    text::table(&rows)
}

/// What has no column. Each is left out while it has nothing to say.
fn notes(snapshot: &Snapshot, shows_all: bool) -> Vec<String> {
    let mut notes = Vec::from_iter(hints_ready(snapshot.read_ahead));
    if shows_all || snapshot.read_ahead.bytes_fetched > 0 {
        notes.push(format!("read-ahead: {}", snapshot.read_ahead));
    }
    for tier in Tier::ALL {
        let (name, totals) = (tier.name(), snapshot.tier(tier));
        if totals.distinct_bytes_without_room > 0 {
            notes.push(format!("{name}: full, and kept {} out", size(totals.distinct_bytes_without_room)));
        }
        if totals.bypassed {
            notes.push(format!("{name}: bypassed for now"));
        }
        if let Some(error) = totals.last_error {
            notes.push(format!("{name}: last error: {error}"));
        }
    }
    let Snapshot { pid, version, restarts, .. } = snapshot;
    if shows_all || *restarts > 0 {
        notes.push(format!("daemon: version {version}, pid {pid}, restarts {restarts}"));
    }
    notes
}

#[cfg(test)]
mod tests {
    #[test]
    fn table_tells_hints_and_a_bypassed_tier_with_its_last_error_as_plain_text() {
        let snapshot = serde_json::json!({
            "pid": 7, "version": "1.2.3", "restarts": 2,
            "read_ahead": {"bytes_fetched": 2048, "bytes_used": 1024, "hinted_files": 9, "hinted_ready": 3, "hinted_late": 1},
            "tiers": {"http": {"bypassed": true, "last_error": "401\x1b[2J"}},
        });
        let text = super::text(&serde_json::from_value(snapshot).unwrap(), false, None);
        for line in [
            "3 of 4 hinted reads were ready in time\n",
            "read-ahead: 2.0 KiB fetched, 1.0 KiB used",
            "http: bypassed for now\nhttp: last error: 401\\u{1b}[2J\ndaemon: version 1.2.3, pid 7, restarts 2\n",
        ] {
            assert!(text.contains(line), "{text}");
        }
    }
}
