//! One fetch for a cluster: mounts that start together read the source once, whatever becomes of one of them.

use std::io::{Read, Write};
use std::sync::Barrier;
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use super::node;
use super::recipes::three_servers;
use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Job {
    LargeFile,
    OneOrder,
    OwnOrders,
}

fn metric(server: &Serve, name: &str) -> u64 {
    let (mut stream, mut text) = (server.connect(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut text).unwrap();
    text.split(&format!("\nwarmfs_server_{name}_total ")).nth(1).unwrap().lines().next().unwrap().parse().unwrap()
}

fn together(mounts: &[Mount], job: impl Fn(usize, &Mount) + Sync) {
    let (start, job) = (&Barrier::new(mounts.len()), &job);
    thread::scope(|scope| {
        for (index, mount) in mounts.iter().enumerate() {
            scope.spawn(move || (start.wait(), job(index, mount)));
        }
    });
}

fn source_bytes(mounts: &[Mount]) -> u64 {
    mounts.iter().map(|mount| mount.stats().tier("source", "bytes_read")).sum()
}

/// Each job has a directory of its own, so one set of mounts is cold for all three.
#[track_caller]
fn read_about_one_copy(sandbox: &Sandbox, machines: usize, url: &str, servers: &[Serve]) {
    let jobs = [Job::LargeFile, Job::OneOrder, Job::OwnOrders].map(|job| {
        let (count, size) = if matches!(job, Job::LargeFile) { (1, 16 * MIB) } else { (60, 4 * KIB) };
        let root = sandbox.directory(sandbox.source.join(format!("{job:?}")));
        (job, Dataset::create(&root, 1, count, size..=size))
    });
    settle(&sandbox.source);
    let source = sandbox.slow_source(SlowOptions::delay_ms(2));
    let mount = |index| node(sandbox, source.path(), &format!("node{index}"), &["--remote", url]);
    let mounts: Vec<_> = (0..machines).map(mount).collect();
    let takeovers = || servers.iter().map(|server| metric(server, "lease_takeovers")).sum::<u64>();
    for (job, data) in &jobs {
        together(&mounts, |index, mount| {
            data.read_epoch(
                &mount.join(format!("{job:?}")),
                if matches!(job, Job::OwnOrders) { index as u64 } else { 0 },
            );
        });
        let (read, size) = match job {
            // It comes first. The source would also count what its kernel read ahead, and dropped at the next open.
            Job::LargeFile => (source_bytes(&mounts), data.bytes()),
            _ => (source.bytes_read_under(format!("{job:?}")), data.bytes()),
        };
        // On a busy machine a holder is late now and then, and its block is read again. The benchmark tells how often.
        let late = takeovers() * data.files[0].1.len().min(MIB) as u64;
        let most = (size * 115 / 100 + late).min(size * (1 + machines as u64 / 4));
        assert!((size..=most).contains(&read), "{job:?}: {read} bytes for {size}, {late} of them late");
    }
    assert!(mounts.iter().all(|mount| mount.stats().tier("http", "errors") == 0));
}

#[test]
fn four_cold_mounts_read_one_copy() {
    let _turn = take_precedence();
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    read_about_one_copy(&sandbox, 4, &server.url(), &[server]);
}

#[test]
fn sixteen_cold_mounts_read_one_copy() {
    let _turn = take_precedence();
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    read_about_one_copy(&sandbox, 16, &server.url(), &[server]);
}

#[test]
fn four_cold_mounts_read_one_copy_through_nginx_over_three_servers() {
    let _turn = take_precedence();
    let sandbox = Sandbox::new();
    let (servers, front) = three_servers(&sandbox);
    read_about_one_copy(&sandbox, 4, &front.url(), &servers);
    assert!(servers.iter().all(|server| metric(server, "leases") > 0));
}

#[test]
fn sixteen_cold_mounts_read_one_copy_through_nginx_over_three_servers() {
    let _turn = take_precedence();
    let sandbox = Sandbox::new();
    let (servers, front) = three_servers(&sandbox);
    read_about_one_copy(&sandbox, 16, &front.url(), &servers);
}

#[test]
fn mounts_that_list_a_directory_together_build_one_listing() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 20, 1..=1);
    settle(&sandbox.source);
    let (server, source) = (Serve::start(&sandbox.cache, &[]), sandbox.slow_source(SlowOptions::delay_ms(5)));
    let mounts = ["a", "b", "c", "d"].map(|name| node(&sandbox, source.path(), name, &["--remote", &server.url()]));
    together(&mounts, |_, mount| assert_eq!(names_in(&mount.join("d00")).len(), 20));
    // A busy machine may make the first builder late.
    assert!(source.count_under(Call::List, "d00") <= 1 + metric(&server, "lease_takeovers").min(1));
}

/// Machines with a view of the source each, so that one alone can be made slow.
struct Cluster {
    mounts: Vec<Mount>,
    sources: Vec<SlowSource>,
    data: Dataset,
}

impl Cluster {
    /// One machine for each remote. They have listed the files and read none.
    fn start(sandbox: &Sandbox, files: usize, remotes: &[&str]) -> Self {
        let data = Dataset::create(&sandbox.source, 1, files, 8 * KIB..=8 * KIB);
        settle(&sandbox.source);
        let machine = |(index, remote): (usize, &&str)| {
            let view = sandbox.directory(format!("view{index}"));
            let source = SlowSource::mount(&sandbox.source, &view, SlowOptions::default()).unwrap();
            // Checks take leases too, in the background.
            let flags = ["--namespace=shared", "--trust-listings", "--remote", remote];
            let mount = node(sandbox, &view, &format!("node{index}"), &flags);
            names_in(&mount.path);
            names_in(&mount.join("d00"));
            (mount, source)
        };
        // One more goes first, so that none of them is still sending a listing when the test begins.
        let (lister, _source) = machine((remotes.len(), &remotes[0]));
        lister.unmount();
        let (mounts, sources) = remotes.iter().enumerate().map(machine).unzip();
        Self { mounts, sources, data }
    }

