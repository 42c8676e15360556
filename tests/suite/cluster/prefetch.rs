//! `warmfs prefetch`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::{describe, node};
use crate::support::*;

fn prefetch(path: &Path) -> Command {
    let mut command = warmfs();
    command.arg("prefetch").arg(path);
    command
}

#[test]
fn tree_is_stored_when_prefetch_returns_and_a_second_run_reads_nothing() {
    let sandbox = Sandbox::new();
    let mut dataset = Dataset::create(&sandbox.source, 1, 250, 0..=20_000);
    dataset.files.push(("d00/deep/large".into(), seeded_bytes(2, 5 * MIB + 1)));
    sandbox.write("d00/deep/large", &dataset.files[250].1);
    symlink("..", sandbox.source.join("d00/loop")).unwrap();
    program("mkfifo").arg(sandbox.source.join("fifo")).succeed();
    let (slow, nginx) = (sandbox.slow_source(SlowOptions::default()), Nginx::start(&sandbox));
    settle(&sandbox.source);
    let first = node(&sandbox, slow.path(), "first", &["--remote", &nginx.url()]);
    let finished = prefetch(&first.path).run().expect_code(0);
    assert!(finished.stdout.contains("251 files"), "{}", finished.stdout);
    assert_eq!((finished.stderr.as_str(), slow.bytes_read()), ("", dataset.bytes()));
    slow.reset_counts();
    prefetch(&first.path).succeed();
    assert_eq!([Call::Open, Call::Read].map(|call| slow.count(call)), [0, 0]);
    first.crash();
    program("umount").arg(sandbox.path("first-mount")).succeed();

    for (name, flags) in [("second", &["--remote", &nginx.url()][..]), ("first", &[])] {
        let mount = node(&sandbox, slow.path(), name, flags);
        slow.reset_counts();
        assert_eq!(describe(&mount.path), describe(&sandbox.source));
        dataset.read_epoch(&mount.path, 1);
        assert_eq!([Call::Open, Call::Read, Call::List].map(|call| slow.count(call)), [0; 3], "{name}");
    }
}

#[test]
fn live_mounts_and_several_paths_work_too() {
    let sandbox = Sandbox::new();
    ["a/1", "a/2", "b/1", "b/2"].iter().for_each(|name| drop(sandbox.write(name, name)));
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    let mount = sandbox.mount_source(slow.path(), &[]);
    prefetch(Path::new("../a")).arg("1").current_dir(mount.join("b")).succeed();
    assert_eq!(["a/1", "a/2", "b/1", "b/2"].map(|name| slow.bytes_read_under(name)), [3, 3, 3, 0]);
    assert_eq!((mount.read("a/2"), slow.bytes_read()), (b"a/2".to_vec(), 9));
}

#[test]
fn list_is_read_as_people_save_it() {
    let sandbox = Sandbox::new();
    let lists: [&[u8]; 5] = [
        b"one\ntwo words\n",
        b"\xef\xbb\xbfone\r\n\r\ntwo words\r\n",
        b"\n./one\n  \n./two words",
        b"one \none\n  two words\t\n",
        b"one\rtwo words\r",
    ];
    for index in 0..2 * lists.len() {
        ["one", "two words", "unlisted"]
            .iter()
            .for_each(|name| drop(sandbox.write(format!("{index}/{name}"), "12345")));
    }
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    let mount = node(&sandbox, slow.path(), "first", &[]);
    for (index, list) in lists.iter().chain(&lists).enumerate() {
        fs::write(sandbox.path("list"), list).unwrap();
        let from = if index < lists.len() { sandbox.path("list") } else { "-".into() };
        let mut command = prefetch(&mount.join(index.to_string()));
        command.arg("--files-from").arg(from).start_with_input(list).finish().expect_code(0);
        let read = ["one", "two words", "unlisted"].map(|name| slow.bytes_read_under(format!("{index}/{name}")));
        assert_eq!(read, [5, 5, 0], "{}", list.escape_ascii());
    }
}

