//! A connection's socket. It keeps hyper's buffers small, and recovers a request's target exactly as it was sent.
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
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::budget::{Account, Share};

/// Above the longest target that hyper accepts.
const MAX_LINE: usize = 66 * 1024;
const USUAL_HEAD: usize = 8 << 10;
/// hyper doubles a connection's buffer whenever a read fills it, and an idle connection keeps it.
const MAX_READ: usize = (32 << 10) - 1;

#[derive(Clone)]
pub struct Target(pub Vec<u8>);

#[derive(Clone, Default)]
pub struct RequestLine(Arc<Mutex<Received>>);

#[derive(Default)]
struct Received {
    line: Vec<u8>,
    /// How much has arrived of the next request's head. `None` while a request is being served.
    head_length: Option<usize>,
    has_any: bool,
}

impl RequestLine {
    pub fn begin_request(&self, uri: &Uri) -> Target {
        let parsed = uri.path_and_query().map_or("", |target| target.as_str()).as_bytes();
        let mut received = self.0.lock();
        received.head_length = None;
        let sent = received.line.split(|&byte| byte == b' ').nth(1);
        let cut_short = |sent: &&[u8]| sent.strip_prefix(parsed).is_some_and(|rest| rest.starts_with(b"#"));
        Target(sent.filter(cut_short).unwrap_or(parsed).to_vec())
    }

    pub fn end_request(&self) {
        self.0.lock().head_length = Some(0);
    }

    pub fn is_unused(&self) -> bool {
        !self.0.lock().has_any
    }

    fn observe(&self, bytes: &[u8]) {
        let Received { line, head_length, has_any } = &mut *self.0.lock();
        *has_any |= !bytes.is_empty();
        let Some(head_length) = head_length else { return };
        *head_length += bytes.len();
        if !line.ends_with(b"\n") {
            let bytes = &bytes[..bytes.len().min(MAX_LINE - line.len())];
            line.extend_from_slice(bytes.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default());
        }
    }

    fn reset(&self) {
        self.0.lock().line.clear();
    }
}

pub struct Socket<S> {
    stream: S,
    line: RequestLine,
    account: Arc<Account>,
    /// Kept to the end, like the buffers that a long head has grown.
    long_head: Option<Share>,
}

impl<S> Socket<S> {
    pub fn new(stream: S, line: RequestLine, account: Arc<Account>) -> Self {
        line.end_request();
        Self { stream, line, account, long_head: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Socket<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let head_length = self.line.0.lock().head_length;
        if head_length > Some(USUAL_HEAD) && self.long_head.is_none() {
            self.long_head = Some(self.account.take_long_head().ok_or(io::ErrorKind::OutOfMemory)?);
        }
        let before = buffer.filled().len();
        let limit = if head_length.is_some() { USUAL_HEAD } else { MAX_READ };
        ready!(Pin::new(&mut (&mut self.stream).take(limit as u64)).poll_read(context, buffer))?;
        self.line.observe(&buffer.filled()[before..]);
        self.account.count_moved(buffer.filled().len() - before);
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
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(context, parts))?;
        self.account.count_moved(written);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    /// Left to the listener, which may still have a 401 to send once hyper is done.
    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }
}
