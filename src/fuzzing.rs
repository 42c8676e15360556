//! What the targets in tests/fuzz call: one function for each parser, which panics if the parser breaks a promise.
//!
//! A fuzzer cannot guess a checksum, so for a format that has one it damages something that we wrote.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Cursor, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, LazyLock};

use clap::CommandFactory;
use rustix::io::ReadWriteFlags;

use crate::cache::block::Unchecked;
use crate::cache::disk::pieces::Pieces;
use crate::cache::disk::pins::Record;
use crate::cache::disk::space::{Settings, Space, Written};
use crate::cache::disk::sums::{self, Sums};
use crate::cache::disk::{Limits, MinFree};
use crate::cache::http::{Seal, Secret};
use crate::cache::listing::{Listing, StoredAttrs, checks};
use crate::cache::listing_head::Head;
use crate::cache::policy::Eviction;
use crate::cache::store::Admission;
use crate::cache::{Address, BLOCK_SIZE, Block, Key, Namespace};
use crate::fs::table::{Kind, Table};
use crate::fs::{Keys, NodeId, dataset, live};
use crate::fuse::journal::{Effect, Journal, Summary};
use crate::profile::index::{Index, SLOTS};
use crate::profile::steps;
use crate::source::{Attrs, Source};
use crate::{cli, control, report, server};

/// Bytes to overwrite, each with its offset, and then a new length.
pub type Damage = (Vec<(u32, u8)>, Option<u16>);
/// An id, a lookup count, whether it is a directory, and its parents and names.
pub type StoredNode = (u8, u64, bool, Vec<(u8, u8)>);

const KEY: Key = Key([7; 16]);

fn damaged(mut bytes: Vec<u8>, (edits, length): &Damage) -> Vec<u8> {
    for (offset, byte) in edits {
        (*offset as usize).checked_rem(bytes.len()).into_iter().for_each(|at| bytes[at] = *byte);
    }
    bytes.resize(length.map_or(bytes.len(), usize::from), 0);
    bytes
}

fn file_of(bytes: &[u8]) -> File {
    let file = File::from(rustix::fs::memfd_create("fuzz", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(bytes, 0).unwrap();
    file
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)).into()
}

fn reopen(file: &File) -> File {
    File::options().read(true).write(true).open(path_of(file)).unwrap()
}

fn contents(file: &File) -> Vec<u8> {
    std::fs::read(path_of(file)).unwrap()
}

/// For a mapped file, which keeps its length.
fn overwrite(file: &File, within: u64, (edits, _): &Damage) {
    edits.iter().for_each(|(offset, byte)| file.write_all_at(&[*byte], u64::from(*offset) % within).unwrap());
}

pub fn listing(bytes: &[u8]) {
    let Some(listing) = Listing::decode(bytes.to_vec()) else { return };
    assert_eq!(listing.entries_from(0).count(), listing.len());
    for (index, entry) in listing.entries_from(0).enumerate() {
        assert_eq!(listing.position(entry.name()), Some(index));
        assert!(Path::new(entry.name()).components().eq([Component::Normal(entry.name())]));
    }
}

pub fn listing_head(bytes: &[u8]) {
    let Some((head, inline)) = Head::decode(bytes) else { return };
    assert_eq!(Head::decode(&head.encode(inline)), Some((head, inline)));
}

pub fn shared_checks(bytes: &[u8]) {
    let names = ["a", "b", "c"].map(OsStr::new);
    let Some(findings) = checks::decode(bytes, &names) else { return };
    assert_eq!(findings.len(), names.len());
    assert_eq!(checks::decode(&checks::encode(findings.iter().copied()), &names), Some(findings));
}

