//! Each piece of advice that ends a run is followed, and its cause must then be gone.
//!
//! A cause is several seconds of sleeping in all, so that a stall elsewhere cannot win the verdict.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use super::{number, report};
use crate::support::{
    Answer, Call, Dataset, KIB, MIB, Run, Sandbox, ScriptedServer, SlowOptions, SlowSource, WARMFS, seeded_bytes,
    settle,
};

const READ_ALL: &str = "cat d0*/* >/dev/null";

/// A slow directory, and a cache that lasts from job to job.
struct Site {
    slow: SlowSource,
    cache: PathBuf,
    sandbox: Sandbox,
}

struct Ending {
    figures: String,
    advice: String,
    report: Value,
}

impl Site {
    fn new(delay_ms: u64, fill: impl FnOnce(&Sandbox)) -> Self {
        let sandbox = Sandbox::new();
        fill(&sandbox);
        settle(&sandbox.source);
        let options = SlowOptions::delay_ms(delay_ms);
        // In RAM, so that a stall of the machine's disk cannot become the cause.
        Self { slow: sandbox.slow_source(options), cache: sandbox.tmpfs("ram", "size=1g"), sandbox }
    }

    fn with_files(delay_ms: u64, count: usize, size: usize) -> Self {
        Self::new(delay_ms, |sandbox| drop(Dataset::create(&sandbox.source, 1, count, size..=size)))
    }

    /// Runs a script in the slow directory. The source's counts are then the job's.
    fn run(&self, flags: &[&str], script: &str) -> Ending {
        self.slow.reset_counts();
        let mut command = self.sandbox.warmfs();
        command.args(["run", "--trace", "trace", "--cache-dir"]).arg(&self.cache).args(flags);
        let finished = command.args(["slow", "--", "bash", "-ec", &format!("cd slow; {script}")]).run().expect_code(0);
        // `run` does not wait long for a keeper that is slow to end.
        self.sandbox.wait_until_jobs_end();
        let lines = finished.stderr.lines().skip_while(|line| !line.starts_with("warmfs: read "));
        let lines: Vec<&str> = lines.filter(|line| !line.contains("warning")).collect();
        assert!((1..=3).contains(&lines.len()), "one short summary: {}", finished.stderr);
        Ending { figures: lines[0].into(), advice: lines[1..].join("\n"), report: report(&self.sandbox.path("trace")) }
    }

    fn prefetch(&self, flags: &[&str]) {
        self.run(flags, &format!("{WARMFS} prefetch ."));
    }
}

impl Ending {
    /// Both the closing lines and the report must say it.
    #[track_caller]
    fn expect(&self, words: &str) -> &Self {
        assert!(self.advice.contains(words), "no `{words}` in:\n{}\n{}\n{}", self.figures, self.advice, self.report);
        assert!(self.report["advice"].to_string().contains(words), "no `{words}` in {:#}", self.report);
        self
    }

    #[track_caller]
    fn expect_no(&self, words: &str) -> &Self {
        let all = format!("{}\n{}", self.advice, self.report["advice"]);
        assert!(!all.contains(words), "`{words}` in {all}");
        self
    }

    fn word_after(&self, words: &str) -> &str {
        self.expect(words).advice.split_once(words).unwrap().1.split([' ', ':', ',', '.']).next().unwrap()
    }

    fn waited_us(&self, cause: &str) -> f64 {
        number(&self.report["waits"][format!("{cause}_us")])
    }
}

#[test]
fn listing_and_checkpoints_are_never_told_immutable() {
    let site = Site::with_files(2, 120, KIB);
    let glance = site.run(&[], "ls");
    assert_eq!((glance.advice.as_str(), &glance.report["advice"]), ("", &serde_json::json!([])));
    site.run(&[], "ls -lR").expect_no("--immutable");
    site.run(&[], &format!("{READ_ALL}; echo weights >last.tmp; mv last.tmp last")).expect_no("--immutable");
}

#[test]
fn checks_are_ended_by_immutable_and_then_by_trusting_listings_and_each_says_its_price() {
    let site = Site::with_files(2, 120, KIB);
    let epochs = format!("for epoch in 1 2 3; do {READ_ALL}; done");
    site.run(&[], &epochs).expect("use --immutable").expect("misses later changes");
    let asked = site.slow.count(Call::Stat);
    site.prefetch(&["--immutable"]);
    site.run(&["--immutable"], &epochs).expect_no("--immutable");
    assert!(site.slow.count(Call::Stat) * 2 < asked, "{} against {asked}", site.slow.count(Call::Stat));

    site.slow.set_delay(Duration::from_millis(100));
    site.run(&["--immutable"], READ_ALL).expect("use --trust-listings").expect("misses such an edit");
    site.run(&["--immutable", "--trust-listings"], READ_ALL).expect_no("--trust-listings");
    assert!(site.slow.count(Call::Stat) < 40, "{}", site.slow.count(Call::Stat));
}

