//! A live filesystem without a mount, on a source whose calls are stopped where a race needs them to be.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread;

use parking_lot::Mutex;
use rustix::fs::{OFlags, RenameFlags};

use super::*;
use crate::fetch::testing::{TestDisk, wait_until};
use crate::fs::testing::*;
use crate::fs::{Filesystem, HandleId, Keeper, Lock, LockRequest};
use crate::readahead::prefetch::walk::Located;
use crate::source::testing::{Gate, Op, TestSource};
use crate::source::{Description, LockKind, NewEntry};

const ROOT: NodeId = NodeId::ROOT;

#[derive(Default)]
struct FakeKeeper(Mutex<HashMap<u64, OwnedFd>>);

impl Keeper for FakeKeeper {
    fn hold(&self, id: u64, descriptor: BorrowedFd) -> std::io::Result<()> {
        self.0.lock().insert(id, descriptor.try_clone_to_owned()?);
        Ok(())
    }

    fn release(&self, id: u64) {
        self.0.lock().remove(&id);
    }
}

struct Rig {
    _disk: TestDisk,
    live: Arc<Live>,
    source: TestSource,
    kernel: FakeKernel,
    keeper: Arc<FakeKeeper>,
}

impl Rig {
    /// Each file holds its own name.
    fn new(names: &[&str]) -> Self {
        Self::with_ttl(names, Some(Duration::from_secs(3600)))
    }

    fn with_ttl(names: &[&str], ttl: Option<Duration>) -> Self {
        let source = TestSource::new();
        names.iter().for_each(|name| source.write(name, name));
        let disk = TestDisk::new();
        let mut context = context(source.source(), &disk, false);
        // So that the kernel would check ACLs.
        context.config.allow_other = true;
        context.config.ttl = ttl;
        let (kernel, keeper) = (FakeKernel::default(), Arc::default());
        context.kernel.attach(Box::new(kernel.clone()));
        Self { live: start(context, &keeper), source, kernel, keeper, _disk: disk }
    }

    /// As after a kill, the predecessor cleans up nothing. Its own threads stop at the lock that it keeps.
    fn hand_over(&mut self) {
        std::mem::forget(self.live.nodes.write());
        let successor = start(self.live.context.clone(), &self.keeper);
        std::mem::forget(std::mem::replace(&mut self.live, successor));
    }

    fn node(&self, path: &str) -> NodeId {
        look_up(&*self.live, path).unwrap().node
    }

    fn open(&self, node: NodeId, flags: OFlags) -> HandleId {
        self.live.open(CALLER, node, flags).unwrap().handle
    }

    fn read(&self, node: NodeId, handle: HandleId) -> String {
        String::from_utf8(start_read(&*self.live, node, handle, (0, 64)).wait().unwrap()).unwrap()
    }

    fn rename(&self, from: &str, to: &str) {
        self.live.rename(CALLER, (ROOT, from.as_ref()), (ROOT, to.as_ref()), RenameFlags::empty()).unwrap();
    }

    /// As another machine would.
    fn replace(&self, name: &str, content: &str) {
        self.source.write("next", content);
        fs::rename(self.source.path().join("next"), self.source.path().join(name)).unwrap();
    }

    fn path(&self, node: NodeId) -> Option<String> {
        Some(self.live.path_of(node, None)?.display().to_string())
    }

    /// As the daemon does for a hint: looks at the file, and fetches it.
    fn hint(&self, path: &str) {
        let node = self.node(path);
        let handle = self.open(node, OFlags::RDONLY);
        self.read(node, handle);
        drop(self.live.release(handle));
        let file = self.live.cacheable(node).unwrap();
        wait_until("it is stored", || self.live.context.fetcher.has_whole(file.key, file.attrs.size));
        self.live.forget(node, 1);
        let tree = self.live.tree(User::default());
        tree.expect_open(&Located { path: file.path.clone(), attrs: file.attrs, is_reachable: true });
    }

