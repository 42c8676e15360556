//! What both filesystems are built on, and the one way from a file's attributes to the pipeline.

use std::path::Path;
use std::sync::Arc;

use super::table::Table;
use super::{Caller, Config, Notifier, Result};
use crate::cache::Key;
use crate::fetch::{CachedFile, Check, FetchError, Fetcher, Origin, SourceBytes};
use crate::profile::{Profiles, Replayer, Requester};
use crate::readahead::ReadAhead;
use crate::source::{Attrs, Description, Source, SourceFile, User, Version};

#[derive(Clone)]
pub struct Context {
    pub config: Config,
    pub source: Arc<Source>,
    pub fetcher: Arc<Fetcher>,
    pub read_ahead: Arc<ReadAhead>,
    pub table: Arc<Table>,
    pub kernel: Notifier,
}

/// How a filesystem gets at a file in the source.
pub trait Opener: Send + Sync + 'static {
    fn open(&self) -> Result<Arc<SourceFile>>;

    /// Readers were given bytes of the file, and a stricter check has since found another version.
    fn changed(&self) {}

    /// A reader is about to be given bytes that may change without the file's version showing it.
    fn may_change_unseen(&self) {}
}

impl From<Caller> for Requester {
    fn from(caller: Caller) -> Self {
        Self { uid: caller.uid, gid: caller.gid, thread: caller.tid }
    }
}

impl Context {
    /// The start-up profiles of a filesystem that is built on this.
    pub fn profiles(&self, replayer: Box<dyn Replayer>) -> std::io::Result<Arc<Profiles>> {
        Profiles::new(&self.fetcher, &self.read_ahead, &self.config.keys.namespace, self.config.allow_other, replayer)
    }

    /// Whom to act as for a request.
    pub fn user(&self, caller: Caller) -> User {
        if self.config.allow_other { User::of(caller.uid, caller.gid, caller.tid) } else { User::default() }
    }

    /// The same for a read, which may go by the groups that the caller had a moment ago.
    pub fn reader(&self, caller: Caller) -> User {
        if self.config.allow_other { User::recently_of(caller.uid, caller.gid, caller.tid) } else { User::default() }
    }

    /// Has a version that the source no longer holds under `path` evicted first. Never waits.
    pub fn demote(&self, path: &Path, attrs: &Attrs) {
        self.fetcher.demote(self.config.keys.of_file(&self.source, path, attrs));
    }

    /// `is_reachable` says that the mode bits let others search every directory above the file.
    pub fn cached_file(
        &self,
        path: Arc<Path>,
        attrs: &Attrs,
        is_reachable: bool,
        opener: impl Opener,
    ) -> Arc<CachedFile> {
        let key = self.config.keys.of_file(&self.source, &path, attrs);
        self.cached_file_with_key(key, path, attrs, is_reachable, opener)
    }

    /// The same, for a caller who has kept the key.
    pub fn cached_file_with_key(
        &self,
        key: Key,
        path: Arc<Path>,
        attrs: &Attrs,
        is_reachable: bool,
        opener: impl Opener,
    ) -> Arc<CachedFile> {
        let source = self.source.clone();
        let filesystem = self.source.filesystem(attrs);
        let origin = InSource(Arc::new(Versioned { version: source.version(attrs), source, filesystem, opener }));
        Arc::new(CachedFile {
            key,
            size: attrs.size,
            source: Some(self.source.shared_path()),
            path,
            is_public: is_reachable && attrs.others_may_read(),
            origin: Some(Box::new(origin)),
        })
    }
}

struct InSource<O>(Arc<Versioned<O>>);

struct Versioned<O> {
    source: Arc<Source>,
    version: Version,
    filesystem: Description,
    opener: O,
}

impl<O: Opener> Origin for InSource<O> {
    fn read(&self, offset: u64, length: usize, check: Check) -> std::result::Result<SourceBytes, FetchError> {
        let file = self.0.opener.open()?;
        match self.read_from(file.clone(), offset, length, check) {
            // The source has been mounted again since that descriptor was opened.
            Err(FetchError::Source(_)) if file.is_disconnected() => {
                self.read_from(self.0.opener.open()?, offset, length, check)
            }
            read => read,
        }
    }
}

impl<O: Opener> InSource<O> {
    fn read_from(
        &self,
        file: Arc<SourceFile>,
        offset: u64,
        length: usize,
        check: Check,
    ) -> std::result::Result<SourceBytes, FetchError> {
        let expected = self.0.clone();
        let is_stamped = file.stamp_next_write(expected.filesystem.mapped_writes, &expected.version, offset, length);
        let data = file.read(offset, length);
        // An NFS client that has not heard of a truncation pads the file with zeros.
        let may_be_padded =
            expected.filesystem.checks_at_open() && data.as_ref().is_ok_and(|data| data.ends_with(&[0]));
        let has_attribute_cache = expected.filesystem.checks_at_open() || expected.filesystem.is_fuse;
        let is_strict = check == Check::Strict || may_be_padded || !has_attribute_cache;
        let found = if is_strict { file.stat_uncached() } else { file.stat_version() }?;
        if expected.source.version(&found) != expected.version {
            return Err(FetchError::Changed);
        }
        let data = Some(data?).filter(|data| data.len() == length).ok_or(FetchError::Changed)?;
        if !is_stamped {
            expected.opener.may_change_unseen();
            // Good enough for whoever is waiting, but not for a cache.
            return Ok(SourceBytes { data, confirm: Some(Box::new(|| false)) });
        }
        // The source's client may have answered the quick check from its cache, while the bytes came from the server.
        let confirm = move || {
            let is_unchanged = file.stat_uncached().map(|found| expected.source.version(&found) == expected.version);
            if is_unchanged == Ok(false) {
                expected.opener.changed();
            }
            is_unchanged == Ok(true)
        };
        Ok(SourceBytes { data, confirm: (!is_strict).then(|| Box::new(confirm) as _) })
    }
}
