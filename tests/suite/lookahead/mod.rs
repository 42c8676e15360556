//! The clients that send hints: the Python package, `run --lookahead` and `prefetch --follow`.

mod follow;
mod hint;
mod pytorch;
mod startup;

use std::path::{Path, PathBuf};

use crate::support::*;

const FILE_SIZE: usize = 8 * KIB;

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Files on a source that counts its calls.
struct Data {
    slow: SlowSource,
    names: Vec<PathBuf>,
    sandbox: Sandbox,
}

impl Data {
    fn new(count: usize) -> Self {
        let sandbox = Sandbox::new();
        let dataset = Dataset::create(&sandbox.source, 1, count, FILE_SIZE..=FILE_SIZE);
        settle(&sandbox.source);
        let names = dataset.files.into_iter().map(|(name, _)| name).collect();
        Self { slow: sandbox.slow_source(SlowOptions::delay_ms(1)), names, sandbox }
    }

    fn mount(&self, flags: &[&str]) -> Mount {
        self.sandbox.mount_source(self.slow.path(), flags)
    }

    fn was_fetched(&self, name: impl AsRef<Path>) -> bool {
        self.slow.bytes_read_under(name) > 0
    }

    fn fetched(&self) -> Vec<&PathBuf> {
        self.names.iter().filter(|name| self.was_fetched(name)).collect()
    }
}

#[track_caller]
fn hint_counter(stats: &serde_json::Value, name: &str) -> u64 {
    stats["read_ahead"][name].as_u64().expect("the stats have this counter")
}
