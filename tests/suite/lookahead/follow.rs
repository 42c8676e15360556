//! `warmfs prefetch --follow`.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use super::{Data, FILE_SIZE, hint_counter};
use crate::support::*;

fn follow(directory: &Path, list: impl AsRef<Path>) -> Command {
    let mut command = warmfs();
    command.arg("prefetch").arg(directory).arg("--follow").arg("--files-from").arg(list.as_ref());
    command
}

#[test]
fn it_keeps_ahead_of_a_reader_and_ends_with_the_list() {
    let data = Data::new(1500);
    let mount = data.mount(&["--immutable", "--memory-size", "8M"]);
    let order: Vec<_> = data.names.iter().rev().collect();
    let list: String = order.iter().map(|name| format!("{}\r\n", name.display())).collect();
    let mut follower = follow(&mount.path, "-").start_with_input(list.as_bytes());

    wait_until("the first files are fetched", || order[..8].iter().all(|name| data.was_fetched(name)));
    assert!(follower.is_running() && !data.was_fetched(order[1499]), "it did not wait for the reader");
    for name in order {
        mount.read(name);
    }
    follower.finish().expect_code(0);
    assert!(hint_counter(&mount.stats().0, "hinted_ready") >= 8);
    assert!(data.slow.bytes_read() <= 1575 * FILE_SIZE as u64);
}

#[test]
fn lines_from_a_pipe_count_as_they_come_until_an_interrupt() {
    let data = Data::new(8);
    let mount = data.mount(&[]);
    let pipe = data.sandbox.path("pipe");
    program("mkfifo").arg(&pipe).succeed();
    let follower = follow(&mount.join("d00"), &pipe).start();
    let mut writer = File::options().read(true).write(true).open(&pipe).unwrap();
    for (line, index) in [("f00003".into(), 3), ("../d00/./f00001".into(), 1), (mount.join("d00/f00006"), 6)] {
        writeln!(writer, "missing\n{}", line.display()).unwrap();
        wait_until("the file is fetched", || data.was_fetched(&data.names[index]));
    }
    follower.signal(Signal::INT);
    follower.finish().expect_code(130);
    assert_eq!(data.fetched().len(), 3);
}

#[test]
fn a_bad_list_is_an_error_and_its_good_lines_are_followed() {
    let data = Data::new(8);
    let mount = data.mount(&["--immutable"]);
    follow(&mount.path, "/no/list").run().expect_error(1, "cannot read the list /no/list");
    follow(&data.sandbox.source, "/dev/null").run().expect_error(1, "not in a warmfs mount");
    follow(&mount.path, "/dev/null").run().expect_error(0, "names no file");
    follow(&mount.join("missing"), "/dev/null").run().expect_error(1, "No such file");
    follow(&mount.join("d00/f00000"), "/dev/null").run().expect_error(1, "is not a directory");
    let labelled = follow(&mount.path, "-").start_with_input(b"d00/f00003 cat\nd00\n");
    labelled.finish().expect_error(1, "no line of the list names a file");

    let list = data.sandbox.path("list");
    fs::write(&list, "../outside\nd00/f00001\n/etc/passwd\n").unwrap();
    follow(&mount.path, &list).run().expect_error(1, "name no file in the mount: 2");
    fs::write(&list, "d00/f00002\nbad\0line\n").unwrap();
    follow(&mount.path, &list).run().expect_error(1, "line 2 has a NUL byte");
    wait_until("the good lines are fetched", || data.fetched() == [&data.names[1], &data.names[2]]);
}

#[test]
fn it_reaches_a_run_from_another_shell_and_ends_with_that() {
    let data = Data::new(8);
    let mut command = data.sandbox.warmfs();
    command.args(["run", "--quiet", "--immutable"]).arg(data.slow.path());
    let job = command.args(["--", "sh", "-c", "echo ready; until [ -e go ]; do sleep 0.02; done"]).start();
    wait_until("the run has begun", || job.stdout() == "ready\n");
    let pipe = data.sandbox.path("pipe");
    program("mkfifo").arg(&pipe).succeed();
    let follower = follow(data.slow.path(), &pipe).start();
    let mut writer = File::options().read(true).write(true).open(&pipe).unwrap();
    writeln!(writer, "d00/f00004").unwrap();
    wait_until("the file is fetched", || data.was_fetched("d00/f00004"));

    fs::write(data.sandbox.path("go"), "").unwrap();
    job.finish().expect_code(0);
    follower.finish().expect_code(0);
}

#[test]
fn it_waits_for_a_reader_that_pauses_and_ends_for_one_that_the_page_cache_serves() {
    let data = Data::new(1500);
    // The daemon keeps nothing, so it cannot take the files to be here.
    let mount = data.mount(&["--immutable", "--disk-size=0", "--memory-size=0"]);
    let list: String = data.names.iter().map(|name| format!("{}\n", name.display())).collect();
    let mut follower = follow(&mount.path, "-").start_with_input(list.as_bytes());
    let hinted_reads = || ["hinted_ready", "hinted_late"].map(|name| hint_counter(&mount.stats().0, name));
    wait_until("it has twice asked whether the kernel has the files", || hinted_reads().iter().sum::<u64>() >= 2);
    assert!(follower.is_running() && !data.was_fetched(&data.names[1499]), "it gave up on the reader");
    for name in &data.names {
        mount.read(name);
    }
    follower.finish().expect_code(0);

    let mut follower = follow(&mount.path, "-").start_with_input(list.as_bytes());
    wait_until("it ends with the second epoch", || {
        for name in &data.names {
            mount.read(name);
        }
        !follower.is_running()
    });
    follower.finish().expect_code(0);
}

#[test]
fn absolute_lines_may_come_in_through_a_link_or_name_the_source() {
    let data = Data::new(8);
    let mount = data.mount(&["--immutable"]);
    let link = data.sandbox.path("link");
    std::os::unix::fs::symlink(mount.join("d00"), &link).unwrap();
    let line = |directory: &Path, name: &str| format!("{}\n", directory.join(name).display());
    let list = line(&link, "f00001") + &line(data.slow.path(), "d00/f00002");
    follow(&link, "-").start_with_input(list.as_bytes()).finish().expect_code(0);
    let mut prefetch = warmfs();
    prefetch.arg("prefetch").arg(&link).args(["--files-from", "-"]);
    prefetch.start_with_input(line(&link, "f00003").as_bytes()).finish().expect_code(0);
    assert_eq!(data.fetched(), data.names[1..4].iter().collect::<Vec<_>>());
}
