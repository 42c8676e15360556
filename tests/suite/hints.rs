//! Hints: a job says which files it reads next. These use the ioctl itself, as a program in any language would.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rand::prelude::*;

use crate::support::*;

const FRAME: usize = 8192;
const COMMAND: rustix::ioctl::Opcode = rustix::ioctl::opcode::read_write::<[u8; FRAME]>(b'W', 0xf6);
const FILE: usize = 64 * KIB;

struct List {
    root: File,
    id: u64,
}

impl List {
    fn new(mount: &Mount, id: u64) -> Self {
        Self { root: File::open(&mount.path).unwrap(), id }
    }

    fn send(&self, operation: u32, count: usize, records: &[u8]) -> std::io::Result<[u32; 3]> {
        let mut frame =
            [&self.id.to_le_bytes()[..], &operation.to_le_bytes(), &(count as u32).to_le_bytes(), records].concat();
        frame.resize(FRAME, 0);
        // SAFETY: the command's number gives the size of the frame.
        if unsafe { libc::ioctl(self.root.as_raw_fd(), COMMAND as _, frame.as_mut_ptr()) } != 0 {
            return Err(std::io::Error::last_os_error());
        }
        Ok([0, 4, 8].map(|at| u32::from_le_bytes(frame[at..at + 4].try_into().unwrap())))
    }

    /// Returns how many were taken.
    fn offer_ranges(&self, hints: &[(&Path, u64, u64)]) -> usize {
        let record = |(path, offset, length): &(&Path, u64, u64)| {
            let path = path.as_os_str().as_bytes();
            [&offset.to_le_bytes()[..], &length.to_le_bytes(), &(path.len() as u16).to_le_bytes(), path].concat()
        };
        let offer =
            |chunk: &[_]| self.send(0, chunk.len(), &chunk.iter().flat_map(record).collect::<Vec<_>>()).unwrap()[0];
        hints.chunks(100).map(offer).sum::<u32>() as usize
    }

    fn offer<'a>(&self, paths: impl IntoIterator<Item = &'a PathBuf>) -> usize {
        self.offer_ranges(&paths.into_iter().map(|path| (path.as_path(), 0, 0)).collect::<Vec<_>>())
    }

    /// How many hints are not fetched, and how many are fetched and not read.
    fn counts(&self) -> [u32; 2] {
        let [_, not_fetched, not_read] = self.send(0, 0, &[]).unwrap();
        [not_fetched, not_read]
    }
}

fn shuffled_files(sandbox: &Sandbox, count: usize) -> Dataset {
    let mut data = Dataset::create(&sandbox.source, 1, count, FILE..=FILE);
    data.files.shuffle(&mut StdRng::seed_from_u64(2));
    settle(&sandbox.source);
    data
}

fn names(files: &[(PathBuf, Vec<u8>)]) -> impl Iterator<Item = &PathBuf> {
    files.iter().map(|(name, _)| name)
}

fn counter(mount: &Mount, name: &str) -> u64 {
    mount.stats().0["read_ahead"][name].as_u64().unwrap()
}

/// Reads in order, as a job that is slower than its source: each file only once its hint has fetched it.
fn read_in_step(mount: &Mount, slow: &SlowSource, files: &[(PathBuf, Vec<u8>)]) {
    for (name, content) in files {
        wait_until("the next file is fetched", || slow.count_under(Call::Read, name) > 0);
        assert!(mount.read(name) == *content, "{name:?}");
    }
}

#[test]
fn hinted_files_are_ready_and_fetched_once_whether_or_not_a_tier_keeps_them() {
    let sandbox = Sandbox::new();
    let data = shuffled_files(&sandbox, 400);
    let slow = sandbox.slow_source(SlowOptions::delay_ms(2));
    // The rank's share is larger than all the memory that blocks on their way may take.
    let share = &data.files[..300];
    for flags in [&["--disk-size=0", "--memory-size=0"][..], &["--immutable", "--disk-size=4MiB"]] {
        let mount = sandbox.mount_source(slow.path(), flags);
        let list = List::new(&mount, 1);
        data.drop_pages(slow.path());
        slow.reset_counts();
        assert_eq!(list.offer(names(share)), share.len());
        read_in_step(&mount, &slow, share);
        assert_eq!(mount.stats().tier("source", "bytes_read"), (share.len() * FILE) as u64, "{flags:?}");
        let [hinted, ready, late] = ["hinted_files", "hinted_ready", "hinted_late"].map(|name| counter(&mount, name));
        assert!(hinted == 300 && ready > 0 && ready + late <= 300, "{hinted} {ready} {late} with {flags:?}");
    }
}

#[test]
fn first_open_of_a_hinted_file_on_a_default_mount_needs_no_call_to_the_source() {
    let sandbox = Sandbox::new();
    let data = shuffled_files(&sandbox, 20);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    let list = List::new(&mount, 1);
    list.offer(names(&data.files));
    wait_until("all are fetched", || list.counts() == [0, 20]);
    slow.reset_counts();
    data.read_epoch(&mount.path, 0);
    for name in names(&data.files) {
        assert_eq!([Call::Stat, Call::Open, Call::Read].map(|call| slow.count_under(call, name)), [0; 3], "{name:?}");
    }
}

#[test]
fn hint_hides_neither_a_replaced_directory_nor_what_the_last_holder_of_a_lock_wrote() {
    let sandbox = Sandbox::new();
    let names = ["replaced/hinted", "guarded"].map(PathBuf::from);
    for name in &names {
        sandbox.write(name, "old");
    }
    sandbox.write("lock", "");
    settle(&sandbox.source);
    let mount = sandbox.mount(&[]);
    assert!(mount.join(&names[0]).exists());
    let list = List::new(&mount, 1);
    list.offer(&names);
    wait_until("they are fetched", || list.counts() == [0, 2]);

    fs::rename(sandbox.source.join("replaced"), sandbox.source.join("away")).unwrap();
    sandbox.write("replaced/new", "new");
    assert_eq!(mount.read("replaced/new"), b"new");
    sandbox.write("guarded", "new");
    File::open(mount.join("lock")).unwrap().lock().unwrap();
    assert_eq!(mount.read("guarded"), b"new");
}

