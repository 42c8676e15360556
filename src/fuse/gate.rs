//! Brings a worker's requests to a halt, so that it can make way for another without failing one.

use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use parking_lot::{Condvar, Mutex};

#[derive(Clone, Copy)]
pub enum Position {
    Open,
    /// A FUSE thread that is done with its request reads no other.
    Closing,
    /// And no request, nor any change that is queued, begins.
    Shut,
}

#[derive(Default)]
pub struct Gate {
    position: AtomicU8,
    sleepers: Mutex<()>,
    moved: Condvar,
}

impl Gate {
    pub fn set(&self, position: Position) {
        let _sleepers = self.sleepers.lock();
        self.position.store(position as u8, SeqCst);
        self.moved.notify_all();
    }

    /// Whether it is at least this far closed.
    pub fn is(&self, position: Position) -> bool {
        self.position.load(SeqCst) >= position as u8
    }

    pub fn wait_while(&self, position: Position) {
        if self.is(position) {
            self.moved.wait_while(&mut self.sleepers.lock(), |()| self.is(position));
        }
    }
}
