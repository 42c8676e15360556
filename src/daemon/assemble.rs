//! Builds the caches and the filesystems that the settings ask for.

use std::sync::Arc;

use anyhow::Context as _;

use super::remote::{Check, Remote};
use super::settings::Settings;
use crate::cache::Stores;
use crate::cache::disk::{self, Disk};
use crate::control::hints::PermittedTrees;
use crate::fetch::scheduler::Scheduler;
use crate::fetch::{Fetcher, Tiers};
use crate::fs::dataset::Dataset;
use crate::fs::live::Live;
use crate::fs::{Config, Context, Fs, Handover, Keys, Notifier};
use crate::readahead::ReadAhead;
use crate::runtime;
use crate::source::Source;

/// What all mounts of a daemon share: the tiers, their memory, and the queue of fetches.
pub struct Caches {
    fetcher: Arc<Fetcher>,
    remote: Remote,
}

impl Caches {
    /// `checks_remote` may take a second, so it is only for when a user waits for the outcome and no job does.
    pub fn open(settings: &Settings, checks_remote: bool) -> anyhow::Result<Self> {
        runtime::start().context("cannot start the threads that fetch")?;
        let open_disk = |directory: &_| Disk::open(directory, settings.limits, settings.eviction);
        let disk = settings.cache_dir.as_deref().map(open_disk).transpose()?;
        let remote = Remote::open(settings)?;
        let disk = disk.filter(|_| remote.may_use_disk);
        let http = remote.http.clone();
        if let Some(warning) = Check::start(http.as_ref().filter(|_| checks_remote)).warning() {
            log::warn!("{warning}");
        }
        let own_files =
            settings.cache_dir.as_deref().and_then(|directory| disk::path_in(directory).canonicalize().ok());
        let tiers = Tiers::new(settings.memory_size, Stores { disk, http }, settings.max_file_size);
        let tiers = tiers.with_own_files(own_files);
        Ok(Self { fetcher: Fetcher::new(tiers, Scheduler::global().clone()), remote })
    }

    pub fn filesystem(
        &self,
        settings: &Settings,
        source: &Arc<Source>,
        handover: Handover,
        is_roots_run: bool,
    ) -> anyhow::Result<Arc<Fs>> {
        let namespace = self.remote.add_source(settings, source);
        let config = Config {
            mountpoint: settings.mountpoint.clone(),
            read_only: settings.read_only || settings.immutable,
            allow_other: settings.allow_other || is_roots_run,
            allows_only_own_command: is_roots_run && !settings.allow_other,
            passthrough: settings.passthrough,
            ttl: settings.ttl,
            listing_max_age: settings.listing_max_age,
            trust_listings: settings.trust_listings,
            keys: Keys { namespace, is_explicit: settings.namespace.is_some() },
        };
        let context = Context {
            config,
            source: source.clone(),
            fetcher: self.fetcher.clone(),
            read_ahead: ReadAhead::new(settings.read_ahead, settings.background_rate, self.fetcher.clone()),
            table: handover.table.clone(),
            kernel: Notifier::new(Scheduler::global()),
        };
        let unusable = || format!("cannot use the source {}", source.path().display());
        let fs: Arc<Fs> = match settings.immutable {
            true => Dataset::new(context)?,
            false => Live::new(context, handover).with_context(unusable)?,
        };
        fs.context().read_ahead.attach_trees(PermittedTrees::of(&fs));
        Ok(fs)
    }
}