#[test]
fn dataset_that_a_full_cache_keeps_out_is_kept_at_the_advised_size() {
    let site = Site::with_files(10, 200, 40 * KIB);
    let flags = |size| ["--immutable", "--read-ahead=off", "--disk-size", size];
    site.run(&flags("3MiB"), "cat d00/* >/dev/null");
    let full = site.run(&flags("3MiB"), "cat d01/* >/dev/null");
    let size = full.expect("The disk cache was full").word_after("raise --disk-size to ");
    site.run(&flags(size), "cat d01/* >/dev/null").expect_no("was full");
    site.run(&flags(size), "cat d01/* >/dev/null");
    assert_eq!(site.slow.bytes_read(), 0);
}

#[test]
fn several_epochs_in_a_full_cache_are_told_one_size_that_counts_each_file_once() {
    let site = Site::with_files(10, 100, 40 * KIB);
    let epoch = "for file in d00/*; do dd if=$file of=/dev/null bs=1M iflag=direct status=none; done";
    let flags = ["--immutable", "--read-ahead=off", "--memory-size=0", "--disk-size=2MiB"];
    let ending = site.run(&flags, &[epoch; 3].join("; "));
    let advice = ending.expect("The disk cache was full").report["advice"].to_string();
    assert_eq!(advice.matches("--disk-size to").count(), 1, "{advice}");
    assert!(advice.contains("the hit rate would go"), "{advice}");
    let size = ending.advice.split_once("raise --disk-size to ").unwrap().1.split('.').next().unwrap();
    assert!(
        size.parse::<bytesize::ByteSize>().unwrap() <= bytesize::ByteSize::mib(8),
        "4 MB were counted for each epoch: {}",
        ending.advice
    );
}

#[test]
fn scratch_files_on_a_local_disk_end_the_wait_for_writes() {
    let site = Site::with_files(50, 1, KIB);
    let job = |to: &str| format!("cat d00/* >/dev/null; dd if=/dev/zero of={to} bs=4k count=100 status=none");
    site.run(&[], &job("scratch")).expect("Write to a local disk");
    site.run(&[], &job("../scratch")).expect_no("writes");
    assert_eq!(site.slow.count(Call::Write), 0);
}

#[test]
fn remote_that_is_slower_than_the_source_is_left_out_and_one_that_has_everything_is_told_apart() {
    let site = Site::with_files(0, 10, KIB);
    let server = ScriptedServer::start(|request| {
        if request.method == "GET" {
            std::thread::sleep(Duration::from_millis(500));
        }
        Answer::Store
    });
    let url = server.url();
    let flags = ["--immutable", "--disk-size=0", "--read-ahead=off", "--remote", &url];
    site.run(&flags, READ_ALL).expect("go without the remote");
    assert_eq!(site.run(&flags[..3], READ_ALL).expect_no("remote takes").waited_us("http"), 0.0);
    let busy_us = site.run(&flags, READ_ALL).expect("nearer or less busy server").waited_us("http");
    server.set_script(|_| Answer::Store);
    let idle_us = site.run(&flags, READ_ALL).waited_us("http");
    assert!(idle_us < busy_us / 2.0 && site.slow.bytes_read() == 0, "{idle_us} against {busy_us}");
}

#[test]
fn cache_on_a_slow_disk_is_moved() {
    let mut site = Site::with_files(0, 50, KIB);
    let backing = site.sandbox.directory("backing");
    let disk = SlowSource::mount(&backing, &site.sandbox.directory("disk"), SlowOptions::default()).unwrap();
    let quick = std::mem::replace(&mut site.cache, disk.path().into());
    site.prefetch(&["--immutable"]);
    disk.set_delay(Duration::from_millis(30));
    site.run(&["--immutable", "--read-ahead=off"], READ_ALL).expect("Move the cache");
    site.cache = quick;
    site.prefetch(&["--immutable"]);
    site.run(&["--immutable"], READ_ALL).expect_no("Move the cache");
    assert_eq!(site.slow.bytes_read(), 0);
}