/// A start-up profile, and the index of them.
pub fn profile(bytes: &[u8]) {
    if let Some(index) = Index::decode(bytes) {
        assert!(index.summaries().len() <= SLOTS.into() && index.slot_for_new() < SLOTS);
        assert_eq!(Index::decode(&index.encode()), Some(index));
    }
    let Some(found) = steps::decode(bytes) else { return };
    for step in &found {
        assert!(step.path.components().all(|component| matches!(component, Component::Normal(_))));
        assert!(step.bytes() <= BLOCK_SIZE);
    }
    assert!(found.starts_with(&steps::decode(&steps::encode(&found)).unwrap()));
}

/// A frame that parses holds its header, and parses whatever follows its records.
pub fn hints(bytes: &[u8]) {
    use control::hints::Frame;
    if Frame::parse(bytes).is_some() {
        assert!(bytes.len() >= 16 && Frame::parse(&[bytes, &[0xff; 32]].concat()).is_some());
    }
}

/// The disk's entries and the remote's, plain and sealed.
pub fn entry((damage, data): (Damage, Vec<u8>)) {
    static SEAL: LazyLock<Seal> = LazyLock::new(|| Seal::new(&Secret::parse(&[b'a'; 32]).unwrap()));
    for address in [Address::record(KEY), Address::in_file(KEY, data.len() as u64, 0)] {
        let block = Block::from_source(&address, data.clone());
        let check = |sound: Vec<u8>, decode: &dyn Fn(Vec<u8>) -> Option<Block>| {
            let stored = damaged(sound.clone(), &damage);
            let expected = (stored == sound).then_some(block.data());
            assert_eq!(decode(stored).as_ref().map(Block::data), expected);
        };
        for alignment in [1, 4096] {
            let mut sound = Vec::new();
            block.encode(alignment, &mut sound);
            check(sound, &|buffer| Unchecked { buffer, start: 0 }.decode(&address, alignment));
        }
        check(SEAL.seal(&address, &block).unwrap(), &|entry| SEAL.open(&address, entry));
    }
}

pub fn checksums((size, damage): (u32, Damage)) {
    let size = u64::from(size);
    let mut sound = sums::header(KEY, size).concat();
    sound.resize(sums::length(size) as usize, 0);
    let sums = Sums::read(KEY, file_of(&damaged(sound, &damage)).into()).unwrap();
    assert!(sums.file_size().is_none_or(|found| found == size));
    assert!(sums.slots().unwrap().len() as u64 <= size.div_ceil(BLOCK_SIZE));
}

/// Pieces vouch only for the bytes that they were made of, and add up to nothing but those bytes' checksum.
pub fn pieces((length, damage): (u16, Damage)) {
    let address = Address::in_file(KEY, BLOCK_SIZE + u64::from(length) + 1, 1);
    let data = vec![1; address.length()];
    let file = file_of(&[]);
    let sound = Pieces::of(&address, &data);
    sound.write(&file).unwrap();
    let found = Pieces::read(Some(&file_of(&damaged(contents(&file), &damage))), &address).unwrap();
    assert!(found.present_bytes() <= data.len() as u64);
    if found.are_present() {
        assert!(!found.agree_with(&vec![2; data.len()]));
        assert_eq!(found.agree_with(&data), found.block_checksum() == sound.block_checksum());
    }
}

/// Whatever is done to the index, it goes on working.
pub fn index((entries, damage): (u8, Damage)) {
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let limits = Limits { size: Some(1 << 20), min_free: MinFree::Bytes(0) };
    let open = || Space::new(root.path(), Settings::new(limits, Eviction::Epoch));
    let store = |space: &Space, number: u8, admission| {
        let key = Key([number; 16]);
        if space.reserve(key, 4096, admission).is_ok() {
            let shard = root.path().join(format!("{:x}", number >> 4));
            std::fs::create_dir_all(&shard).unwrap();
            std::fs::write(shard.join(key.to_string()), [0; 4096]).unwrap();
            space.note_written(Written { reserved_bytes: 4096, is_wanted: true, ..Written::nothing(key) });
        }
    };
    let space = open();
    space.bring_up_to_date().unwrap();
    space.pin(&[(KEY, 1)]).unwrap();
    for number in 0..entries {
        store(&space, number, Admission::Policy { pass: 5 });
    }
    space.flush().unwrap();
    drop(space);

    let path = root.path().join("index-v1");
    std::fs::write(&path, damaged(std::fs::read(&path).unwrap(), &damage)).unwrap();
    let space = open();
    space.request_scan();
    space.bring_up_to_date().unwrap();
    store(&space, u8::MAX, Admission::ALWAYS);
    space.flush().unwrap();
    space.bring_up_to_date().unwrap();
    assert!(space.is_counted());
    space.usage_by_source().unwrap();
}

