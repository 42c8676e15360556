//! The index's tables, and every statement on them. Each change keeps the totals in [`State`] in step.
//!
//! SQLite's integers are signed, so numbers are cast on the way in and out. Times stay below 2^63.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::ops::ControlFlow;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rusqlite::{Connection, OptionalExtension, Params, params};

use super::database::{IndexError, Result};
use super::state::State;
use crate::cache::Key;
use crate::cache::disk::deadline::note_progress;
use crate::cache::policy::Ghost;

pub const SCHEMA: &str = "
CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, fields BLOB);
CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, bytes, last_used, period, source, is_pinned) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS entries_by_use ON entries (last_used) WHERE is_pinned = 0;
CREATE TABLE IF NOT EXISTS ghosts (key INTEGER PRIMARY KEY, latest, previous, earlier, reader);
CREATE TABLE IF NOT EXISTS pins (key BLOB PRIMARY KEY, size) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS sources (id INTEGER PRIMARY KEY, path BLOB);
";

/// In place of a time of last use: a version that the source has replaced.
pub const REPLACED: u64 = 0;
/// Likewise: it was fetched on a guess, and nobody has read it.
pub const UNREAD_GUESS: u64 = 1;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Row {
    pub bytes: u64,
    pub last_used: u64,
    /// See [`crate::cache::policy::RecentHits`].
    pub period: u64,
    /// 0 if unknown.
    pub source: u64,
}

/// A ghost, and the process that made its latest pass.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct GhostRow {
    pub ghost: Ghost,
    pub reader: u32,
}

/// What the cache holds of one source directory.
#[derive(Default)]
pub struct SourceUsage {
    /// `None` for entries that were found by a scan, and have not been read since.
    pub path: Option<PathBuf>,
    pub entries: u64,
    pub bytes: u64,
    pub last_used: Option<u64>,
}

pub struct Tables<'a> {
    connection: &'a Connection,
    pub state: State,
    source_ids: HashMap<PathBuf, u64>,
}

fn number(row: &rusqlite::Row, column: usize) -> rusqlite::Result<u64> {
    Ok(row.get::<_, i64>(column)?.max(0) as u64)
}

fn signed(number: u64) -> i64 {
    number.min(i64::MAX as u64) as i64
}

impl<'a> Tables<'a> {
    pub fn new(connection: &'a Connection, state: State) -> Self {
        Self { connection, state, source_ids: HashMap::new() }
    }

    /// `None` in a new index.
    pub fn stored_state(connection: &Connection) -> Result<Option<State>> {
        let mut statement = connection.prepare_cached("SELECT fields FROM state")?;
        let Some(bytes) = statement.query_row([], |row| row.get::<_, Vec<u8>>(0)).optional()? else { return Ok(None) };
        State::decode(&bytes).map(Some).ok_or_else(|| IndexError::Damaged("its totals fail their checksum".into()))
    }

    pub fn store_state(&self) -> Result<()> {
        self.execute("REPLACE INTO state VALUES (0, ?)", [self.state.encode()]).map(drop)
    }

    /// Returns how many rows changed.
    fn execute(&self, sql: &str, parameters: impl Params) -> Result<u64> {
        note_progress();
        Ok(self.connection.prepare_cached(sql)?.execute(parameters)? as u64)
    }

