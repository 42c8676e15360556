//! The kernel's table of mounts. Reading it asks no server, so it works while one hangs.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::attrs::parse_device;

pub struct Mount {
    pub device: u32,
    /// `MAJOR:MINOR`.
    pub device_name: String,
    /// What a bind mount shows of its filesystem.
    pub root: PathBuf,
    pub mountpoint: PathBuf,
    /// Such as `nfs4` or `fuse.rclone`.
    pub kind: String,
    pub source: String,
    /// The filesystem's own, with commas between them.
    pub options: String,
}

impl Mount {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
        let separator = fields.iter().skip(6).position(|field| *field == b"-")? + 6;
        let text = |index: usize| fields.get(index).map(|field| String::from_utf8_lossy(field).into_owned());
        Some(Self {
            device: parse_device(&text(2)?)?,
            device_name: text(2)?,
            root: unescape(fields[3]),
            mountpoint: unescape(fields[4]),
            kind: text(separator + 1)?,
            source: unescape(fields.get(separator + 2)?).to_string_lossy().into_owned(),
            options: text(separator + 3)?,
        })
    }
}

/// The kernel writes a space, a tab, a newline or a backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.extend(str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 8).ok()));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

pub struct MountTable {
    file: File,
    /// The kernel reports a change once, so it is remembered until a read succeeds.
    has_changed: bool,
}

impl MountTable {
    pub fn open() -> io::Result<Self> {
        Ok(Self { file: File::open("/proc/self/mountinfo")?, has_changed: true })
    }

    /// Whether anything was mounted or unmounted since the last `read`.
    pub fn has_changed(&mut self) -> bool {
        self.has_changed |= poll(&mut [PollFd::new(&self.file, PollFlags::PRI)], Some(&Timespec::default())) != Ok(0);
        self.has_changed
    }

    pub fn read(&mut self) -> io::Result<Vec<Mount>> {
        let mut text = Vec::new();
        self.file.rewind()?;
        self.file.read_to_end(&mut text)?;
        self.has_changed = false;
        Ok(text.split(|byte| *byte == b'\n').filter_map(Mount::parse).collect())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn escaped_paths_get_their_bytes_back() {
        let mount = super::Mount::parse(br"36 35 0:300 /a\011 /b\040\134c\012 rw shared:1 - fuse /d\040e rw").unwrap();
        assert_eq!(
            [mount.root, mount.mountpoint, mount.source.into()],
            ["/a\t", "/b \\c\n", "/d e"].map(std::path::PathBuf::from)
        );
    }
}
