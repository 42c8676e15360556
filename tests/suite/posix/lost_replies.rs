//! Changes that the source carries out after their caller, or their worker, was killed.

use std::fs;
use std::thread;

use rustix::process::{Signal, kill_process};

use super::{LONG_TTL, python};
use crate::support::*;

/// Has `change` killed while the source holds it up. Then runs `next`, before the source goes on or after.
fn after_lost_reply(prepare: &str, change: &str, next: &str, check: impl Fn(&Sandbox, &str)) {
    for (flags, is_source_first) in [(&[][..], false), (&[], true), (&LONG_TTL, false), (&LONG_TTL, true)] {
        for kills_worker in [false, true] {
            let sandbox = Sandbox::new();
            let slow = sandbox.slow_source(SlowOptions::default());
            let mount = sandbox.mount_source(slow.path(), flags);
            let run = |script: &str| {
                let mut command = python(&format!("os.chdir(sys.argv[1]); print('begun'); {script}"));
                command.arg(&mount.path).start()
            };
            run(prepare).finish().expect_code(0);
            slow.inject(Call::Change, "tmp", Fault::Hang);
            let changer = run(change);
            wait_until("the change reaches the source", || slow.hung_calls() == 1);
            if kills_worker {
                kill_process(mount.find_worker().unwrap(), Signal::KILL).unwrap();
            } else {
                changer.signal(Signal::KILL);
            }
            assert!(!changer.finish().status.success());

            if is_source_first {
                slow.heal();
            }
            let saver = run(next);
            wait_until("the next job has begun", || !saver.stdout().is_empty());
            // Time for it to go wrong, if it does not wait.
            thread::sleep(std::time::Duration::from_millis(100));
            slow.heal();
            let case = format!("{flags:?}, the worker killed: {kills_worker}, the source first: {is_source_first}");
            saver.finish().expect_code(0);
            check(&sandbox, &case);
        }
    }
}

fn content(sandbox: &Sandbox, name: &str) -> String {
    fs::read_to_string(sandbox.source.join(name)).unwrap_or_else(|error| error.to_string())
}

#[test]
fn next_save_leaves_the_checkpoint_of_a_killed_rename_alone() {
    let (first, second) = ("open('tmp', 'w').write('first')", "open('tmp', 'w').write('second')");
    after_lost_reply(first, "os.rename('tmp', 'ck')", second, |sandbox, case| {
        assert_eq!([content(sandbox, "ck"), content(sandbox, "tmp")], ["first", "second"], "{case}");
    });
}

#[test]
fn next_save_leaves_the_directory_of_a_killed_rename_alone() {
    let save = |text| format!("os.path.isdir('tmp') or os.mkdir('tmp'); open('tmp/model', 'w').write('{text}')");
    let again = "\ntry: open('tmp/model', 'w').write('second')\nexcept FileNotFoundError: os.mkdir('tmp')";
    after_lost_reply(
        &save("first"),
        "os.rename('tmp', 'ck')",
        &format!("pass{again}\n{}", save("second")),
        |sandbox, case| {
            assert_eq!([content(sandbox, "ck/model"), content(sandbox, "tmp/model")], ["first", "second"], "{case}");
        },
    );
}

#[test]
fn killed_removal_does_not_take_the_next_save() {
    let (first, second) = ("open('tmp', 'w').write('first')", "open('tmp', 'w').write('second')");
    after_lost_reply(first, "os.unlink('tmp')", second, |sandbox, case| {
        assert_eq!(content(sandbox, "tmp"), "second", "{case}");
    });
}
