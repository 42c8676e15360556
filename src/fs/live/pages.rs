//! How the pages that the kernel holds of a file relate to its version. Nothing else assigns these states.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The next open drops them.
    Unknown,
    Current,
    /// Read from a file that could change without its version showing it; stale at the next check.
    Young,
    /// Of an older version, and the file is open: they must go before the kernel gets new attributes.
    Stale,
}

#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(2))]
pub struct Pages {
    /// The kernel does not take the file for longer than this.
    largest_size: u64,
    state: State,
    /// The file is open, and the kernel has not been told its new size.
    is_resized: bool,
}

impl Pages {
    pub fn new(size: u64) -> Self {
        Self { largest_size: size, state: State::Unknown, is_resized: false }
    }

    pub fn largest_size(self) -> u64 {
        self.largest_size
    }

    /// The kernel may come to take the file for this long.
    pub fn note_grown(&mut self, size: u64) {
        self.largest_size = size.max(self.largest_size);
    }

    /// The kernel takes the file for no longer than this.
    pub fn note_shrunk(&mut self, size: u64) {
        self.largest_size = size.min(self.largest_size);
    }

    pub fn are_current(self) -> bool {
        self.state == State::Current
    }

    pub fn are_stale(self) -> bool {
        self.state == State::Stale
    }

    /// Whether the kernel may have the node's attributes with nothing done first.
    pub fn allow_attrs(self) -> bool {
        !self.is_resized && !self.are_stale()
    }

    /// A stat of the source has come in.
    pub fn note_stat(&mut self, is_open: bool, is_changed: bool, old_size: u64, size: u64) {
        self.note_grown(size);
        self.is_resized |= is_open && size != old_size;
        if is_changed || self.state == State::Young {
            self.state = if is_open { State::Stale } else { State::Unknown };
        }
    }

    /// The file is changing, in a way that the kernel knows of.
    pub fn note_change(&mut self) {
        if self.are_current() {
            self.state = State::Unknown;
        }
    }

    /// They hold bytes that the file does not.
    pub fn spoil(&mut self) {
        self.state = State::Stale;
    }

    pub fn note_dropped(&mut self) {
        self.state = State::Unknown;
    }

    pub fn note_uncached_read(&mut self) {
        if !self.are_stale() {
            self.state = State::Young;
        }
    }

    /// The kernel has finished an open of the settled, present version, and so has dropped any older pages.
    pub fn note_reopened(&mut self) {
        if !self.are_stale() {
            self.state = State::Current;
        }
    }

    /// The kernel is about to get the attributes. A new size makes it drop the pages by itself. If we dropped them, it
    /// would ignore that size and cut reads at the old.
    pub fn note_attrs_sent(&mut self) {
        if std::mem::take(&mut self.is_resized) {
            self.state = State::Unknown;
        }
    }

    /// The kernel is about to get a size that it takes whatever else we tell it.
    pub fn note_size_set(&mut self, size: u64) {
        self.largest_size = size;
        self.is_resized = false;
    }
}
