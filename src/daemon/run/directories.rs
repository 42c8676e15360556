//! The directories of a run, each with its flags, and the nestings that cannot work.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::fs::StatVfsMountFlags;

use crate::control::runs;
use crate::daemon::settings::{Parse, Plan, Settings};
use crate::fuse::mounts::Mount;

/// What `--writable` directories do not take from the others.
const DATASET_FLAGS: [&str; 5] = ["--immutable", "--read-only", "--passthrough", "--trust-listings", "--namespace"];

pub struct Directory {
    pub plan: Plan,
    pub settings: Settings,
}

impl Directory {
    pub fn path(&self) -> &Path {
        &self.settings.mountpoint
    }
}

/// In the order given, each once. The paths must be [`canonical`].
pub fn plan(
    cached: &[PathBuf],
    writable: &[PathBuf],
    flags: &[OsString],
    parse: Parse,
) -> anyhow::Result<Vec<Directory>> {
    let is_for_datasets = |flag: &OsString| {
        let name = flag.as_encoded_bytes().split(|byte| *byte == b'=').next();
        DATASET_FLAGS.iter().any(|known| name == Some(known.as_bytes()))
    };
    let writable_flags: Vec<_> = flags.iter().filter(|flag| !is_for_datasets(flag)).cloned().collect();
    let mut directories = Vec::new();
    for path in cached {
        add(&mut directories, path, flags, parse)?;
    }
    for path in writable {
        let filesystem = rustix::fs::statvfs(path).map_or(StatVfsMountFlags::empty(), |status| status.f_flag);
        ensure!(
            !filesystem.contains(StatVfsMountFlags::RDONLY),
            "{} cannot be --writable, since it is on a read-only mount; if that is an outer run's, give it the flag",
            path.display()
        );
        add(&mut directories, path, &writable_flags, parse)?;
    }
    check_outer_runs(&directories)?;
    Ok(directories)
}

pub fn canonical(directory: &Path) -> anyhow::Result<PathBuf> {
    let unusable = format!("cannot use the directory {}", directory.display());
    let path = directory.canonicalize().context(unusable.clone())?;
    ensure!(path.is_dir(), "{unusable}: it is not a directory");
    ensure!(path.parent().is_some(), "{unusable}: a mount on the root would not be seen; name the slow directories");
    Ok(path)
}

fn add(directories: &mut Vec<Directory>, path: &Path, flags: &[OsString], parse: Parse) -> anyhow::Result<()> {
    let plan = Plan { source: path.into(), mountpoint: path.into(), flags: flags.to_vec() };
    let settings = parse(&plan)?;
    match directories.iter().find(|known| known.path() == path) {
        Some(known) => ensure!(
            known.settings.refuses_writes() == settings.refuses_writes(),
            "{} cannot be both read-only and --writable; name it once",
            path.display()
        ),
        None => directories.push(Directory { plan, settings }),
    }
    Ok(())
}

/// Across nested runs, all that lies below a read-only directory is read-only. The job would find out at its first save.
fn check_outer_runs(directories: &[Directory]) -> anyhow::Result<()> {
    for mount in Mount::all()? {
        for directory in directories {
            let (outer, inner) = if mount.is_read_only {
                (mount.mountpoint.as_path(), directory.path())
            } else {
                (directory.path(), mount.mountpoint.as_path())
            };
            let modes_differ = mount.is_read_only != directory.settings.refuses_writes();
            if !modes_differ || !inner.starts_with(outer) {
                continue;
            }
            let loses_writes = if mount.is_read_only {
                Mount::containing(inner)?.as_ref() == Some(&mount)
            } else {
                !directories.iter().any(|named| named.path() == inner)
            };
            if loses_writes && runs::has_mount(&mount) {
                let (outer, inner) = (outer.display(), inner.display());
                bail!(
                    "{inner} would be read-only, as all of {outer} is; \
                     use one run: `warmfs run --immutable {outer} --writable {inner}`"
                );
            }
        }
    }
    Ok(())
}
