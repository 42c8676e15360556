//! Reading: a settled file through the caches, and any other straight from the source.

use std::sync::{Arc, Weak};

use super::Live;
use super::handles::FileHandle;
use super::node::SharedState;
use super::open_files::Cacheable;
use crate::clock::monotonic_ns;
use crate::fetch::scheduler::Lane;
use crate::fetch::{CachedFile, FetchError, Served};
use crate::fs::{Caller, HandleId, NodeId, Opener, ReadDone, Result};
use crate::source::access::{Reason, or_as_daemon};
use crate::source::{Errno, SourceFile, User};
use crate::stats::{Op, Tier};
use crate::trace::Task;

/// How often a read begins again because its file has shrunk.
const MAX_RESTARTS: u8 = 4;

/// One request.
struct Read {
    live: Arc<Live>,
    handle: Arc<FileHandle>,
    offset: u64,
    length: u32,
    tid: u32,
    restarts: u8,
    done: ReadDone,
}

/// A handle's way to its file. Read-ahead may keep it after the handle is closed, so it holds no descriptor.
struct HandleOpener {
    live: Arc<Live>,
    node: NodeId,
    state: SharedState,
    user: User,
    handle: Weak<FileHandle>,
}

impl Live {
    pub(super) fn start_read(&self, caller: Caller, handle: HandleId, (offset, length): (u64, u32), done: ReadDone) {
        let handle = match self.handles.get(handle) {
            Ok(handle) => handle,
            Err(errno) => return done(Err(errno)),
        };
        let is_fresh = self.is_fresh(&handle.state.lock());
        let read = Read { live: self.shared(), handle, offset, length, tid: caller.tid, restarts: 0, done };
        match is_fresh.then(|| read.cached_file()).flatten() {
            Some(file) => read.read_cached(file),
            None => read.offload(Read::check_and_read),
        }
    }
}

impl Opener for HandleOpener {
    fn open(&self) -> Result<Arc<SourceFile>> {
        let open = |user: &User| self.live.reader(user, self.node);
        let Some(handle) = self.handle.upgrade() else { return open(&self.user) };
        if let Some(own) = handle.writer.clone().filter(|_| handle.is_readable) {
            return Ok(own);
        }
        let attrs = self.state.lock().attrs;
        or_as_daemon(&self.user, Reason::RunsProgram(&attrs), open)
    }

    fn changed(&self) {
        self.state.lock().note_foreign_change();
        self.live.drop_stale_pages_soon(self.node, &self.state);
    }

    fn may_change_unseen(&self) {
        let mut state = self.state.lock();
        // So that no handle that is open now vouches for the pages.
        state.changed = monotonic_ns();
        state.pages.note_uncached_read();
    }
}

impl Read {
    fn opener(&self) -> HandleOpener {
        let FileHandle { node, state, user, .. } = &*self.handle;
        let handle = Arc::downgrade(&self.handle);
        HandleOpener { live: self.live.clone(), node: *node, state: state.clone(), user: user.clone(), handle }
    }

    fn answer(self, result: Result<(Served, u64)>) {
        let Ok((served, _)) = &result else { return (self.done)(result) };
        let end = self.offset + served.parts.iter().map(|part| part.len() as u64).sum::<u64>();
        let expected_end = self.handle.state.lock().pages.largest_size().min(self.offset + u64::from(self.length));
        if end >= expected_end || self.handle.is_direct {
            // First, so that a reader who has seen new bytes never sees old ones after them.
            self.live.drop_stale_pages_soon(self.handle.node, &self.handle.state);
            (self.done)(result);
        } else if self.restarts < MAX_RESTARTS {
            self.offload(Self::restart_after_truncation);
        } else {
            // Last, since this reply is now the kernel's only way to the new size.
            (self.done)(result);
            self.live.drop_stale_pages_soon(self.handle.node, &self.handle.state);
        }
    }

    /// The file may have grown again by then, so it is read anew.
    fn restart_after_truncation(mut self) {
        let has_learned = self.live.make_kernel_learn_size(&self.handle, self.tid);
        self.restarts = if has_learned { self.restarts + 1 } else { MAX_RESTARTS };
        self.check_and_read();
    }

