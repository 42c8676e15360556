//! Why a request to the remote failed, and what the user can do about it.

use std::io;

use ureq::http::StatusCode;

use crate::cache::store::PutErrorKind;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Request(#[from] RequestError),
    #[error("the server answered {}{}", .0, advice(*.0))]
    Status(StatusCode),
    #[error("the server's answer is longer than the entry")]
    TooLong,
    #[error("the server is being bypassed after repeated failures")]
    Bypassed,
}

/// No whole answer came. No message holds the URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("no answer within --remote-timeout")]
    TimedOut,
    #[error("cannot connect to the server that --remote names: {0}")]
    Connect(String),
    #[error("{0}")]
    Broken(String),
}

impl From<io::Error> for RequestError {
    fn from(error: io::Error) -> Self {
        ureq::Error::from(error).into()
    }
}

impl From<ureq::Error> for RequestError {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Timeout(_) => Self::TimedOut,
            ureq::Error::Io(error) if error.kind() == io::ErrorKind::TimedOut => Self::TimedOut,
            ureq::Error::Io(error) => Self::Broken(error.to_string()),
            ureq::Error::Other(error) => {
                error.downcast().map_or_else(|other| Self::Broken(other.to_string()), |own| *own)
            }
            other => Self::Broken(other.to_string()),
        }
    }
}

impl Failure {
    pub(super) fn is_timeout(&self) -> bool {
        matches!(self, Self::Request(RequestError::TimedOut))
    }

    pub(super) fn put_error_kind(&self) -> PutErrorKind {
        match self {
            Self::Bypassed => PutErrorKind::Bypassed,
            Self::Request(RequestError::TimedOut) => PutErrorKind::TimedOut,
            Self::Status(status) if !matches!(status.as_u16(), 408 | 429 | 500 | 502..=504) => PutErrorKind::Refused,
            _ => PutErrorKind::Transient,
        }
    }

    /// The message, with the advice that applies to a PUT alone.
    pub(super) fn of_put(&self) -> String {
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
