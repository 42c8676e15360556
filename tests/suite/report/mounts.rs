//! Reports on traces of real mounts: the right cause, and predictions that come true.

use std::path::PathBuf;
use std::sync::Barrier;
use std::time::Duration;
use std::{fs, thread};

use rand::prelude::*;

use super::{number, report, save};
use crate::support::*;

/// Of each slow call. A test's calls add up to several seconds, and so outweigh a stall of a busy machine.
const DELAY: Duration = Duration::from_millis(300);

/// So that a stall of the machine's disk cannot become the verdict.
fn cache_in_ram(sandbox: &Sandbox, name: &str) -> PathBuf {
    sandbox.tmpfs(name, "size=1g")
}

fn settled_dataset(sandbox: &Sandbox, count: usize) -> Dataset {
    let dataset = Dataset::create(&sandbox.source, 1, count, 10 * KIB..=60 * KIB);
    settle(&sandbox.source);
    dataset
}

#[test]
fn slow_source_is_named_and_a_warm_run_has_no_bottleneck() {
    let sandbox = Sandbox::new();
    let dataset = settled_dataset(&sandbox, 8);
    let (slow, server) = (sandbox.slow_source(SlowOptions::default()), ScriptedServer::start(|_| Answer::Store));
    let flags = ["--immutable", "--remote", &server.url(), "--remote-timeout=30s", "--trace", "cold"];
    let mount = sandbox.mount_with(slow.path(), &sandbox.mountpoint, &cache_in_ram(&sandbox, "ram"), &flags);
    slow.set_delay(DELAY);
    let bottleneck_of_epoch = |trace: &str, tier: &str| {
        dataset.read_epoch(&mount.path, 1);
        sandbox.warmfs().args(["trace", "stop", "mount"]).succeed();
        let found = report(&sandbox.path(trace));
        println!("{found:#}");
        assert_eq!(found["tiers"][tier]["bytes_read"], dataset.bytes());
        found["bottleneck"].clone()
    };
    assert_eq!(bottleneck_of_epoch("cold", "source"), "source");
    wait_until("every block is stored", || mount.stats().tier("disk", "bytes_written") >= dataset.bytes());
    // In so short a run, any stall is rightly the verdict.
    assert_in_four_attempts("a warm run has no bottleneck", || {
        dataset.drop_pages(&mount.path);
        sandbox.warmfs().args(["trace", "start", "mount", "warm"]).succeed();
        bottleneck_of_epoch("warm", "memory") == "none"
    });
}

#[test]
fn slow_server_is_named_whether_it_misses_or_hits() {
    let sandbox = Sandbox::new();
    let dataset = settled_dataset(&sandbox, 15);
    let server = ScriptedServer::start(|_| {
        thread::sleep(DELAY);
        Answer::Store
    });
    for tier in ["source", "http"] {
        let (cache, flags) = (
            cache_in_ram(&sandbox, &format!("cache-{tier}")),
            ["--remote", &server.url(), "--remote-timeout=30s", "--trace", "trace"],
        );
        let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, &cache, &flags);
        dataset.read_epoch(&mount.path, 1);
        mount.unmount();
        let found = report(&sandbox.path("trace"));
        assert_eq!(found["bottleneck"], "http", "{found:#}");
        assert_eq!(found["tiers"][tier]["bytes_read"], dataset.bytes());
    }
}

#[test]
fn remote_that_refuses_or_is_gone_comes_first_in_the_advice() {
    let sandbox = Sandbox::new();
    let dataset = settled_dataset(&sandbox, 4);
    let token = save(&sandbox, "token", "secret");
    let server = Serve::start(&sandbox.directory("served"), &["--token-file", token.to_str().unwrap()]);
    let advice = |flags: &[&str]| {
        let mount = sandbox.mount(&[&["--disk-size", "0", "--trace", "trace"], flags].concat());
        dataset.read_epoch(&mount.path, 1);
        mount.unmount();
        report(&sandbox.path("trace"))["advice"][0].to_string()
    };
    assert!(advice(&["--remote", &server.url()]).contains("answered 401: check --token-file"));
    assert!(!advice(&["--remote", &server.url(), "--token-file", "token"]).contains("The remote failed"));
    assert!(number(&report(&sandbox.path("trace"))["operations"]["cache.http:put"]["count"]) >= 4.0);
    let url = server.url();
    server.stop();
    assert!(advice(&["--remote", &url]).contains("got no answer"));
}

