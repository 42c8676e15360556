//! The slow filesystem as a program, for the benchmarks.

pub mod slow;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use slow::{Call, SlowOptions, SlowSource};

/// Shows BACKING at MOUNTPOINT with a delay on every call, until SIGTERM.
///
/// Prints `ready` once mounted. SIGUSR1 prints the calls since the last SIGUSR1, as a line of JSON.
#[derive(Parser)]
struct Arguments {
    backing: PathBuf,
    mountpoint: PathBuf,
    #[arg(long, default_value = "2ms", value_parser = humantime::parse_duration)]
    delay: Duration,
    /// How long the kernel may keep names and attributes
    #[arg(long, default_value = "0s", value_parser = humantime::parse_duration)]
    attr_timeout: Duration,
    /// Bytes a second, such as 100MiB, of one link that all reads and writes share; 0 is no limit
    #[arg(long, default_value = "0", value_name = "SIZE")]
    bandwidth: bytesize::ByteSize,
}

fn main() -> std::io::Result<()> {
    let Arguments { backing, mountpoint, delay, attr_timeout, bandwidth } = Arguments::parse();
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGUSR1])?;
    let source = SlowSource::mount(&backing, &mountpoint, SlowOptions { delay, attr_timeout })?;
    source.set_bandwidth(bandwidth.0);
    println!("ready");
    for _ in signals.forever().take_while(|signal| *signal == SIGUSR1) {
        let counts = Call::ALL.map(|call| (format!("{call:?}").to_lowercase(), source.count(call)));
        let counts = counts.into_iter().chain([("bytes_read".to_owned(), source.bytes_read())]);
        println!("{}", counts.collect::<serde_json::Value>());
        source.reset_counts();
    }
    Ok(())
}