    fn first<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnOnce(&rusqlite::Row) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        note_progress();
        Ok(self.connection.prepare_cached(sql)?.query_row(parameters, read).optional()?)
    }

    fn each(
        &self,
        sql: &str,
        parameters: impl Params,
        mut visit: impl FnMut(&rusqlite::Row) -> rusqlite::Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut statement = self.connection.prepare_cached(sql)?;
        let mut rows = statement.query(parameters)?;
        while let Some(row) = rows.next()? {
            note_progress();
            if visit(row)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    pub fn entry(&self, key: Key) -> Result<Option<Row>> {
        self.first("SELECT bytes, last_used, period, source FROM entries WHERE key = ?", [key.0], |row| {
            Ok(Row {
                bytes: number(row, 0)?,
                last_used: number(row, 1)?,
                period: number(row, 2)?,
                source: number(row, 3)?,
            })
        })
    }

    /// `old` is what [`Tables::entry`] gives for the key.
    pub fn set_entry(&mut self, key: Key, old: Option<Row>, new: Row) -> Result<()> {
        let sql = match old {
            Some(old) if old == new => return Ok(()),
            Some(_) => "UPDATE entries SET bytes = ?2, last_used = ?3, period = ?4, source = ?5 WHERE key = ?1",
            None => "INSERT INTO entries VALUES (?1, ?2, ?3, ?4, ?5, EXISTS (SELECT 1 FROM pins WHERE key = ?1))",
        };
        let [bytes, last_used, period, source] = [new.bytes, new.last_used, new.period, new.source].map(signed);
        self.execute(sql, params![key.0, bytes, last_used, period, source])?;
        let others = self.state.entry_bytes.saturating_sub(old.map_or(0, |old| old.bytes));
        self.state.entry_bytes = others.saturating_add(new.bytes);
        self.state.entries += u64::from(old.is_none());
        Ok(())
    }

    /// Its ghost goes too, so that a file which is wanted again counts as new.
    pub fn remove_entry(&mut self, key: Key, bytes: u64) -> Result<()> {
        if self.execute("DELETE FROM entries WHERE key = ?", [key.0])? == 0 {
            return Err(IndexError::Damaged("an entry is listed only in part".into()));
        }
        self.state.entry_bytes = self.state.entry_bytes.saturating_sub(bytes);
        self.state.entries = self.state.entries.saturating_sub(1);
        let ghosts = self.execute("DELETE FROM ghosts WHERE key = ?", [key.prefix() as i64])?;
        self.state.ghosts = self.state.ghosts.saturating_sub(ghosts);
        Ok(())
    }

    /// When the first entry to be evicted was last used, sparing one. `u64::MAX` if there is none.
    pub fn oldest_use(&self, spare: Option<Key>) -> Result<u64> {
        let sql = "SELECT last_used FROM entries WHERE is_pinned = 0 AND key IS NOT ? ORDER BY last_used LIMIT 1";
        Ok(self.first(sql, [spare.map(|key| key.0)], |row| number(row, 0))?.unwrap_or(u64::MAX))
    }

    /// Visits the unpinned entries that were last used before `cutoff` with their sizes, the oldest first.
    pub fn each_victim(&self, cutoff: u64, mut visit: impl FnMut(Key, u64) -> ControlFlow<()>) -> Result<()> {
        let sql = "SELECT key, bytes FROM entries WHERE is_pinned = 0 AND last_used < ? ORDER BY last_used";
        self.each(sql, [signed(cutoff)], |row| Ok(visit(Key(row.get(0)?), number(row, 1)?)))
    }

    /// The entries whose keys begin with this hexadecimal digit, and their sizes.
    pub fn entries_in_shard(&self, digit: u8) -> Result<BTreeMap<Key, u64>> {
        let mut last = [0xff; 16];
        last[0] = digit << 4 | 0xf;
        let mut entries = BTreeMap::new();
        self.each("SELECT key, bytes FROM entries WHERE key BETWEEN ? AND ?", params![[digit << 4], last], |row| {
            entries.insert(Key(row.get(0)?), number(row, 1)?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(entries)
    }

    /// Adds the totals up anew, and forgets the sources that have no entry left.
    pub fn recount(&mut self) -> Result<()> {
        let sql = "SELECT count(*), CAST(total(bytes) AS INTEGER) FROM entries";
        let totals = self.first(sql, [], |row| Ok((number(row, 0)?, number(row, 1)?)))?;
        (self.state.entries, self.state.entry_bytes) = totals.unwrap_or_default();
        self.source_ids.clear();
        self.execute("DELETE FROM sources WHERE id NOT IN (SELECT source FROM entries)", []).map(drop)
    }

    pub fn ghost(&self, key: Key) -> Result<Option<GhostRow>> {
        self.first("SELECT latest, previous, earlier, reader FROM ghosts WHERE key = ?", [key.prefix() as i64], |row| {
            let ghost = Ghost([number(row, 0)?, number(row, 1)?, number(row, 2)?]);
            Ok(GhostRow { ghost, reader: number(row, 3)? as u32 })
        })
    }

    pub fn set_ghost(&mut self, key: Key, row: GhostRow) -> Result<()> {
        self.state.ghosts += u64::from(self.ghost(key)?.is_none());
        let [latest, previous, earlier] = row.ghost.0.map(signed);
        let values = params![key.prefix() as i64, latest, previous, earlier, row.reader];
        self.execute("REPLACE INTO ghosts VALUES (?, ?, ?, ?, ?)", values).map(drop)
    }

    /// Forgets about so many ghosts: the oldest of a sample, which any run of keys is, since keys are hashes.
    pub fn forget_ghosts(&mut self, count: u64) -> Result<()> {
        let sql = "DELETE FROM ghosts WHERE key IN (SELECT key FROM
            (SELECT key, latest FROM ghosts WHERE key >= ?1 ORDER BY key LIMIT 4 * ?2) ORDER BY latest LIMIT ?2)";
        let sampled_share = (4.0 * count as f64 / self.state.ghosts as f64).min(1.0);
        let offset = rand::random::<f64>() * (1.0 - sampled_share) * u64::MAX as f64;
        let forgotten = self.execute(sql, [i64::MIN.wrapping_add_unsigned(offset as u64), signed(count)])?;
        self.state.ghosts = self.state.ghosts.saturating_sub(forgotten);
        Ok(())
    }

    pub fn is_pinned(&self, key: Key) -> Result<bool> {
        Ok(self.state.pins > 0 && self.first("SELECT 1 FROM pins WHERE key = ?", [key.0], |_| Ok(()))?.is_some())
    }

    pub fn pin(&mut self, key: Key, size: u64) -> Result<()> {
        self.state.pins += self.execute("INSERT OR IGNORE INTO pins VALUES (?, ?)", params![key.0, signed(size)])?;
        self.execute("UPDATE entries SET is_pinned = 1 WHERE key = ?", [key.0]).map(drop)
    }

    pub fn unpin(&mut self, key: Key) -> Result<()> {
        let removed = self.execute("DELETE FROM pins WHERE key = ?", [key.0])?;
        self.state.pins = self.state.pins.saturating_sub(removed);
        self.execute("UPDATE entries SET is_pinned = 0 WHERE key = ?", [key.0]).map(drop)
    }

    /// The pinned files and their sizes.
    pub fn pins(&self) -> Result<Vec<(Key, u64)>> {
        let mut pins = Vec::new();
        self.each("SELECT key, size FROM pins", [], |row| {
            pins.push((Key(row.get(0)?), number(row, 1)?));
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(pins)
    }

    pub fn source_id(&mut self, path: &Path) -> Result<u64> {
        if let Some(id) = self.source_ids.get(path) {
            return Ok(*id);
        }
        let bytes = path.as_os_str().as_bytes();
        let id = match self.first("SELECT id FROM sources WHERE path = ?", [bytes], |row| number(row, 0))? {
            Some(id) => id,
            None => {
                self.execute("INSERT INTO sources (path) VALUES (?)", [bytes])?;
                self.connection.last_insert_rowid() as u64
            }
        };
        self.source_ids.insert(path.to_owned(), id);
        Ok(id)
    }

    /// Reads every entry's row.
    pub fn usage_by_source(&self) -> Result<Vec<SourceUsage>> {
        let mut sources: HashMap<u64, SourceUsage> = HashMap::new();
        self.each("SELECT source, bytes, last_used FROM entries", [], |row| {
            let source = sources.entry(number(row, 0)?).or_default();
            source.entries += 1;
            source.bytes = source.bytes.saturating_add(number(row, 1)?);
            source.last_used = source.last_used.max(Some(number(row, 2)?).filter(|time| *time > UNREAD_GUESS));
            Ok(ControlFlow::Continue(()))
        })?;
        for (id, source) in &mut sources {
            let path = self.first("SELECT path FROM sources WHERE id = ?", [signed(*id)], |row| row.get(0))?;
            source.path = path.map(|bytes| OsString::from_vec(bytes).into());
        }
        Ok(sources.into_values().collect())
    }
}
