//! `warmfs cache`.

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use super::cache_dir::CacheDir;
use crate::cache::disk::maintenance::{self, SourceDirectory, Survey};
use crate::text::{printable, size};

/// Look at, check or empty the disk cache; safe while it is mounted
#[derive(clap::Args)]
#[command(after_help = "Example:\n  warmfs cache verify --cache-dir /scratch/warmfs")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show how much the cache holds, of which directories, and how much is pinned
    #[command(after_help = "Example:\n  warmfs cache info --json")]
    Info(Options),
    /// Check every block; remove damaged entries, and exit 1 if there were any
    #[command(after_help = "Example:\n  warmfs cache verify --cache-dir /scratch/warmfs")]
    Verify(Options),
    /// Remove every entry and every pin
    #[command(after_help = "Example:\n  warmfs cache clear --cache-dir /scratch/warmfs")]
    Clear(Options),
}

#[derive(clap::Args)]
struct Options {
    #[command(flatten)]
    cache_dir: CacheDir,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (Command::Info(options) | Command::Verify(options) | Command::Clear(options)) = &self.command;
        let directory = options.cache_dir.path()?;
        let survey = match self.command {
            Command::Info(_) => maintenance::info(&directory),
            Command::Verify(_) => maintenance::verify(&directory),
            Command::Clear(_) => maintenance::clear(&directory),
        }?;
        let text = if options.json {
            serde_json::to_string(&survey)?
        } else {
            let finding = self.command.finding(&directory, &survey);
            format!("{}: {finding}{}", printable(&directory.to_string_lossy()), table(survey.directories.as_deref()))
        };
        super::print(&format!("{text}\n"))?;
        let found_damage = matches!(self.command, Command::Verify(_)) && survey.removed_entries > 0;
        Ok(if found_damage { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

/// A line for each directory, each after a line break.
fn table(directories: Option<&[SourceDirectory]>) -> String {
    let Some(directories @ [_, ..]) = directories else { return String::new() };
    let mut text = format!("\n{:>10}  {:<20}  directory", "size", "last used");
    for directory in directories {
        let last_used = match directory.last_used {
            Some(seconds) => humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).to_string(),
            None => "never".into(),
        };
        let path = directory.path.as_deref().unwrap_or("(listings, and data that has not been read lately)");
        text += &format!("\n{:>10}  {last_used:<20}  {}", size(directory.bytes), printable(path));
    }
    text
}

impl Command {
    fn finding(&self, directory: &Path, survey: &Survey) -> String {
        let pins = |state| match survey.pinned_files {
            0 => String::new(),
            files => format!(", {files} files {state} ({})", size(survey.pinned_bytes)),
        };
        match self {
            _ if !directory.exists() => "no such directory, so no entries; give the mount's --cache-dir".into(),
            Command::Info(_) => format!(
                "{} entries, {}{}{}",
                survey.entries,
                size(survey.bytes),
                pins("pinned"),
                if survey.in_use { ", in use" } else { "" }
            ),
            Command::Verify(_) => {
                format!("checked {} entries; {} damaged and removed", survey.entries, survey.removed_entries)
            }
            Command::Clear(_) => format!(
                "removed {} entries, {}{}",
                survey.removed_entries,
                size(survey.removed_bytes),
                pins("unpinned")
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::Survey;
    use crate::cli::{Cli, Command};

    #[test]
    fn mistyped_directory_is_not_called_an_empty_or_sound_cache() {
        let directory = tempfile::tempdir().unwrap();
        for verb in ["info", "verify", "clear"] {
            let Command::Cache(args) = Cli::parse_from(["warmfs", "cache", verb]).command else { panic!("{verb}") };
            let finding = |name| args.command.finding(&directory.path().join(name), &Survey::default());
            assert!(finding("typo").contains("no such directory"));
            assert!(finding("").contains("0 entries"));
        }
    }
}
