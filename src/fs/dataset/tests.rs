//! A dataset without a mount, on a source whose calls are counted and stopped.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use super::*;
use crate::fetch::testing::{PATIENCE, TestDisk, wait_until};
use crate::fs::testing::*;
use crate::source::Description;
use crate::source::testing::{Op, TestSource};

const MIB: usize = BLOCK_SIZE as usize;

struct Rig {
    source: TestSource,
    disk: TestDisk,
    kernel: FakeKernel,
}

impl Rig {
    fn new(files: &[(&str, &[u8])]) -> Self {
        let rig = Self { source: TestSource::new(), disk: TestDisk::new(), kernel: FakeKernel::default() };
        files.iter().for_each(|(name, bytes)| rig.source.write(name, bytes));
        rig
    }

    fn with_files(count: usize) -> Self {
        let rig = Self::new(&[]);
        (0..count).for_each(|number| rig.source.write(format!("{number}"), "x"));
        rig
    }

    fn context(&self) -> Context {
        context(self.source.source(), &self.disk, true)
    }

    fn start(&self, context: Context) -> Arc<Dataset> {
        let dataset = Dataset::new(context).unwrap();
        dataset.context().kernel.attach(Box::new(self.kernel.clone()));
        dataset
    }

    fn mount(&self) -> Arc<Dataset> {
        self.start(self.context())
    }

    /// Changes the file until its ctime shows it.
    fn change(&self, name: &str, change: impl Fn(&Path)) {
        let path = self.source.path().join(name);
        let ctime = || fs::metadata(&path).map(|metadata| (metadata.ctime(), metadata.ctime_nsec())).unwrap();
        let before = ctime();
        wait_until("the ctime moves", || (change(&path), ctime() != before).1);
    }

    fn chmod(&self, name: &str, mode: u32) {
        self.change(name, |path| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap());
    }
}

fn read_at(dataset: &Dataset, node: NodeId, offset: usize) -> Result<Vec<u8>> {
    start_read(dataset, node, HandleId::NONE, (offset as u64, 8)).wait()
}

fn node(dataset: &Dataset, path: &str) -> NodeId {
    look_up(dataset, path).unwrap().node
}

fn names(dataset: &Dataset) -> Vec<String> {
    let entries = dataset.read_directory(CALLER, NodeId::ROOT, HandleId::NONE, 2, 1 << 20).unwrap();
    assert!(dataset.drain(Instant::now() + PATIENCE));
    entries.iter().map(|entry| entry.name.display().to_string()).collect()
}

#[test]
fn node_id_is_the_sources_inode_number_or_else_the_same_on_every_mount() {
    let rig = Rig::new(&[("d/a", b"a")]);
    assert_eq!(node(&rig.mount(), "d/a").0, fs::metadata(rig.source.path().join("d/a")).unwrap().ino());
    rig.source.describe(Description::FUSE);
    let dataset = rig.mount();
    let first = node(&dataset, "d/a");
    dataset.forget(first, 1);
    assert_eq!(dataset.stat(CALLER, first).err(), Some(Errno::STALE));
    assert_eq!([node(&dataset, "d/a"), node(&rig.mount(), "d/a")], [first; 2]);
}

#[test]
fn hard_links_are_one_node_that_lasts_until_every_lookup_is_forgotten() {
    for description in [Description::LOCAL, Description::FUSE] {
        let rig = Rig::new(&[("d/a", b"a")]);
        fs::hard_link(rig.source.path().join("d/a"), rig.source.path().join("b")).unwrap();
        rig.source.describe(description);
        let dataset = rig.mount();
        let id = node(&dataset, "d/a");
        assert_eq!(node(&dataset, "b"), id);
        dataset.forget(id, 1);
        assert_eq!(read_at(&dataset, id, 0), Ok(b"a".to_vec()));
        dataset.forget(id, 1);
        assert_eq!(read_at(&dataset, id, 0), Err(Errno::STALE));
    }
}

#[test]
fn lookups_earn_the_listing_and_one_alone_does_not() {
    let rig = Rig::with_files(80);
    let dataset = rig.mount();
    node(&dataset, "7");
    assert!(dataset.drain(Instant::now() + PATIENCE));
    assert!(rig.source.count(Op::SourceStat) < 20 && rig.disk.count() == 0, "{}", rig.source.count(Op::SourceStat));
    (0..80).for_each(|number| _ = node(&dataset, &number.to_string()));
    wait_until("the listing is stored", || rig.disk.count() == 1);
    let before = rig.source.count(Op::SourceStat);
    assert_eq!(names(&rig.mount()).len(), 80);
    assert_eq!(rig.source.count(Op::SourceStat), before + 1);
}

#[test]
fn files_of_a_stored_listing_are_checked_once_and_mostly_ahead_of_their_lookups() {
    let rig = Rig::with_files(640);
    names(&rig.mount());
    let (dataset, before) = (rig.mount(), rig.source.count(Op::SourceStat));
    let mut waits = 0;
    for name in (0..640).map(|number| (number * 77 % 640).to_string()) {
        waits += usize::from(dataset.try_lookup(CALLER, NodeId::ROOT, name.as_ref()).is_none());
        node(&dataset, &name);
        assert!(dataset.files.listings.drain(Instant::now() + PATIENCE));
    }
    assert!(waits <= 640 / 16, "{waits} waits");
    assert!((641..=720).contains(&(rig.source.count(Op::SourceStat) - before)));
}

