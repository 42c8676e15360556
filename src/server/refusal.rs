//! Every answer but a hit or a stored PUT.

use std::io::{self, ErrorKind};

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::cache::http::lease::Reply;
use crate::stats::Tier;
use crate::text;
use crate::trace::Task;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("nothing is stored under this key")]
    Missing,
    #[error("nothing is stored under this key yet")]
    Leased(Reply),
    #[error("the server has no memory to spare; try again")]
    Busy,
    #[error("send the server's token as `Authorization: Bearer TOKEN`")]
    Unauthorized,
    #[error("a body may be at most {}; raise the server's --max-body-size or --disk-size", text::size(*.0))]
    TooLarge(u64),
    #[error("a PUT must hold the whole body")]
    Partial,
    #[error("the body stopped arriving")]
    Stalled,
    #[error("the server's disk: {}", .0.kind())]
    Disk(#[from] io::Error),
}

impl Refusal {
    fn status(&self) -> StatusCode {
        match self {
            Self::Missing | Self::Leased(_) => StatusCode::NOT_FOUND,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Partial => StatusCode::BAD_REQUEST,
            Self::Stalled => StatusCode::REQUEST_TIMEOUT,
            Self::Disk(error) => match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => StatusCode::INSUFFICIENT_STORAGE,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            },
        }
    }

    /// Accounts for the refusal, and ends its task.
    pub fn answer(self, mut task: Task) -> Response {
        let status = self.status();
        task.describe(|args| args.status = Some(status.as_u16()));
        let mut response = (status, format!("{self}\n")).into_response();
        match self {
            Self::Missing => Tier::Disk.count_miss(),
            Self::Leased(reply) => {
                if reply == Reply::Granted {
                    Tier::Disk.count_miss();
                }
                reply.write(response.headers_mut());
            }
            Self::Busy => log::warn!("refused a request, since the bodies in flight have used up the memory for them"),
            Self::Unauthorized => {
                log::warn!("refused a request without the right token");
                response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            Self::Disk(error) if status == StatusCode::INSUFFICIENT_STORAGE => log::warn!("refused a PUT: {error}"),
            Self::Disk(error) => {
                log::warn!("cannot use the cache directory: {error}");
                Tier::Disk.count_error();
            }
            Self::TooLarge(_) | Self::Partial | Self::Stalled => {}
        }
        response
    }
}
