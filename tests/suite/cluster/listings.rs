//! Listings of immutable mounts as entries of the disk and HTTP tiers.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::time::Duration;
use std::{fs, thread};

use super::{describe, node};
use crate::support::*;

#[test]
fn new_machine_and_remount_that_trust_listings_ask_the_source_about_no_file() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 4000, 1..=600);
    let (slow, nginx) = (sandbox.slow_source(SlowOptions::default()), Nginx::start(&sandbox));
    let url = nginx.url();
    settle(&sandbox.source);
    let expected = describe(&sandbox.source);
    let first = node(&sandbox, slow.path(), "first", &["--remote", &url]);
    assert!(describe(&first.path) == expected);
    dataset.read_epoch(&first.path, 1);
    first.unmount();

    for (name, flags) in [("second", &["--trust-listings", "--remote", &url][..]), ("second", &["--trust-listings"])] {
        let mount = node(&sandbox, slow.path(), name, flags);
        slow.reset_counts();
        assert!(describe(&mount.path) == expected);
        dataset.read_epoch(&mount.path, 2);
        assert_eq!([Call::Open, Call::Read, Call::List].map(|call| slow.count(call)), [0; 3], "{name} {flags:?}");
        assert!(slow.count(Call::Stat) <= 3 * 41, "{name} {flags:?}: {} stats", slow.count(Call::Stat));
        mount.unmount();
    }
}

#[test]
fn job_that_opens_files_by_name_shares_and_uses_listings_too() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 300, 1..=600);
    let (slow, nginx) = (sandbox.slow_source(SlowOptions::default()), Nginx::start(&sandbox));
    settle(&sandbox.source);
    let first = node(&sandbox, slow.path(), "first", &["--remote", &nginx.url()]);
    dataset.read_epoch(&first.path, 1);
    first.unmount();

    let second = node(&sandbox, slow.path(), "second", &["--trust-listings", "--remote", &nginx.url()]);
    slow.reset_counts();
    dataset.read_epoch(&second.path, 2);
    assert_eq!(errno(fs::metadata(second.join("d00/missing"))), libc::ENOENT);
    assert!(slow.count(Call::Stat) <= 3 * 4, "{} stats", slow.count(Call::Stat));
}

#[test]
fn walk_has_its_next_directories_listed_ahead() {
    let sandbox = Sandbox::new();
    (0..30).for_each(|number| drop(sandbox.write(format!("d{number:02}/file"), b"x")));
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = node(&sandbox, slow.path(), "first", &[]);
    let list = |name: &str| fs::read_dir(mount.join(name)).unwrap().count();
    assert_eq!(list(""), 30);
    slow.reset_counts();
    list("d00");
    assert_eq!(slow.count(Call::List), 1);
    ["d01", "d02", "d03", "d04"].into_iter().for_each(|name| assert_eq!(list(name), 1));
    wait_until("the next 16 are listed", || slow.count(Call::List) == 21);
    mount.unmount();
    assert_eq!(slow.count(Call::List), 21);
}

#[test]
fn listing_keeps_odd_names_link_targets_and_hard_links() {
    let sandbox = Sandbox::new();
    for name in [&b"new\nline"[..], b"\xff\xfe", b"%41", b"A", "é".as_bytes(), "e\u{301}".as_bytes(), &[b'x'; 255]] {
        sandbox.write(OsStr::from_bytes(name), name);
    }
    symlink(OsStr::from_bytes(b"../nowhere/\xff"), sandbox.source.join("dangling")).unwrap();
    fs::hard_link(sandbox.source.join("A"), sandbox.source.join("twin")).unwrap();
    fs::create_dir(sandbox.source.join("empty")).unwrap();
    let (slow, nginx) = (sandbox.slow_source(SlowOptions::default()), Nginx::start(&sandbox));
    settle(&sandbox.source);
    for name in ["first", "second"] {
        let mount = node(&sandbox, slow.path(), name, &["--remote", &nginx.url()]);
        slow.reset_counts();
        assert_eq!(describe(&mount.path), describe(&sandbox.source));
        mount.unmount();
    }
    assert_eq!([Call::List, Call::Readlink].map(|call| slow.count(call)), [0, 0]);
}

#[test]
fn listing_is_built_in_parallel_and_once_however_many_ask() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 100, 1..=1);
    let slow = sandbox.slow_source(SlowOptions { delay: Duration::from_millis(30), attr_timeout: PATIENCE });
    settle(&sandbox.source);
    let mount = node(&sandbox, slow.path(), "first", &[]);
    thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| assert_eq!(describe(&mount.path).len(), 101)))));
    assert!(slow.peak_concurrency() >= 8, "{}", slow.peak_concurrency());
    assert_eq!(slow.count_under(Call::List, "d00"), 1);
}

