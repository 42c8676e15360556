//! Start-up profiles: what a job's start used, replayed ahead of the next job that begins the same way.
