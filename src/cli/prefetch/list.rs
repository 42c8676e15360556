//! The list that `--files-from` names, read a line at a time so that its size does not matter.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Bytes, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::ensure;

const MAX_LINE: usize = 64 << 10;

/// The lines that are not blank. They may end in LF, CRLF or CR, and need not be text.
pub struct List {
    /// `None` at the end: a terminal would go on after it.
    input: Option<Bytes<BufReader<Box<dyn Read + Send>>>>,
    lines_ended: u64,
    previous_byte: u8,
}

pub fn open(path: &Path) -> io::Result<List> {
    Ok(List::new(if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) }))
}

impl List {
    pub fn new(input: Box<dyn Read + Send>) -> Self {
        Self { input: Some(BufReader::new(input).bytes()), lines_ended: 0, previous_byte: 0 }
    }

    fn next_path(&mut self) -> anyhow::Result<Option<PathBuf>> {
        while self.input.is_some() {
            let line = self.next_line()?;
            // On any line, since lists get concatenated.
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
            if !line.trim_ascii().is_empty() {
                return Ok(Some(OsStr::from_bytes(line).into()));
            }
        }
        Ok(None)
    }

    fn next_line(&mut self) -> anyhow::Result<Vec<u8>> {
        let (mut line, number) = (Vec::new(), self.lines_ended + 1);
        while let Some(byte) = self.input.as_mut().and_then(Iterator::next).transpose()? {
            match (std::mem::replace(&mut self.previous_byte, byte), byte) {
                (b'\r', b'\n') => {}
                (_, b'\r' | b'\n') => {
                    self.lines_ended = number;
                    return Ok(line);
                }
                _ => {
                    ensure!(byte != 0, "line {number} has a NUL byte; save the list as UTF-8, one path a line");
                    ensure!(line.len() < MAX_LINE, "line {number} is longer than 64 KiB; write one path a line");
                    line.push(byte);
                }
            }
        }
        self.input = None;
        Ok(line)
    }
}

impl Iterator for List {
    type Item = anyhow::Result<PathBuf>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_path().inspect_err(|_| self.input = None).transpose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(input: impl Read + Send + 'static) -> Vec<String> {
        let lines = List::new(Box::new(input));
        lines.map(|line| line.map_or_else(|error| error.to_string(), |path| path.display().to_string())).collect()
    }

    #[test]
    fn every_line_end_counts_once() {
        let lines = read(&b"\xef\xbb\xbfa\r\nb\rc\n \r\n\rd\0\ne"[..]);
        assert_eq!(lines, ["a", "b", "c", "line 6 has a NUL byte; save the list as UTF-8, one path a line"]);
    }

    #[test]
    fn an_endless_line_is_refused_at_the_limit() {
        assert_eq!(read(b"a\n".chain(io::repeat(b'x'))), ["a", "line 2 is longer than 64 KiB; write one path a line"]);
    }
}
