//! A mistake on the command line gets one message that names it, and leaves nothing mounted.

use std::fs;

use crate::support::*;

#[track_caller]
fn assert_refused(sandbox: &Sandbox, arguments: &[&str], code: i32, cause: &str) {
    for attachment in ["--foreground", "--log-file=log"] {
        let finished = sandbox.warmfs().args(["mount", attachment]).args(arguments).run().expect_error(code, cause);
        assert_eq!(finished.stdout, "");
        assert!(code == 2 || finished.stderr.lines().count() == 1, "{arguments:?}: {}", finished.stderr);
        assert!(!is_mounted(&sandbox.path(arguments[1])), "{arguments:?}");
    }
}

#[test]
fn unusable_paths_are_refused() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("plain-file"), "kept").unwrap();
    program("mkfifo").arg(sandbox.path("pipe")).succeed();
    assert_refused(&sandbox, &["absent", "mount"], 1, "absent");
    assert_refused(&sandbox, &["source", "absent"], 1, "absent");
    assert_refused(&sandbox, &["plain-file", "mount"], 1, "plain-file");
    assert_refused(&sandbox, &["source", "plain-file"], 1, "plain-file");
    let server = ScriptedServer::start(|_| Answer::Store);
    let url = server.url();
    for (flag, path) in [
        ("--cache-dir", "plain-file"),
        ("--cache-dir", "plain-file/below"),
        ("--trace", "absent/trace.json"),
        ("--trace", "cache"),
        ("--trace", "pipe"),
        ("--token-file", "absent"),
        ("--token-file", "cache"),
    ] {
        // A token needs a remote. The others get none, since one that answers late earns a warning.
        let remote = if flag == "--token-file" { &["--remote", &url][..] } else { &[] };
        assert_refused(&sandbox, &[&["source", "mount", flag, path], remote].concat(), 1, path);
    }
    sandbox.warmfs().args(["mount", "source", "mount", "--log-file", "absent/log"]).run().expect_error(1, "absent/log");
    assert_eq!(fs::read(sandbox.path("plain-file")).unwrap(), b"kept");
}

#[test]
fn malformed_values_are_wrong_usage() {
    let sandbox = Sandbox::new();
    for (flag, value) in [
        ("--remote", "ftp://127.0.0.1"),
        ("--remote", "http://"),
        ("--remote", "http://127.0.0.1:port"),
        ("--disk-size", "lots"),
        ("--disk-size", "99999999999999999999999G"),
        ("--memory-size", "12XB"),
        ("--max-file-size", "-1"),
        ("--min-free", "150%"),
        ("--ttl", "soon"),
        ("--ttl", "-1"),
        ("--ttl", "NaN"),
        ("--ttl", "18446744073709551615"),
        ("--remote-timeout", "3 parsecs"),
        ("--eviction", "random"),
    ] {
        assert_refused(&sandbox, &["source", "mount", &format!("{flag}={value}")], 2, flag);
    }
    assert_refused(&sandbox, &["source", "mount", "-o", "ttl=soon"], 2, "soon");
    assert_refused(&sandbox, &["source", "mount", "-o", "imutable"], 2, "imutable");
    assert_refused(&sandbox, &["source", "mount", "--passthrough"], 2, "--immutable");
}

#[test]
fn extreme_values_work() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "text");
    for flags in
        [&["--ttl", "0", "--memory-size", "0", "--disk-size", "0"][..], &["--ttl", "99years"], &["--ttl", "1ns"]]
    {
        let mount = sandbox.mount(flags);
        assert_eq!((names_in(&mount.path).len(), mount.read("file")), (1, b"text".to_vec()));
        mount.unmount();
    }
}

#[test]
fn refused_mount_keeps_an_earlier_trace() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("trace.json"), "[]").unwrap();
    assert_refused(&sandbox, &["source", "absent", "--trace", "trace.json"], 1, "absent");
    assert_eq!(fs::read(sandbox.path("trace.json")).unwrap(), b"[]");
}

#[test]
fn unmount_leaves_alone_what_is_not_ours() {
    let sandbox = Sandbox::new();
    let other = sandbox.tmpfs("other", "size=1m");
    for path in ["absent", "source", "other"] {
        sandbox.warmfs().args(["unmount", path]).run().expect_error(1, path);
    }
    assert!(is_mounted(&other));
}