    fn offload(self, step: fn(Self)) {
        let scheduler = self.live.context.fetcher.scheduler.clone();
        let queued = Task::start(Op::FetchQueue);
        scheduler.run(Lane::Source, move || {
            drop(queued);
            step(self);
        });
    }

    /// The key is kept on the node until its next stat, after which its path or its directories' modes may differ.
    fn cacheable(&self) -> Option<Arc<Cacheable>> {
        let live = &self.live;
        let state = self.handle.state.lock();
        let open = state.open.as_ref().filter(|_| live.is_settled(&state))?;
        if let Some(kept) = open.cacheable.as_ref().filter(|kept| kept.checked == state.checked) {
            return Some(kept.clone());
        }
        let now = state.attrs;
        let checked = state.checked;
        let cached_as = open.cached_as.clone();
        drop(state);

        let without_a_name = || {
            let (path, attrs) = cached_as?;
            let is_current = (attrs.size, attrs.mtime, attrs.ctime) == (now.size, now.mtime, now.ctime);
            let key = live.context.config.keys.of_file(&live.context.source, &path, &attrs);
            is_current.then(|| Arc::new(Cacheable { key, path, attrs, is_reachable: false, checked }))
        };
        let file = live.cacheable(self.handle.node).or_else(without_a_name)?;
        let mut state = self.handle.state.lock();
        state.open.as_mut()?.cacheable = Some(file.clone());
        live.is_settled(&state).then_some(file)
    }

    /// `None` if the file cannot be cached as it is.
    fn cached_file(&self) -> Option<Arc<CachedFile>> {
        let Cacheable { key, path, attrs, is_reachable, .. } = &*self.cacheable()?;
        let mut state = self.handle.state.lock();
        state.note_use(self.handle.settled_version);
        state.may_be_cached = true;
        drop(state);
        Some(self.live.context.cached_file_with_key(*key, path.clone(), attrs, *is_reachable, self.opener()))
    }

    fn read_cached(self, file: Arc<CachedFile>) {
        let (live, user) = (self.live.clone(), self.handle.user.clone());
        let offset = self.offset;
        let length = self.length.into();
        let size = file.size;
        let then = move |result| match result {
            Ok(served) => self.answer(Ok((served, size))),
            // The direct read finds out what became of the file.
            Err(FetchError::Changed | FetchError::Source(Errno::STALE | Errno::NOENT | Errno::NOTDIR)) => {
                self.offload(Self::read_directly);
            }
            Err(FetchError::Source(errno)) => self.answer(Err(errno)),
        };
        live.context.read_ahead.read(file, &user, offset, length, Box::new(then));
    }

    fn check_and_read(self) {
        let could_be_cached = {
            let state = self.handle.state.lock();
            !self.live.is_fresh(&state) && !state.is_dirty()
        };
        if could_be_cached {
            if let Err(errno) = self.live.check(&self.handle.user, self.handle.node) {
                return self.answer(Err(errno));
            }
            if let Some(file) = self.cached_file() {
                return self.read_cached(file);
            }
        }
        self.read_directly();
    }

    fn read_directly(self) {
        let opener = self.opener();
        let result = opener.open().and_then(|file| match self.read_from(&file) {
            // The source has been mounted again since that descriptor was opened.
            Err(_) if file.is_disconnected() => self.read_from(&*opener.open()?),
            read => read,
        });
        self.answer(result);
    }

    fn read_from(&self, file: &SourceFile) -> Result<(Served, u64)> {
        let source = &self.live.context.source;
        let mut data = file.read(self.offset, self.length as usize)?;
        let found = self.live.or_as_last_seen(self.handle.node, file.stat_uncached())?;

        let mut state = self.handle.state.lock();
        if !state.is_dirty() {
            // A client that had not heard of a truncation has padded the file to its old size.
            data.truncate(found.size.saturating_sub(self.offset) as usize);
        }
        if source.version(&state.attrs) != source.version(&found) && !state.is_dirty() {
            state.note_foreign_change();
        } else {
            state.pages.note_uncached_read();
        }
        Ok((Served { parts: vec![data.into()], tier: Tier::Source }, found.size))
    }
}
