//! The files that a recorded run used, for `prefetch --from-trace`.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::event::SpanArgs;
use super::reader;
use crate::stats::{Flags, Op};

/// What a traced mount, or one directory of a traced run, was asked for.
pub struct FilesRead {
    /// `None` if the trace does not say.
    pub source: Option<String>,
    /// Those that were opened or read without error, relative to the source, once each, in order of first use.
    pub files: Vec<PathBuf>,
}

pub fn files_read_in(trace: &Path) -> anyhow::Result<Vec<FilesRead>> {
    let mut sources = Vec::new();
    let mut first_uses: HashMap<(usize, Vec<u8>), (i64, usize)> = HashMap::new();
    let envelope = reader::read(trace, |event| {
        if event.name == "warmfs_settings" {
            let of_mount = || Some(vec![event.args::<Flags>()?.source]);
            sources = event.directories().or_else(of_mount).unwrap_or_default();
        }
        if (event.name == Op::Open.name() || event.name == Op::Read.name())
            && let Some(args) = event.args::<SpanArgs>().filter(|args| args.errno.is_none() && !args.path.is_empty())
        {
            let this_use = (event.ts.map_or(0, |start| start.nanoseconds), first_uses.len());
            let first_use = first_uses.entry((args.directory(), args.path_bytes().into_owned())).or_insert(this_use);
            *first_use = this_use.min(*first_use);
        }
        Ok(())
    })?;
    if envelope.cut_off {
        log::warn!("{}", reader::cut_off_warning(trace));
    }
    let mut files = Vec::from_iter(first_uses);
    files.sort_unstable_by_key(|&(_, first_use)| first_use);

    sources.resize(sources.len().max(1), String::new());
    let unread = |source: String| FilesRead { source: source.starts_with('/').then_some(source), files: Vec::new() };
    let mut directories: Vec<_> = sources.into_iter().map(unread).collect();
    for ((number, path), _) in files {
        if let Some(directory) = directories.get_mut(number) {
            directory.files.push(OsString::from_vec(path).into());
        }
    }
    Ok(directories)
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    #[test]
    fn files_come_once_each_in_order_of_first_start_with_their_own_bytes() {
        let trace = tempfile::NamedTempFile::new().unwrap();
        let events = r#"[
            {"name":"fs:open","ph":"X","ts":5,"dur":1,"args":{"path":"b\n"}},
            {"name":"fs:read","ph":"X","ts":7,"dur":1,"args":{"path":"�","path_hex":"ff"}},
            {"name":"fs:open","ph":"X","ts":8,"dur":1,"args":{"path":"denied","errno":13}},
            {"name":"fs:stat","ph":"X","ts":8,"dur":1,"args":{"path":"only-seen"}},
            {"name":"fs:read","ph":"X","ts":9,"dur":1,"args":{"path":"a"}},
            {"name":"fs:read","ph":"X","ts":2,"dur":9,"args":{"path":"a"}}]"#;
        std::fs::write(&trace, events).unwrap();
        let files = super::files_read_in(trace.path()).unwrap().remove(0).files;
        let names: Vec<&[u8]> = files.iter().map(|file| file.as_os_str().as_bytes()).collect();
        assert_eq!(names, [&b"a"[..], b"b\n", b"\xff"]);
    }

    #[test]
    fn each_directory_of_a_run_has_its_own_files() {
        let trace = tempfile::NamedTempFile::new().unwrap();
        let events = r#"[
            {"name":"warmfs_settings","ph":"M","args":{"directories":[{"source":"/images"},{"source":"/masks"}]}},
            {"name":"fs:read","ph":"X","ts":1,"dur":2,"args":{"path":"1.png","size":9,"directory":0}},
            {"name":"fs:read","ph":"X","ts":5,"dur":1,"args":{"path":"1.png","size":9,"directory":1}},
            {"name":"fs:read","ph":"X","ts":7,"dur":1,"args":{"path":"2.png","size":9,"directory":1}}]"#;
        std::fs::write(&trace, events).unwrap();
        let directories = super::files_read_in(trace.path()).unwrap();
        let counts: Vec<_> = directories.iter().map(|read| (read.source.as_deref(), read.files.len())).collect();
        assert_eq!(counts, [(Some("/images"), 1), (Some("/masks"), 2)]);
        let report = crate::report::analyse(trace.path(), &[]).unwrap();
        assert_eq!((report.working_set.files, &*report.slowest_files[0].path), (3, "/images/1.png"));
    }
}
