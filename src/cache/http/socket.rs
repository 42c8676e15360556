//! The socket below ureq. Its own costs some ten system calls a request, to set timeouts and to test a
//! pooled connection; this one costs a write and a read.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ureq::unversioned::transport::{Buffers, LazyBuffers, NextTimeout, Transport};

pub const INPUT_BUFFER: usize = 64 << 10;
pub const OUTPUT_BUFFER: usize = 32 << 10;

/// When the request that is using a connection must end. It stands in for ureq's timeouts.
pub type Deadline = Arc<Mutex<Instant>>;

#[derive(Debug)]
pub struct Socket {
    stream: TimedStream,
    buffers: LazyBuffers,
}

#[derive(Debug)]
struct TimedStream {
    stream: TcpStream,
    deadline: Deadline,
    /// What the kernel was last told.
    timeout: Duration,
}

impl Socket {
    pub fn new(stream: TcpStream, deadline: Deadline) -> Self {
        let stream = TimedStream { stream, deadline, timeout: Duration::ZERO };
        Self { stream, buffers: LazyBuffers::new(INPUT_BUFFER, OUTPUT_BUFFER) }
    }
}

impl TimedStream {
    fn until_deadline(&mut self, mut call: impl FnMut(&TcpStream) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            let left = self.deadline.lock().checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
            // Any timeout within what is left will do, so the last request's usually stands.
            if self.timeout.is_zero() || !(left / 4..=left).contains(&self.timeout) {
                self.timeout = (left / 2).max(Duration::from_millis(1));
                self.stream.set_read_timeout(Some(self.timeout))?;
                self.stream.set_write_timeout(Some(self.timeout))?;
            }
            match call(&self.stream) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                result => return result,
            }
        }
    }
}

impl Transport for Socket {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), ureq::Error> {
        let mut rest = &self.buffers.output()[..amount];
        while !rest.is_empty() {
            match self.stream.until_deadline(|mut stream| stream.write(rest)) {
                Ok(written) => rest = &rest[written..],
                // A server that hangs up on a body may have said why. The read that follows finds out.
                Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => break,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, ureq::Error> {
        let room = self.buffers.input_append_buf();
        let received = self.stream.until_deadline(|mut stream| stream.read(room))?;
        self.buffers.input_appended(received);
        Ok(received > 0)
    }

    /// A request on a connection that turns out to be closed is sent again, so asking first gains nothing.
    fn is_open(&mut self) -> bool {
        true
    }
}
