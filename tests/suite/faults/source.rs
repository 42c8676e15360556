//! What real sources do: other filesystems below them, remounts, leases.
