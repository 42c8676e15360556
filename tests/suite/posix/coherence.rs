//! Changes made to the source behind the mount's back.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{LONG_TTL, SHORT_TTL, outlast_short_ttl};
use crate::support::*;

fn rewrite_keeping_mtime(path: &Path, content: &[u8]) {
    let file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(content, 0).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn rewrites_of_equal_size_are_seen_after_ttl_and_cached_again() {
    let sandbox = Sandbox::new();
    let names = ["plain", "restored", "renamed"];
    let (old, new) = (seeded_bytes(1, MIB + 9), seeded_bytes(2, MIB + 9));
    let [plain, restored, renamed] = names.map(|name| sandbox.write(name, &old));
    let nginx = Nginx::start(&sandbox);
    let flags = [SHORT_TTL[0], SHORT_TTL[1], "--remote", &nginx.url()];
    let mounts = ["one", "two"].map(|name| {
        sandbox.mount_with(&sandbox.source, &sandbox.directory(name), &sandbox.path(format!("{name}-cache")), &flags)
    });
    let assert_all_hold = |content: &[u8]| {
        for (mount, name) in mounts.iter().flat_map(|mount| names.map(|name| (mount, name))) {
            assert!(mount.read(name) == content, "{name} in {:?}", mount.path);
        }
    };
    settle(&sandbox.source);
    assert_all_hold(&old);

    fs::write(plain, &new).unwrap();
    rewrite_keeping_mtime(&restored, &new);
    let replacement = sandbox.write("replacement", &new);
    program("touch").arg("-r").args([&renamed, &replacement]).succeed();
    fs::rename(replacement, renamed).unwrap();
    outlast_short_ttl();
    assert_all_hold(&new);

    settle(&sandbox.source);
    let source_bytes = || mounts.each_ref().map(|mount| mount.stats().tier("source", "bytes_read"));
    let read_past_the_kernel = || {
        mounts.iter().for_each(|mount| names.iter().for_each(|name| drop_pages(&mount.join(name))));
        assert_all_hold(&new);
        source_bytes()
    };
    assert_eq!(read_past_the_kernel(), read_past_the_kernel());
}

#[test]
fn rewrite_while_unmounted_is_seen() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("file", "old");
    for content in [b"old", b"new"] {
        rewrite_keeping_mtime(&path, content);
        settle(&sandbox.source);
        let mount = sandbox.mount(&LONG_TTL);
        assert_eq!(mount.read("file"), content);
        mount.unmount();
    }
}

#[test]
fn rewrites_in_quick_succession_are_each_seen() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("file", "000");
    let mount = sandbox.mount(&["--ttl", "0"]);
    for round in 0..200 {
        let content = format!("{round:03}");
        rewrite_keeping_mtime(&path, content.as_bytes());
        assert_eq!(mount.read("file"), content.as_bytes());
    }
}

#[test]
fn swapped_directories_give_their_new_bytes() {
    let sandbox = Sandbox::new();
    let paths = [sandbox.write("a/file", "aaa"), sandbox.write("b/file", "bbb")];
    program("touch").args(["-d", "2020-01-01"]).args(paths).succeed();
    settle(&sandbox.source);
    let mount = sandbox.mount(&SHORT_TTL);
    assert_eq!([mount.read("a/file"), mount.read("b/file")], [b"aaa", b"bbb"]);
    renameat_with(CWD, sandbox.source.join("a"), CWD, sandbox.source.join("b"), RenameFlags::EXCHANGE).unwrap();
    outlast_short_ttl();
    assert_eq!([mount.read("a/file"), mount.read("b/file")], [b"bbb", b"aaa"]);
    mount.unmount();
    assert_eq!(sandbox.mount(&[]).read("a/file"), b"bbb");
}

#[test]
fn each_open_gives_one_whole_version_even_within_the_ttl() {
    let sandbox = Sandbox::new();
    let old = seeded_bytes(0, 3 * MIB);
    let cases = [
        ("grown", 4096, 8192),
        ("shrunk", 8192, 10),
        ("large", 3 * MIB, 3 * MIB),
        ("emptied", 10, 0),
        ("filled", 0, 10),
    ];
    let histories = ["read", "stat", "head"];
    for ((name, size, _), history) in cases.iter().flat_map(|case| histories.map(|history| (case, history))) {
        sandbox.write(format!("{history}/{name}"), &old[..*size]);
    }
    settle(&sandbox.source);
    let mount = sandbox.mount(&LONG_TTL);
    shell("cat read/*; stat stat/*; head -c 1 head/*").current_dir(&mount.path).succeed();
    for ((name, size, new_size), history) in cases.iter().flat_map(|case| histories.map(|history| (case, history))) {
        let (name, new) = (format!("{history}/{name}"), seeded_bytes(1, *new_size));
        sandbox.write(&name, &new);
        let bytes = mount.read(&name);
        assert!(bytes == new || bytes == old[..*size], "{name} is a mix of {} bytes", bytes.len());
    }
}

