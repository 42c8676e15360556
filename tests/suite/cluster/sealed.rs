//! `--secret-file`.
