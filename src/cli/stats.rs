//! `warmfs stats`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use crate::control::Connection;
use crate::stats::{Snapshot, Tier, latency_table};
use crate::text::{self, size};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// Show a mount's counters and latencies since it was mounted
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs stats /mnt/imagenet --watch")]
pub struct Args {
    /// A mount, or any path in one
    mountpoint: PathBuf,
    /// Print JSON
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
                _ => tables(&snapshot, None),
            };
            super::print(&text)?;
            return Ok(ExitCode::SUCCESS);
        }
        super::exit_on_interrupt()?;
        let clear = if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
        let (mut earlier, mut seconds) = (snapshot.clone(), 1.0);
        loop {
            // Not `print`, which hides that the reader has gone.
            match write!(io::stdout(), "{clear}{}", tables(&snapshot, Some((&earlier, seconds)))) {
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

fn tables(now: &Snapshot, earlier: Option<(&Snapshot, f64)>) -> String {
    let titles = ["tier", "hits", "misses", "errors", "dropped", "read", "written", "holds"];
    let mut rows = vec![titles.into_iter().chain(earlier.map(|_| "throughput")).map(String::from).collect::<Vec<_>>()];
    for tier in Tier::ALL {
        let totals = now.tier(tier);
        let counts = [totals.hits, totals.misses, totals.errors, totals.dropped].map(|count| count.to_string());
        let holds = if tier <= Tier::Disk { size(totals.used_bytes) } else { "-".into() };
        let rate = earlier
            .map(|(earlier, seconds)| totals.bytes_read.saturating_sub(earlier.tier(tier).bytes_read) as f64 / seconds);
        let sizes = [size(totals.bytes_read), size(totals.bytes_written), holds];
        rows.push(
            [tier.name().to_owned()]
                .into_iter()
                .chain(counts)
                .chain(sizes)
                .chain(rate.map(|rate| size(rate as u64) + "/s"))
                .collect(),
        );
    }
    format!("{}\n{}{}", text::table(&rows), notes(now), latency_table(&now.operations))
}

/// What has no column.
fn notes(snapshot: &Snapshot) -> String {
    let Snapshot { pid, version, .. } = snapshot;
    let mut lines = vec![format!("read-ahead: {}", snapshot.read_ahead)];
    for tier in Tier::ALL {
        let (name, totals) = (tier.name(), snapshot.tier(tier));
        lines.extend(totals.bypassed.then(|| format!("{name}: bypassed for now")));
        lines.extend(totals.last_error.map(|error| format!("{name}: last error: {error}")));
    }
    lines.push(format!("daemon: version {version}, pid {pid}, restarts {}", snapshot.restarts));
    lines.iter().map(|line| text::printable(line) + "\n").collect::<String>() + "\n"
}

#[cfg(test)]
mod tests {
    #[test]
    fn table_tells_a_bypassed_tier_and_its_last_error_as_plain_text() {
        let snapshot = serde_json::json!({
            "pid": 7, "version": "1.2.3", "restarts": 2,
            "read_ahead": {"bytes_fetched": 2048, "bytes_used": 1024},
            "tiers": {"http": {"bypassed": true, "last_error": "401\x1b[2J"}},
        });
        let expected = "read-ahead: 2.0 KiB fetched, 1.0 KiB used\nhttp: bypassed for now\n\
                        http: last error: 401\\u{1b}[2J\ndaemon: version 1.2.3, pid 7, restarts 2\n";
        assert!(super::tables(&serde_json::from_value(snapshot).unwrap(), None).contains(expected));
    }
}