#[test]
fn change_by_name_reaches_the_file_that_has_replaced_a_hinted_and_open_one() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("rotated", "old");
    settle(&sandbox.source);
    let mount = sandbox.mount(&[]);
    let _reader = File::open(mount.join("rotated")).unwrap();
    let list = List::new(&mount, 1);
    list.offer(&["rotated".into()]);
    wait_until("it is fetched", || list.counts() == [0, 1]);

    fs::rename(&path, path.with_extension("1")).unwrap();
    fs::write(&path, "new").unwrap();
    nix::unistd::truncate(&mount.join("rotated"), 1).unwrap();
    assert_eq!([&path, &path.with_extension("1")].map(|path| fs::read_to_string(path).unwrap()), ["n", "old"]);
}

#[test]
fn lists_of_several_ranks_are_each_followed() {
    let sandbox = Sandbox::new();
    let data = shuffled_files(&sandbox, 600);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    std::thread::scope(|scope| {
        for (share, rank) in data.files.chunks(200).zip(0..) {
            List::new(&mount, rank).offer(names(share));
            scope.spawn(|| read_in_step(&mount, &slow, share));
        }
    });
    assert_eq!(mount.stats().tier("source", "bytes_read"), data.bytes());
}

#[test]
fn list_that_is_wrong_endless_or_names_what_cannot_be_read_costs_little_and_fails_no_read() {
    let sandbox = Sandbox::new();
    let data = shuffled_files(&sandbox, 400);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--immutable"]);
    let (read, never_read) = data.files.split_at(10);
    let unread = List::new(&mount, 1);
    unread.offer(names(never_read));
    wait_until("its start is fetched", || unread.counts()[1] >= 128);

    let endless: Vec<PathBuf> = (0..20_000).map(|number| format!("d00/missing{number}").into()).collect();
    assert!((1000..15_000).contains(&List::new(&mount, 2).offer(&endless)));
    slow.inject(Call::Read, &read[0].0, Fault::Errno(libc::EIO));
    let odd = List::new(&mount, 3);
    odd.offer(&[read[0].0.clone(), "".into(), "../outside".into(), "/etc/passwd".into(), "d00".into(), "a\0b".into()]);
    wait_until("they are tried", || odd.counts()[0] == 0);
    slow.heal();
    assert_eq!(errno(odd.send(0, 5000, &[0xff; 100])), libc::EINVAL);
    assert_eq!(errno(odd.send(7, 0, &[])), libc::EINVAL);

    assert!(read.iter().all(|(name, content)| mount.read(name) == *content));
    unread.send(1, 0, &[]).unwrap();
    assert_eq!(unread.counts(), [0, 0]);
    assert_eq!(mount.stats().tier("source", "bytes_read"), (8 * MIB + 10 * FILE) as u64);
}

#[test]
fn hinted_ranges_cost_their_own_pieces() {
    let sandbox = Sandbox::new();
    let content = seeded_bytes(1, 16 * MIB);
    sandbox.write("shard", &content);
    std::os::unix::fs::symlink("shard", sandbox.source.join("link")).unwrap();
    settle(&sandbox.source);
    let mount = sandbox.mount(&["--immutable"]);
    let list = List::new(&mount, 1);
    let ranges = [11, 2, 7].map(|block| (Path::new("link"), block * MIB as u64, FILE as u64));
    list.offer_ranges(&ranges);
    wait_until("they are fetched", || list.counts() == [0, 3]);
    let file = File::open(mount.join("link")).unwrap();
    for (_, offset, _) in ranges {
        let mut bytes = [0; 20_000];
        file.read_exact_at(&mut bytes, offset).unwrap();
        assert!(bytes == content[offset as usize..][..20_000]);
    }
    assert_eq!((counter(&mount, "hinted_ready"), mount.stats().tier("source", "bytes_read")), (3, 3 * FILE as u64));
}

#[test]
fn another_user_cannot_have_fetched_what_they_may_not_read() {
    let sandbox = Sandbox::new();
    sandbox.write("private/file", "secret");
    sandbox.write("public", "for all");
    program("chmod").arg("700").arg(sandbox.source.join("private")).succeed();
    fs::write(sandbox.path("list"), "private/file\npublic\n").unwrap();
    settle(&sandbox.source);
    let mount = sandbox.mount(&["--immutable", "--allow-other"]);
    names_in(&mount.join("private"));
    let mut follow = User::NOBODY.program(WARMFS);
    follow.arg("prefetch").arg(&mount.path).arg("--follow").arg("--files-from").arg(sandbox.path("list")).succeed();
    assert_eq!(mount.stats().tier("source", "bytes_read"), "for all".len() as u64);
}

#[test]
fn lists_that_were_left_make_room_for_a_new_one() {
    let sandbox = Sandbox::new();
    let data = shuffled_files(&sandbox, 2);
    let mount = sandbox.mount(&["--immutable"]);
    let left: Vec<_> = (0..256).map(|id| List::new(&mount, id)).collect();
    for list in &left {
        assert_eq!(list.offer(names(&data.files[..1])), 1);
    }
    let new = List::new(&mount, 256);
    wait_until("the new list is taken", || new.offer(names(&data.files[1..])) == 1);
    assert!(left.iter().any(|list| list.counts() != [0, 0]), "they have only expired");
}
