//! The `--cache-dir` flag, which mounts, the server and `warmfs cache` share.

use std::env;
use std::path::{self, PathBuf};

use anyhow::Context;

#[derive(Clone, Debug, clap::Args)]
pub struct CacheDir {
    /// Where cached data is kept [default: $XDG_CACHE_HOME/warmfs, else ~/.cache/warmfs]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
}

impl CacheDir {
    /// An absolute path, which need not exist yet.
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        let chosen = self.cache_dir.clone().or_else(default);
        let chosen = chosen.context("this user has no home directory to keep a cache in; give --cache-dir")?;
        path::absolute(&chosen).with_context(|| format!("cannot use {} as --cache-dir", chosen.display()))
    }
}

fn default() -> Option<PathBuf> {
    // The XDG specification has empty and relative values ignored.
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|base| base.is_absolute());
    Some(base.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("warmfs"))
}
