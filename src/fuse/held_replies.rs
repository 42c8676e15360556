//! Replies that a retiring worker keeps back, so that their callers send no further request.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

type SendReply = Box<dyn FnOnce() + Send>;

/// By the id of their request. `None` while replies go out at once.
#[derive(Default)]
pub struct HeldReplies(Mutex<Option<FxHashMap<u64, SendReply>>>);

impl HeldReplies {
    pub fn start_holding(&self) {
        self.0.lock().get_or_insert_default();
    }

    pub fn send_or_hold(&self, id: u64, send: impl FnOnce() + Send + 'static) {
        if let Some(held) = &mut *self.0.lock() {
            held.insert(id, Box::new(send));
            return;
        }
        send();
    }

    pub fn contains(&self, id: u64) -> bool {
        self.0.lock().as_ref().is_some_and(|held| held.contains_key(&id))
    }

    /// Sends those that are held now, and holds later ones as before.
    pub fn flush(&self) {
        let held = self.0.lock().as_mut().map(std::mem::take);
        send_all(held);
    }

    pub fn stop_holding(&self) {
        let held = self.0.lock().take();
        send_all(held);
    }
}

fn send_all(held: Option<FxHashMap<u64, SendReply>>) {
    for send in held.unwrap_or_default().into_values() {
        send();
    }
}
