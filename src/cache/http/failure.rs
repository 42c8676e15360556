//! Why a request to the remote failed, and what the user can do about it.

use std::error::Error;

use reqwest::StatusCode;

use crate::cache::store::{PutError, PutErrorKind};

/// No message holds the URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("no answer within --remote-timeout")]
    TimedOut,
    #[error("cannot connect to the server that --remote names: {0}")]
    Connect(String),
    #[error("{0}")]
    Broken(String),
    #[error("the server answered {}{}", .0, advice(*.0))]
    Status(StatusCode),
    #[error("the server's answer is longer than the entry")]
    TooLong,
    #[error("the server is being bypassed after repeated failures")]
    Bypassed,
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        // The outer errors only name the layers that it passed.
        let mut cause: &dyn Error = &error;
        while let Some(inner) = cause.source() {
            cause = inner;
        }
        if error.is_connect() { Self::Connect(cause.to_string()) } else { Self::Broken(cause.to_string()) }
    }
}

impl From<Failure> for PutError {
    fn from(failure: Failure) -> Self {
        Self { kind: failure.put_error_kind(), message: failure.of_put() }
    }
}

impl Failure {
    fn put_error_kind(&self) -> PutErrorKind {
        match self {
            Self::Bypassed => PutErrorKind::Bypassed,
            Self::TimedOut => PutErrorKind::TimedOut,
            Self::Status(status) if !matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) => PutErrorKind::Refused,
            _ => PutErrorKind::Transient,
        }
    }

    /// The message, with the advice that applies to a PUT alone.
    fn of_put(&self) -> String {
        let Self::Status(status) = self else { return self.to_string() };
        let advice = match status.as_u16() {
            401 | 403 => ", or use --remote-read-only",
            405 => "; enable PUT on it, or use --remote-read-only",
            409 => "; let it create directories (nginx: create_full_put_path on)",
            413 => "; let it take bodies of 2 MiB",
            507 => "; it is full",
            _ => "",
        };
        format!("{self}{advice}")
    }
}

fn advice(status: StatusCode) -> &'static str {
    match status.as_u16() {
        401 | 403 => "; check --token-file",
        301..=308 => "; redirects are not followed, so give --remote the final URL",
        _ => "",
    }
}