#[test]
fn open_that_outlasts_the_ttl_still_gives_one_version() {
    let sandbox = Sandbox::new();
    let (old, new) = (seeded_bytes(1, 3 * MIB), seeded_bytes(2, 3 * MIB));
    let path = sandbox.write("file", &old);
    settle(&sandbox.source);
    let mount = sandbox.mount(&[]);
    assert!(mount.read("file") == old);
    fs::write(path, &new).unwrap();
    let (mut file, mut bytes) = (File::open(mount.join("file")).unwrap(), vec![0; MIB]);
    file.read_exact(&mut bytes).unwrap();
    thread::sleep(std::time::Duration::from_millis(1100));
    file.read_to_end(&mut bytes).unwrap();
    assert!(bytes == new);
}

#[test]
fn growing_and_shrinking_are_seen_after_ttl() {
    let sandbox = Sandbox::new();
    sandbox.write("file", seeded_bytes(4096, 4096));
    settle(&sandbox.source);
    let mount = sandbox.mount(&SHORT_TTL);
    assert_eq!(mount.read("file").len(), 4096);
    for size in [8192, 10] {
        sandbox.write("file", seeded_bytes(size as u64, size));
        outlast_short_ttl();
        assert!(mount.read("file") == seeded_bytes(size as u64, size));
    }
}

#[test]
fn open_reader_never_goes_back_to_older_bytes() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("file", vec![b'a'; 48 * MIB]);
    settle(&sandbox.source);
    let mount = sandbox.mount(&LONG_TTL);
    let file = File::open(mount.join("file")).unwrap();
    let byte_at = |offset: usize| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset as u64).unwrap();
        byte[0]
    };
    assert_eq!(byte_at(0), b'a');
    rewrite_keeping_mtime(&path, &vec![b'b'; 48 * MIB]);
    // No tier has this block, so it can only be the new one.
    assert_eq!(byte_at(47 * MIB), b'b');
    assert_eq!([byte_at(0), byte_at(MIB / 2)], [b'b'; 2]);
}

#[test]
fn open_reader_sees_a_change_after_ttl() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("file", "old");
    settle(&sandbox.source);
    let mount = sandbox.mount(&SHORT_TTL);
    let (file, mut bytes) = (File::open(mount.join("file")).unwrap(), [0; 3]);
    file.read_exact_at(&mut bytes, 0).unwrap();
    for content in [b"new", b"end"] {
        rewrite_keeping_mtime(&path, content);
        outlast_short_ttl();
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(&bytes, content);
    }
}

#[test]
fn file_replaced_under_a_reader_is_never_mixed_with_its_successor() {
    let sandbox = Sandbox::new();
    let old = seeded_bytes(1, 40 * MIB);
    let path = sandbox.write("file", &old);
    settle(&sandbox.source);
    let mount = sandbox.mount(&SHORT_TTL);
    let (mut file, mut bytes) = (File::open(mount.join("file")).unwrap(), vec![0; 10]);
    file.read_exact(&mut bytes).unwrap();
    fs::rename(sandbox.write("new", "successor"), path).unwrap();
    outlast_short_ttl();
    assert_eq!(mount.read("file"), b"successor");
    file.read_to_end(&mut bytes).unwrap();
    assert!(bytes == old);
}

#[test]
fn file_replaced_again_and_again_always_reads_whole() {
    let sandbox = Sandbox::new();
    let version = |round: u8| vec![round; 1000 + usize::from(round) * 300];
    let path = sandbox.write("file", version(0));
    let (mount, is_done) = (sandbox.mount(&["--ttl", "5ms"]), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    let bytes = mount.read("file");
                    assert!(bytes == version(bytes[0]));
                }
            });
        }
        for round in 1..=200 {
            fs::rename(sandbox.write("next", version(round)), &path).unwrap();
            thread::sleep(std::time::Duration::from_millis(10));
        }
        is_done.store(true, SeqCst);
    });
}