    fn source_calls(&self) -> usize {
        [Op::SourceStat, Op::SourceOpen, Op::SourceRead, Op::SourceXattr].map(|op| self.source.count(op)).iter().sum()
    }

    fn is_locked(&self, name: &str) -> bool {
        File::open(self.source.path().join(name)).unwrap().try_lock().is_err()
    }
}

fn start(context: Context, keeper: &Arc<FakeKeeper>) -> Arc<Live> {
    let descriptors = keeper.0.lock().iter().map(|(id, held)| (*id, held.try_clone().unwrap())).collect();
    Live::new(context.clone(), Handover { table: context.table, descriptors, keeper: keeper.clone() }).unwrap()
}

/// Runs `slow` up to the gate, then all of `meanwhile`, then the rest of `slow`.
fn race<T: Send>(gate: Gate, slow: impl FnOnce() -> T + Send, meanwhile: impl FnOnce()) -> T {
    thread::scope(|scope| {
        let (slow, gate) = (scope.spawn(slow), gate);
        gate.wait_until_reached();
        meanwhile();
        drop(gate);
        slow.join().unwrap()
    })
}

fn exclusive(handle: HandleId) -> LockRequest {
    LockRequest { handle, owner: handle.0, lock: Lock::Whole(LockKind::Exclusive) }
}

#[test]
fn stat_that_a_write_overtakes_is_not_kept() {
    let rig = Rig::new(&["file"]);
    let (node, gate) = (rig.node("file"), |rig: &Rig| rig.source.pause_after(Op::SourceStat, "file"));
    let writer = rig.open(node, OFlags::WRONLY);
    let write = || _ = rig.live.write(writer, 0, b"more", true).unwrap();
    write();
    let overtaken = race(gate(&rig), || rig.live.stat(CALLER, node).unwrap(), write);
    assert_eq!((overtaken.attrs.size, overtaken.ttl), (8, Duration::ZERO));
    assert_eq!(rig.live.stat(CALLER, node).unwrap().attrs.size, 12);
}

#[test]
fn lookup_that_a_rename_overtakes_does_not_bring_the_old_name_back() {
    let rig = Rig::new(&["old"]);
    let node = rig.node("old");
    let found = race(rig.source.pause_after(Op::SourceStat, "old"), || rig.node("old"), || rig.rename("old", "new"));
    assert_eq!((found, rig.path(node).unwrap().as_str()), (node, "new"));
}

#[test]
fn absence_that_a_create_overtakes_does_not_take_the_name_away() {
    let (rig, mut made) = (Rig::new(&[]), ROOT);
    let create =
        || made = rig.live.create(CALLER, (ROOT, Some("new".as_ref())), OFlags::RDWR, (0o644, 0)).unwrap().1.node;
    let missed = race(rig.source.pause_after(Op::SourceStat, "new"), || look_up(&*rig.live, "new").err(), create);
    assert_eq!((missed, rig.path(made).unwrap().as_str()), (Some(Errno::NOENT), "new"));
}

#[test]
fn open_follows_a_directory_that_is_renamed_under_it() {
    let rig = Rig::new(&["old/file"]);
    let (node, gate) = (rig.node("old/file"), rig.source.pause(Op::SourceOpen, "old/file"));
    let handle = race(gate, || rig.open(node, OFlags::RDONLY), || rig.rename("old", "new"));
    assert_eq!(rig.read(node, handle), "old/file");
}

#[test]
fn listing_that_a_removal_overtakes_is_not_used_again() {
    let rig = Rig::new(&["gone", "kept"]);
    let names = || {
        let entries = rig.live.read_directory(CALLER, ROOT, rig.live.open_directory(CALLER, ROOT).unwrap(), 2, 4096);
        Vec::from_iter(entries.unwrap().into_iter().map(|entry| entry.name))
    };
    let remove = || rig.live.remove(CALLER, ROOT, "gone".as_ref(), false).unwrap();
    assert_eq!(race(rig.source.pause_after(Op::SourceList, ""), names, remove), ["kept"]);
    assert_eq!((names(), rig.source.count(Op::SourceList)), (vec!["kept".into()], 2));
}

