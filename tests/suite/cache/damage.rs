//! Damage, deletion, crashes and moves of the cache directory.

use std::os::unix::fs::PermissionsExt;
use std::thread;

use super::*;

const SIZES: [usize; 4] = [1, 70 * KIB, MIB, 3 * MIB + 5];

type Damage = fn(&Path);

const DAMAGES: [(&str, Damage); 8] = [
    ("flip the first byte", |path| flip(path, 0)),
    ("flip the last byte", |path| flip(path, length_of(path) - 1)),
    ("halve", |path| resize(path, length_of(path) / 2)),
    ("empty", |path| resize(path, 0)),
    ("lengthen", |path| resize(path, length_of(path) + 4096)),
    ("zero", |path| fs::write(path, vec![0; length_of(path) as usize]).unwrap()),
    ("overwrite", |path| fs::write(path, seeded_bytes(9, length_of(path) as usize)).unwrap()),
    ("delete", |path| fs::remove_file(path).unwrap()),
];

fn resize(path: &Path, length: u64) {
    File::options().write(true).open(path).unwrap().set_len(length).unwrap();
}

fn each_damage_is_counted_and_repaired(suffix: &str) {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &SIZES);
    // Live, so that there are no listings, which a mount reads only once.
    let flags = ["--memory-size", "0"];
    mounted_epoch(&sandbox, &data, &flags);
    for (index, (name, damage)) in DAMAGES.iter().enumerate() {
        let strike = || cache_files(&sandbox.cache, suffix).iter().for_each(|path| damage(path));
        let while_mounted = index % 2 == 0;
        (!while_mounted).then(strike);
        let mount = sandbox.mount(&flags);
        assert!(!while_mounted || epoch(&mount, &data, 0) == 0);
        while_mounted.then(strike);
        assert!(epoch(&mount, &data, 1) > 0, "{name} went unseen");
        let counter = if *name == "delete" { "misses" } else { "errors" };
        assert!(mount.stats().tier("disk", counter) > 0, "{name} was not counted");
        assert_short(&mount.unmount());
        assert_eq!(mounted_epoch(&sandbox, &data, &flags), 0, "one epoch did not repair: {name}");
    }
}

#[test]
fn damaged_small_entries_are_counted_and_repaired() {
    each_damage_is_counted_and_repaired("");
}

#[test]
fn damaged_data_files_are_counted_and_repaired() {
    each_damage_is_counted_and_repaired(".data");
}

#[test]
fn damaged_checksum_files_are_counted_and_repaired() {
    each_damage_is_counted_and_repaired(".sums");
}

#[test]
fn damaged_block_costs_only_itself_even_in_a_full_cache() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[6 * MIB]);
    mounted_epoch(&sandbox, &data, &[]);
    flip(&cache_files(&sandbox.cache, ".data")[0], 4 * MIB as u64);
    let flags = ["--disk-size", "6500KiB"];
    assert_eq!(mounted_epoch(&sandbox, &data, &flags), MIB as u64);
    assert_eq!(mounted_epoch(&sandbox, &data, &flags), 0);
}

#[test]
fn sound_entries_under_each_others_names_are_not_served() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[5000, 5000, 2 * MIB, 2 * MIB]);
    mounted_epoch(&sandbox, &data, &[]);
    for suffix in ["", ".data", ".sums"] {
        let [one, other] = <[_; 2]>::try_from(cache_files(&sandbox.cache, suffix)).unwrap();
        let here = rustix::fs::CWD;
        rustix::fs::renameat_with(here, &one, here, &other, rustix::fs::RenameFlags::EXCHANGE).unwrap();
    }
    assert_eq!(mounted_epoch(&sandbox, &data, &[]), data.bytes());
}

#[test]
fn damaged_listings_are_built_again() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[10, 20]);
    let disk_errors = || {
        // Or a look ahead might meet the same damage as a reader, and count it again.
        let mount = sandbox.mount(&no_memory_and(&["--read-ahead=off"]));
        assert_eq!((names_in(&mount.path).len(), names_in(&mount.join("d00")).len()), (1, 2));
        data.read_epoch(&mount.path, 0);
        let errors = mount.stats().tier("disk", "errors");
        mount.unmount();
        errors
    };
    assert_eq!(disk_errors(), 0);
    cache_files(&sandbox.cache, "").iter().for_each(|path| flip(path, 0));
    assert_eq!([disk_errors(), disk_errors()], [4, 0]);
}

#[test]
fn limit_outlives_damage_to_the_index() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[100 * KIB; 40]);
    let (flags, index_file) = (["--memory-size", "0", "--disk-size", "2MiB"], sandbox.cache.join("mount-v1/index-v1"));
    capped_epoch(&sandbox, &data, &flags);
    for (index, (name, damage)) in DAMAGES.iter().enumerate() {
        (index % 2 == 0).then(|| damage(&index_file));
        let mount = sandbox.mount(&flags);
        (index % 2 == 1).then(|| damage(&index_file));
        assert!(epoch(&mount, &data, 1) < data.bytes() * 6 / 10, "{name} lost entries");
        mount.unmount();
        assert!(allocated_bytes(&sandbox.cache) <= 2 * MIB as u64 * 11 / 10, "{name} broke the limit");
    }
}

