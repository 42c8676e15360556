//! `warmfs refresh`.

use std::fs;
use std::path::Path;

use super::{describe, node};
use crate::support::*;

fn refresh(path: &Path) -> Finished {
    warmfs().arg("refresh").arg(path).run()
}

#[track_caller]
fn expect_current(sandbox: &Sandbox, mount: &Mount) {
    assert_eq!(describe(&mount.path), describe(&sandbox.source));
    program("diff").args(["-r", "--no-dereference"]).args([&sandbox.source, &mount.path]).succeed();
}

#[test]
fn run_on_top_of_a_mount_is_refreshed_with_it() {
    let sandbox = Sandbox::new();
    sandbox.write("train/label", "cat\n");
    settle(&sandbox.source);
    let mount = sandbox.mount(&["--immutable"]);
    let script = "cat mount/train/label; until [ -e go ]; do sleep 0.02; done; cat mount/train/label";
    let job = sandbox.warmfs().args(["run", "--quiet", "--immutable", "mount/train", "--", "sh", "-c", script]).start();
    wait_until("the job has read it", || job.stdout() == "cat\n");
    sandbox.write("train/label", "dog\n");
    refresh(&mount.path).expect_code(0);
    fs::write(sandbox.path("go"), "").unwrap();
    assert_eq!(job.finish().expect_code(0).stdout, "cat\ndog\n");
}

const BEFORE: &str = "cd $1; mkdir -p a/b/c gone
    for name in top a/same-size a/b/grows a/b/c/shrinks a/removed a/renamed a/mode a/kind gone/file; do
        echo \"the first $name\" > $name
    done; ln -s top a/link; touch a/b/empty";
const CHANGE: &str = "cd $1; touch -r a/same-size ../time; echo 'the other a/same-size' > a/same-size
    touch -r ../time a/same-size; echo more >> a/b/grows; echo more >> a/b/empty; echo x > a/b/c/shrinks; echo y > top
    rm -r a/removed gone a/kind; mkdir a/kind; mv a/renamed a/moved; chmod 604 a/mode; echo new > a/added
    ln -sfn mode a/link";

#[test]
fn every_kind_of_change_shows_as_soon_as_refresh_returns() {
    for flags in [&["--immutable"][..], &["--immutable", "--trace", "trace.json"], &["--ttl", "1h"]] {
        let sandbox = Sandbox::new();
        shell(BEFORE).arg(&sandbox.source).succeed();
        settle(&sandbox.source);
        let mount = sandbox.mount(flags);
        expect_current(&sandbox, &mount);
        assert!(!mount.join("a/added").exists());
        shell(CHANGE).arg(&sandbox.source).succeed();
        refresh(&mount.path).expect_code(0);
        // By name first, since a listing would hand the kernel new entries anyway.
        assert_eq!(mount.read("a/added"), b"new\n", "{flags:?}");
        assert_eq!(mount.read("a/b/c/shrinks"), b"x\n", "{flags:?}");
        assert!(!mount.join("a/removed").exists() && !mount.join("gone/file").exists(), "{flags:?}");
        expect_current(&sandbox, &mount);
    }
}

#[test]
fn later_mounts_see_an_edit_that_a_machine_refreshed_without_ever_visiting() {
    // Refreshed at once, the edited files are too young for a new listing to be stored.
    for wait_before_refresh in [false, true] {
        let sandbox = Sandbox::new();
        let files = ["top", "a/b/c/deep"];
        files.iter().for_each(|name| drop(sandbox.write(name, "before")));
        let nginx = Nginx::start(&sandbox);
        let mount = |name| node(&sandbox, &sandbox.source, name, &["--remote", &nginx.url()]);
        settle(&sandbox.source);
        let first = mount("first");
        expect_current(&sandbox, &first);
        first.unmount();

        files.iter().for_each(|name| drop(sandbox.write(name, "and afterwards")));
        if wait_before_refresh {
            settle(&sandbox.source);
        }
        let second = mount("second");
        refresh(&second.path).expect_code(0);
        second.crash();
        // The first machine has the old listing on its disk.
        for name in ["first", "third"] {
            expect_current(&sandbox, &mount(name));
        }
    }
}

#[test]
fn refresh_of_one_file_reaches_the_next_mount_from_disk_and_spares_the_rest() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 200, 1..=600);
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    // A block's last stat follows its reader's answer, so the cold reads get a mount of their own.
    let cold = node(&sandbox, slow.path(), "first", &[]);
    expect_current(&sandbox, &cold);
    cold.unmount();
    let mount = node(&sandbox, slow.path(), "first", &[]);
    expect_current(&sandbox, &mount);
    sandbox.write("d00/f00007", "edited");
    slow.reset_counts();
    warmfs().args(["refresh", "f00007"]).current_dir(mount.join("d00")).succeed();
    assert_eq!(mount.read("d00/f00007"), b"edited");
    assert_eq!(mount.read("d00/f00008"), dataset.files[8].1);
    assert_eq!((slow.count_under(Call::Stat, "d01"), slow.bytes_read_under("d00/f00008")), (0, 0));
    mount.unmount();
    expect_current(&sandbox, &node(&sandbox, slow.path(), "first", &[]));
}

