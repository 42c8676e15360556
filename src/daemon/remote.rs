//! The remote and the keys that a mount's settings ask for.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::Settings;
use crate::cache::Namespace;
use crate::cache::http::{Http, HttpOptions, Seal, Secret};
use crate::cache::token::TokenFile;
use crate::source::Source;

/// Leaves the whole of a mount within a second.
const CHECK_LIMIT: Duration = Duration::from_millis(800);

pub fn open(settings: &Settings, source: &Source) -> anyhow::Result<(Namespace, Option<Arc<Http>>)> {
    let name = settings.namespace.as_deref().unwrap_or(source.path().as_os_str()).as_encoded_bytes();
    let secret = settings.secret_file.as_deref().map(Secret::read).transpose()?;
    let namespace = secret.as_ref().map_or_else(|| Namespace::new(name), |secret| Namespace::sealed(name, secret));
    let (token, seal) =
        (settings.token_file.as_deref().map(TokenFile::open).transpose()?, secret.as_ref().map(Seal::new));
    let (timeout, read_only, private) = (settings.remote_timeout, settings.remote_read_only, settings.remote_private);
    let options = settings.remote.clone().map(|url| HttpOptions { url, timeout, token, seal, read_only, private });
    Ok((namespace, options.map(Http::new).transpose()?))
}

/// Finds out, while the mount starts, whether the remote is of any use.
pub struct Check(Option<oneshot::Receiver<Result<(), String>>>);

impl Check {
    pub fn start(http: Option<&Arc<Http>>) -> Self {
        let Some(http) = http.cloned() else { return Self(None) };
        let Ok(runtime) = crate::runtime::handle() else { return Self(None) };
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