#[test]
fn list_may_name_links_absolute_paths_and_bytes_that_are_not_text() {
    let sandbox = Sandbox::new();
    let names = [OsStr::new("blobs/target"), OsStr::new("absolute "), OsStr::from_bytes(b"caf\xe9"), OsStr::new("own")];
    names.iter().for_each(|name| drop(sandbox.write(name, "12345")));
    symlink("blobs/target", sandbox.source.join("link")).unwrap();
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    let mount = node(&sandbox, slow.path(), "first", &[]);
    let absolute = format!("{}\n{}", mount.join("absolute ").display(), slow.path().join("own").display());
    let list = [b"link\ncaf\xe9\n", absolute.as_bytes()].concat();
    prefetch(&mount.path).args(["--files-from", "-"]).start_with_input(&list).finish().expect_code(0);
    assert_eq!(names.map(|name| slow.bytes_read_under(name)), [5; 4]);
}

#[test]
fn missing_and_unreadable_files_are_named_and_passed_over() {
    let sandbox = Sandbox::new();
    ["first", "broken", "last"].iter().for_each(|name| drop(sandbox.write(name, "12345")));
    fs::write(sandbox.path("outside"), "not in the source").unwrap();
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    slow.inject(Call::Read, "broken", Fault::Errno(libc::EIO));
    let mount = node(&sandbox, slow.path(), "first", &[]);
    let list = b"first\nmissing\x1b[2J\nbroken\n../outside\nlast\n";
    let finished = prefetch(&mount.path).args(["--files-from", "-"]).start_with_input(list).finish().expect_code(1);
    for said in ["missing\\u{1b}[2J", "No such file", "broken", "Input/output error", "outside"] {
        assert!(finished.stderr.contains(said), "{said}: {}", finished.stderr);
    }
    assert!(finished.stdout.contains("2 files"), "{}", finished.stdout);
    assert_eq!(slow.bytes_read(), 10);
    prefetch(&mount.join("missing")).arg(mount.join("last")).run().expect_error(1, "missing");
}

#[test]
fn trace_gives_what_a_run_read_in_its_order() {
    let sandbox = Sandbox::new();
    let order = [OsStr::new("c"), OsStr::from_bytes(b"b/\xff"), OsStr::new("a"), OsStr::new("b/z")];
    order.iter().chain([&OsStr::new("unread")]).for_each(|name| drop(sandbox.write(name, name.as_bytes())));
    settle(&sandbox.source);
    let recorded = sandbox.mount(&["--immutable", "--trace", "run.json"]);
    order.iter().chain(&order).for_each(|name| drop(recorded.read(name)));
    fs::metadata(recorded.join("unread")).unwrap();
    recorded.unmount();

    let mount = node(&sandbox, &sandbox.source, "second", &["--trace", "prefetch.json"]);
    prefetch(&mount.path).args(["--jobs", "1", "--from-trace"]).arg(sandbox.path("run.json")).succeed();
    prefetch(&mount.join("unread")).arg("--from-trace").arg(sandbox.path("run.json")).run().expect_error(1, "no read");
    mount.unmount();
    let mut reads = Trace::read(&sandbox.path("prefetch.json")).named("source:read");
    reads.sort_by(|left, right| left.ts.total_cmp(&right.ts));
    let paths: Vec<_> = reads.iter().map(|span| span.args["path"].as_str().unwrap()).collect();
    assert_eq!(paths, order.map(OsStr::to_string_lossy));
}

#[test]
fn remote_is_filled_from_the_disk_and_no_put_is_dropped_for_being_slow() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 150, 1..=2000);
    let slow = sandbox.slow_source(SlowOptions::default());
    let server = ScriptedServer::start(|request| {
        std::thread::sleep(Duration::from_millis(if request.method == "PUT" { 100 } else { 0 }));
        Answer::Store
    });
    settle(&sandbox.source);
    let alone = node(&sandbox, slow.path(), "first", &[]);
    prefetch(&alone.path).succeed();
    alone.unmount();

    let [first, second] =
        ["first", "second"].map(|name| node(&sandbox, slow.path(), name, &["--remote", &server.url()]));
    slow.reset_counts();
    prefetch(&first.path).succeed();
    first.crash();
    describe(&second.path);
    dataset.read_epoch(&second.path, 1);
    assert_eq!([Call::Open, Call::List].map(|call| slow.count(call)), [0, 0]);
}

