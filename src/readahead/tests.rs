//! What a job earns and where it goes, on a scripted source.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::credit::Credit;
use super::frontier::{Frontier, Guess};
use super::*;
use crate::cache::{BLOCK_SIZE, Key};
use crate::fetch::scheduler::Lane;
use crate::fetch::testing::*;
use crate::source::Kind;

const SIZE: u64 = 1000;

/// The top has the directories `0` to `9`. Each of those has `FILES` images, and a note.
#[derive(Clone)]
struct Images(Arc<FakeSource>);
const FILES: usize = 100;

struct ImageFolder(Images, Arc<Path>, Vec<OsString>);

impl Siblings for Images {
    fn open(&self, _: &User, directory: &Arc<Path>) -> Option<Arc<dyn Folder>> {
        let names = match directory.iter().count() {
            0 => (0..10).map(|number| number.to_string().into()).collect(),
            _ => (0..FILES).map(|number| format!("{number}.jpg").into()).chain(["note.txt".into()]).collect(),
        };
        Some(Arc::new(ImageFolder(self.clone(), directory.clone(), names)))
    }
}

impl Folder for ImageFolder {
    fn count(&self) -> usize {
        self.2.len()
    }

    fn name(&self, index: usize) -> Option<(&OsStr, Kind)> {
        Some((&self.2[index], if self.2.len() == 10 { Kind::Directory } else { Kind::RegularFile }))
    }

    fn is_listed(&self) -> bool {
        true
    }

    fn file(&self, _: &User, index: usize) -> Option<Arc<CachedFile>> {
        Some(self.0.0.file(self.1.join(&self.2[index]), SIZE))
    }
}

/// The files that a frontier gives with plenty of credit, after these misses.
fn guesses_after(misses: &[&str]) -> Vec<Arc<Path>> {
    let (images, mut frontier, mut credit) = (Images(Arc::default()), Frontier::default(), Credit::new(Instant::now()));
    (0..40).for_each(|file| credit.note_miss(Key([file; 16])));
    credit.refund(1 << 20, 1 << 30);
    for file in misses.iter().map(|path| images.0.file(path, SIZE)) {
        frontier.note_missed_file(&file);
        frontier.note_read(&file);
    }
    let mut files = Vec::new();
    while let Some(guess) = frontier.next(&mut credit, |_, _, _| true) {
        match guess {
            Guess::Open(path) => frontier.opened(path.clone(), images.open(&User::default(), &path)),
            Guess::Entry(folder, index) => _ = frontier.add_sibling(folder.file(&User::default(), index).unwrap()),
            Guess::Block { file, .. } => files.push(file.path.clone()),
        }
    }
    files
}

#[test]
fn misses_in_one_directory_lead_to_its_other_files_of_that_kind_and_no_further() {
    let files = guesses_after(&["3/7.jpg"]);
    assert_eq!(files.len(), FILES - 1);
    assert!(
        files
            .iter()
            .all(|path| path.starts_with("3") && path.extension() == Some("jpg".as_ref()) && **path != *"3/7.jpg")
    );
}

#[test]
fn directory_of_the_latest_miss_comes_first_and_then_the_tree_that_holds_them_all() {
    let files = guesses_after(&["3/7.jpg", "5/7.jpg"]);
    assert!(files[..FILES - 1].iter().all(|path| path.starts_with("5")));
    assert_eq!(
        (files.len(), std::collections::HashSet::<_>::from_iter(&files).len()),
        (10 * FILES - 2, 10 * FILES - 2)
    );
}

#[test]
fn no_more_files_are_looked_up_while_one_that_was_found_has_to_wait() {
    let (images, mut frontier, mut credit) = (Images(Arc::default()), Frontier::default(), Credit::new(Instant::now()));
    credit.refund(1 << 20, 1 << 30);
    frontier.add_sibling(images.0.file("3/1.jpg", SIZE));
    frontier.note_missed_file(&images.0.file("3/7.jpg", SIZE));
    assert!(frontier.next(&mut credit, |_, _, _| false).is_none());
    assert!(matches!(frontier.next(&mut credit, |_, _, _| true), Some(Guess::Block { .. })));
    assert!(matches!(frontier.next(&mut credit, |_, _, _| true), Some(Guess::Open(_))));
}

