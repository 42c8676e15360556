//! A sliding window over JSON text, from which one token or value is taken at a time.

use std::io::{self, Read};

use serde::Deserialize;

pub const CHUNK_SIZE: usize = 1 << 16;
const MAX_VALUE_SIZE: usize = 32 << 20;

/// Why reading ended.
pub enum Stop {
    /// The text ends in the middle of something.
    CutOff,
    Failed(anyhow::Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.into())
    }
}

pub struct Window<R> {
    input: R,
    buffer: Vec<u8>,
    /// How much of the buffer has been taken.
    taken: usize,
    /// Where the buffer begins in the text.
    origin: Position,
    ended: bool,
    lost_its_end: bool,
}

#[derive(Clone, Copy, Default)]
struct Position {
    line: usize,
    column: usize,
}

impl Position {
    fn after(self, text: &[u8]) -> Self {
        let line = self.line + text.iter().filter(|&&byte| byte == b'\n').count();
        let column = text.iter().rev().position(|&byte| byte == b'\n').unwrap_or(self.column + text.len());
        Self { line, column }
    }
}

/// What [`Window::value`] hands out: a type that may borrow from the window.
pub trait Shape {
    type Value<'a>: Deserialize<'a>;
}

impl<R: Read> Window<R> {
    pub fn new(input: R) -> io::Result<Self> {
        let mut window = Self {
            input,
            buffer: Vec::new(),
            taken: 0,
            origin: Position::default(),
            ended: false,
            lost_its_end: false,
        };
        window.slide()?;
        let byte_order_mark = "\u{feff}".as_bytes();
        if window.buffer.starts_with(byte_order_mark) {
            window.taken = byte_order_mark.len();
        }
        Ok(window)
    }

    /// The next byte that is not white space.
    pub fn peek(&mut self) -> Result<u8, Stop> {
        loop {
            let rest = self.buffer[self.taken..].trim_ascii_start();
            self.taken = self.buffer.len() - rest.len();
            match rest.first() {
                Some(&byte) => return Ok(byte),
                None if self.ended => return Err(Stop::CutOff),
                None => self.slide()?,
            }
        }
    }

    /// Takes `token` if it comes next.
    pub fn accept(&mut self, token: u8) -> Result<bool, Stop> {
        let found = self.peek()? == token;
        self.taken += usize::from(found);
        Ok(found)
    }

    /// Takes one value, and hands it to `using` with its text.
    pub fn value<S: Shape, T>(&mut self, using: impl for<'a> FnOnce(S::Value<'a>, &'a [u8]) -> T) -> Result<T, Stop> {
        self.peek()?;
        loop {
            let rest = &self.buffer[self.taken..];
            match first::<S::Value<'_>>(rest) {
                // A number that touches the edge of the window may go on beyond it.
                Some(Ok((value, length))) if length < rest.len() || self.ended => {
                    self.taken += length;
                    return Ok(using(value, &rest[..length]));
                }
                Some(Err(error)) if !error.is_eof() => {
                    let lines = rest.split_inclusive(|&byte| byte == b'\n').take(error.line().saturating_sub(1));
                    let offset = (lines.map(<[u8]>::len).sum::<usize>() + error.column()).min(rest.len());
                    let in_last_number =
                        offset == rest.len() && rest.last().is_some_and(|last| b".eE+-".contains(last));
                    if !in_last_number {
                        let message = error.to_string();
                        self.taken += offset.saturating_sub(1);
                        return Err(self.error(message.rsplit_once(" at line ").map_or(&message, |(cause, _)| cause)));
                    }
                }
                incomplete => drop(incomplete),
            }
            if self.ended {
                return Err(Stop::CutOff);
            }
            if rest.len() >= MAX_VALUE_SIZE {
                return Err(self.error("a single value is over the limit of 32 MiB"));
            }
            self.slide()?;
        }
    }

    /// Whether the input itself is known to be incomplete, as a gzip stream can be.
    pub fn lost_its_end(&self) -> bool {
        self.lost_its_end
    }

    /// An error at the next byte.
    pub fn error(&self, message: &str) -> Stop {
        let Position { line, column } = self.origin.after(&self.buffer[..self.taken]);
        // serde quotes the value that it did not expect, however long.
        Stop::Failed(anyhow::anyhow!("line {}, column {}: {message:.200}", line + 1, column + 1))
    }

    /// Drops what was taken, and at least doubles the rest, so that a long value is parsed few times.
    fn slide(&mut self) -> io::Result<()> {
        self.origin = self.origin.after(&self.buffer[..self.taken]);
        self.buffer.drain(..std::mem::take(&mut self.taken));
        let wanted = self.buffer.len().min(MAX_VALUE_SIZE.saturating_sub(self.buffer.len())).max(CHUNK_SIZE);
        match (&mut self.input).take(wanted as u64).read_to_end(&mut self.buffer) {
            Ok(count) => self.ended = count < wanted,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                (self.ended, self.lost_its_end) = (true, true)
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// The first value of `text`, and its length.
fn first<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Option<serde_json::Result<(T, usize)>> {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter();
    Some(values.next()?.map(|value| (value, values.byte_offset())))
}