#[test]
fn lock_that_is_held_for_less_time_is_no_cause() {
    let site = Site::with_files(0, 1, KIB);
    let job = "exec 3>>lock; flock 3; flock lock true 3>&- & sleep 5; flock -u 3; wait";
    site.run(&[], job).expect("Hold them for less time");
    let job = "exec 3>>lock; flock 3; flock -u 3; flock lock true 3>&- & sleep 5; wait";
    site.run(&[], job).expect_no("Hold them");
}

#[test]
fn one_pass_over_parts_of_a_file_charts_what_the_source_sent_and_predicts_no_hits() {
    let site = Site::new(1, |sandbox| drop(sandbox.write("table", seeded_bytes(1, 24 * MIB))));
    // Two columns, one after the other, of row groups that are smaller than a block.
    let job = "exec python3 -I -c \"
import os
table = os.open('table', os.O_RDONLY)
[os.pread(table, 8192, (group << 20) + column) for column in (1 << 18, 3 << 18) for group in range(24)]\"";
    let found = site.run(&["--immutable"], job).expect_no("sequential").report.clone();
    let sent = found["source"]["bytes_read"].as_u64().unwrap();
    assert!(sent > 0 && sent <= site.slow.bytes_read());
    site.sandbox.warmfs().args(["report", "trace", "--html", "page"]).succeed();
    let page = std::fs::read_to_string(site.sandbox.path("page")).unwrap();
    assert!(page.contains(&format!("source {}", bytesize::ByteSize(sent).display().iec())), "{page}");
    assert_eq!(number(&found["working_set"]["repeated_share"]), 0.0, "{found:#}");
    assert_eq!(found["predicted_hit_rates"], serde_json::json!([]));
}

#[test]
fn pytorch_job_that_waited_is_told_of_lookahead_and_then_finds_its_files_ready() {
    let site = Site::with_files(25, 60, KIB);
    let python = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools/torch/bin/python");
    let job = format!(
        "exec {} -BP -c \"
import glob, time, torch.utils.data
class Files(list):
    def __getitem__(self, index):
        with open(super().__getitem__(index), 'rb') as file:
            return len(file.read())
for _ in torch.utils.data.DataLoader(Files(glob.glob('d0*/*')), 4, shuffle=True):
    time.sleep(0.1)\"",
        python.display()
    );
    site.run(&["--disk-size=0"], &job).expect("warmfs run --lookahead");
    let ending = site.run(&["--disk-size=0", "--lookahead"], &job);
    ending.expect_no("--lookahead").expect_no("could not help");
    assert!(ending.figures.contains("hinted reads were ready in time"), "{}", ending.figures);
    assert!(number(&ending.report["read_ahead"]["hinted_ready"]) > 0.0, "{:#}", ending.report);
}

#[test]
fn hints_that_come_late_from_a_narrow_source_are_in_time_after_a_prefetch() {
    let site = Site::with_files(1, 40, 100 * KIB);
    // So narrow that the hints are still on their way when a busy machine has started the reader.
    site.slow.set_bandwidth(600 * KIB as u64);
    let job = format!(
        r#"ls d00/* >../list; {WARMFS} prefetch . --files-from ../list --follow &
        until {WARMFS} stats --json . | grep -q 'hinted_files": [1-9]'; do sleep 0.02; done
        xargs cat <../list >/dev/null; wait"#
    );
    site.run(&["--immutable"], &job).expect("hinted files came late").expect("`warmfs prefetch`");
    site.prefetch(&["--immutable"]);
    site.run(&["--immutable"], &job).expect_no("came late");
    assert_eq!(site.slow.bytes_read(), 0);
}

#[test]
fn job_without_a_loader_is_told_to_hint_and_then_why_its_hints_matched_nothing() {
    let site = Site::with_files(50, 40, KIB);
    let run = |hint: &str| {
        let job = format!(
            "exec python3 -B -c \"
import glob, threading, warmfs
names = glob.glob('d0*/*')
{hint}
[thread.join() for thread in threading.enumerate() if thread.name == 'warmfs']
[open(name, 'rb').read() for name in names]\""
        );
        site.run(&["--immutable", "--disk-size=0", "--read-ahead=off", "--lookahead"], &job)
    };
    run("").expect("Lookahead could not help").expect("warmfs.hint()");
    let wrong = run("warmfs.hint([name + chr(10) for name in names])");
    wrong.expect("No hint matched a read").expect_no("could not help");
    assert!(wrong.figures.contains("no read was seen of any hinted file (40 hinted)"), "{}", wrong.figures);
    let right = run("warmfs.hint(names)");
    right.expect_no("No hint").expect_no("could not help");
    assert!(right.figures.contains("40 of 40 hinted reads were ready in time"), "{}", right.figures);
}