#[test]
fn machines_begin_at_different_places() {
    let first = guesses_after(&["3/7.jpg"]);
    assert!((0..20).any(|_| guesses_after(&["3/7.jpg"]) != first));
}

/// The bytes that the source gives for these reads, each of which waits for the read-ahead before it.
fn bytes_for(mode: ReadAheadMode, memory_size: u64, reads: &[(String, u64, u64)]) -> u64 {
    let source = Arc::new(FakeSource { delay: Duration::from_millis(5), ..FakeSource::default() });
    let fetcher = fetcher(memory_size, &[]);
    let read_ahead = ReadAhead::new(mode, None, fetcher.clone());
    read_ahead.attach(Box::new(Images(source.clone())));
    for (path, size, offset) in reads {
        let (done, served) = Pending::new();
        read_ahead.read(source.file(path, *size), &User::default(), *offset, BLOCK_SIZE, Box::new(done));
        assert!(bytes_of(&served.wait().unwrap()) == content(*offset..(*size).min(offset + BLOCK_SIZE)));
        assert!(fetcher.scheduler.drain(&[Lane::Source], Instant::now() + PATIENCE));
    }
    source.bytes_read.load(SeqCst) as u64
}

fn images(count: usize) -> Vec<(String, u64, u64)> {
    (0..count).map(|number| (format!("{}/{}.jpg", number % 10, number / 10), SIZE, 0)).collect()
}

#[test]
fn few_files_cost_their_own_bytes_and_more_at_most_nine_times_as_much() {
    assert_eq!(bytes_for(ReadAheadMode::Auto, 1 << 30, &images(32)), 32 * SIZE);
    let files = bytes_for(ReadAheadMode::Auto, 1 << 30, &images(40)) / SIZE;
    assert!((41..=40 + 8 * 8).contains(&files), "{files}");
}

#[test]
fn no_other_file_is_fetched_without_free_room_or_in_the_other_modes() {
    for (mode, memory_size) in
        [(ReadAheadMode::Auto, 0), (ReadAheadMode::Sequential, 1 << 30), (ReadAheadMode::Off, 1 << 30)]
    {
        assert_eq!(bytes_for(mode, memory_size, &images(40)), 40 * SIZE, "{mode:?}");
    }
}

#[test]
fn scattered_reads_earn_the_rest_of_their_file_unless_read_ahead_is_off() {
    let reads: Vec<_> =
        (0..34).map(|number| ("model".into(), 200 * BLOCK_SIZE, (170 - 5 * number) * BLOCK_SIZE)).collect();
    let [sequential, off] =
        [ReadAheadMode::Sequential, ReadAheadMode::Off].map(|mode| bytes_for(mode, 1 << 30, &reads) / BLOCK_SIZE);
    assert!((35..=34 + 16).contains(&sequential) && off == 34, "{sequential} {off}");
}

#[test]
fn file_that_memory_was_short_for_is_fetched_later() {
    let source = Arc::new(FakeSource { delay: Duration::from_millis(5), ..FakeSource::default() });
    let fetcher = fetcher(1 << 30, &[]);
    let (read_ahead, memory) = (ReadAhead::new(ReadAheadMode::Auto, None, fetcher.clone()), &fetcher.tiers.memory);
    read_ahead.attach(Box::new(Images(source.clone())));
    let file = |number: usize| source.file(format!("3/{number}.jpg"), SIZE);
    let read = |number| {
        let (done, served) = Pending::new();
        read_ahead.read(file(number), &User::default(), 0, SIZE, Box::new(done));
        assert!(served.wait().is_ok() && fetcher.scheduler.drain(&[Lane::Source], Instant::now() + PATIENCE));
    };
    let fill = |bytes| std::iter::from_fn(move || memory.reserve(Purpose::SpeculativeFill, bytes, None));
    let taken: Vec<_> = fill(1 << 20).chain(fill(1)).collect();
    (0..50).for_each(read);
    assert_eq!(source.bytes_read.load(SeqCst) as u64, 50 * SIZE);
    drop(taken);
    // Only a read ends a pause, such as a busy machine causes. These files are in no listing.
    let mut unlisted = FILES..;
    wait_until("every file is here", || {
        read(unlisted.next().unwrap());
        (50..FILES).all(|number| memory.contains(&file(number).address(0)))
    });
}
