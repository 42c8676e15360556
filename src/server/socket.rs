//! Recovers a request's target exactly as it was sent.
//!
//! hyper drops everything from a `#` on. pfio puts file names into targets unescaped and checks
//! nothing, so it would be given the bytes of `C#4.wav` for `C#5.wav`. A [`Socket`] therefore keeps
//! the first line that arrives after each response. For a client that pipelines, that may be no
//! request line at all, so it counts only where it is hyper's target followed by a `#`.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::http::Uri;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Above the longest target that hyper accepts.
const MAX_LINE: usize = 66 * 1024;

#[derive(Clone)]
pub struct Target(pub Vec<u8>);

#[derive(Clone, Default)]
pub struct RequestLine(Arc<Mutex<Vec<u8>>>);

impl RequestLine {
    pub fn target(&self, uri: &Uri) -> Target {
        let parsed = uri.path_and_query().map_or("", |target| target.as_str()).as_bytes();
        let line = self.0.lock();
        let sent = line.split(|&byte| byte == b' ').nth(1);
        let cut_short = |sent: &&[u8]| sent.strip_prefix(parsed).is_some_and(|rest| rest.starts_with(b"#"));
        Target(sent.filter(cut_short).unwrap_or(parsed).to_vec())
    }

    fn observe(&self, received: &[u8]) {
        let mut line = self.0.lock();
        if !line.ends_with(b"\n") {
            let room = MAX_LINE - line.len();
            let received = &received[..received.len().min(room)];
            line.extend_from_slice(received.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default());
        }
    }

    fn reset(&self) {
        self.0.lock().clear();
    }
}

pub struct Socket<S> {
    stream: S,
    line: RequestLine,
}

impl<S> Socket<S> {
    pub fn new(stream: S, line: RequestLine) -> Self {
        Self { stream, line }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Socket<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.line.observe(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Socket<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.line.reset();
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
