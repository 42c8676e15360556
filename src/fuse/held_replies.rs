//! Replies that a retiring worker keeps back, so that their callers send no further request.

use parking_lot::Mutex;

type SendReply = Box<dyn FnOnce() + Send>;

/// `None` while replies go out at once.
#[derive(Default)]
pub struct HeldReplies(Mutex<Option<Vec<SendReply>>>);

impl HeldReplies {
    pub fn start_holding(&self) {
        self.0.lock().get_or_insert_default();
    }

    pub fn send_or_hold(&self, send: impl FnOnce() + Send + 'static) {
        if let Some(held) = &mut *self.0.lock() {
            return held.push(Box::new(send));
        }
        send();
    }

    pub fn count(&self) -> usize {
        self.0.lock().as_ref().map_or(0, Vec::len)
    }

    /// Sends them all, and holds no more.
    pub fn release(&self) {
        let held = self.0.lock().take();
        for send in held.unwrap_or_default() {
            send();
        }
    }
}
