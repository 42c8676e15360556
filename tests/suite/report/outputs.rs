//! No output replaces a file that warmfs did not write.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use super::{gzipped, read, save, text_of};
use crate::support::{Run, Sandbox, is_mounted};

const WRITERS: [&str; 5] = [
    "report input --html OUT",
    "trace merge input -o OUT",
    "trace merge input -o OUT.gz",
    "run --trace OUT source -- true",
    "trace start mount OUT",
];

fn sandbox_with_input() -> Sandbox {
    let sandbox = Sandbox::new();
    save(&sandbox, "input", text_of(&[read("a", "disk", 0.0, 1.0)]));
    sandbox
}

#[test]
fn users_file_is_refused_by_every_output_and_stays_as_it_was() {
    let sandbox = sandbox_with_input();
    let _mount = sandbox.mount(&[]);
    sandbox.directory("second");
    let others = [
        "run --trace OUT source -- no-such-command",
        "run --trace OUT source -- touch ran",
        "mount source second --trace OUT",
        "serve --listen 127.0.0.1:0 --cache-dir served --trace OUT",
    ];
    symlink("OUT", sandbox.path("OUT.gz")).unwrap();
    let foreign_trace = text_of(&[read("warmfs_clock", "disk", 0.0, 1.0)]);
    let page = "<!DOCTYPE html><title>Notes on warmfs report: results</title>";
    for content in [b"import torch\n".to_vec(), gzipped(&foreign_trace), foreign_trace.into(), page.into()] {
        let path = save(&sandbox, "OUT", &content);
        for command in WRITERS.iter().chain(&others) {
            sandbox.warmfs().args(command.split(' ')).run().expect_error(1, "warmfs did not write");
            assert_eq!(fs::read(&path).unwrap(), content, "{command}");
            assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o644, "{command}");
        }
    }
    assert!(!sandbox.path("ran").exists() && !is_mounted(&sandbox.path("second")));
}

#[test]
fn earlier_output_and_an_empty_file_are_replaced() {
    let sandbox = sandbox_with_input();
    let _mount = sandbox.mount(&[]);
    save(&sandbox, "OUT", "");
    for command in WRITERS.iter().flat_map(|command| [command; 2]) {
        sandbox.warmfs().args(command.split(' ')).succeed();
        assert!(fs::metadata(sandbox.path("OUT")).unwrap().len() > 0);
        if command.starts_with("trace start") {
            sandbox.warmfs().args(["trace", "stop", "mount"]).succeed();
        }
    }
}
