//! The one rule for every file that warmfs is told to write: it replaces only an empty file, or its own output.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use flate2::read::GzDecoder;

/// How a merged trace begins.
pub const MERGED_START: &str = r#"{"producer":"warmfs","#;
/// Each mark lies within this many bytes of the start.
const HEAD_SIZE: usize = 1024;

/// How each kind of output begins, and what its head then holds.
const OUTPUTS: [(&str, &str); 4] = [
    ("[\n{", r#""name":"warmfs_clock""#),
    (MERGED_START, r#""traceEvents":["#),
    // As version 0.1 merged them.
    (r#"{"displayTimeUnit":"ms","#, r#""name":"warmfs_clock""#),
    ("<!DOCTYPE html>", "<title>warmfs report: "),
];

/// Fails if writing to `path` would destroy something. It changes nothing, so call it before work begins.
pub fn check_replaceable(path: &Path) -> io::Result<()> {
    if !fs::metadata(path).is_ok_and(|metadata| metadata.is_file()) {
        return Ok(());
    }
    check_open_file(&File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?)
}

pub(super) fn check_open_file(file: &File) -> io::Result<()> {
    let mut head = vec![0; file.metadata()?.len().min(HEAD_SIZE as u64) as usize];
    file.read_exact_at(&mut head, 0)?;
    if head.is_empty() || is_own(&head) || is_own(&gunzipped(&head)) {
        return Ok(());
    }
    let refusal = "it holds something that warmfs did not write; remove it, or choose another name";
    Err(io::Error::new(io::ErrorKind::AlreadyExists, refusal))
}

fn is_own(head: &[u8]) -> bool {
    let head = String::from_utf8_lossy(head);
    OUTPUTS.iter().any(|(start, mark)| head.starts_with(start) && head.contains(mark))
}

fn gunzipped(head: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    // The head is cut off, or no gzip at all. What came before the error is kept.
    let _ = GzDecoder::new(head).take(HEAD_SIZE as u64).read_to_end(&mut plain);
    plain
}
