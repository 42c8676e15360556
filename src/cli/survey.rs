//! What `status` and `evict` show while the daemon walks a tree.

use std::ffi::OsStr;

use anyhow::bail;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::control::{Connection, Findings, Reply, Tally};

/// Waits for the findings, and prints their messages.
pub fn follow(connection: &mut Connection, mut on_row: impl FnMut(&OsStr, Tally)) -> anyhow::Result<Findings> {
    let style = ProgressStyle::with_template("{spinner} {human_pos} files")?;
    let spinner = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let findings = loop {
        match connection.reply()? {
            Reply::Surveying(tally) => spinner.set_position(tally.files),
            Reply::Directory(name, tally) => on_row(&name, tally),
            Reply::Surveyed(findings) => break findings,
            _ => bail!("the mount's daemon sent no findings"),
        }
    };
    drop(spinner);
    super::print_messages(&findings.messages);
    Ok(findings)
}
