//! `warmfs.hint`, in a Python that has no PyTorch.

use std::process::Command;

use super::{Data, hint_counter, in_project};
use crate::support::*;

fn python(script: &str) -> Command {
    let mut command = program("python3");
    command.args(["-B", "-c", &format!("import itertools, pathlib, sys, time, warmfs\n{script}")]);
    command.env("PYTHONPATH", in_project("python"));
    command
}

#[test]
fn paths_and_ranges_reach_the_mounts_that_they_lie_in() {
    let data = Data::new(8);
    data.sandbox.write("large", seeded_bytes(1, 16 * MIB));
    settle(&data.sandbox.source);
    let first = data.mount(&[]);
    let (point, cache) = (data.sandbox.directory("second"), data.sandbox.directory("second-cache"));
    let second = data.sandbox.mount_with(data.slow.path(), &point, &cache, &["--immutable"]);
    let script = "warmfs.hint(['d00/f00001', '/etc/passwd', 'missing', pathlib.Path('../second/d00/f00002'),
        b'./d00/f00003', ('large', 5 << 20, 1 << 20)])";
    python(script).current_dir(&first.path).succeed();

    wait_until("the hinted files are fetched", || data.fetched().len() >= 3 && data.was_fetched("large"));
    assert_eq!(data.fetched(), data.names[1..4].iter().collect::<Vec<_>>());
    assert!(data.slow.bytes_read_under("large") <= 2 * MIB as u64);
    assert_eq!(hint_counter(&second.stats().0, "hinted_files"), 1);
}

#[test]
fn an_endless_or_silent_iterable_holds_up_neither_the_job_nor_its_exit() {
    let data = Data::new(8);
    let mount = data.mount(&["--immutable"]);
    let script = "
def silent():
    yield 'd00/f00005'
    time.sleep(1000)
warmfs.hint(silent())
began, taken = time.monotonic(), itertools.count()
warmfs.hint(f'd00/f0000{1 + number % 2}' for number in taken)
time.sleep(0.5)
while not pathlib.Path('../go').exists():
    time.sleep(0.02)
print(next(taken) / (time.monotonic() - began + 1))";
    let job = python(script).current_dir(&mount.path).start();
    wait_until("the hinted files are fetched", || data.fetched().len() == 3);
    std::fs::write(data.sandbox.path("go"), "").unwrap();
    let finished = job.finish().expect_code(0);
    assert_eq!(finished.stderr, "");
    let hints_a_second: f64 = finished.stdout.trim().parse().unwrap();
    assert!(hints_a_second < 11_000.0, "nothing slowed the endless iterable: {hints_a_second}");
}

#[test]
fn without_a_mount_nothing_is_done_but_mistakes_still_show() {
    let _sandbox = Sandbox::new();
    let script = "
items = ['a', 'b']
warmfs.hint(items)
print(*warmfs.lookahead(items))";
    let finished = python(script).run().expect_code(0);
    assert_eq!((&*finished.stdout, &*finished.stderr), ("a b\n", ""));

    python("warmfs.hint([7])").run().expect_error(1, "a hint is a path or (path, offset, length), not 7");
    python("warmfs.hint([('a', -1, 1)])").run().expect_error(1, "offset and length must lie within a file");
    python("warmfs.lookahead([], paths=['a'])").run().expect_error(1, "paths must be a function");
}

#[test]
fn many_short_lists_are_all_fetched() {
    let data = Data::new(60);
    let mount = data.mount(&[]);
    data.slow.set_delay(std::time::Duration::from_millis(30));
    let script = "import sys\nfor name in sys.argv[1:]: warmfs.hint([name])\ntime.sleep(1000)";
    let _job = python(script).args(&data.names).current_dir(&mount.path).start();
    wait_until("each file is fetched", || data.names.iter().all(|name| data.was_fetched(name)));
}

#[test]
fn lists_that_are_never_read_cost_a_bounded_amount_and_keep_no_new_one_out() {
    let data = Data::new(8);
    // Each is more than a list may fetch before its first read.
    for name in ["first", "second"] {
        data.sandbox.write(name, seeded_bytes(1, 9 * MIB));
    }
    settle(&data.sandbox.source);
    let mount = data.mount(&[]);
    let script = "
import os, threading
for call in range(60):
    warmfs.hint(['first', 'second', 'd00/f00001'] if call % 2 else itertools.cycle(['first', 'second']))
while threading.active_count() > 33 or len(os.listdir('/proc/self/fd')) > 24:
    time.sleep(0.02)
warmfs.hint(['d00/f00005'])
print('bounded', flush=True)
time.sleep(1000)";
    let job = python(script).current_dir(&mount.path).start();
    wait_until("threads and descriptors are given back", || job.stdout() == "bounded\n");
    wait_until("the new hint is followed", || data.was_fetched("d00/f00005"));
    assert_eq!(job.stderr(), "");
}
