//! Tests that write man/ from the clap definitions and hold it to them.
//!
//! After changing a command or a flag, run `WARMFS_UPDATE_MAN=1 cargo test --lib manual`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io, process};

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

/// Fixed, so that the pages do not go stale overnight. Move it with the version.
const RELEASE_DATE: &str = "2026-12-25";
const EXIT_STATUS: &str = "0 when done, 1 on failure, 2 on wrong usage, and 130 when interrupted.";

fn directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("man")
}

/// `warmfs` and every subcommand that users are shown, at any depth.
fn commands() -> Vec<Command> {
    fn with_descendants(command: &Command) -> Vec<Command> {
        let shown = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set());
        [command.clone()].into_iter().chain(shown.flat_map(with_descendants)).collect()
    }
    let mut root = super::Cli::command().disable_help_subcommand(true);
    root.build();
    with_descendants(&root)
}

/// The lines under `Example:` or `Examples:` in a command's `--help`, and what comes before them.
fn examples(command: &Command) -> Option<(String, Vec<String>)> {
    let closing = command.get_after_long_help().or(command.get_after_help())?.to_string();
    let (notes, examples) = closing.split_once("Example:\n").or(closing.split_once("Examples:\n"))?;
    let unindented = examples.lines().map(|line| line.strip_prefix("  ").unwrap_or(line).to_owned());
    Some((notes.trim().to_owned(), unindented.collect()))
}

fn page(command: &Command) -> io::Result<(String, String)> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    let source = concat!("warmfs ", env!("CARGO_PKG_VERSION"));
    // Without its closing text, which clap_mangen would reflow under the heading EXTRA.
    let body = command.clone().after_help(None).after_long_help(None).version(None);
    let man = Man::new(body).title(name.to_uppercase()).date(RELEASE_DATE).source(source).manual("User Commands");
    let mut text = Vec::new();
    man.render(&mut text)?;

    let (notes, examples) = examples(command).unwrap_or_default();
    let mut closing = Roff::new();
    if !notes.is_empty() {
        closing.control("SH", ["NOTES"]).control("nf", []).text([roman(notes)]).control("fi", []);
    }
    if name == "warmfs" {
        closing.control("SH", ["EXIT STATUS"]).text([roman(EXIT_STATUS)]);
    }
    closing.control("SH", ["EXAMPLES"]).control("nf", []).text([roman(examples.join("\n"))]).control("fi", []);
    closing.control("SH", ["SEE ALSO"]);
    if name != "warmfs" {
        closing.control("BR", ["warmfs", "(1),"]);
    }
    closing.control("BR", ["mount.warmfs", "(8)"]);
    text.extend(closing.render().bytes());
    Ok((man.get_filename(), tidy(&String::from_utf8_lossy(&text))))
}

/// Drops what mandoc objects to in generated roff, and folds running text at 80 columns.
fn tidy(roff: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    let mut verbatim = false;
    for line in roff.lines().map(str::trim_end) {
        verbatim = (verbatim || line == ".nf") && line != ".fi";
        let previous = lines.last().map_or("", String::as_str);
        let repeated_preamble = line.contains(".ds Aq") && lines.iter().any(|earlier| earlier == line);
        if repeated_preamble || line == ".br" && (previous.is_empty() || previous == ".br") {
            continue;
        }
        if verbatim || line.starts_with('.') || previous == ".TP" {
            lines.push(line.to_owned());
            continue;
        }
        if line.is_empty() && previous == ".br" {
            lines.pop();
        }
        let mut folded = String::new();
        for word in line.split(' ') {
            // A line that began with either of these would be a request.
            if folded.len() + word.len() >= 80 && !folded.is_empty() && !word.starts_with(['.', '\'']) {
                lines.push(std::mem::take(&mut folded));
            }
            folded += if folded.is_empty() { "" } else { " " };
            folded += word;
        }
        lines.push(folded);
    }
    lines.join("\n") + "\n"
}

fn pages_on_disk(section: &str) -> BTreeMap<String, String> {
    let names = fs::read_dir(directory()).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let with_text = |name: String| (name.clone(), fs::read_to_string(directory().join(name)).unwrap());
    names.filter(|name| name.ends_with(section)).map(with_text).collect()
}

#[test]
fn man_pages_are_current_and_pass_mandoc() {
    let pages: BTreeMap<String, String> = commands().iter().map(|command| page(command).unwrap()).collect();
    if env::var_os("WARMFS_UPDATE_MAN").is_some_and(|value| value == "1") {
        pages_on_disk(".1").keys().for_each(|name| fs::remove_file(directory().join(name)).unwrap());
        pages.iter().for_each(|(name, text)| fs::write(directory().join(name), text).unwrap());
    }
    let on_disk = pages_on_disk(".1");
    for name in pages.keys().chain(on_disk.keys()) {
        assert!(
            pages.get(name) == on_disk.get(name),
            "man/{name} is stale: WARMFS_UPDATE_MAN=1 cargo test --lib manual"
        );
    }

    let mut mandoc = process::Command::new("mandoc");
    mandoc.args(["-T", "lint", "-W", "style"]).args(pages_on_disk("").keys()).current_dir(directory());
    let lint = mandoc.output().expect("mandoc is missing: run scripts/setup");
    assert!(lint.status.success(), "{}", String::from_utf8_lossy(&[lint.stdout, lint.stderr].concat()));
}

#[test]
fn every_help_has_an_example_of_its_own_command() {
    for mut command in commands() {
        let name = command.get_bin_name().unwrap_or(command.get_name()).to_owned();
        let (_, examples) = examples(&command).unwrap_or_else(|| panic!("`{name} --help` has no example"));
        assert!(examples.iter().any(|line| line.contains(&name)), "no example runs `{name}`");
        assert!(command.render_help().to_string().contains("Example"), "`{name} -h` has no example");
    }
}

#[test]
fn every_flag_and_argument_is_explained() {
    for command in commands() {
        for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
            assert!(argument.get_help().is_some(), "{argument} of `{command}` has no help");
        }
    }
}
