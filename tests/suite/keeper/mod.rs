//! A job outlives the process that serves its mount.
