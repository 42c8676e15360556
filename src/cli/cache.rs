//! `warmfs cache`.

use std::path::Path;
use std::process::ExitCode;

use super::cache_dir::CacheDir;
use crate::cache::disk::maintenance::{self, Survey};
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
    /// Show how much the cache holds, and how much is pinned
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
            format!("{}: {}", printable(&directory.to_string_lossy()), self.command.finding(&directory, &survey))
        };
        super::print(&format!("{text}\n"))?;
        let found_damage = matches!(self.command, Command::Verify(_)) && survey.removed_entries > 0;
        Ok(if found_damage { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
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