#[test]
fn remembered_absence_yields_to_the_source() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&LONG_TTL);
    let names = ["directory", "exclusive", "opened", "symlink"];
    assert!(names_in(&mount.path).is_empty());
    for name in names {
        assert_eq!(errno(fs::metadata(mount.join(name))), libc::ENOENT);
        sandbox.write(name, "theirs");
    }
    assert_eq!(errno(fs::create_dir(mount.join("directory"))), libc::EEXIST);
    assert_eq!(errno(File::create_new(mount.join("exclusive"))), libc::EEXIST);
    assert_eq!(errno(File::options().append(true).create(true).open(mount.join("opened"))), 0);
    assert_eq!(errno(symlink("target", mount.join("symlink"))), libc::EEXIST);
    assert_eq!(names.map(|name| mount.read(name)), [b"theirs"; 4]);
    assert_eq!(names_in(&mount.path), names);
}

#[test]
fn names_attributes_and_listings_are_seen_after_ttl() {
    let sandbox = Sandbox::new();
    shell("mkdir moved was-directory; touch removed chmod was-file moved/inner; ln -s old link")
        .current_dir(&sandbox.source)
        .succeed();
    let mount = sandbox.mount(&SHORT_TTL);
    let describe = |root: &Path| {
        shell(r"ls added || true; find . -printf '%p %y %m %n %l\n' | sort; getfattr -d chmod")
            .current_dir(root)
            .succeed()
    };
    let before = describe(&mount.path);
    let change = "rm removed was-file; rmdir was-directory; mkdir was-file; touch added was-directory; chmod 600 chmod
        ln -sfn new link; mv moved was-file/; ln chmod twin; setfattr -n user.key -v value chmod";
    shell(change).current_dir(&sandbox.source).succeed();
    outlast_short_ttl();
    assert_ne!(describe(&sandbox.source), before);
    assert_eq!(describe(&mount.path), describe(&sandbox.source));
    assert_eq!(fs::metadata(mount.join("twin")).unwrap().ino(), fs::metadata(mount.join("chmod")).unwrap().ino());
}

#[test]
fn write_within_the_ttl_goes_to_the_file_that_has_the_name_now() {
    let sandbox = Sandbox::new();
    sandbox.write("log", "first ");
    sandbox.write("removed", "old");
    let mount = sandbox.mount(&LONG_TTL);
    shell("cat log removed").current_dir(&mount.path).succeed();
    shell("mv log log.1; printf 'second ' >log; rm removed").current_dir(&sandbox.source).succeed();
    shell("printf line >>log; printf new >removed").current_dir(&mount.path).succeed();
    assert_eq!(shell("cat log.1 log removed").current_dir(&sandbox.source).succeed(), "first second linenew");
}

#[test]
fn directory_made_anew_is_listed_even_within_the_ttl() {
    let sandbox = Sandbox::new();
    sandbox.write("directory/old", "");
    let mount = sandbox.mount(&LONG_TTL);
    assert!(mount.join("directory/old").exists());
    shell("mv directory gone; mkdir directory; touch directory/new; rm -r gone").current_dir(&sandbox.source).succeed();
    assert_eq!(names_in(&mount.join("directory")), ["new"]);

    // Its listing is within the TTL, but the attributes of a written file are not known.
    fs::write(mount.join("directory/new"), "written").unwrap();
    shell("mv directory gone; mkdir directory; touch directory/newer").current_dir(&sandbox.source).succeed();
    assert_eq!(names_in(&mount.join("directory")).len(), 1);
    assert_eq!(names_in(&mount.join("directory")), ["newer"]);
}

#[test]
fn change_misses_a_rotated_file_that_was_looked_up_just_after_an_estale() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&LONG_TTL);
    let changes: [fn(&Path); 2] = [|path| fs::write(path, "").unwrap(), |path| nix::unistd::truncate(path, 0).unwrap()];
    for (index, change) in changes.into_iter().enumerate() {
        let [replaced, log, rotated] = ["replaced", "log", "rotated"].map(|name| format!("{name}{index}"));
        sandbox.write(&replaced, "old");
        sandbox.write(&log, "kept");
        assert!(mount.join(&replaced).exists());
        fs::rename(sandbox.write("next", "new"), sandbox.source.join(&replaced)).unwrap();
        fs::set_permissions(mount.join(&replaced), Permissions::from_mode(0o600)).unwrap();
        assert!(mount.join(&log).exists());
        fs::rename(sandbox.source.join(&log), sandbox.source.join(&rotated)).unwrap();
        sandbox.write(&log, "fresh");
        change(&mount.join(&log));
        assert_eq!([rotated, log].map(|name| fs::read_to_string(sandbox.source.join(name)).unwrap()), ["kept", ""]);
    }
}

