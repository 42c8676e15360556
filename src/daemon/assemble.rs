//! Builds the filesystem that a mount's settings ask for, with its tiers.

use std::sync::Arc;

use anyhow::Context;

use super::{Settings, remote};
use crate::cache::Stores;
use crate::cache::disk::Disk;
use crate::fs::live::fetch::Fetcher;
use crate::fs::{self, Config, Fs, Handover, Keys};
use crate::source::Source;

pub fn filesystem(settings: &Settings, source: &Arc<Source>, _handover: Handover) -> anyhow::Result<Arc<Fs>> {
    let open_disk = |directory: &_| Disk::open(directory, settings.limits, settings.eviction);
    let disk = settings.cache_dir.as_deref().map(open_disk).transpose()?;
    let (namespace, http) = remote::open(settings, source)?;
    let fetcher = Fetcher::new(source.clone(), settings.memory_size, Stores { disk, http }, settings.max_file_size);
    let config = Config {
        mountpoint: settings.mountpoint.clone(),
        immutable: settings.immutable,
        read_only: settings.read_only || settings.immutable,
        allow_other: settings.allow_other,
        passthrough: settings.passthrough,
        ttl: settings.ttl,
        listing_max_age: settings.listing_max_age,
        keys: Keys { namespace, is_explicit: settings.namespace.is_some() },
    };
    Ok(fs::live::Fs::new(config, source.clone(), fetcher)
        .with_context(|| format!("cannot use the source {}", source.path().display()))?)
}
