//! Rewrites the ways in which mount(8) calls us, and `-o`, into plain `warmfs mount` arguments.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::ValueEnum;
use clap::error::ErrorKind;

use crate::fuse::device::KernelOption;

/// Meant for mount(8) or systemd, or true of every mount of ours.
const IGNORED: &str = "rw defaults auto noauto user users nouser owner group nofail _netdev comment relatime norelatime \
                       strictatime nostrictatime diratime nodiratime lazytime nolazytime iversion noiversion mand nomand \
                       silent loud default_permissions nonempty user_id group_id seclabel";
const SECURITY_LABELS: [&str; 4] = ["context", "fscontext", "defcontext", "rootcontext"];

/// `None` if mount(8) asks us to do nothing.
pub fn rewrite(mut arguments: Vec<OsString>, cli: &clap::Command) -> Result<Option<Vec<OsString>>, clap::Error> {
    let program = arguments.first().and_then(|program| Path::new(program).file_name());
    let is_helper = program.is_some_and(|name| name.as_bytes().starts_with(b"mount."));
    let first = arguments.get(1).map(|first| first.to_string_lossy()).unwrap_or_default();
    let has_options = arguments.iter().skip(3).any(|argument| argument.as_bytes().starts_with(b"-o"));
    let names_command = first == "help" || first.starts_with('-') || cli.find_subcommand(&*first).is_some();
    if is_helper || (has_options && !names_command) {
        arguments.splice(..1, ["warmfs".into(), "mount".into()]);
    }
    let takes_options = |command: &&OsString| ["mount", "run", "upgrade"].iter().any(|name| command == name);
    let Some(mount) = arguments.get(1).filter(takes_options).and_then(|command| cli.find_subcommand(command)) else {
        return Ok(Some(arguments));
    };

    let mut rewritten = Vec::new();
    let mut lists = Vec::new();
    let mut is_sloppy = false;
    let mut rest = arguments.into_iter();
    while let Some(argument) = rest.next() {
        match argument.as_bytes() {
            b"--" => {
                rest = std::iter::once(argument).chain(rest).collect::<Vec<_>>().into_iter();
                break;
            }
            b"-o" => match rest.next() {
                Some(list) => lists.push(list),
                None => rewritten.push(argument),
            },
            [b'-', b'o', list @ ..] => lists.push(OsStr::from_bytes(list).to_owned()),
            b"-t" if is_helper => drop(rest.next()),
            // From mount(8), -f means "fake".
            [b'-', letters @ ..] if is_helper && letters.iter().all(|letter| b"sfnv".contains(letter)) => {
                if letters.contains(&b'f') {
                    return Ok(None);
                }
                is_sloppy |= letters.contains(&b's');
            }
            _ => rewritten.push(argument),
        }
    }
    for option in lists.iter().flat_map(|list| split(list.as_bytes())) {
        match translate(&option, mount) {
            Meaning::Argument(argument) => rewritten.push(argument),
            Meaning::Ignored => {}
            Meaning::Unknown if is_sloppy => {}
            Meaning::Unknown => {
                let option = crate::text::printable(&String::from_utf8_lossy(&option));
                let message =
                    format!("unknown mount option '{option}'; -o takes the long flags of `warmfs mount --help`\n");
                return Err(clap::Error::raw(ErrorKind::UnknownArgument, message));
            }
        }
    }
    Ok(Some(rewritten.into_iter().chain(rest).collect()))
}

/// Splits at commas, except between double quotes.
fn split(list: &[u8]) -> Vec<Vec<u8>> {
    let mut is_quoted = false;
    let options = list.split(|byte| {
        is_quoted ^= *byte == b'"';
        *byte == b',' && !is_quoted
    });
    options
        .filter(|option| !option.is_empty())
        .map(|option| option.iter().copied().filter(|byte| *byte != b'"').collect())
        .collect()
}

/// What one option of `-o` stands for.
enum Meaning {
    Argument(OsString),
    Ignored,
    Unknown,
}

fn translate(option: &[u8], mount: &clap::Command) -> Meaning {
    let argument = |parts: &[&[u8]]| Meaning::Argument(OsStr::from_bytes(&parts.concat()).to_owned());
    let (name, value) = option.split_at(option.iter().position(|byte| *byte == b'=').unwrap_or(option.len()));
    let Ok(name) = str::from_utf8(name) else { return Meaning::Unknown };
    let long = if name == "ro" { "read-only".to_owned() } else { name.replace('_', "-") };
    if mount.get_arguments().any(|flag| flag.get_long() == Some(&long)) {
        argument(&[b"--", long.as_bytes(), value])
    } else if SECURITY_LABELS.contains(&name) {
        argument(&[b"--security-label=", option])
    } else if KernelOption::from_str(name, false).is_ok() {
        argument(&[b"-o", name.as_bytes()])
    } else if IGNORED.split(' ').any(|ignored| ignored == name) || long.to_ascii_lowercase().starts_with("x-") {
        Meaning::Ignored
    } else {
        Meaning::Unknown
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    fn rewrite(line: &str) -> Option<String> {
        let arguments = super::rewrite(line.split(' ').map(Into::into).collect(), &crate::cli::Cli::command()).ok()?;
        Some(arguments.unwrap_or_default().join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn every_way_of_calling_becomes_the_mount_command() {
        let expected = "warmfs mount /a /b --read-only --cache-dir=/c,d -onosuid";
        for start in ["/sbin/mount.warmfs /a /b -n", "warmfs /a /b", "warmfs mount /a /b"] {
            let line = format!("{start} -o ro,_netdev,x-systemd.automount,cache_dir=\"/c,d\",nosuid");
            assert_eq!(rewrite(&line).as_deref(), Some(expected));
        }
    }

    #[test]
    fn unknown_option_is_refused_unless_mount_is_sloppy() {
        assert_eq!(rewrite("mount.warmfs /a /b -o nonsense"), None);
        assert_eq!(rewrite("mount.warmfs /a /b -s -o nonsense").as_deref(), Some("warmfs mount /a /b"));
    }

    #[test]
    fn other_commands_keep_their_own_dash_o() {
        assert_eq!(rewrite("warmfs trace merge a -o b").as_deref(), Some("warmfs trace merge a -o b"));
    }
}