#[test]
fn listing_loses_and_doubles_nothing_while_entries_come_and_go() {
    let sandbox = Sandbox::new();
    let source = sandbox.tmpfs("many", "size=64m,nr_inodes=0");
    let count = sized(20_000, 500_000);
    let names: HashSet<_> = (0..count).map(|index| format!("entry-{index}")).collect();
    names.iter().for_each(|name| drop(File::create(source.join(name)).unwrap()));
    let mount = sandbox.mount_source(&source, &SHORT_TTL);
    let mut seen = HashSet::new();
    for (index, entry) in fs::read_dir(&mount.path).unwrap().enumerate() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if index % 20 == 0 {
            fs::remove_file(if index % 40 == 0 { mount.join(&name) } else { source.join(&name) }).unwrap();
        }
        if index % (count / 4) == 0 {
            fs::write(mount.join(format!("added-{index}")), "").unwrap();
            assert!(names_in(&mount.path).len() > count / 10 * 9, "another listing meanwhile");
        }
        assert!(seen.insert(name), "an entry came twice");
    }
    assert!(seen.is_superset(&names));
    assert!(mount.stats().count("source:list") <= 10, "the directory is read once per listing");
}

#[test]
fn rewound_listing_shows_the_directory_as_it_is_now() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&LONG_TTL);
    let mut directory = rustix::fs::Dir::new(File::open(&mount.path).unwrap()).unwrap();
    assert_eq!(directory.by_ref().count(), 2);
    fs::write(mount.join("new"), "").unwrap();
    directory.rewind();
    assert_eq!(directory.count(), 3);
}

#[test]
fn grown_file_reads_whole_while_another_program_holds_it_open() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "short");
    let mount = sandbox.mount(&SHORT_TTL);
    let (held, mut bytes) = (File::open(mount.join("file")).unwrap(), [0; 99]);
    for content in ["a little longer", "and now much longer than that"] {
        sandbox.write("file", content);
        outlast_short_ttl();
        let length = held.read_at(&mut bytes, 0).unwrap();
        assert_eq!([&bytes[..length], &mount.read("file")], [content.as_bytes(); 2]);
    }
}

#[test]
fn file_cut_short_under_a_reader_is_not_padded() {
    let sandbox = Sandbox::new();
    let names = ["settled", "young"];
    sandbox.write(names[0], [b'a'; 8000]);
    settle(&sandbox.source);
    sandbox.write(names[1], [b'a'; 8000]);
    let mount = sandbox.mount(&LONG_TTL);
    for name in names {
        let (file, mut bytes) = (File::open(mount.join(name)).unwrap(), [1; 9000]);
        sandbox.write(name, "short");
        let length = file.read_at(&mut bytes, 0).unwrap();
        assert!(&bytes[..length] == b"short", "{name} gave {length} bytes");
    }
}

#[test]
fn file_opened_from_the_cache_outlives_its_replacement() {
    let sandbox = Sandbox::new();
    let path = sandbox.write("file", "old");
    settle(&sandbox.source);
    let mount = sandbox.mount(&[]);
    let source_opens = || mount.stats().count("source:open");
    let mut file = wait_for("an open skips the source", || {
        let (_, before) = (mount.read("file"), source_opens());
        Some(File::open(mount.join("file")).unwrap()).filter(|_| source_opens() == before)
    });
    fs::rename(sandbox.write("new", "successor"), path).unwrap();
    wait_until("the name shows the new file", || mount.read("file") == b"successor");
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    assert_eq!(std::io::read_to_string(&mut file).unwrap(), "old");
}

#[test]
fn writes_miss_rotated_files_that_others_still_hold_open() {
    let sandbox = Sandbox::new();
    let names = ["one", "two", "three"];
    let paths = names.map(|name| sandbox.write(name, "old"));
    let mount = sandbox.mount(&LONG_TTL);
    let _followers = names.map(|name| File::open(mount.join(name)).unwrap());
    paths.iter().for_each(|path| fs::rename(path, path.with_extension("1")).unwrap());
    for (name, path) in names.iter().zip(paths) {
        fs::write(mount.join(name), "new").unwrap();
        assert_eq!([path.with_extension("1"), path].map(|path| fs::read(path).unwrap()), [b"old", b"new"]);
    }
}