#[test]
fn file_that_a_tree_has_found_needs_no_listing_and_costs_its_lookup_no_call() {
    for is_stored in [false, true] {
        let rig = Rig::with_files(100);
        if is_stored {
            names(&rig.mount());
        }
        let (dataset, _no_listing) = (rig.mount(), rig.source.pause(Op::SourceList, ""));
        let before = rig.source.count(Op::SourceStat);
        dataset.tree(User::default()).child("".as_ref(), "7".as_ref()).unwrap();
        assert!(dataset.try_lookup(CALLER, NodeId::ROOT, "7".as_ref()).is_some_and(|entry| entry.ttl == FOREVER));
        assert!(dataset.try_lookup(CALLER, NodeId::ROOT, "8".as_ref()).is_none());
        assert!(rig.source.count(Op::SourceStat) - before <= 3);
    }
}

#[test]
fn where_others_read_the_kernel_keeps_nothing_for_a_minute() {
    let rig = Rig::new(&[("d/a", b"a")]);
    let mut context = rig.context();
    context.config.allow_other = true;
    let dataset = rig.start(context);
    let directory = node(&dataset, "d");
    let entry = dataset.lookup(CALLER, directory, "a".as_ref()).unwrap();
    let [root, directory] = [NodeId::ROOT, directory].map(|id| dataset.stat(CALLER, id).unwrap());
    for ttl in [entry.ttl, entry.stat.unwrap().ttl, root.ttl, directory.ttl] {
        assert!(!ttl.is_zero() && ttl < Duration::from_secs(60), "{ttl:?}");
    }
}

#[test]
fn directory_past_the_limit_is_refused_once_and_before_any_stat_of_its_files() {
    let rig = Rig::new(&[]);
    (0..300).for_each(|number| rig.source.write(format!("{number:0250}"), ""));
    let dataset = rig.mount();
    for _ in 0..3 {
        assert_eq!(dataset.read_directory(CALLER, NodeId::ROOT, HandleId::NONE, 0, 4096).err(), Some(Errno::OVERFLOW));
    }
    assert!(rig.source.count(Op::SourceList) == 1 && rig.source.count(Op::SourceStat) <= 2);
    node(&dataset, &format!("{:0250}", 299));
}

#[test]
fn name_that_an_automounter_does_not_list_is_found() {
    let rig = Rig::with_files(1);
    rig.source.describe(Description { is_autofs: true, ..Description::LOCAL });
    let dataset = rig.mount();
    names(&dataset);
    rig.source.write("key/file", "x");
    node(&dataset, "key/file");
    assert_eq!((look_up(&*dataset, "other").err(), rig.disk.count()), (Some(Errno::NOENT), 0));
}

#[test]
fn lookup_does_not_wait_for_a_listing_that_is_stuck() {
    let rig = Rig::with_files(3);
    let (dataset, gate) = (rig.mount(), rig.source.pause(Op::SourceList, ""));
    std::thread::scope(|scope| {
        let lister = scope.spawn(|| names(&dataset));
        gate.wait_until_reached();
        assert_eq!(look_up(&*dataset, "1").map(|stat| stat.attrs.size), Ok(1));
        drop(gate);
        assert_eq!(lister.join().unwrap(), ["0", "1", "2"]);
    });
}

#[test]
fn listing_of_a_directory_that_changes_while_it_is_built_is_not_stored() {
    let rig = Rig::with_files(3);
    let (dataset, gate) = (rig.mount(), rig.source.pause_after(Op::SourceList, ""));
    std::thread::scope(|scope| {
        let lister = scope.spawn(|| names(&dataset));
        gate.wait_until_reached();
        rig.change("", |top| drop((fs::remove_file(top.join("late")), fs::write(top.join("late"), ""))));
        drop(gate);
        assert_eq!(lister.join().unwrap().len(), 3);
    });
    assert_eq!((rig.disk.count(), names(&rig.mount()).len(), rig.disk.count()), (0, 4, 1));
}

#[test]
fn listings_of_a_bucket_are_stored_only_on_the_users_word() {
    let rig = Rig::with_files(3);
    rig.source.describe(Description::BUCKET);
    assert_eq!((names(&rig.mount()).len(), rig.disk.count()), (3, 0));
    let mut context = rig.context();
    context.config.trust_listings = true;
    assert_eq!((names(&rig.start(context)).len(), rig.disk.count()), (3, 1));
}

#[test]
fn change_of_metadata_alone_is_adopted_with_its_mode() {
    let rig = Rig::new(&[("a", b"content")]);
    rig.source.hide_birth_times();
    let dataset = rig.mount();
    let id = node(&dataset, "a");
    rig.chmod("a", 0o640);
    assert_eq!(read_at(&dataset, id, 0), Ok(b"content".to_vec()));
    assert!(rig.kernel.was_told(&Told::ExpireAttrs(id)));
    assert_eq!(dataset.stat(CALLER, id).unwrap().attrs.mode & 0o777, 0o640);
}

