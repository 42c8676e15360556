//! Which of a trace's files `--from-trace` takes, and who stores them.

use std::path::{Path, PathBuf};

use crate::cli::target::Target;
use crate::report::FilesRead;

/// The files at or below the target's paths, in groups. Each is relative to the source of the target that it comes with.
pub fn select(traced: &[FilesRead], target: &Target) -> anyhow::Result<Vec<(Target, Vec<PathBuf>)>> {
    let tops: Vec<_> = target.paths.iter().map(|path| target.source().join(path)).collect();
    let mut groups = Vec::new();
    for read in traced {
        let Some(directory) = directory_of(read, target.source(), traced.len()) else { continue };
        let mut files: Vec<_> = read.files.iter().map(|file| directory.join(file)).collect();
        files.retain(|file| tops.iter().any(|top| file.starts_with(top)));
        if files.is_empty() {
            continue;
        }
        let storer = target.for_directory(directory)?;
        let relative = |file: &PathBuf| Some(file.strip_prefix(storer.source()).ok()?.to_owned());
        let files = files.iter().filter_map(relative).collect();
        groups.push((storer, files));
    }
    Ok(groups)
}

/// Where a traced directory is, unless it has nothing to do with `source`.
fn directory_of<'a>(read: &'a FilesRead, source: &'a Path, directories: usize) -> Option<&'a Path> {
    let named = read.source.as_deref();
    // A trace has only text for a name that is no UTF-8.
    let above = source.ancestors().find(|above| Some(&*above.to_string_lossy()) == named);
    let below = named.map(Path::new).filter(|directory| directory.starts_with(source));
    // A trace's only directory may have had another path, as on another machine.
    let moved = (directories == 1).then_some(source);
    above.or(below).or(moved)
}