pub fn pins(bytes: &[u8]) {
    assert!(Record::decode(bytes).is_none_or(|record| Record::decode(&record.encode()) == Some(record)));
    let Some(fields) = bytes.first_chunk::<24>() else { return };
    let sound = [&fields[..], &crate::cache::block::checksum(&[fields]).to_le_bytes()].concat();
    assert_eq!(Record::decode(&sound).unwrap().encode()[..16], sound[..16]);
}

pub fn server_entry((damage, body): (Damage, Vec<u8>)) {
    use server::entry::{Key, Reader, Writer};
    let (key, file, flags) = (Key::of(b"/key"), file_of(&[]), ReadWriteFlags::empty());
    let mut writer = Writer::new(key);
    writer.append(&file, body.clone()).and_then(|()| writer.finish(&file)).unwrap();
    let stored = damaged(contents(&file), &damage);
    let found = Reader::open(key, file_of(&stored), stored.len() as u64, flags);
    let found = found.and_then(|mut reader| reader.next_chunk(flags)).ok();
    assert_eq!(found.as_deref(), (stored == contents(&file)).then_some(&body[..]));
}

/// Both filesystems take over any graph of nodes, in a table that may be damaged too.
pub fn node_table((nodes, damage): (Vec<StoredNode>, Damage)) {
    static SOURCE: LazyLock<Arc<Source>> = LazyLock::new(|| Source::open(&std::env::temp_dir()).unwrap().into());
    let ids = || nodes.iter().map(|(id, ..)| NodeId(u64::from(id % 16)));
    let (found, new) = (Attrs { mode: libc::S_IFREG, inode: 3, links: 1, ..Attrs::default() }, OsStr::new("new"));
    for is_live in [true, false] {
        let memfd = File::from(Table::create().unwrap());
        let table = Table::open(reopen(&memfd).into()).unwrap();
        for (id, (_, count, is_dir, names)) in ids().zip(&nodes) {
            let (mode, links) = (if *is_dir { libc::S_IFDIR } else { libc::S_IFREG }, names.len() as u32);
            let attrs = StoredAttrs::from(Attrs { mode, links, inode: id.0, ..Attrs::default() });
            let names: Vec<_> =
                names.iter().take(4).map(|(parent, name)| (u64::from(parent % 16), vec![*name])).collect();
            let mut record = table.lock(Kind::NODE, id.0);
            if is_live { record.set(&(attrs, names)) } else { record.set(&(attrs, None::<u64>, names, KEY.0)) }
                .unwrap();
            record.set_count(*count);
        }
        drop(table);
        overwrite(&memfd, 128 << 10, &damage);
        let Ok(table) = Table::open(memfd.into()).map(Arc::new) else { return };
        if is_live {
            let mut restored = live::nodes::Nodes::restore(SOURCE.clone(), table, Box::new(|_, _| {}));
            restored.release_unreferenced();
            for id in ids() {
                drop((restored.paths(id), restored.children(id), restored.is_reachable(id)));
                restored.found(id, new, &found, 1);
                restored.forget(id, u64::MAX);
            }
        } else {
            let keys = Keys { namespace: Namespace::new(b""), is_explicit: false };
            let restored = dataset::nodes::Nodes::new(SOURCE.clone(), keys, table);
            for id in ids() {
                drop(restored.under_names(id, usize::MAX));
                if let Ok(directory) = restored.directory(id) {
                    let entered = restored.enter(&directory, new, &found, true).unwrap();
                    assert_eq!(restored.child(&directory, new).map(|(id, _)| id), Some(entered));
                }
                restored.forget(id, u64::MAX);
            }
        }
    }
}

