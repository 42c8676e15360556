//! Random operations, applied to a mount and to a plain directory, must have the same results.
//!
//! `WARMFS_TEST_SEEDS=500` tries more sequences.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rustix::fs::{AtFlags, CWD, RenameFlags, StatxFlags};

use crate::support::*;

#[derive(Debug)]
enum Operation {
    Create(PathBuf, usize),
    Overwrite(PathBuf, u64, usize),
    Append(PathBuf, usize),
    Truncate(PathBuf, u64),
    Chmod(PathBuf, u32),
    MakeDirectory(PathBuf),
    RemoveDirectory(PathBuf),
    Unlink(PathBuf),
    Link(PathBuf, PathBuf),
    Symlink(PathBuf, &'static str),
    Rename(PathBuf, PathBuf, RenameFlags),
    Look(PathBuf),
    Hold(PathBuf, usize),
    WriteHeld(usize, u64, usize),
    ReadHeld(usize),
}

const NAMES: [&str; 3] = ["a", "b", "c"];

impl Operation {
    fn random(random: &mut StdRng) -> Self {
        let mut path =
            || (0..*[1, 1, 2, 2, 2, 3].choose(random).unwrap()).map(|_| NAMES.choose(random).unwrap()).collect();
        let (path, other): (PathBuf, PathBuf) = (path(), path());
        let mut size = || *[0, 1, 100, 4096, 5000, 70_000, MIB + 1].choose(random).unwrap();
        let (offset, size, slot) = (size() as u64, size(), random.random_range(0..2));
        match random.random_range(0..24) {
            0..=2 => Self::Create(path, size),
            3 => Self::Overwrite(path, offset, size),
            4 => Self::Append(path, size),
            5 => Self::Truncate(path, offset),
            6 => Self::Chmod(path, random.random_range(0..0o1000)),
            7..=9 => Self::MakeDirectory(path),
            10 => Self::RemoveDirectory(path),
            11 | 12 => Self::Unlink(path),
            13 | 14 => Self::Link(path, other),
            15 => Self::Symlink(path, NAMES.choose(random).unwrap()),
            16 | 17 => Self::Rename(path, other, RenameFlags::empty()),
            18 => Self::Rename(path, other, *[RenameFlags::EXCHANGE, RenameFlags::NOREPLACE].choose(random).unwrap()),
            19 | 20 => Self::Look(path),
            21 => Self::Hold(path, slot),
            22 => Self::WriteHeld(slot, offset, size),
            _ => Self::ReadHeld(slot),
        }
    }

    fn needs_descriptor(&self) -> bool {
        matches!(self, Self::Hold(..) | Self::WriteHeld(..) | Self::ReadHeld(..))
    }

    fn paths(&self) -> Vec<&PathBuf> {
        match self {
            Self::Create(path, ..)
            | Self::Overwrite(path, ..)
            | Self::Append(path, ..)
            | Self::Truncate(path, ..)
            | Self::Chmod(path, ..)
            | Self::MakeDirectory(path)
            | Self::RemoveDirectory(path)
            | Self::Unlink(path)
            | Self::Symlink(path, ..)
            | Self::Look(path)
            | Self::Hold(path, ..) => vec![path],
            Self::Link(from, to) | Self::Rename(from, to, _) => vec![from, to],
            Self::WriteHeld(..) | Self::ReadHeld(..) => Vec::new(),
        }
    }

    /// What the operation observed, or its errno.
    fn apply(&self, root: &Path, held: &mut HashMap<usize, File>, seed: u64) -> Result<String, i32> {
        let bytes = |size: &usize| seeded_bytes(seed, *size);
        let open = |path| File::options().read(true).write(true).open(root.join(path));
        let mut observed = String::new();
        let mut run = || match self {
            Self::Create(path, size) => fs::write(root.join(path), bytes(size)),
            Self::Overwrite(path, offset, size) => open(path)?.write_all_at(&bytes(size), *offset),
            Self::Append(path, size) => File::options().append(true).open(root.join(path))?.write_all(&bytes(size)),
            Self::Truncate(path, size) => open(path)?.set_len(*size),
            Self::Chmod(path, mode) => Ok(rustix::fs::chmod(root.join(path), (*mode).into())?),
            Self::MakeDirectory(path) => fs::create_dir(root.join(path)),
            Self::RemoveDirectory(path) => fs::remove_dir(root.join(path)),
            Self::Unlink(path) => fs::remove_file(root.join(path)),
            Self::Link(from, to) => fs::hard_link(root.join(from), root.join(to)),
            Self::Symlink(path, target) => symlink(target, root.join(path)),
            Self::Rename(from, to, flags) => {
                Ok(rustix::fs::renameat_with(CWD, root.join(from), CWD, root.join(to), *flags)?)
            }
            Self::Look(path) => describe(&root.join(path), &mut Vec::new()).map(|text| observed = text),
            Self::Hold(path, slot) => open(path).map(|file| drop(held.insert(*slot, file))),
            Self::WriteHeld(slot, offset, size) => {
                held.get(slot).map_or(Ok(()), |file| file.write_all_at(&bytes(size), *offset))
            }
            Self::ReadHeld(slot) => held.get(slot).map_or(Ok(()), |file| {
                let metadata = file.metadata()?;
                let mut content = vec![0; metadata.len() as usize];
                file.read_exact_at(&mut content, 0)?;
                observed = format!("{} {} {}", metadata.nlink(), content.len(), blake3::hash(&content));
                Ok(())
            }),
        };
        run().map_err(|error| error.raw_os_error().unwrap_or(-1))?;
        Ok(observed)
    }
}

/// Everything at and below `path`. Inodes are numbered as they are met, which shows the hard links.
fn describe(path: &Path, inodes: &mut Vec<u64>) -> io::Result<String> {
    let metadata = metadata_by_name(path)?;
    inodes.push(metadata.ino());
    let content = if metadata.is_dir() {
        let entry = |name| Ok(format!("{name:?}: {}", describe(&path.join(name), inodes)?));
        names_in(path).iter().map(entry).collect::<io::Result<Vec<_>>>()?.join(", ")
    } else if metadata.is_symlink() {
        fs::read_link(path)?.display().to_string()
    } else {
        format!("{} {:.8}", metadata.len(), blake3::hash(&fs::read(path)?).to_hex().as_str())
    };
    let inode = inodes.iter().position(|inode| *inode == metadata.ino());
    Ok(format!("{:o} {} {inode:?} [{content}]", metadata.mode(), metadata.nlink()))
}

/// A directory's own name and attributes may lag on a default mount, so for those alone this forces the kernel to ask.
fn metadata_by_name(path: &Path) -> io::Result<fs::Metadata> {
    if fs::symlink_metadata(path)?.is_dir() {
        ask_anew(path);
    }
    fs::symlink_metadata(path)
}

fn ask_anew(path: &Path) {
    let _ =
        rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS);
}

