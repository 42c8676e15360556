//! Makes the index agree with the files: once for a cache without one, and after a kill or a change behind its back.
//!
//! A scan goes one directory at a time, and the index says which are left, so any process can carry it on. It lists
//! names without the index's lock, and asks for the size only of what is new or may have grown.

use rand::seq::IteratorRandom;

use super::Space;
use super::database::{Access, Result, Transaction};
use super::index::IfMissing;
use super::tables::Row;
use crate::cache::Key;
use crate::cache::disk::files::{Files, Kind, SHARDS};
use crate::cache::disk::volume::Usage;
use crate::clock::wall_ns;

/// Bounds how long the lock is held at a time.
const KEYS_PER_TRANSACTION: usize = 4096;

enum Finding {
    Unlisted(Usage),
    /// It is listed, and seemed to be gone or to have another size.
    Changed,
}

impl Space {
    /// Scans one of the directories that are left, if there is any.
    pub(super) fn scan_one_shard(&self) -> Result<()> {
        let choice = self.lock()?.index.transact(Access::Read, IfMissing::Fail, |transaction| {
            let state = &transaction.tables.state;
            let unscanned = (0..SHARDS.len() as u8).filter(|digit| state.unscanned_shards & (1 << digit) != 0);
            // At random, so that processes which start together seldom do the same one.
            let Some(digit) = unscanned.choose(&mut rand::rng()) else { return Ok(None) };
            Ok(Some((digit, state.scan_number, transaction.tables.entries_in_shard(digit)?)))
        })?;
        let Some((digit, scan_number, mut listed)) = choice else { return Ok(()) };

        let files = Files::open(&self.root)?;
        let mut findings = Vec::new();
        for (key, kind) in files.list(SHARDS[usize::from(digit)])? {
            match listed.remove(&key) {
                None => findings.push((key, Finding::Unlisted(files.entry(key).usage()))),
                Some(bytes) if kind == Kind::Large && bytes != files.entry(key).usage().bytes => {
                    findings.push((key, Finding::Changed));
                }
                Some(_) => {}
            }
            if findings.len() == KEYS_PER_TRANSACTION {
                self.record_findings(&std::mem::take(&mut findings))?;
            }
        }
        findings.extend(listed.into_keys().map(|key| (key, Finding::Changed)));
        while findings.len() > KEYS_PER_TRANSACTION {
            self.record_findings(&findings.split_off(findings.len() - KEYS_PER_TRANSACTION))?;
        }

        self.update(&mut *self.lock()?, IfMissing::Fail, |update, _| {
            record(&mut update.transaction, &findings)?;
            let tables = &mut update.transaction.tables;
            // A scan that began meanwhile is for changes that this listing may have missed.
            if tables.state.scan_number != scan_number || !tables.state.is_scanning() {
                return Ok(());
            }
            tables.state.unscanned_shards &= !(1 << digit);
            if !tables.state.is_scanning() {
                tables.recount()?;
                tables.state.abandoned_bytes = 0;
                tables.state.is_counted = true;
                update.note_directories();
            }
            Ok(())
        })
    }

    fn record_findings(&self, findings: &[(Key, Finding)]) -> Result<()> {
        self.update(&mut *self.lock()?, IfMissing::Fail, |update, _| record(&mut update.transaction, findings))
    }
}

fn record(transaction: &mut Transaction, findings: &[(Key, Finding)]) -> Result<()> {
    let Transaction { tables, files, .. } = transaction;
    let now = wall_ns();
    for (key, finding) in findings {
        match (finding, tables.entry(*key)?) {
            (Finding::Unlisted(usage), None) if usage.files > 0 => {
                let row = Row { bytes: usage.bytes, last_used: usage.modified.min(now), period: 0, source: 0 };
                tables.set_entry(*key, None, row)?;
            }
            (Finding::Changed, Some(old)) => {
                let usage = files.entry(*key).usage();
                if usage.files == 0 {
                    tables.remove_entry(*key, old.bytes)?;
                } else {
                    tables.set_entry(*key, Some(old), Row { bytes: usage.bytes, ..old })?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}