pub fn journal((ids, damage): (Vec<u64>, Damage)) {
    let memfd = File::from(Journal::create().unwrap());
    memfd.set_len(4096).unwrap();
    let summary = Summary { op: 1, node: 1, detail: 0, lock_owner: 0 };
    let first = Journal::open(memfd.as_fd(), false).unwrap();
    ids.iter().for_each(|id| std::mem::forget(first.enter(*id, summary, Effect::Change)));
    overwrite(&memfd, 4096, &damage);
    let successor = Journal::open(memfd.as_fd(), true).unwrap();
    ids.iter().step_by(2).for_each(|id| drop(successor.enter(id | 1 << 63, summary, Effect::Repeatable)));
    successor.take_lost(|id, _| assert_ne!(id, 0));
    assert!(successor.enter(2, summary, Effect::Flush).is_none_or(|entry| entry.effect() == Effect::Flush));
}

pub fn control(bytes: &[u8]) {
    fn survives_sending<T: serde::Serialize + serde::de::DeserializeOwned>(mut bytes: &[u8]) {
        while let Ok(message) = control::receive::<T>(&mut bytes) {
            let mut line = Vec::new();
            control::send(&mut line, &message).unwrap();
            control::receive::<T>(&mut &line[..]).unwrap();
        }
    }
    survives_sending::<control::Request>(bytes);
    survives_sending::<control::Reply>(bytes);
    survives_sending::<crate::daemon::link::Order>(bytes);
    survives_sending::<crate::daemon::link::Report>(bytes);
    let answer = control::tunnel::Tunnels::new(b"name".into()).answer(control::tunnel::COMMAND, bytes, |_| false);
    assert!(answer.unwrap_or_default().len() <= control::tunnel::FRAME);
}

/// One argument a line. They are parsed, and nothing is run.
pub fn mount_options(bytes: &[u8]) {
    static COMMAND: LazyLock<clap::Command> = LazyLock::new(cli::Cli::command);
    let arguments = bytes.split(|byte| *byte == b'\n').map(|argument| OsStr::from_bytes(argument).to_owned());
    if let Ok(Some(rewritten)) = cli::mount_options::rewrite(arguments.collect(), &COMMAND) {
        drop(COMMAND.clone().try_get_matches_from(rewritten));
    }
}

pub fn file_list(bytes: &[u8]) {
    let read = |input: Box<dyn Read + Send>| cli::prefetch::list::List::new(input).map_while(Result::ok);
    let paths: Vec<_> = read(Box::new(Cursor::new(bytes.to_vec()))).map(PathBuf::into_os_string).collect();
    let lines = bytes.split(|byte| b"\r\n".contains(byte)).take_while(|line| !line.contains(&0));
    let lines = lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line));
    assert!(paths.iter().map(|path| path.as_bytes()).eq(lines.filter(|line| !line.trim_ascii().is_empty())));
}

/// Everything that reads a trace: the report in each form, a merge, `prefetch`, and a successor that goes on with it.
pub fn trace(bytes: &[u8]) {
    assert!(crate::trace::checkpoint::Checkpoint::last_in(bytes).is_none_or(|(_, end)| end <= bytes.len()));
    let file = file_of(bytes);
    let path = path_of(&file);
    let Ok(found) = report::analyse(&path, &[1 << 20]) else { return };
    drop((found.text(Some(&found)), found.html(None), found.json(Some(&found)).unwrap()));
    drop(report::files_read_in(&path));
    let directory = tempfile::tempdir().unwrap();
    let merged = directory.path().join("merged.json");
    if report::merge(&[path], &merged).is_ok() {
        report::analyse(&merged, &[]).unwrap();
    }
}
