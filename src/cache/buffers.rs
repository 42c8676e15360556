//! Aligned buffers, kept for reuse so that a hit, a put or a write seldom meets the allocator.

use std::borrow::Borrow;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::cache::BLOCK_SIZE;

/// What `O_DIRECT` needs of addresses, offsets and lengths.
pub const ALIGNMENT: usize = 4096;
const MAX_IDLE_BYTES: usize = 8 << 20;
const MAX_IDLE_OF_A_SIZE: usize = 32;
/// A block with its trailer.
const MAX_PAGES: usize = BLOCK_SIZE as usize / ALIGNMENT + 1;

static POOL: LazyLock<Pool> = LazyLock::new(Pool::new);

type Queue = (Sender<Vec<u8>>, Receiver<Vec<u8>>);

struct Pool {
    /// By capacity, from the least. The queues take no lock.
    sizes: Vec<(usize, Queue)>,
    idle_bytes: AtomicUsize,
}

impl Pool {
    fn new() -> Self {
        // Each size is at most an eighth more than the last, which bounds what a block in memory wastes.
        let next = |pages: &usize| (*pages < MAX_PAGES).then(|| (pages + (pages / 8).max(1)).min(MAX_PAGES));
        let size = |pages| ((pages + 1) * ALIGNMENT, bounded(MAX_IDLE_OF_A_SIZE));
        Self { sizes: std::iter::successors(Some(1), next).map(size).collect(), idle_bytes: AtomicUsize::new(0) }
    }

    fn size_for(&self, capacity: usize) -> Option<&(usize, Queue)> {
        self.sizes.get(self.sizes.partition_point(|(size, _)| *size < capacity))
    }

    fn pop(&self, queue: &Queue) -> Option<Vec<u8>> {
        let buffer = queue.1.try_recv().ok()?;
        self.idle_bytes.fetch_sub(buffer.capacity(), Relaxed);
        Some(buffer)
    }

    fn take(&self, capacity: usize) -> Vec<u8> {
        match self.size_for(capacity) {
            Some((size, queue)) => self.pop(queue).unwrap_or_else(|| Vec::with_capacity(*size)),
            None => Vec::with_capacity(capacity),
        }
    }

    fn give_back(&self, mut buffer: Vec<u8>) {
        let Some((size, queue)) = self.size_for(buffer.capacity()).filter(|(size, _)| *size == buffer.capacity())
        else {
            return;
        };
        buffer.clear();
        if self.idle_bytes.fetch_add(*size, Relaxed) + size > MAX_IDLE_BYTES || queue.0.try_send(buffer).is_err() {
            self.idle_bytes.fetch_sub(*size, Relaxed);
        }
    }

    fn free_idle(&self) {
        for (_, queue) in &self.sizes {
            for _ in 0..queue.1.len() {
                self.pop(queue);
            }
        }
    }
}

/// Frees the idle buffers, so that sizes which nobody uses any more do not fill the pool.
pub fn free_idle() {
    POOL.free_idle();
}

/// A vector that returns to the pool when dropped.
pub struct Buffer(pub Vec<u8>);

impl Buffer {
    /// Has room for `length` more bytes, which will be aligned.
    pub fn aligned(length: usize) -> Self {
        let mut buffer = POOL.take(length + ALIGNMENT);
        buffer.resize(buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT, 0);
        Self(buffer)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<Vec<u8>> for Buffer {
    fn borrow(&self) -> &Vec<u8> {
        &self.0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        POOL.give_back(std::mem::take(&mut self.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_and_waste_little() {
        for length in (1..=MAX_PAGES + 2).map(|pages| pages * ALIGNMENT) {
            let buffer = Buffer::aligned(length);
            assert_eq!(buffer.0.as_ptr_range().end.addr() % ALIGNMENT, 0);
            assert!((length..=length * 9 / 8 + ALIGNMENT).contains(&(buffer.0.capacity() - buffer.0.len())));
        }
    }

    #[test]
    fn pool_reuses_buffers_and_keeps_to_its_bound() {
        let (pool, size) = (Pool::new(), BLOCK_SIZE as usize);
        let buffers: Vec<_> = (0..20).map(|_| pool.take(size)).collect();
        let first = buffers[0].as_ptr();
        buffers.into_iter().for_each(|buffer| pool.give_back(buffer));
        assert!((MAX_IDLE_BYTES - 2 * size..=MAX_IDLE_BYTES).contains(&pool.idle_bytes.load(Relaxed)));
        let again = pool.take(size);
        assert_eq!(again.as_ptr(), first);
        pool.free_idle();
        assert_eq!(pool.idle_bytes.load(Relaxed), 0);
    }
}
