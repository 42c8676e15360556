//! What the source's own answer costs: calls to the source, beside those of the same program without warmfs.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use crate::support::*;

const FILES: u64 = 60;

/// Each program, and the stats that it costs besides: one that checks each file after it is read, and where the client
/// caches nothing, one for each call by name that would need no attributes, such as `getxattr`.
const PROGRAMS: [(&str, u64); 5] = [
    ("ls -lR package", FILES),
    ("ls -f package/inner", 0),
    ("git -c core.preloadIndex=false --no-optional-locks status --short", 0),
    ("/usr/bin/python3 -BSc 'import package.inner'", FILES + 2),
    ("cat package/inner/m*.py", FILES),
];

fn write_package(sandbox: &Sandbox) {
    let mut imports = String::new();
    for index in 0..FILES {
        sandbox.write(format!("package/inner/m{index}.py"), format!("value = {index}\n"));
        imports += &format!("from . import m{index}\n");
    }
    sandbox.write("package/inner/__init__.py", imports);
    sandbox.write("package/__init__.py", "\n");
}

fn run_in(directory: &Path, script: &str) -> String {
    shell(&format!("cd \"$1\"; {script}")).arg(directory).env("GIT_CONFIG_GLOBAL", "/dev/null").succeed()
}

fn calls(slow: &SlowSource) -> u64 {
    Call::ALL.iter().map(|call| slow.count(*call)).sum()
}

#[test]
fn cold_programs_make_the_calls_of_the_bare_source_and_at_most_one_stat_more_for_each_file() {
    let sandbox = Sandbox::new();
    write_package(&sandbox);
    settle(&sandbox.source);
    // So that git goes by sizes and times, though inode numbers differ.
    run_in(&sandbox.source, "git init -q; git config core.checkStat minimal; git add .");
    settle(&sandbox.source);
    let mut too_costly = Vec::new();
    for attr_timeout in [Duration::ZERO, Duration::from_secs(3600)] {
        for (index, (script, extra_stats)) in PROGRAMS.into_iter().enumerate() {
            let cold_source = || sandbox.slow_source(SlowOptions { attr_timeout, delay: Duration::from_micros(500) });
            let slow = cold_source();
            let expected = run_in(slow.path(), script);
            let bare = calls(&slow);
            drop(slow);

            let slow = cold_source();
            let cache = sandbox.directory(format!("cache-{index}-{attr_timeout:?}"));
            let mount = sandbox.mount_with(slow.path(), &sandbox.mountpoint, &cache, &[]);
            slow.reset_counts();
            assert_eq!(run_in(&mount.path, script), expected);
            let ours = calls(&slow);
            println!("{script}, attributes kept for {attr_timeout:?}: {ours} calls, bare {bare}");
            // A directory is looked at again each second, and a busy machine takes several.
            if ours > bare + bare / 10 + extra_stats + 12 {
                too_costly.push((script, attr_timeout, ours, bare));
            }
            mount.unmount();
        }
    }
    assert_eq!(too_costly, []);
}

#[test]
fn checkpoint_costs_the_writes_that_it_costs_the_bare_source() {
    let sandbox = Sandbox::new();
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    let tensor = seeded_bytes(1, 8 * MIB);
    let [bare, ours] = [slow.path().join("bare"), mount.join("ours")].map(|path| {
        slow.reset_counts();
        let mut file = fs::File::create(path).unwrap();
        file.write_all(b"a header").unwrap();
        file.write_all(&tensor[64..]).unwrap();
        slow.count(Call::Write)
    });
    assert!(ours <= bare + 1, "{ours} writes against {bare}");
}

#[test]
fn program_that_stats_a_listing_in_order_has_its_stats_made_in_parallel_and_once() {
    let sandbox = Sandbox::new();
    for index in 0..200 {
        sandbox.write(format!("many/{index}"), "");
    }
    let options = SlowOptions { delay: Duration::from_millis(10), attr_timeout: Duration::from_secs(3600) };
    let slow = sandbox.slow_source(options);
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.reset_counts();
    for entry in fs::read_dir(mount.join("many")).unwrap() {
        entry.unwrap().metadata().unwrap();
    }
    assert!(slow.peak_concurrency() >= 4, "{}", slow.peak_concurrency());
    assert!(slow.count(Call::Stat) <= 205, "{}", slow.count(Call::Stat));
}

#[test]
fn warm_open_makes_no_call_besides_the_stat_of_its_lookup() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    settle(&sandbox.source);
    // An open that comes a second after its lookup rightly asks the source again.
    assert_in_four_attempts("a hundred opens cost a hundred stats", || {
        let cache = tempfile::tempdir_in(sandbox.path("")).unwrap();
        let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, cache.path(), &[]);
        mount.read("file");
        wait_until("the file is stored", || mount.stats().tier("disk", "bytes_written") > 0);
        let before = mount.stats();
        for _ in 0..100 {
            assert_eq!(mount.read("file"), b"content");
        }
        let after = mount.stats();
        mount.unmount();
        let [stats, opens, reads] =
            ["source:stat", "source:open", "source:read"].map(|name| after.count(name) - before.count(name));
        println!("{stats} stats, {opens} opens, {reads} reads");
        assert!(stats >= 100 && reads == 0);
        stats <= 110 && opens == 0
    });
}

#[test]
fn find_by_size_costs_one_request_and_one_stat_for_each_entry() {
    let entries = sized(2000, 500_000) as u64;
    let sandbox = Sandbox::new();
    for index in 0..entries {
        fs::File::create(sandbox.source.join(index.to_string())).unwrap();
    }
    let mount = sandbox.mount(&[]);
    let find = program("find").arg(&mount.path).args(["-type", "f", "-size", "+0"]).start();
    assert_eq!(find.finish_within(10 * PATIENCE).expect_code(0).stdout, "");
    let stats = mount.stats();
    let requests: u64 = ["fs:lookup", "fs:stat", "fs:readdir"].iter().map(|name| stats.count(name)).sum();
    for count in [requests, stats.count("source:stat")] {
        assert!((entries..entries + entries / 5).contains(&count), "{count} for {entries} entries");
    }
    assert_eq!(stats.count("source:list"), 1);
}