/// Who makes the changes.
enum Writers {
    OneMount,
    /// Some operations go straight to the source, and then this long passes.
    MountAndOutside(Duration),
    TwoMountsAndOutside,
}

fn compare(flags: &[&str], writers: Writers, steps: u64) {
    let sandbox = Sandbox::new();
    let seeds = std::env::var("WARMFS_TEST_SEEDS").map_or(6, |count| count.parse().unwrap());
    let root = |parent: &Path, seed: u64| parent.join(seed.to_string());
    let plain = sandbox.directory("plain");
    for parent in [&plain, &sandbox.source] {
        for seed in 0..seeds {
            fs::create_dir_all(root(parent, seed).join("a/b")).unwrap();
            for (name, size) in [("b", 2 * MIB), ("a/a", 5000), ("a/b/c", 10)] {
                fs::write(root(parent, seed).join(name), seeded_bytes(seed, size)).unwrap();
            }
        }
    }
    // Each sequence starts from files that every tier holds.
    settle(&sandbox.source);
    let mut mounts = vec![sandbox.mount(flags)];
    if matches!(writers, Writers::TwoMountsAndOutside) {
        mounts.push(sandbox.mount_with(
            &sandbox.source,
            &sandbox.directory("second"),
            &sandbox.directory("its-cache"),
            flags,
        ));
    }
    for seed in 0..seeds {
        let plain = root(&plain, seed);
        let source = root(&sandbox.source, seed);
        let mut views: Vec<_> = mounts.iter().map(|mount| root(&mount.path, seed)).collect();
        views.push(source.clone());
        let (mut random, mut history) = (StdRng::seed_from_u64(seed), String::new());
        let (mut plain_held, mut held) = (HashMap::new(), HashMap::new());
        for step in 0..=steps {
            if step % 20 == 0 {
                let describe = |root: &Path| describe(root, &mut Vec::new()).map_err(|error| error.to_string());
                for view in views.iter().rev() {
                    assert_eq!(describe(view), describe(&plain), "{view:?}, with seed {seed}, after:\n{history}");
                }
            }
            let operation = Operation::random(&mut random);
            let view = match writers {
                Writers::MountAndOutside(_) if random.random_ratio(1, 3) && !operation.needs_descriptor() => &source,
                Writers::TwoMountsAndOutside => views.choose(&mut random).unwrap(),
                _ => &views[0],
            };
            if matches!(writers, Writers::TwoMountsAndOutside) {
                // What an open descriptor shows may lag.
                if operation.needs_descriptor() {
                    continue;
                }
                // So may the name of a directory that a call is about, but not of one that it only passes through.
                for path in operation.paths() {
                    let _ = metadata_by_name(&view.join(path));
                }
            }
            let expected = operation.apply(&plain, &mut plain_held, step);
            if expected.is_ok() {
                history += &format!("{operation:?} in {view:?}\n");
            }
            let result = operation.apply(view, &mut held, step);
            assert_eq!(result, expected, "{operation:?} in {view:?}, with seed {seed}, after:\n{history}");
            if let Writers::MountAndOutside(pause) = writers
                && *view == source
                && result.is_ok()
            {
                std::thread::sleep(pause);
            }
        }
    }
    for mount in mounts {
        mount.unmount();
    }
}

#[test]
fn random_operations_agree_with_a_plain_directory() {
    compare(&["--ttl", "1h"], Writers::OneMount, 400);
}

#[test]
fn two_default_mounts_and_an_outside_writer_agree_with_a_plain_directory_at_once() {
    compare(&[], Writers::TwoMountsAndOutside, 300);
}

#[test]
fn random_operations_and_outside_changes_agree_at_once_with_the_shortest_ttl() {
    compare(&["--ttl", "0"], Writers::MountAndOutside(Duration::ZERO), 300);
}

#[test]
fn random_operations_and_outside_changes_agree_after_the_ttl() {
    compare(&["--ttl", "30ms"], Writers::MountAndOutside(Duration::from_millis(60)), 200);
}
