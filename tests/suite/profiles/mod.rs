//! Start-up profiles.
