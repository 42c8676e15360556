//! The index: a start costs the same on a cache of any size, and the cap outlives whatever happens to a process.

use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

use super::*;

const MOST_CALLS: u64 = 5000;

fn entry_count() -> usize {
    std::env::var("WARMFS_ENTRIES").map_or(sized(8000, 500_000), |count| count.parse().unwrap())
}

/// `warmfs`, with the system calls of all its processes counted into `log`.
fn traced_warmfs(log: &Path) -> Command {
    let mut command = program("strace");
    command.args(["-f", "-c", "-U", "calls,name", "-o"]).arg(log).arg(WARMFS);
    command
}

fn calls_in(log: &Path) -> u64 {
    let counts = fs::read_to_string(log).unwrap();
    let total = counts.lines().find(|line| line.ends_with("total")).unwrap();
    total.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn run_on_a_large_full_cache_makes_few_calls_and_stores_at_once() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[100 * KIB; 3]);
    let count = entry_count();
    plant_entries(&sandbox.cache.join("mount-v1"), count);
    let bytes = cache_command(&sandbox.cache, "info").json()["bytes"].to_string();
    let flags = ["--disk-size", &bytes, "--eviction=lru"];

    let log = sandbox.path("calls");
    let mut run = traced_warmfs(&log);
    run.arg("run").args(flags).arg("--cache-dir").args([&sandbox.cache, &sandbox.source]);
    run.args(["--", "sleep", &sized(2, 20).to_string()]).succeed();
    let mount = sandbox.mount(&flags);
    let memory = memory_of(&mount, "RssAnon");
    println!(
        "{count} entries: {} calls, {} KiB of {} KiB",
        calls_in(&log),
        memory / KIB,
        memory_of(&mount, "VmRSS") / KIB
    );
    assert!(calls_in(&log) < MOST_CALLS && memory < 20 * MIB);

    epoch(&mount, &data, 0);
    mount.unmount();
    assert_eq!(mounted_epoch(&sandbox, &data, &flags), 0);
    assert!(allocated_bytes(&sandbox.cache.join("mount-v1")) <= bytes.parse().unwrap());
}

#[test]
fn server_restarts_on_a_large_store_with_few_calls() {
    let sandbox = Sandbox::new();
    let count = entry_count();
    plant_entries(&sandbox.cache.join("server-v1"), count);
    let has_counted = |url: &str| {
        let metrics = program("curl").args(["-s", &format!("{url}/metrics")]).run().stdout;
        metrics.contains(&format!("warmfs_server_entries {count}\n"))
    };
    let server = Serve::start(&sandbox.cache, &[]);
    let (url, address) = (server.url(), server.address.to_string());
    wait_until("the store has an index", || has_counted(&url));
    server.stop().expect_code(0);

    let log = sandbox.path("calls");
    let mut serve = traced_warmfs(&log);
    let tracer =
        serve.args(["serve", "--disk-size=100GiB", "--listen", &address, "--cache-dir"]).arg(&sandbox.cache).start();
    wait_until("the server listens", || tracer.stderr().contains("listening"));
    let put =
        program("curl").args(["-s", "-w", "%{http_code}", "-X", "PUT", "-d", "body", &format!("{url}/key")]).succeed();
    assert_eq!(put, "201");
    let server = fs::read_to_string(format!("/proc/{0}/task/{0}/children", tracer.pid().as_raw_nonzero())).unwrap();
    let status = fs::read_to_string(format!("/proc/{}/status", server.trim())).unwrap();
    kill_process(Pid::from_raw(server.trim().parse().unwrap()).unwrap(), Signal::TERM).unwrap();
    tracer.finish().expect_code(0);
    println!("{count} entries: {} calls, {:?}", calls_in(&log), status.lines().find(|line| line.starts_with("VmRSS")));
    assert!(calls_in(&log) < MOST_CALLS);
}

#[test]
fn cap_holds_through_kills_and_their_room_comes_back() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[[60 * KIB; 200].as_slice(), &[2 * MIB; 4]].concat());
    let cap = 6 * MIB as u64;
    let flags = ["--memory-size=0", "--disk-size=6MiB", "--eviction=lru"];
    for round in 1..=sized(4, 40) as u64 {
        let mount = mount_beside(&sandbox, &sandbox.source, &format!("mount-{round}"), &flags);
        let reader = shell(r#"find "$1" -type f | shuf | xargs -P 4 -n 4 cksum"#).arg(&mount.path).start();
        wait_until_written(&mount, "disk", (1 + round % 4) * MIB as u64);
        mount.crash();
        reader.finish();
        assert!(allocated_bytes(&sandbox.cache) <= cap, "round {round}");
    }
    let fitting = Dataset { files: data.files[..88].to_vec() };
    let mount = sandbox.mount(&flags);
    wait_until_cached(&mount, &fitting);
    mount.unmount();
    assert!(allocated_bytes(&sandbox.cache) <= cap);
}

#[test]
fn stopped_holder_of_the_index_delays_no_hit_and_stops_no_store_for_good() {
    const HOLD: &str = "import os, signal, sqlite3, sys
index = sqlite3.connect(sys.argv[1], isolation_level=None)
index.execute('BEGIN EXCLUSIVE')
index.execute('DELETE FROM entries')
print('held', flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
";
    let sandbox = Sandbox::new();
    let mut old = files_of(&sandbox, &[100 * KIB; 30]);
    let new = Dataset { files: old.files.split_off(15) };
    let flags = ["--memory-size=0", "--disk-size=2MiB", "--eviction=lru"];
    capped_epoch(&sandbox, &old, &flags);
    let holder = program("python3").args(["-c", HOLD]).arg(sandbox.cache.join("mount-v1/index-v1")).start();
    wait_until("the index is held", || holder.stdout().contains("held"));

    let mount = sandbox.mount(&flags);
    assert_eq!(epoch(&mount, &old, 0), 0);
    wait_until("the index is replaced", || mount.log().contains("making a new index"));
    wait_until_cached(&mount, &new);
    assert_short(&mount.unmount());
    assert_eq!(mounted_epoch(&sandbox, &new, &flags), 0);
    assert!(allocated_bytes(&sandbox.cache) <= 2 * MIB as u64);
}