#[test]
fn two_mounts_contending_for_cold_blocks_are_told_so() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 12, 10 * KIB..=100 * KIB);
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions { attr_timeout: Duration::from_secs(600), ..SlowOptions::default() });
    let cache = cache_in_ram(&sandbox, "ram");
    let mounts = ["first", "second"].map(|name| {
        let flags = ["--immutable", "--read-ahead=off", "--trace", &format!("{name}.json")];
        sandbox.mount_with(slow.path(), &sandbox.directory(name), &cache, &flags)
    });
    mounts.iter().for_each(|mount| dataset.drop_pages(&mount.path));
    slow.set_delay(DELAY);
    // In step, since a reader that has once fallen behind finds everything cached.
    let next_file = Barrier::new(mounts.len());
    thread::scope(|scope| {
        for mount in &mounts {
            scope.spawn(|| {
                let is_wrong = |(name, content): &&(PathBuf, Vec<u8>)| {
                    next_file.wait();
                    !fs::read(mount.join(name)).is_ok_and(|read| read == *content)
                };
                assert_eq!(dataset.files.iter().filter(is_wrong).count(), 0);
            });
        }
    });
    for mount in mounts {
        mount.unmount();
    }
    sandbox.warmfs().args(["trace", "merge", "first.json", "second.json", "-o", "both.json"]).succeed();
    // Which of the two does the waiting is a race.
    let [first, second, both] = ["first.json", "second.json", "both.json"].map(|name| report(&sandbox.path(name)));
    assert!(first["bottleneck"] == "lock" || second["bottleneck"] == "lock", "{first:#}\n{second:#}");
    assert_eq!(both["bottleneck"], "lock", "{both:#}");
    assert!(both["advice"].to_string().contains("`warmfs prefetch` once before them"), "{both:#}");

    // The cache is now as `prefetch` would have left it.
    let mount = sandbox.mount_with(slow.path(), &sandbox.mountpoint, &cache, &["--immutable", "--trace", "later"]);
    dataset.read_epoch(&mount.path, 1);
    mount.unmount();
    assert_eq!(report(&sandbox.path("later"))["waits"]["lock_us"], 0.0);
}

/// Records epochs with room for everything, then runs them again with the size that was asked about.
fn assert_predictions_come_true(sandbox: &Sandbox, dataset: &Dataset, size: usize, on_running_mount: bool) {
    const EPOCHS: u64 = 4;
    let size_text = size.to_string();
    let recording = if on_running_mount { vec!["--immutable"] } else { vec!["--trace", "trace"] };
    let mount = sandbox.mount(&recording);
    if on_running_mount {
        sandbox.warmfs().args(["trace", "start", "mount", "trace"]).succeed();
    }
    for epoch in 0..EPOCHS {
        dataset.read_epoch(&mount.path, epoch);
        if on_running_mount {
            dataset.drop_pages(&mount.path);
        }
    }
    mount.unmount();
    let found = sandbox.warmfs().args(["report", "trace", "--json", "--disk-size", &size_text]).run().json();
    assert_eq!(found["working_set"]["bytes"], dataset.bytes());
    let predicted = found["predicted_hit_rates"].as_array().unwrap().iter().find(|point| point["cache_size"] == size);

    for eviction in ["epoch", "lru"] {
        let flags = [
            "--immutable",
            "--memory-size",
            "0",
            "--disk-size",
            &size_text,
            "--eviction",
            eviction,
            "--read-ahead=off",
        ];
        let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, &sandbox.directory(eviction), &flags);
        mount.wait_until_indexed();
        for epoch in 0..EPOCHS {
            let mut order = Vec::from_iter(&dataset.files);
            order.shuffle(&mut StdRng::seed_from_u64(epoch));
            for files in order.chunks(order.len() / 12) {
                for (name, content) in files {
                    assert!(mount.read(name) == *content);
                }
                // On a busy machine, blocks that wait for the disk would make the cache larger than it is.
                if eviction == "lru" {
                    wait_until("the disk has caught up", || {
                        let stats = mount.stats();
                        stats.tier("disk", "dropped") > 0
                            || stats.tier("disk", "bytes_written") >= stats.tier("source", "bytes_read")
                    });
                }
            }
            dataset.drop_pages(&mount.path);
        }
        let real = 1.0 - mount.stats().tier("source", "bytes_read") as f64 / (EPOCHS * dataset.bytes()) as f64;
        let predicted = number(&predicted.unwrap()[format!("{eviction}_hit_rate")]);
        eprintln!("{eviction}: predicted {predicted:.3}, real {real:.3}");
        assert!((predicted - real).abs() < 0.05, "{eviction}: predicted {predicted}, real {real}");
        mount.unmount();
    }
}

#[test]
fn hit_rate_predicted_from_opens_is_within_five_points_of_a_real_mount() {
    let sandbox = Sandbox::new();
    assert_predictions_come_true(&sandbox, &settled_dataset(&sandbox, 300), 6 * MIB, false);
}

#[test]
fn hit_rate_predicted_from_reads_of_large_files_is_within_five_points_of_a_real_mount() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 24, MIB / 2..=4 * MIB);
    settle(&sandbox.source);
    assert_predictions_come_true(&sandbox, &dataset, 36 * MIB, true);
}