#[test]
fn summary_tells_of_failed_puts_and_a_later_run_makes_them_good() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 20, 1..=2000);
    let server = ScriptedServer::start(|request| Answer::Status(if request.method == "PUT" { 507 } else { 404 }));
    settle(&sandbox.source);
    let mount = node(&sandbox, &sandbox.source, "first", &["--remote", &server.url()]);
    prefetch(&mount.path).run().expect_error(1, "PUT");
    server.set_script(|_| Answer::Store);
    prefetch(&mount.path).succeed();
    let second = node(&sandbox, &sandbox.source, "second", &["--remote", &server.url()]);
    dataset.read_epoch(&second.path, 1);
    let stats = second.stats();
    assert_eq!((stats.tier("source", "bytes_read"), stats.count("source:list")), (0, 0));
}

#[test]
fn summary_tells_when_the_data_did_not_fit_and_prefetch_displaces_older_data() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source.join("large"), 1, 500, 100_000..=100_000);
    let small = Dataset::create(&sandbox.source.join("small"), 2, 20, 100_000..=100_000);
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    let mount = node(&sandbox, slow.path(), "first", &["--disk-size", "4MiB", "--memory-size", "0"]);
    let summary = prefetch(&mount.join("large")).args(["--jobs", "8"]).run().expect_code(1).stdout;
    assert!(summary.contains("did not fit"), "{summary}");
    assert!(slow.bytes_read() < 20_000_000, "it went on reading what it could not keep");
    prefetch(&mount.join("small")).succeed();
    slow.reset_counts();
    small.read_epoch(&mount.join("small"), 1);
    assert_eq!(slow.bytes_read(), 0);
}

#[test]
fn files_written_a_moment_ago_are_stored_all_the_same() {
    let sandbox = Sandbox::new();
    let (slow, nginx) = (sandbox.slow_source(SlowOptions::default()), Nginx::start(&sandbox));
    let first = node(&sandbox, slow.path(), "first", &["--remote", &nginx.url()]);
    let dataset = Dataset::create(&sandbox.source, 1, 120, 1..=2000);
    prefetch(&first.path).succeed();
    first.crash();
    let second = node(&sandbox, slow.path(), "second", &["--remote", &nginx.url()]);
    slow.reset_counts();
    dataset.read_epoch(&second.path, 1);
    assert_eq!([Call::Open, Call::List].map(|call| slow.count(call)), [0, 0]);
}

#[test]
fn job_reads_on_while_every_prefetch_worker_waits_and_ctrl_c_ends_the_prefetch() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source.join("bulk"), 1, 1000, 1..=100);
    sandbox.write("job/file", "the job's own");
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    slow.inject(Call::Open, "bulk", Fault::Hang);
    let mount = node(&sandbox, slow.path(), "first", &[]);
    let running = prefetch(&mount.join("bulk")).args(["--jobs", "16"]).start();
    wait_until("every worker is waiting", || slow.hung_calls() == 16);
    assert_eq!(program("cat").arg(mount.join("job/file")).succeed(), "the job's own");
    running.signal(Signal::INT);
    running.finish().expect_code(130);
    slow.heal();
    mount.unmount();
    assert!(slow.count_under(Call::Open, "bulk") < 1000);
}