    /// Has the first machine take the lease of one more file, and hang in its source.
    fn stall_on(&self, file: usize) -> Process {
        let (name, hung) = (&self.data.files[file].0, self.sources[0].hung_calls());
        self.sources[0].inject(Call::Read, name, Fault::Hang);
        let reader = program("cksum").arg(self.mounts[0].join(name)).start();
        wait_until("the holder is reading", || self.sources[0].hung_calls() > hung);
        reader
    }
}

#[test]
fn holder_that_is_killed_or_stopped_loses_its_leases() {
    for signal in [Signal::KILL, Signal::STOP] {
        let sandbox = Sandbox::new();
        let server = Serve::start(&sandbox.cache, &[]);
        let cluster = Cluster::start(&sandbox, 4, &[&server.url(), &server.url()]);
        let worker = Pid::from_raw(cluster.mounts[0].worker_pid() as i32).unwrap();
        let _readers: Vec<_> = (0..4).map(|file| cluster.stall_on(file)).collect();
        // So that no keeper starts another.
        cluster.mounts[0].signal(signal);
        let _already_gone = kill_process(worker, signal);
        cluster.data.read_epoch(&cluster.mounts[1].path, 0);
        // On a busy machine the waiter may give up on the oldest before they lapse.
        assert!((1..=4).contains(&metric(&server, "lease_takeovers")), "{signal:?}");
        assert_eq!(cluster.mounts[1].stats().tier("http", "errors"), 0);
        cluster.sources[0].heal();
    }
}

#[test]
fn holder_whose_source_hangs_keeps_its_leases_and_is_waited_for_once() {
    let _turn = take_precedence();
    assert_in_four_attempts("no lease lapses, and only the first is waited for", || {
        let sandbox = Sandbox::new();
        let server = Serve::start(&sandbox.cache, &[]);
        let cluster = Cluster::start(&sandbox, 8, &[&server.url(), &server.url()]);
        let _readers: Vec<_> = (0..8).map(|file| cluster.stall_on(file)).collect();
        let (name, content) = cluster.data.files.last().unwrap();
        assert!(cluster.mounts[1].read(name) == *content);
        let held = metric(&server, "held");
        // The other leases are older, so the waiter's patience with them has run out too.
        cluster.data.read_epoch(&cluster.mounts[1].path, 0);
        let (held_in_all, takeovers) = (metric(&server, "held"), metric(&server, "lease_takeovers"));
        cluster.sources[0].heal();
        println!("{held} of {held_in_all} waits were for the first file; {takeovers} takeovers");
        held > 0 && held_in_all == held && takeovers == 0
    });
}

#[test]
fn holder_whose_puts_are_refused_gives_its_leases_back_and_takes_no_more() {
    assert_in_four_attempts("the lease is given back before it lapses", || {
        let sandbox = Sandbox::new();
        let server = Serve::start(&sandbox.cache, &[]);
        let rules = format!("if ($request_method = PUT) {{ return 403; }} proxy_pass {};", server.url());
        let refusing =
            Nginx::with_config(&sandbox, &format!("server {{ listen @ADDRESS@; location / {{ {rules} }} }}"));
        let cluster = Cluster::start(&sandbox, 20, &[&server.url(), &refusing.url()]);
        let (refused, before) = (&cluster.mounts[1], metric(&server, "leases"));
        refused.read(&cluster.data.files[0].0);
        wait_until("the lease is given back", || refusing.count("PUT", 403) > 0 && refusing.count("HEAD", 204) > 0);
        wait_until("the refusal is counted", || refused.stats().tier("http", "errors") > 0);
        cluster.data.read_epoch(&refused.path, 0);
        assert_eq!(metric(&server, "leases") - before, 1);
        cluster.data.read_epoch(&cluster.mounts[0].path, 0);
        metric(&server, "lease_takeovers") == 0
    });
}

#[test]
fn source_that_takes_longer_than_a_hold_is_still_read_about_once() {
    let _turn = take_precedence();
    assert_in_four_attempts("the source is read about once, and no request outlasts the proxy", || {
        let sandbox = Sandbox::new();
        let server = Serve::start(&sandbox.cache, &[]);
        let rules = format!("proxy_pass {}; proxy_read_timeout 2s;", server.url());
        let front = Nginx::with_config(&sandbox, &format!("server {{ listen @ADDRESS@; location / {{ {rules} }} }}"));
        let cluster = Cluster::start(&sandbox, 3, &[front.url().as_str(); 4]);
        cluster.sources.iter().for_each(|source| source.set_bandwidth(4 * KIB as u64));
        together(&cluster.mounts, |_, mount| cluster.data.read_epoch(&mount.path, 0));
        let files = source_bytes(&cluster.mounts).div_ceil(8 * KIB as u64);
        let errors: u64 = cluster.mounts.iter().map(|mount| mount.stats().tier("http", "errors")).sum();
        println!("{files} files read, {errors} errors");
        // Without leases, 12.
        files <= 5 && errors == 0
    });
}
