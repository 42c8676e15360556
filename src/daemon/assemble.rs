//! Builds the filesystem that a mount's settings ask for, with its tiers.

use std::sync::Arc;

use anyhow::Context as _;

use super::{Settings, remote};
use crate::cache::Stores;
use crate::cache::disk::Disk;
use crate::fetch::scheduler::Scheduler;
use crate::fetch::{Fetcher, Tiers};
use crate::fs::dataset::Dataset;
use crate::fs::live::Live;
use crate::fs::{Config, Context, Fs, Handover, Keys, Notifier};
use crate::readahead::ReadAhead;
use crate::source::Source;

/// `checks_remote` may take a second, so it is only for when a user waits for the outcome and no job does.
pub fn filesystem(
    settings: &Settings,
    source: &Arc<Source>,
    handover: Handover,
    checks_remote: bool,
) -> anyhow::Result<Arc<Fs>> {
    let open_disk = |directory: &_| Disk::open(directory, settings.limits, settings.eviction);
    let disk = settings.cache_dir.as_deref().map(open_disk).transpose()?;
    let remote = remote::Remote::open(settings)?;
    let disk = disk.filter(|_| remote.may_use_disk);
    let namespace = remote.add_source(settings, source);
    let http = remote.http;
    let check = remote::Check::start(http.as_ref().filter(|_| checks_remote));
    check.warning().inspect(|warning| log::warn!("{warning}"));
    let config = Config {
        mountpoint: settings.mountpoint.clone(),
        read_only: settings.read_only || settings.immutable,
        allow_other: settings.allow_other,
        passthrough: settings.passthrough,
        ttl: settings.ttl,
        listing_max_age: settings.listing_max_age,
        trust_listings: settings.trust_listings,
        keys: Keys { namespace, is_explicit: settings.namespace.is_some() },
    };
    let tiers = Tiers::new(settings.memory_size, Stores { disk, http }, settings.max_file_size);
    let fetcher = Fetcher::new(tiers, Scheduler::global().clone());
    let read_ahead = ReadAhead::new(settings.read_ahead, settings.background_rate, fetcher.clone());
    let (table, kernel) = (handover.table.clone(), Notifier::new(&fetcher.scheduler));
    let context = Context { config, source: source.clone(), fetcher, read_ahead, table, kernel };
    if settings.immutable {
        return Ok(Dataset::new(context)?);
    }
    Ok(Live::new(context, handover).with_context(|| format!("cannot use the source {}", source.path().display()))?)
}