#[test]
fn file_that_has_served_bytes_is_adopted_only_on_proof() {
    for (has_birth_times, keeps_descriptor) in [(true, false), (false, true), (false, false)] {
        let rig = Rig::new(&[("a", &vec![7; 2 * MIB])]);
        (!has_birth_times).then(|| rig.source.hide_birth_times());
        let dataset = rig.mount();
        let id = node(&dataset, "a");
        assert_eq!(read_at(&dataset, id, 0), Ok(vec![7; 8]));
        assert!(dataset.drain(Instant::now() + PATIENCE));
        dataset.files.close_idle(if keeps_descriptor { PATIENCE } else { Duration::ZERO });
        rig.chmod("a", 0o640);
        let expected = if has_birth_times || keeps_descriptor { Ok(vec![7; 8]) } else { Err(Errno::STALE) };
        assert_eq!(read_at(&dataset, id, MIB), expected);
    }
}

#[test]
fn file_with_other_content_is_retired_and_its_name_then_leads_to_a_new_node() {
    let rig = Rig::new(&[("a", b"old")]);
    let dataset = rig.mount();
    names(&dataset);
    let old = node(&dataset, "a");
    rig.source.write("a", "newer");
    assert_eq!((read_at(&dataset, old, 0), dataset.stat(CALLER, old).err()), (Err(Errno::STALE), Some(Errno::STALE)));
    wait_until("the kernel is told", || rig.kernel.was_told(&Told::ForgetName(NodeId::ROOT, "a".into())));
    let new = node(&dataset, "a");
    assert_eq!((new != old, read_at(&dataset, new, 0)), (true, Ok(b"newer".to_vec())));
}

#[test]
fn change_that_only_the_strict_check_finds_retires_the_node_and_drops_its_pages() {
    let rig = Rig::new(&[("a", b"old")]);
    rig.source.describe(Description::NETWORK);
    let dataset = rig.mount();
    names(&dataset);
    let (id, stored) = (node(&dataset, "a"), rig.disk.count());
    let quick_check = rig.source.pause_after(Op::SourceStat, "a");
    let read = start_read(&*dataset, id, HandleId::NONE, (0, 8));
    quick_check.wait_until_reached();
    rig.source.write("a", "newer");
    drop(quick_check);
    assert_eq!(read.wait(), Ok(b"old".to_vec()));
    wait_until("its pages are dropped", || rig.kernel.was_told(&Told::DropPages(id)));
    assert_eq!((dataset.stat(CALLER, id).err(), rig.disk.count()), (Some(Errno::STALE), stored));
}

#[test]
fn snapshot_directory_is_found_though_no_listing_has_it() {
    let rig = Rig::with_files(1);
    let dataset = rig.mount();
    names(&dataset);
    [".snapshot/x", "other/x"].iter().for_each(|name| rig.source.write(name, "x"));
    assert_eq!([".snapshot/x", "other/x"].map(|path| look_up(&*dataset, path).err()), [None, Some(Errno::NOENT)]);
}

#[test]
fn refresh_touches_only_what_has_changed_below_its_path() {
    let rig = Rig::new(&[("d/kept", b"1"), ("d/edited", b"1"), ("d/removed", b"1"), ("other/edited", b"1")]);
    let dataset = rig.mount();
    let ids = ["d/kept", "d/edited", "d/removed", "other/edited"].map(|path| node(&dataset, path));
    ["d/edited", "other/edited"].iter().for_each(|name| rig.source.write(name, "22"));
    fs::remove_file(rig.source.path().join("d/removed")).unwrap();
    dataset.refresh(Path::new("d")).unwrap();
    assert_eq!(ids.map(|id| dataset.stat(CALLER, id).is_ok()), [true, false, false, true]);
    let is_forgotten = |name: &str| rig.kernel.was_told(&Told::ForgetName(node(&dataset, "d"), name.into()));
    assert_eq!(["kept", "edited", "removed"].map(is_forgotten), [false, true, true]);
}

#[test]
fn successor_knows_every_node_with_its_path_its_lookups_and_its_privacy() {
    let rig = Rig::new(&[("public/deep/a", b"a"), ("private/b", b"b")]);
    ["", "public", "public/deep"].iter().for_each(|name| rig.chmod(name, 0o755));
    rig.chmod("private", 0o700);
    let context = rig.context();
    let first = rig.start(context.clone());
    let [public, private, _] = ["public/deep/a", "private/b", "public/deep/a"].map(|path| node(&first, path));
    drop(first);
    let successor = rig.start(context);
    assert_eq!(
        [public, private].map(|id| successor.files.nodes.get(id).unwrap().parent.is_searchable()),
        [true, false]
    );
    assert_eq!(node(&successor, "private/b"), private);
    successor.forget(public, 1);
    assert_eq!(read_at(&successor, public, 0), Ok(b"a".to_vec()));
    successor.forget(public, 1);
    assert_eq!(read_at(&successor, public, 0), Err(Errno::STALE));
}
