//! What the process limit and the cgroup leave for the daemon.
