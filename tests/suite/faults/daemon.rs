//! Signals, limits, namespaces and racing mounts.
