//! `--passthrough`, which needs Linux 6.9.

use std::io::Read;
use std::thread;

use super::*;

const FLAGS: [&str; 3] = ["--immutable", "--passthrough", "--memory-size=0"];

/// A file that is wholly cached, and its data file there.
fn cached_file(sandbox: &Sandbox) -> (Dataset, PathBuf) {
    let data = files_of(sandbox, &[3 * MIB + 5]);
    mounted_epoch(sandbox, &data, &FLAGS);
    (data, cache_files(&sandbox.cache, ".data").remove(0))
}

/// How many reads reach the daemon in one epoch.
#[track_caller]
fn reads_in_epoch(mount: &Mount, data: &Dataset) -> u64 {
    let before = mount.stats().count("fs:read");
    epoch(mount, data, 0);
    mount.stats().count("fs:read") - before
}

fn rest_of(mut file: &File) -> Vec<u8> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn reads_and_mappings_of_a_cached_file_bypass_the_daemon() {
    const MAP: &str = "import mmap, sys
mounted, original = (open(path, 'rb') for path in sys.argv[1:])
assert mmap.mmap(mounted.fileno(), 0, prot=mmap.PROT_READ)[:] == original.read()";
    let sandbox = Sandbox::new();
    let (data, _) = cached_file(&sandbox);
    let (mount, name) = (sandbox.mount(&FLAGS), &data.files[0].0);
    program("python3").args(["-c", MAP]).args([mount.join(name), sandbox.source.join(name)]).succeed();
    data.read_epoch(&mount.path, 0);
    let stats = mount.stats();
    assert_eq!(stats.count("fs:read"), 0, "{}", mount.log());
    // Written by us and untouched since, so not read again: only listings are.
    assert!(stats.count("cache.disk:get:read_data") < 4);
}

#[test]
fn changed_cache_file_is_caught_repaired_and_handed_over_again() {
    let sandbox = Sandbox::new();
    let (data, backing) = cached_file(&sandbox);
    let mount = sandbox.mount(&FLAGS);
    let changes = [
        r#"printf wrong | dd of="$1" bs=1 seek=2500000 conv=notrunc"#,
        r#"touch -r "$1" times; printf wrong | dd of="$1" conv=notrunc; touch -r times "$1""#,
        r#"truncate -s -1 "$1""#,
        r#"echo more >>"$1""#,
        r#"fallocate --punch-hole --length 8192 "$1""#,
        r#"truncate -r "$1" other; mv other "$1""#,
    ];
    for change in changes {
        let errors = mount.stats().tier("disk", "errors");
        shell(change).arg(&backing).current_dir(sandbox.path("")).succeed();
        assert!(epoch(&mount, &data, 0) > 0 && mount.stats().tier("disk", "errors") > errors, "{change}");
        wait_until("the file is handed over again", || reads_in_epoch(&mount, &data) == 0);
    }
    assert_short(&mount.unmount());
}

#[test]
fn copied_cache_file_is_checked_once_for_all_who_open_it() {
    let sandbox = Sandbox::new();
    let (data, backing) = cached_file(&sandbox);
    shell(r#"cp "$1" "$1.copy"; mv "$1.copy" "$1""#).arg(&backing).succeed();
    let mount = sandbox.mount(&FLAGS);
    fs::metadata(mount.join(&data.files[0].0)).unwrap();
    let before = mount.stats().count("cache.disk:get:read_data");
    thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| data.read_epoch(&mount.path, 0)))));
    let stats = mount.stats();
    assert_eq!([stats.count("cache.disk:get:read_data") - before, stats.count("fs:read")], [4, 0]);
}

#[test]
fn opens_before_and_after_a_file_is_cached_or_evicted_all_work() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[3 * MIB + 5]);
    let (mount, (name, content)) = (sandbox.mount(&FLAGS), &data.files[0]);
    let opened_cold = File::open(mount.join(name)).unwrap();
    data.read_epoch(&mount.path, 0);
    wait_until_written(&mount, "disk", data.bytes());
    assert!(reads_in_epoch(&mount, &data) > 0 && rest_of(&opened_cold) == *content);
    drop(opened_cold);

    let opened_warm = wait_for("the file is handed over", || {
        Some(File::open(mount.join(name)).unwrap()).filter(|_| reads_in_epoch(&mount, &data) == 0)
    });
    cache_command(&sandbox.cache, "clear").expect_code(0);
    assert!(reads_in_epoch(&mount, &data) == 0 && rest_of(&opened_warm) == *content);
    drop(opened_warm);
    wait_until("the file is fetched again", || epoch(&mount, &data, 0) > 0);
}

#[test]
fn racing_opens_closes_and_evictions_never_fail() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[MIB + 1; 3]);
    let mount = sandbox.mount(&[&FLAGS[..], &["--disk-size=3500KiB", "--eviction=lru"]].concat());
    thread::scope(|scope| {
        for reader in 0..4 {
            let (data, mount) = (&data, &mount);
            scope.spawn(move || {
                for round in 0..15 {
                    data.read_epoch(&mount.path, reader * 100 + round);
                    data.drop_pages(&mount.path);
                }
            });
        }
    });
    assert_eq!(lines_with(&mount.unmount(), "warning"), 0);
}

#[test]
fn without_the_privilege_it_warns_once_and_reads_normally() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[2 * MIB; 3]);
    mounted_epoch(&sandbox, &data, &FLAGS);
    // Root of a user namespace may mount, but may not hand files to the kernel.
    let script = r#"warmfs=$1; shift
        "$warmfs" mount source mount --cache-dir cache --log-file log "$@"
        trap '"$warmfs" unmount mount' EXIT
        diff -r source mount
        "$warmfs" stats mount --json"#;
    let mut command = program("unshare");
    command.args(["--user", "--map-root-user", "--mount", "bash"]).args(shell(script).get_args());
    let stats = Stats(command.arg(WARMFS).args(FLAGS).current_dir(sandbox.path("")).run().json());
    assert!(stats.count("fs:read") > 0 && stats.tier("source", "bytes_read") == 0);
    let log = fs::read_to_string(sandbox.path("log")).unwrap();
    assert_eq!([lines_with(&log, "warning"), lines_with(&log, "CAP_SYS_ADMIN")], [1, 1], "{log}");
}