#[test]
fn cache_deleted_while_mounted_comes_back_and_is_shared_again() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &SIZES);
    // Room for one copy, so that bytes which are gone and still counted would keep the next one out.
    let flags = no_memory_and(&["--disk-size", "5MiB"]);
    let (first, second) = (sandbox.mount(&flags), mount_beside(&sandbox, &sandbox.source, "second", &flags));
    wait_until_cached(&first, &data);
    for script in [r#"rm -rf "$1""#, r#"rm -rf "$1"/*/?"#, r#"find "$1" -type f -delete"#] {
        wait_until("the last writes end", || shell(script).arg(&sandbox.cache).run().status.success());
        wait_until("the cache is refilled", || {
            epoch(&first, &data, 0) == 0 && allocated_bytes(&sandbox.cache) > data.bytes()
        });
    }
    // A use of its own would store the blocks again, so the second mount is only watched until it has moved over.
    let holds_the_new_index = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", second.worker_pid())).unwrap();
        descriptors
            .flatten()
            .any(|fd| fs::read_link(fd.path()).is_ok_and(|to| to == sandbox.cache.join("mount-v1/index-v1")))
    };
    wait_until("the second mount joins the new directory", holds_the_new_index);
    first.unmount();
    assert_eq!(epoch(&second, &data, 0), 0);
    assert_short(&second.unmount());
}

#[test]
fn idle_mount_does_not_fight_a_slow_deletion() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&[]);
    let root = sandbox.cache.join("mount-v1");
    fs::remove_dir(root.join("0")).unwrap();
    fs::remove_file(root.join("index-v1")).unwrap();
    // Time is the thing tested: the mount looks at its cache four times a second.
    thread::sleep(std::time::Duration::from_secs(1));
    assert!(!root.join("0").exists() && !root.join("index-v1").exists());
    assert_eq!(lines_with(&mount.unmount(), "warning"), 0);
}

#[test]
fn crashes_during_fills_keep_finished_blocks_and_leave_nothing_behind() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[[300 * KIB; 40].as_slice(), &[6 * MIB; 3]].concat());
    let flags = ["--memory-size", "0"];
    for round in 1..=sized(4, 40) as u64 {
        cache_command(&sandbox.cache, "clear").expect_code(0);
        let mount = sandbox.mount(&flags);
        let reader = shell(r#"find "$1" -type f | shuf | xargs -P 4 -n 4 cksum"#).arg(&mount.path).start();
        let enough = data.bytes() * (1 + round * 7 % 8) / 12;
        let written = wait_for("a part is stored", || {
            Some(mount.stats().tier("disk", "bytes_written")).filter(|written| *written >= enough)
        });
        mount.crash();
        reader.finish();
        let leftover = sandbox.cache.join(format!("mount-v1/0/{:032x}.1-{round}.tmp", 0));
        fs::write(&leftover, [1; 8192]).unwrap();
        // An empty one is given a minute to be locked.
        shell(r#"find "$1" -name '*.tmp' -empty -exec touch -d '2 minutes ago' {} +"#).arg(&sandbox.cache).succeed();

        let mount = sandbox.mount(&flags);
        wait_until("the leftover is reclaimed", || !leftover.exists());
        // The start of each large file may have been written twice: in pieces, and then as a block.
        assert!(epoch(&mount, &data, round) + written <= data.bytes() + 3 * MIB as u64);
        assert_eq!(mount.stats().tier("disk", "errors"), 0);
        mount.unmount();
        cache_command(&sandbox.cache, "verify").expect_code(0);
        assert!(files_under(&sandbox.cache).iter().all(|path| path.extension().is_none_or(|end| end != "tmp")));
    }
}

#[test]
fn copy_of_the_cache_serves_elsewhere() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &SIZES);
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &NO_MEMORY);
    data.read_epoch(&mount.path, 0);
    mount.unmount();
    let copy = sandbox.tmpfs("other disk", "size=20m").join("copy");
    shell(r#"cp -r "$1" "$2"; rm -r "$1""#).args([&sandbox.cache, &copy]).succeed();
    slow.reset_counts();
    data.read_epoch(&sandbox.mount_with(slow.path(), &sandbox.mountpoint, &copy, &NO_MEMORY).path, 1);
    assert_eq!(slow.bytes_read(), 0);
}

#[test]
fn cache_is_its_owners_alone_whatever_the_umask() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &SIZES);
    rustix::process::umask(rustix::fs::Mode::empty());
    fs::remove_dir(&sandbox.cache).unwrap();
    mounted_epoch(&sandbox, &data, &NO_MEMORY);
    let modes = shell(r#"find "$1" -printf '%y %m\n' | sort -u"#).arg(&sandbox.cache).succeed();
    assert_eq!(modes, "d 700\nf 600\n");

    let root = sandbox.cache.join("mount-v1");
    fs::set_permissions(&root, fs::Permissions::from_mode(0o777)).unwrap();
    sandbox.mount(&[]).unmount();
    assert_eq!(fs::metadata(&root).unwrap().permissions().mode() & 0o777, 0o700);
    std::os::unix::fs::chown(&root, Some(User::NOBODY.uid), None).unwrap();
    let mut mount = sandbox.warmfs();
    mount.args(["mount", "source", "mount", "--cache-dir", "cache"]).run().expect_error(1, "another user");
}