#[test]
fn second_try_goes_on_with_the_file_that_it_found_though_that_is_replaced_too() {
    let rig = Rig::new(&["file"]);
    let first = rig.node("file");
    rig.replace("file", "second");
    assert_eq!(rig.live.open(CALLER, first, OFlags::RDWR).err(), Some(Errno::STALE));
    let entry = rig.live.lookup(CALLER, ROOT, "file".as_ref()).unwrap();
    rig.replace("file", "third");
    let second = entry.stat.unwrap().node;
    assert_eq!((rig.read(second, rig.open(second, OFlags::RDWR)).as_str(), entry.ttl), ("second", Duration::ZERO));
}

#[test]
fn second_try_keeps_its_file_when_another_caller_renames_over_it() {
    let (rig, other) = (Rig::new(&["file", "spare"]), Caller { tid: 2, ..CALLER });
    let first = rig.node("file");
    rig.replace("file", "second");
    assert_eq!(rig.live.open(other, first, OFlags::RDWR).err(), Some(Errno::STALE));
    let second = rig.live.lookup(other, ROOT, "file".as_ref()).unwrap().stat.unwrap().node;
    rig.rename("spare", "file");
    assert_eq!(rig.read(second, rig.live.open(other, second, OFlags::RDWR).unwrap().handle), "second");
}

#[test]
fn second_try_of_an_open_truncates_its_file_though_that_is_replaced_first() {
    let rig = Rig::new(&["file"]);
    let first = rig.node("file");
    rig.replace("file", "second");
    assert_eq!(rig.live.open(CALLER, first, OFlags::WRONLY).err(), Some(Errno::STALE));
    let second = rig.node("file");
    rig.open(second, OFlags::WRONLY);
    rig.replace("file", "third");
    let truncate = crate::source::AttrChanges { size: Some(0), ..Default::default() };
    assert_eq!(rig.live.set_attrs(CALLER, second, None, &truncate).map(|stat| stat.attrs.size), Ok(0));
    assert_eq!(fs::read(rig.source.path().join("file")).unwrap(), b"third");
}

#[test]
fn write_never_goes_to_a_replaced_file_that_a_reader_holds() {
    let rig = Rig::new(&["log"]);
    let node = rig.node("log");
    let reader = rig.open(node, OFlags::RDONLY);
    rig.replace("log", "rotated");
    for _callers_in_another_pid_namespace in 0..2 {
        assert_eq!(rig.live.open(Caller { tid: 0, ..CALLER }, node, OFlags::WRONLY).err(), Some(Errno::STALE));
    }
    assert_eq!(rig.read(node, reader), "log");
}

#[test]
fn rewrite_during_a_fetch_is_not_cached_under_the_old_version() {
    let rig = Rig::new(&["file"]);
    let node = rig.node("file");
    let (reader, gate) = (rig.open(node, OFlags::RDONLY), rig.source.pause(Op::SourceRead, "file"));
    assert_eq!(race(gate, || rig.read(node, reader), || rig.source.write("file", "rewritten")), "rewritten");
    wait_until("the old pages go", || rig.kernel.was_told(&Told::DropPages(node)));
    assert_eq!(rig.read(node, reader), "rewritten");
}

#[test]
fn change_that_only_the_strict_check_finds_drops_the_pages() {
    let rig = Rig::new(&["file"]);
    rig.source.describe(Description::NETWORK);
    let node = rig.node("file");
    let (reader, gate) = (rig.open(node, OFlags::RDONLY), rig.source.pause_after(Op::SourceStat, "file"));
    assert_eq!(race(gate, || rig.read(node, reader), || rig.source.write("file", "rewritten")), "file");
    wait_until("the old pages go", || rig.kernel.was_told(&Told::DropPages(node)));
    assert_eq!(rig.read(node, reader), "rewritten");
}

