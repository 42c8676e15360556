//! The remote and the keys that a mount's settings ask for.

use std::sync::Arc;

use super::Settings;
use crate::cache::Namespace;
use crate::cache::http::{Http, HttpOptions};
use crate::cache::token::TokenFile;
use crate::source::Source;

pub fn open(settings: &Settings, source: &Source) -> anyhow::Result<(Namespace, Option<Arc<Http>>)> {
    let name = settings.namespace.as_deref().unwrap_or(source.path().as_os_str());
    let token = settings.token_file.as_deref().map(TokenFile::open).transpose()?;
    let (timeout, read_only, private) = (settings.remote_timeout, settings.remote_read_only, settings.remote_private);
    let options = settings.remote.clone().map(|url| HttpOptions { url, timeout, token, read_only, private });
    Ok((Namespace::new(name.as_encoded_bytes()), options.map(Http::new).transpose()?))
}
