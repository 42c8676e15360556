//! A lock request that may wait. It is tried again and again, and holds no thread in between: the unlock that it waits
//! for needs one too, and only a signal could wake a thread that slept in the source.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fuser::ReplyEmpty;

use super::dispatch::PendingCall;
use crate::fetch::scheduler::{Lane, Scheduler};
use crate::fs::{Fs, LockRequest};
use crate::runtime;
use crate::source::Errno;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

pub struct LockWait {
    fs: Arc<Fs>,
    request: LockRequest,
    call: PendingCall<ReplyEmpty>,
    pause: Duration,
}

impl LockWait {
    pub fn begin(fs: Arc<Fs>, request: LockRequest, call: PendingCall<ReplyEmpty>) {
        Self { fs, request, call, pause: FIRST_PAUSE }.queue();
    }

    fn queue(self) {
        Scheduler::global().run(Lane::FileLock, || self.attempt());
    }

    fn attempt(self) {
        let Some(releases) = self.fs.lock_releases() else { return self.fail(Errno::NOLCK) };
        // Before the try, so that no release goes unheard.
        let released = releases.notified_owned();
        match self.fs.try_lock(self.request) {
            Ok(()) => self.call.answer(Ok(self.request)),
            Err(Errno::AGAIN) if self.call.interrupted().load(Relaxed) => self.fail(Errno::INTR),
            Err(Errno::AGAIN) => {
                self.call.let_lock_holders_go_on();
                runtime::handle().spawn(async move {
                    let _ = tokio::time::timeout(self.pause, released).await;
                    Self { pause: LONGEST_PAUSE.min(2 * self.pause), ..self }.queue();
                });
            }
            Err(errno) => self.fail(errno),
        }
    }

    fn fail(self, errno: Errno) {
        self.call.answer::<LockRequest>(Err(errno));
    }
}