#[test]
fn refused_write_drops_the_pages_that_hold_it() {
    let rig = Rig::new(&["file"]);
    let node = rig.node("file");
    let writer = rig.open(node, OFlags::RDWR);
    rig.source.fail(Op::SourceWrite, "file", Errno::DQUOT);
    assert_eq!(rig.live.write(writer, 0, b"lost", false), Err(Errno::DQUOT));
    wait_until("the pages go", || rig.kernel.was_told(&Told::DropPages(node)));
}

#[test]
fn lock_that_is_granted_after_its_file_was_closed_is_released() {
    for op in [Op::SourceOpen, Op::SourceLock] {
        let rig = Rig::new(&["file"]);
        let handle = rig.open(rig.node("file"), OFlags::RDONLY);
        let lock = || rig.live.lock_now(exclusive(handle));
        race(rig.source.pause(op, "file"), lock, || drop(rig.live.release(handle))).unwrap();
        wait_until("the lock is free", || !rig.is_locked("file"));
        wait_until("the keeper holds nothing", || rig.keeper.0.lock().is_empty());
    }
}

#[test]
fn abandoned_lock_is_released_though_its_file_stays_open() {
    let rig = Rig::new(&["file"]);
    let request = exclusive(rig.open(rig.node("file"), OFlags::RDWR));
    rig.live.try_lock(request).unwrap();
    assert!(rig.is_locked("file"));
    rig.live.abandon_lock(request);
    assert!(!rig.is_locked("file"));
}

#[test]
fn roots_acl_that_a_change_overtakes_is_not_kept() {
    let (rig, name) = (Rig::new(&[]), crate::fs::ACCESS_ACL.as_ref());
    let ask = || rig.live.xattr(CALLER, ROOT, name);
    let refresh = || rig.live.refresh(Path::new("")).unwrap();
    assert_eq!(race(rig.source.pause_after(Op::SourceXattr, ""), ask, refresh), Err(Errno::NODATA));
    rig.live.stat(CALLER, ROOT).unwrap();
    assert_eq!(rig.live.try_xattr(ROOT, name), None);
    assert_eq!(Some(ask()), rig.live.try_xattr(ROOT, name));
}

#[test]
fn refresh_touches_only_its_subtree_and_a_failure_takes_no_name() {
    let rig = Rig::new(&["few/file", "many/file"]);
    let (near, far) = (rig.node("few/file"), rig.node("many/file"));
    rig.source.fail(Op::SourceList, "few", Errno::IO);
    assert!(rig.live.refresh(Path::new("few")).is_err() && rig.path(near).is_some());
    rig.source.heal();
    rig.live.refresh(Path::new("few")).unwrap();
    assert_eq!([near, far].map(|node| rig.kernel.was_told(&Told::DropPages(node))), [true, false]);
    assert_eq!([near, far].map(|node| rig.live.try_stat(CALLER, node).is_some()), [false, true]);
}

#[test]
fn successor_knows_each_node_by_its_latest_name_until_it_is_forgotten() {
    let mut rig = Rig::new(&["old/file"]);
    let [node, _] = [(); 2].map(|()| rig.node("old/file"));
    rig.rename("old", "new");
    rig.hand_over();
    rig.source.write("new/file", "changed");
    assert_eq!(rig.live.stat(CALLER, node).unwrap().attrs.size, 7);
    for expected in [Some("new/file"), None] {
        rig.live.forget(node, 1);
        assert_eq!(rig.path(node).as_deref(), expected);
    }
}

#[test]
fn successor_reads_and_writes_files_that_have_lost_their_names() {
    let mut rig = Rig::new(&["read", "written"]);
    let (read, written) = (rig.node("read"), rig.node("written"));
    let (reader, writer) = (rig.open(read, OFlags::RDONLY), rig.open(written, OFlags::RDWR | OFlags::APPEND));
    ["read", "written"].iter().for_each(|name| rig.live.remove(CALLER, ROOT, name.as_ref(), false).unwrap());
    for expected in ["written!", "written!!"] {
        rig.hand_over();
        assert_eq!(rig.live.write(writer, 0, b"!", true), Ok(1));
        assert_eq!([rig.read(read, reader), rig.read(written, writer)], ["read", expected]);
    }
    drop([reader, writer].map(|handle| rig.live.release(handle)));
    wait_until("the keeper holds nothing", || rig.keeper.0.lock().is_empty());
}

