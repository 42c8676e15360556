//! The remote and the keys that a mount's settings ask for.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::Settings;
use crate::cache::Namespace;
use crate::cache::http::{Http, HttpOptions, Seal, Secret, own_secret};
use crate::cache::provenance;
use crate::cache::token::TokenFile;
use crate::source::Source;

/// Leaves the whole of a mount within a second.
const CHECK_LIMIT: Duration = Duration::from_millis(800);

pub struct Remote {
    pub http: Option<Arc<Http>>,
    /// False if the disk tier must stay off, since sealed mounts would believe what this one stored there.
    pub may_use_disk: bool,
    keys: DiskKeys,
}

enum DiskKeys {
    Plain,
    /// Plain on the remote, but hidden on a disk that an unsealed remote has fed.
    Masked(Secret),
    Sealed(Secret),
}

impl Remote {
    /// The disk tier must be open already, so that its directory exists.
    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        if settings.own_secret
            && settings.remote.is_some()
            && let Err(cause) = ensure_own_secret(settings)
        {
            log::warn!("going on without the remote, since {cause}; give --secret-file, or set $XDG_CONFIG_HOME");
            return Ok(Self { http: None, may_use_disk: true, keys: DiskKeys::Plain });
        }
        let secret = settings.secret_file.as_deref().map(Secret::read).transpose()?;
        let token = settings.token_file.as_deref().map(TokenFile::open).transpose()?;
        let (seal, keys) = match secret {
            None => (None, DiskKeys::Plain),
            Some(secret) if !settings.own_secret && !secret.is_generated() => {
                (Some(Seal::new(&secret)), DiskKeys::Sealed(secret))
            }
            Some(secret) if settings.cache_dir.as_deref().is_none_or(provenance::keep_unmarked) => {
                (Some(Seal::new(&secret)), DiskKeys::Plain)
            }
            Some(secret) => (Some(Seal::for_masked_keys(&secret)), DiskKeys::Masked(secret)),
        };
        let Some(url) = settings.remote.clone() else { return Ok(Self { http: None, may_use_disk: true, keys }) };
        let may_use_disk = seal.is_some() || mark_disk_as_unsealed(settings);
        let http = Http::new(HttpOptions {
            url,
            timeout: settings.remote_timeout,
            token,
            seal,
            read_only: settings.remote_read_only,
            private: settings.remote_private,
        })?;
        Ok(Self { http: Some(http), may_use_disk, keys })
    }

    /// Lets the remote have the files of `source`, and gives their namespace.
    pub fn add_source(&self, settings: &Settings, source: &Arc<Source>) -> Namespace {
        if let Some(http) = &self.http {
            http.add_source(source.clone());
        }
        let name = settings.namespace.as_deref().unwrap_or(source.path().as_os_str()).as_encoded_bytes();
        match &self.keys {
            DiskKeys::Plain => Namespace::new(name),
            DiskKeys::Masked(secret) => Namespace::masked(name, secret),
            DiskKeys::Sealed(secret) => Namespace::sealed(name, secret),
        }
    }
}

fn ensure_own_secret(settings: &Settings) -> Result<(), String> {
    let path = settings.secret_file.as_deref().ok_or("this user has no home directory to keep a secret in")?;
    own_secret::create_if_missing(path)
        .map_err(|error| format!("the secret {} cannot be made: {error}", path.display()))
}

fn mark_disk_as_unsealed(settings: &Settings) -> bool {
    let Some(cache_dir) = &settings.cache_dir else { return true };
    let Err(error) = provenance::mark(cache_dir) else { return true };
    log::warn!(
        "going on without a disk cache: cannot keep data from an unsealed remote in {}: {error}; \
         give this mount another --cache-dir",
        cache_dir.display()
    );
    false
}

/// Finds out, while the mount starts, whether the remote is of any use.
pub struct Check(Option<oneshot::Receiver<Result<(), String>>>);

impl Check {
    pub fn start(http: Option<&Arc<Http>>) -> Self {
        let Some(http) = http.cloned() else { return Self(None) };
        let runtime = crate::runtime::handle();
        let (sender, outcome) = oneshot::channel();
        runtime.spawn(async move { sender.send(http.check(CHECK_LIMIT).await) });
        Self(Some(outcome))
    }

    /// What to tell the user, if anything. Waits for the answer, which comes within a second of the start.
    pub fn warning(self) -> Option<String> {
        let cause = self.0?.blocking_recv().ok()?.err()?;
        Some(format!("cannot use the remote: {cause}; reading from the source meanwhile"))
    }
}