#[test]
fn single_lookup_does_not_wait_for_the_listing() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 200, 1..=600);
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    slow.inject(Call::List, "d00", Fault::Hang);
    slow.inject(Call::Stat, "d01/f00150", Fault::Hang);
    let mount = node(&sandbox, slow.path(), "first", &[]);
    let listers = ["d00", "d01"].map(|directory| program("ls").arg("-l").arg(mount.join(directory)).start());
    wait_until("both listings are stuck", || slow.hung_calls() >= 2);
    for (name, content) in [&dataset.files[7], &dataset.files[107]] {
        assert_eq!(
            program("stat").args(["-c", "%s"]).arg(mount.join(name)).succeed().trim(),
            content.len().to_string()
        );
    }
    slow.heal();
    for lister in listers {
        assert_eq!(lister.finish().expect_code(0).stdout.lines().count(), 101);
    }
}

#[test]
fn listing_of_several_blocks_is_shared_and_survives_the_loss_of_any_one() {
    let sandbox = Sandbox::new();
    (0..5000).for_each(|index| drop(sandbox.write(format!("{index:0250}"), "")));
    let nginx = Nginx::start(&sandbox);
    settle(&sandbox.source);
    let source_lists = |name: &str| {
        let mount = node(&sandbox, &sandbox.source, name, &["--remote", &nginx.url()]);
        assert!(names_in(&mount.path) == names_in(&sandbox.source));
        fs::metadata(mount.join(format!("{:0250}", 4999))).unwrap();
        let lists = mount.stats().count("source:list");
        mount.unmount();
        lists
    };
    assert_ne!(source_lists("first"), 0);
    assert_eq!(source_lists("second"), 0);
    let blocks = files_under(&nginx.root);
    assert!(blocks.len() >= 2);
    for (index, block) in blocks.iter().enumerate() {
        fs::remove_file(block).unwrap();
        source_lists(&format!("after-loss-{index}"));
    }
    assert_eq!(source_lists("last"), 0);
}

#[test]
fn damaged_or_misplaced_listing_is_rebuilt_and_stored_again() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 250, 1..=50);
    let nginx = Nginx::start(&sandbox);
    settle(&sandbox.source);
    let source_lists = |name: &str| {
        let mount = node(&sandbox, &sandbox.source, name, &["--remote", &nginx.url()]);
        assert_eq!(describe(&mount.path), describe(&sandbox.source));
        let lists = mount.stats().count("source:list");
        mount.unmount();
        lists
    };
    let cold = source_lists("first");
    let damages: [fn(&mut [Vec<u8>]); 4] = [
        |bodies| bodies.iter_mut().for_each(|body| *body.last_mut().unwrap() ^= 1),
        |bodies| bodies.iter_mut().for_each(|body| body.truncate(body.len() / 2)),
        |bodies| bodies.fill(b"<html>Sign in</html>".to_vec()),
        |bodies| bodies.rotate_left(1),
    ];
    for (index, damage) in damages.iter().enumerate() {
        let files = files_under(&nginx.root);
        let mut bodies: Vec<_> = files.iter().map(|file| fs::read(file).unwrap()).collect();
        damage(&mut bodies);
        files.iter().zip(bodies).for_each(|(file, body)| fs::write(file, body).unwrap());
        assert_eq!(source_lists(&format!("damaged-{index}")), cold, "damage {index}");
        assert_eq!(source_lists(&format!("repaired-{index}")), 0, "damage {index}");
    }
}

#[test]
fn added_removed_and_renamed_files_show_on_the_next_mount() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 400, 1..=50);
    let nginx = Nginx::start(&sandbox);
    settle(&sandbox.source);
    let expect_current = |name| {
        let mount = node(&sandbox, &sandbox.source, name, &["--remote", &nginx.url()]);
        assert_eq!(describe(&mount.path), describe(&sandbox.source));
        program("diff").arg("-r").args([&sandbox.source, &mount.path]).succeed();
        mount.unmount();
    };
    expect_current("first");
    // None of these changes the root, whose stored listing describes the four directories.
    sandbox.write("d00/added", "new");
    fs::remove_file(sandbox.source.join("d01/f00100")).unwrap();
    fs::rename(sandbox.source.join("d02/f00200"), sandbox.source.join("d02/renamed")).unwrap();
    fs::rename(sandbox.write("d03/temporary", "replaced by rename"), sandbox.source.join("d03/f00300")).unwrap();
    ["first", "second"].into_iter().for_each(expect_current);
}

#[test]
fn listing_with_a_file_still_being_written_is_not_stored() {
    let sandbox = Sandbox::new();
    sandbox.write("growing", "");
    let nginx = Nginx::start(&sandbox);
    settle(&sandbox.source);
    for content in ["half", "half and the rest"] {
        let mount = node(&sandbox, &sandbox.source, "first", &["--remote", &nginx.url()]);
        sandbox.write("growing", content);
        assert_eq!(describe(&mount.path), describe(&sandbox.source));
        mount.unmount();
    }
}

