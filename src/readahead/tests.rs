//! What is guessed for a job and what that costs, on a scripted source.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::frontier::{Frontier, Guess};
use super::*;
use crate::fetch::testing::*;
use crate::fetch::tuning::{FREE_MISSES, GUESSES, PROVEN_GUESSES};
use crate::source::Kind;

const SIZE: u64 = 100_000;
const FILES: usize = 100;

/// The top has the directories `0` to `9`. Each of those has `FILES` images, a note and two modules.
#[derive(Clone)]
struct Images(Arc<FakeSource>);

struct ImageFolder {
    source: Arc<FakeSource>,
    path: Arc<Path>,
    names: Vec<OsString>,
}

impl Siblings for Images {
    fn open(&self, _: &User, directory: &Arc<Path>) -> Option<Arc<dyn Folder>> {
        let others = ["note.txt", "module.py", "module.pyc"].map(OsString::from);
        let names = match directory.iter().count() {
            0 => (0..10).map(|number| number.to_string().into()).collect(),
            _ => (0..FILES).map(|number| format!("{number}.jpg").into()).chain(others).collect(),
        };
        Some(Arc::new(ImageFolder { source: self.0.clone(), path: directory.clone(), names }))
    }
}

impl Folder for ImageFolder {
    fn count(&self) -> usize {
        self.names.len()
    }

    fn name(&self, index: usize) -> Option<(&OsStr, Kind)> {
        Some((&self.names[index], if self.names.len() == 10 { Kind::Directory } else { Kind::RegularFile }))
    }

    fn is_listed(&self) -> bool {
        true
    }

    fn file(&self, _: &User, index: usize) -> Option<Arc<CachedFile>> {
        Some(self.source.file(self.path.join(&self.names[index]), SIZE))
    }
}

/// The files that a frontier gives after these misses, each made often enough to count.
fn guesses_after(misses: &[&str]) -> Vec<Arc<Path>> {
    let images = Images(Arc::default());
    let mut frontier = Frontier::default();
    for file in misses.iter().map(|path| images.0.file(path, SIZE)) {
        frontier.note_read(&file);
        for _ in 0..=FREE_MISSES {
            frontier.note_miss(&file);
        }
    }
    let mut files = Vec::new();
    while let Some(guess) = frontier.next() {
        match guess {
            Guess::Open(path) => frontier.opened(path.clone(), images.open(&User::default(), &path)),
            Guess::Entry(folder, index) => files.extend(folder.file(&User::default(), index)),
        }
    }
    files.iter().filter(|file| frontier.is_likely(file)).map(|file| file.path.clone()).collect()
}

#[test]
fn misses_in_one_directory_lead_to_its_other_files_of_that_kind_and_no_further() {
    let expected = (0..FILES).filter(|number| *number != 7).map(|number| Path::new(&format!("3/{number}.jpg")).into());
    assert_eq!(HashSet::<Arc<Path>>::from_iter(guesses_after(&["3/7.jpg"])), expected.collect());
}

#[test]
fn directory_of_the_latest_miss_comes_first_and_then_the_tree_that_holds_them_all() {
    let files = guesses_after(&["3/7.jpg", "5/7.jpg"]);
    assert!(files[..FILES - 1].iter().all(|path| path.starts_with("5")));
    assert_eq!([files.len(), HashSet::<_>::from_iter(&files).len()], [10 * FILES - 2; 2]);
}

#[test]
fn import_leads_only_to_the_bytecode_of_its_own_packages() {
    let guesses = guesses_after(&["3/a.pyc", "4/b.py", "6/libc.so.6", "5/c.pyc"]);
    assert_eq!(guesses, ["5/module.pyc", "3/module.pyc"].map(|path| Path::new(path).into()));
}

#[test]
fn machines_begin_at_different_places() {
    let first = guesses_after(&["3/7.jpg"]);
    assert!((0..20).any(|_| guesses_after(&["3/7.jpg"]) != first));
}

/// How many other files are fetched for a job that reads these, each after the guesses before it have ended.
fn guessed_for(mode: ReadAheadMode, memory_size: u64, paths: impl Iterator<Item = String>) -> u64 {
    let source = Arc::new(FakeSource { delay: Duration::from_millis(15), ..FakeSource::default() });
    let read_ahead = ReadAhead::new(mode, None, fetcher(memory_size, None));
    read_ahead.attach(Box::new(Images(source.clone())));
    let mut files_read = 0;
    for path in paths {
        // These outweigh the real fetches of each round, so that a busy machine cannot shrink the window.
        read_ahead.requester.fetcher.queue.note_fetch(Tier::Source, 1, Duration::from_secs(3600));
        let (done, served) = Pending::new();
        read_ahead.read(source.file(path, SIZE), &User::default(), 0, SIZE, Box::new(done));
        assert!(bytes_of(&served.wait().unwrap()) == content(0..SIZE));
        wait_until("the guesses end", || Arc::strong_count(&read_ahead) + Arc::strong_count(&read_ahead.guesses) == 2);
        files_read += 1;
    }
    source.bytes_read.load(SeqCst) as u64 / SIZE - files_read
}

/// Files that are in no listing, so that no guess is ever read.
fn unlisted(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("{}/other{number}.jpg", number % 10))
}

/// Opening the directories costs two files, and a stall after the last read may forgo what that read earned.
#[track_caller]
fn assert_nearly(guessed: u64, most: u64) {
    assert!((most - 2 - GUESSES.factor..=most).contains(&guessed), "{guessed} of {most}");
}

#[test]
fn few_files_cost_their_own_bytes_and_more_at_most_nine_times_as_much() {
    assert_eq!(guessed_for(ReadAheadMode::Auto, 1 << 30, unlisted(FREE_MISSES)), 0);
    let guessed = guessed_for(ReadAheadMode::Auto, 1 << 30, unlisted(FREE_MISSES + 8));
    assert_nearly(guessed, 64);
}

#[test]
fn guesses_stop_when_none_is_read() {
    let guessed = guessed_for(ReadAheadMode::Auto, 1 << 30, unlisted(100));
    assert_nearly(guessed, PROVEN_GUESSES.start.div_ceil(SIZE));
}

#[test]
fn no_other_file_is_fetched_without_free_room_or_in_the_other_modes() {
    for (mode, memory_size) in
        [(ReadAheadMode::Auto, 0), (ReadAheadMode::Sequential, 1 << 30), (ReadAheadMode::Off, 1 << 30)]
    {
        assert_eq!(guessed_for(mode, memory_size, unlisted(40)), 0, "{mode:?}");
    }
}