#[test]
fn terminal_shows_files_bytes_rate_and_time_left() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 30, 1000..=1000);
    let slow = sandbox.slow_source(SlowOptions::default());
    settle(&sandbox.source);
    slow.inject(Call::Open, "d00/f00029", Fault::Hang);
    let mount = node(&sandbox, slow.path(), "first", &[]);
    let inside = format!("stty cols 150 rows 24; {WARMFS} prefetch {}", mount.path.display());
    let terminal = program("script").args(["-qefc", &inside, "/dev/null"]).env("TERM", "xterm").start();
    wait_until("the bar is drawn", || {
        ["29/30 files", "KiB", "/s", "left"].iter().all(|part| terminal.stdout().contains(part))
    });
    slow.heal();
    terminal.finish().expect_code(0);
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let sandbox = Sandbox::new();
    let not_a_trace = sandbox.write("notes", "not JSON");
    let mount = sandbox.mount(&["--immutable"]);
    prefetch(&mount.path).args(["--files-from", "no-list"]).run().expect_error(1, "no-list");
    prefetch(&mount.path).arg("--from-trace").arg(not_a_trace).run().expect_error(1, "notes");
    prefetch(&mount.path).arg(&mount.path).args(["--files-from", "-"]).run().expect_error(2, "one PATH");
    let utf16 = b"\xff\xfea\0\n\0";
    prefetch(&mount.path).args(["--files-from", "-"]).start_with_input(utf16).finish().expect_error(1, "UTF-8");
    prefetch(&mount.path).args(["--jobs", "0"]).run().expect_error(2, "--jobs");
}

#[test]
fn short_outage_of_the_server_loses_no_put() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 100, 1..=2000);
    let first_put = OnceLock::new();
    let server = ScriptedServer::start(move |request| {
        let is_down = request.method == "PUT" && first_put.get_or_init(Instant::now).elapsed().as_millis() < 300;
        if is_down { Answer::Status(503) } else { Answer::Store }
    });
    settle(&sandbox.source);
    prefetch(&node(&sandbox, &sandbox.source, "first", &["--remote", &server.url()]).path).succeed();
    assert_eq!(server.stored().len(), 100 + 2);
}

#[test]
fn dead_server_fails_the_prefetch_with_its_cause_and_the_disk_is_still_filled() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 300, 1..=2000);
    let server = ScriptedServer::start(|_| Answer::Status(502));
    settle(&sandbox.source);
    let mount = node(&sandbox, &sandbox.source, "first", &["--remote", &server.url()]);
    prefetch(&mount.path).run().expect_error(1, "502");
    dataset.read_epoch(&mount.path, 1);
    assert_eq!(mount.stats().tier("source", "bytes_read"), dataset.bytes());
}

#[test]
fn file_that_no_tier_may_keep_is_reported_and_not_read() {
    let sandbox = Sandbox::new();
    sandbox.write("large", vec![1; 3 * MIB]);
    sandbox.write("small", "12345");
    settle(&sandbox.source);
    let mount = node(&sandbox, &sandbox.source, "first", &["--max-file-size", "1MiB"]);
    assert!(prefetch(&mount.path).run().expect_code(1).stdout.contains("3.0 MiB is stored in no tier"));
    assert_eq!(mount.stats().tier("source", "bytes_read"), 5);
}

#[test]
fn prefetch_on_an_older_mount_does_not_undo_a_refresh() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "before");
    let nginx = Nginx::start(&sandbox);
    let mount = |name| node(&sandbox, &sandbox.source, name, &["--remote", &nginx.url()]);
    settle(&sandbox.source);
    let older = mount("older");
    prefetch(&older.path).succeed();
    sandbox.write("file", "and afterwards");
    warmfs().arg("refresh").arg(&mount("refresher").path).succeed();
    prefetch(&older.path).succeed();
    assert_eq!(mount("later").read("file"), b"and afterwards");
}

#[test]
fn later_mount_uses_what_was_prefetched_from_a_server_whose_clock_is_ahead() {
    let sandbox = Sandbox::new();
    let data = Dataset::create(&sandbox.source, 1, 10, 1..=10 * KIB);
    let slow = sandbox.slow_source(SlowOptions::default());
    slow.set_clock_lead(10 * PATIENCE);
    let first = node(&sandbox, slow.path(), "node", &[]);
    warmfs().arg("prefetch").arg(&first.path).succeed();
    first.unmount();
    slow.reset_counts();
    data.read_epoch(&node(&sandbox, slow.path(), "node", &[]).path, 1);
    assert_eq!(slow.count(Call::Open), 0);
}