#[test]
fn edit_in_place_shows_once_a_trusted_listing_is_too_old() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "before");
    let nginx = Nginx::start(&sandbox);
    settle(&sandbox.source);
    let read = |name, flags: &[&str]| {
        let mount =
            node(&sandbox, &sandbox.source, name, &[&["--trust-listings", "--remote", &nginx.url()], flags].concat());
        assert_eq!(names_in(&mount.path), ["file"]);
        let content = mount.read("file");
        mount.unmount();
        content
    };
    assert_eq!(read("first", &[]), b"before");
    sandbox.write("file", "and afterwards");
    settle(&sandbox.source);
    assert_eq!(read("second", &[]), b"before");
    assert_eq!(read("second", &["--listing-max-age", "2s"]), b"and afterwards");
    assert_eq!(read("first", &[]), b"and afterwards");
}

#[test]
fn uncached_file_that_differs_from_its_listing_is_read_whole() {
    let sandbox = Sandbox::new();
    let edits = [("grows", "longer than it was before"), ("shrinks", "s"), ("was-empty-handed", "same size!")];
    edits.iter().for_each(|(name, _)| drop(sandbox.write(format!("{name}/file"), "0123456789")));
    settle(&sandbox.source);
    let first = node(&sandbox, &sandbox.source, "first", &[]);
    describe(&first.path);
    first.unmount();
    edits.iter().for_each(|(name, content)| drop(sandbox.write(format!("{name}/file"), content)));

    let again = node(&sandbox, &sandbox.source, "first", &["--trust-listings"]);
    for (name, content) in edits {
        // A descriptor opened under the old listing may answer ESTALE, but never a mixture.
        let read = || fs::read(again.join(name).join("file"));
        let bytes = wait_for("the file is readable", || {
            read().inspect_err(|error| assert_eq!(error.raw_os_error(), Some(libc::ESTALE))).ok()
        });
        assert_eq!(bytes, content.as_bytes());
    }
}

#[test]
fn source_error_while_listing_is_never_stored_as_an_absence() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 200, 1..=50);
    let (slow, nginx) = (sandbox.slow_source(SlowOptions::default()), Nginx::start(&sandbox));
    settle(&sandbox.source);
    slow.inject(Call::List, "d00", Fault::Errno(libc::EIO));
    slow.inject(Call::Stat, "d01/f00150", Fault::Errno(libc::EIO));
    let first = node(&sandbox, slow.path(), "first", &["--remote", &nginx.url()]);
    for directory in ["d00", "d01"] {
        let listed = program("ls").arg("-l").arg(first.join(directory)).run();
        assert!(listed.stderr.contains("Input/output error"), "{listed:?}");
    }
    assert_eq!(errno(fs::metadata(first.join("d01/f00150"))), libc::EIO);
    fs::metadata(first.join("d01/f00151")).unwrap();
    slow.heal();
    assert_eq!(describe(&first.path), describe(&sandbox.source));
    first.unmount();
    let second = node(&sandbox, slow.path(), "second", &["--remote", &nginx.url()]);
    assert_eq!(describe(&second.path), describe(&sandbox.source));
}

#[test]
fn acls_hold_on_a_machine_that_got_everything_from_the_server() {
    let sandbox = Sandbox::new();
    ["open", "denied", "granted", "closed/file"].iter().for_each(|name| drop(sandbox.write(name, name)));
    let acls = "cd $1; setfacl -m u:65534:- denied closed; chmod 600 granted; setfacl -m u:65534:r granted";
    shell(acls).arg(&sandbox.source).succeed();
    let nginx = Nginx::start(&sandbox);
    settle(&sandbox.source);
    // The first machine lets nobody else in, and so has no use for ACLs itself.
    for (name, flags) in [("first", &[][..]), ("second", &["--allow-other"]), ("third", &["--allow-other"])] {
        let mount =
            node(&sandbox, &sandbox.source, name, &[&["--remote", &nginx.url(), "--remote-private"], flags].concat());
        program("diff").arg("-r").args([&sandbox.source, &mount.path]).succeed();
        if name != "first" {
            let may_read = |file| User::NOBODY.program("cat").arg(mount.join(file)).run().status.success();
            assert_eq!(["open", "denied", "granted", "closed/file"].map(may_read), [true, false, true, false]);
            assert_eq!(mount.stats().tier("source", "bytes_read"), 0);
        }
        mount.unmount();
    }
}

#[test]
fn names_in_a_private_directory_stay_off_a_server_without_a_token() {
    let sandbox = Sandbox::new();
    ["public/shown-name", "private/hidden-name", "private/below/hidden-name"]
        .iter()
        .for_each(|name| drop(sandbox.write(name, "")));
    program("chmod").arg("700").arg(sandbox.source.join("private")).succeed();
    let nginx = Nginx::start(&sandbox);
    settle(&sandbox.source);
    let mount = node(&sandbox, &sandbox.source, "first", &["--remote-plain", "--remote", &nginx.url()]);
    describe(&mount.path);
    mount.unmount();
    let stored: Vec<u8> = files_under(&nginx.root).iter().flat_map(|file| fs::read(file).unwrap()).collect();
    let stored = String::from_utf8_lossy(&stored);
    assert!(stored.contains("shown-name") && !stored.contains("hidden-name"));
}
