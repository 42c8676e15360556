//! The cache on real mounts: its limits, its sharing, its faults and its formats.

mod commands;
mod damage;
mod disk_faults;
mod eviction;
mod formats;
mod index;
mod limits;
mod passthrough;
mod read_ahead;
mod remote;
mod remote_faults;
mod sharing;
mod sparse;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::support::*;

/// With the pages dropped too, each read is the disk tier's or a slower one's.
const NO_MEMORY: [&str; 3] = ["--immutable", "--memory-size", "0"];

fn no_memory_and<'a>(flags: &[&'a str]) -> Vec<&'a str> {
    [&NO_MEMORY, flags].concat()
}

/// Settled files of these sizes, named `d00/f00000` and so on.
fn files_of(sandbox: &Sandbox, sizes: &[usize]) -> Dataset {
    let file = |(index, size): (usize, &usize)| {
        let (name, content) = (PathBuf::from(format!("d00/f{index:05}")), seeded_bytes(index as u64, *size));
        sandbox.write(&name, &content);
        (name, content)
    };
    let data = Dataset { files: sizes.iter().enumerate().map(file).collect() };
    settle(&sandbox.source);
    data
}

/// A settled file of zeros that takes no room.
fn huge_file(sandbox: &Sandbox) {
    File::create(sandbox.source.join("huge")).unwrap().set_len(1 << 40).unwrap();
    settle(&sandbox.source);
}

fn source_bytes(mount: &Mount) -> u64 {
    mount.stats().tier("source", "bytes_read")
}

/// Reads a shuffled epoch past the page cache, and gives the bytes that it took from the source.
#[track_caller]
fn epoch(mount: &Mount, data: &Dataset, seed: u64) -> u64 {
    let before = source_bytes(mount);
    // Second, since the kernel keeps a page while the reply that filled it is still returning.
    data.drop_pages(&mount.path);
    data.read_epoch(&mount.path, seed);
    source_bytes(mount) - before
}

/// One epoch on a mount of its own, whose unmount waits for all that it stores.
#[track_caller]
fn mounted_epoch(sandbox: &Sandbox, data: &Dataset, flags: &[&str]) -> u64 {
    let mount = sandbox.mount(flags);
    let fetched = epoch(&mount, data, 0);
    mount.unmount();
    fetched
}

/// The same under a cap, which leaves no room until the cache has been counted.
#[track_caller]
fn capped_epoch(sandbox: &Sandbox, data: &Dataset, flags: &[&str]) -> u64 {
    let mount = sandbox.mount(flags);
    mount.wait_until_indexed();
    let fetched = epoch(&mount, data, 0);
    mount.unmount();
    fetched
}

#[track_caller]
fn wait_until_cached(mount: &Mount, data: &Dataset) {
    wait_until("an epoch reads nothing from the source", || epoch(mount, data, 0) == 0);
}

#[track_caller]
fn wait_until_written(mount: &Mount, tier: &str, bytes: u64) {
    wait_until("the blocks are stored", || mount.stats().tier(tier, "bytes_written") >= bytes);
}

/// Another mount of `source`, on a mount point of its own.
#[track_caller]
fn mount_beside(sandbox: &Sandbox, source: &Path, name: &str, flags: &[&str]) -> Mount {
    sandbox.mount_with(source, &sandbox.directory(name), &sandbox.cache, flags)
}

fn cache_command(cache: &Path, verb: &str) -> Finished {
    warmfs().args(["cache", verb, "--json", "--cache-dir"]).arg(cache).run()
}

/// The cache's files whose name is a key and this suffix.
fn cache_files(cache: &Path, suffix: &str) -> Vec<PathBuf> {
    let matches = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().get(32..) == Some(suffix);
    files_under(cache).into_iter().filter(matches).collect()
}

/// Writes files that pass for entries until they are read, as a release without an index would have left them.
fn plant_entries(root: &Path, count: usize) {
    for digit in 0..16 {
        fs::create_dir_all(root.join(format!("{digit:x}"))).unwrap();
    }
    for key in seeded_bytes(1, 16 * count).chunks(16).map(hex::encode) {
        fs::write(root.join(&key[..1]).join(&key), [1]).unwrap();
    }
}

fn flip(path: &Path, offset: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[!byte[0]], offset).unwrap();
}

fn length_of(path: &Path) -> u64 {
    fs::metadata(path).unwrap().len()
}

fn lines_with(log: &str, text: &str) -> usize {
    log.lines().filter(|line| line.contains(text)).count()
}

#[track_caller]
fn assert_short(log: &str) {
    assert!(log.lines().count() <= 10, "{log}");
}

/// A figure of the daemon's `/proc/PID/status`, in bytes.
fn memory_of(mount: &Mount, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", mount.worker_pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * KIB
}
