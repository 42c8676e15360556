//! `warmfs run --lookahead`: gives every Python interpreter of a command the package in python/warmfs, and a
//! `sitecustomize` that applies it.
//!
//! They are a zip archive in a memory file that the command inherits, so nothing is installed and nothing has to be
//! removed, however the job ends.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::process::Command;

use anyhow::Context;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};

use super::zip;

/// Above the numbers that shell scripts pick for themselves.
const LOWEST_DESCRIPTOR: i32 = 213;

macro_rules! package {
    ($($name:literal),* $(,)?) => {
        [$((concat!("warmfs/", $name), include_str!(concat!("../../python/warmfs/", $name)))),*]
    };
}

const PACKAGE: &[(&str, &str)] = &package![
    "__init__.py",
    "_announce.py",
    "_child.py",
    "_dry_run.py",
    "_finders.py",
    "_forecast.py",
    "_hints.py",
    "_isolation.py",
    "_libc.py",
    "_loaders.py",
    "_mounts.py",
    "_notice.py",
    "_patterns.py",
    "_progress.py",
    "_pytorch.py",
    "_readers.py",
    "_seccomp.py",
    "_startup.py",
    "py.typed",
];
const SITECUSTOMIZE: (&str, &str) = ("sitecustomize.py", include_str!("sitecustomize.py"));

/// Call it in the process that is about to execute `command`.
pub fn inject(command: &mut Command) -> anyhow::Result<()> {
    let descriptor = inheritable_archive().context("cannot prepare the Python package for --lookahead")?;
    // Not our own idea of the pid: /proc may belong to another namespace.
    let pid = std::fs::read_link("/proc/self").context("--lookahead needs /proc")?;
    // The first serves a process that outlives the command; the second, one whose parent has closed its descriptors.
    let mut path = OsString::from(format!("/proc/self/fd/{descriptor}:/proc/{}/fd/{descriptor}", pid.display()));
    // An empty entry would stand for the working directory.
    if let Some(users_path) = std::env::var_os("PYTHONPATH").filter(|path| !path.is_empty()) {
        path.push(":");
        path.push(users_path);
    }
    command.env("PYTHONPATH", path);
    Ok(())
}

fn inheritable_archive() -> std::io::Result<i32> {
    let mut file = File::from(memfd_create("warmfs-python", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.write_all(&zip::archive(PACKAGE.iter().copied().chain([SITECUSTOMIZE])))?;
    fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW)?;
    let descriptor = fcntl_dupfd_cloexec(&file, LOWEST_DESCRIPTOR).unwrap_or_else(|_| file.into());
    fcntl_setfd(&descriptor, FdFlags::empty())?;
    Ok(descriptor.into_raw_fd())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_binary_holds_every_file_of_the_package() {
        let directory = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/python/warmfs")).unwrap();
        let files = directory.map(Result::unwrap).filter(|entry| entry.path().is_file());
        let mut names: Vec<_> = files.map(|entry| format!("warmfs/{}", entry.file_name().display())).collect();
        names.sort();
        assert_eq!(names, super::PACKAGE.iter().map(|(name, _)| *name).collect::<Vec<_>>());
    }
}