#[test]
fn path_that_was_added_or_removed_can_be_refreshed_by_its_own_name() {
    let sandbox = Sandbox::new();
    sandbox.write("removed/file", "old");
    settle(&sandbox.source);
    let mount = sandbox.mount(&["--immutable"]);
    expect_current(&sandbox, &mount);
    assert!(!mount.join("added").exists());
    sandbox.write("added/below/file", "new");
    refresh(&mount.join("added/below")).expect_code(0);
    assert_eq!(mount.read("added/below/file"), b"new");
    fs::remove_dir_all(sandbox.source.join("removed")).unwrap();
    refresh(&mount.join("removed")).expect_code(0);
    expect_current(&sandbox, &mount);
}

#[test]
fn job_inside_the_tree_keeps_its_directory_and_its_open_files() {
    let sandbox = Sandbox::new();
    sandbox.write("a/b/kept", "kept\n");
    sandbox.write("a/b/edited", "before\n");
    settle(&sandbox.source);
    let mount = sandbox.mount(&["--immutable"]);
    let job = "cd $1/a/b; exec 3< kept; cat edited; echo afterwards > $2/a/b/edited; touch $2/a/b/new
        $3 refresh $1; cat edited - <&3; ls; test \"$(/bin/pwd -P)\" = $1/a/b";
    let printed = shell(job).args([&mount.path, &sandbox.source]).arg(WARMFS).succeed();
    assert_eq!(printed, "before\nafterwards\nkept\nedited\nkept\nnew\n");
}

#[test]
fn readers_of_unchanged_files_notice_no_refresh() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 300, 1..=5000);
    settle(&sandbox.source);
    let mount = sandbox.mount(&["--immutable"]);
    std::thread::scope(|scope| {
        let refresher = scope.spawn(|| (0..10).for_each(|_| drop(refresh(&mount.path).expect_code(0))));
        while !refresher.is_finished() {
            dataset.read_epoch(&mount.path, 1);
            assert_eq!(names_in(&mount.join("d01")).len(), 100);
        }
    });
}

#[test]
fn refresh_that_cannot_tell_the_server_fails_but_still_shows_the_change() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "before");
    let server = ScriptedServer::start(|_| Answer::Store);
    settle(&sandbox.source);
    let mount = node(&sandbox, &sandbox.source, "first", &["--remote", &server.url()]);
    expect_current(&sandbox, &mount);
    wait_until("the listing and the file are stored", || server.stored().len() >= 2);
    server.set_script(|request| if request.method == "PUT" { Answer::Status(507) } else { Answer::Store });
    sandbox.write("file", "and afterwards");
    refresh(&mount.path).expect_error(1, "PUT");
    expect_current(&sandbox, &mount);
}

#[test]
fn mount_that_may_not_put_still_refreshes_itself() {
    let sandbox = Sandbox::new();
    sandbox.write("a/file", "before");
    let nginx = Nginx::start(&sandbox);
    settle(&sandbox.source);
    let writer = node(&sandbox, &sandbox.source, "writer", &["--remote", &nginx.url()]);
    expect_current(&sandbox, &writer);
    writer.unmount();
    let reader = node(&sandbox, &sandbox.source, "reader", &["--remote", &nginx.url(), "--remote-read-only"]);
    sandbox.write("a/file", "and afterwards");
    refresh(&reader.path).expect_code(0);
    expect_current(&sandbox, &reader);
}

#[test]
fn refresh_that_the_source_fails_says_so_and_leaves_open_files_readable() {
    let sandbox = Sandbox::new();
    sandbox.write("a/file", "content");
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = node(&sandbox, slow.path(), "first", &[]);
    let open = fs::File::open(mount.join("a/file")).unwrap();
    slow.inject(Call::List, "a", Fault::Errno(libc::EIO));
    refresh(&mount.path).expect_error(1, "Input/output error");
    assert_eq!(std::io::read_to_string(open).unwrap(), "content");
}

#[test]
fn refresh_sees_past_the_attribute_cache_of_the_sources_client() {
    for flags in [&["--immutable"][..], &["--ttl", "1h"]] {
        let sandbox = Sandbox::new();
        let names = ["edited", "a/edited"];
        names.iter().for_each(|name| drop(sandbox.write(name, "before")));
        let slow = sandbox.slow_source(SlowOptions { attr_timeout: 5 * PATIENCE, ..SlowOptions::default() });
        settle(&sandbox.source);
        let mount = sandbox.mount_source(slow.path(), flags);
        expect_current(&sandbox, &mount);
        shell("for name; do echo more >>$name; chmod 600 $name; done")
            .args(names)
            .current_dir(&sandbox.source)
            .succeed();
        refresh(&mount.join("edited")).expect_code(0);
        refresh(&mount.join("a")).expect_code(0);
        expect_current(&sandbox, &mount);
    }
}

#[test]
fn live_directory_that_the_daemon_may_not_list_is_refreshed_all_the_same() {
    let sandbox = Sandbox::new();
    sandbox.write("private/file", "before");
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &["--ttl", "1h"]);
    let size = || fs::metadata(mount.join("private/file")).unwrap().len();
    assert_eq!(size(), 6);
    sandbox.write("private/file", "afterwards");
    slow.inject(Call::List, "private", Fault::Errno(libc::EACCES));
    refresh(&mount.path).expect_code(0);
    assert_eq!(size(), 10);
}