#[test]
fn successor_holds_a_lock_until_its_file_is_closed() {
    let mut rig = Rig::new(&["file"]);
    let node = rig.node("file");
    let holder = rig.open(node, OFlags::RDONLY);
    rig.live.lock_now(exclusive(holder)).unwrap();
    rig.hand_over();
    let rival = exclusive(rig.open(node, OFlags::RDONLY));
    assert_eq!(rig.live.lock_now(rival), Err(Errno::AGAIN));
    drop(rig.live.release(holder));
    assert_eq!(rig.live.lock_now(rival), Ok(()));
}

#[test]
fn successor_that_fails_to_start_leaves_locks_and_open_files_to_the_next() {
    let mut rig = Rig::new(&["file"]);
    let writer = rig.open(rig.node("file"), OFlags::RDWR);
    rig.live.lock_now(exclusive(writer)).unwrap();
    drop(start(rig.live.context.clone(), &rig.keeper));
    assert!(rig.is_locked("file"));
    rig.hand_over();
    assert_eq!(rig.live.write(writer, 0, b"!", false), Ok(1));
}

#[test]
fn only_the_first_open_of_a_hinted_file_does_without_the_source() {
    let rig = Rig::with_ttl(&["class/file"], None);
    rig.source.describe(Description::NETWORK);
    rig.hint("class/file");
    let before = rig.source_calls();
    let node = rig.node("class/file");
    assert_eq!(rig.read(node, rig.open(node, OFlags::RDONLY)), "class/file");
    assert_eq!(rig.source_calls(), before);
    rig.source.write("class/file", "edited");
    assert_eq!(look_up(&*rig.live, "class/file").unwrap().attrs.size, 6);
}

#[test]
fn change_through_the_mount_ends_a_hint() {
    let rig = Rig::with_ttl(&["written", "removed", "moved/file", "untouched"], None);
    for path in ["written", "removed", "moved/file", "untouched"] {
        rig.hint(path);
    }
    let written = rig.node("written");
    let writer = rig.open(written, OFlags::WRONLY);
    rig.live.write(writer, 7, b" again", false).unwrap();
    drop(rig.live.release(writer));
    rig.live.forget(written, 1);
    rig.live.remove(CALLER, ROOT, "removed".as_ref(), false).unwrap();
    rig.rename("moved", "elsewhere");
    rig.live.make(CALLER, ROOT, "moved".as_ref(), &NewEntry::Directory { mode: 0o755, umask: 0 }).unwrap();

    let size = |path| look_up(&*rig.live, path).map(|stat| stat.attrs.size);
    assert_eq!(["written", "removed", "moved/file"].map(size), [Ok(13), Err(Errno::NOENT), Err(Errno::NOENT)]);
    assert!(rig.live.try_lookup(CALLER, ROOT, "untouched".as_ref()).is_some());
}

#[test]
fn warm_read_takes_no_lock_of_the_tree() {
    let rig = Rig::new(&["file"]);
    let node = rig.node("file");
    let reader = rig.open(node, OFlags::RDONLY);
    rig.read(node, reader);
    let _tree = rig.live.nodes.write();
    let file = rig.live.handles.get(reader).unwrap().state.lock().open.as_ref().unwrap().cacheable.clone().unwrap();
    wait_until("it is stored", || rig.live.context.fetcher.has_whole(file.key, file.attrs.size));
    let live = rig.live.clone();
    let read = thread::spawn(move || start_read(&*live, node, reader, (0, 64)).wait());
    wait_until("the read ends", || read.is_finished());
    assert_eq!(read.join().unwrap().unwrap(), b"file");
}
