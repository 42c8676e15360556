//! Advice on traces of real mounts, and that following it helps: by what the source is then asked for.

use std::path::Path;
use std::time::Duration;

use serde_json::Value;

use super::{number, report, save};
use crate::support::{
    Answer, Dataset, KIB, Mount, Run, Sandbox, ScriptedServer, SlowOptions, SlowSource, drop_pages, program,
    seeded_bytes, settle,
};

/// A source, and a job that is run on it again and again.
struct Trial {
    slow: SlowSource,
    sandbox: Sandbox,
}

impl Trial {
    fn new(sandbox: Sandbox, delay_ms: u64) -> Self {
        settle(&sandbox.source);
        Self { slow: sandbox.slow_source(SlowOptions::delay_ms(delay_ms)), sandbox }
    }

    /// Runs the job with an empty cache, and gives its report. The source's counts are then the job's.
    fn run(&self, flags: &[&str], job: impl Fn(&Mount)) -> Value {
        let cache = tempfile::tempdir_in(&self.sandbox.cache).unwrap();
        let flags = [flags, &["--trace", "trace"]].concat();
        let mount = self.sandbox.mount_with(self.slow.path(), &self.sandbox.mountpoint, cache.path(), &flags);
        self.slow.reset_counts();
        job(&mount);
        mount.unmount();
        report(&self.sandbox.path("trace"))
    }
}

fn advice_with<'a>(report: &'a Value, words: &str) -> Option<&'a str> {
    report["advice"].as_array().unwrap().iter().filter_map(Value::as_str).find(|advice| advice.contains(words))
}

/// The word that follows `words` in the advice.
#[track_caller]
fn advised_value<'a>(report: &'a Value, words: &str) -> &'a str {
    let advice = advice_with(report, words).unwrap_or_else(|| panic!("no `{words}` in {report:#}"));
    advice.split_once(words).unwrap().1.split([' ', ':', ',', '.']).next().unwrap()
}

#[test]
fn advised_disk_size_prefetch_and_remote_each_spare_the_job_the_source() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 30, 240 * KIB..=240 * KIB);
    let trial = Trial::new(sandbox, 5);
    let job = |mount: &Mount| {
        for epoch in 0..3 {
            dataset.read_epoch(&mount.path, epoch);
            dataset.drop_pages(&mount.path);
        }
    };
    let on_disk = |size| ["--immutable", "--memory-size", "0", "--disk-size", size];
    let found = trial.run(&on_disk("200KiB"), job);
    assert!(trial.slow.bytes_read() > 2 * dataset.bytes());
    assert_eq!(advice_with(&found, "prefetch"), None, "it would not fit");

    let found = trial.run(&on_disk(advised_value(&found, "Raise --disk-size to ")), job);
    assert!(trial.slow.bytes_read() <= dataset.bytes() * 5 / 4, "{}", trial.slow.bytes_read());
    assert!(advice_with(&found, "prefetch --from-trace").is_some() && advice_with(&found, "--remote").is_some());
    std::fs::rename(trial.sandbox.path("trace"), trial.sandbox.path("first")).unwrap();

    trial.run(&["--immutable"], |mount| {
        trial.sandbox.warmfs().args(["prefetch", "mount", "--from-trace", "first"]).succeed();
        assert_eq!(trial.slow.bytes_read(), dataset.bytes());
        job(mount);
    });
    assert_eq!(trial.slow.bytes_read(), dataset.bytes());

    let server = ScriptedServer::start(|_| Answer::Store);
    for expected in [dataset.bytes(), 0] {
        trial.run(&["--immutable", "--remote", &server.url()], job);
        assert_eq!(trial.slow.bytes_read(), expected);
    }
}

#[test]
fn read_ahead_that_goes_unused_is_shown_and_the_advised_mode_ends_it() {
    let sandbox = Sandbox::new();
    for index in 0..600 {
        sandbox.write(format!("{index:03}"), seeded_bytes(index, 32 * KIB));
    }
    let trial = Trial::new(sandbox, 10);
    let counted = std::cell::RefCell::new(Value::Null);
    let job = |mount: &Mount| {
        (0..60).for_each(|index| drop(mount.read(format!("{:03}", index * 277 % 600))));
        counted.replace(mount.stats().0["read_ahead"].clone());
    };
    let asked = 60 * 32 * KIB as u64;
    let found = trial.run(&["--immutable"], job);
    assert!(trial.slow.bytes_read() > 3 * asked / 2, "{}", trial.slow.bytes_read());
    let fetched = found["read_ahead"]["bytes_fetched"].as_u64().unwrap();
    assert!((counted.borrow()["bytes_fetched"].as_u64().unwrap()..=trial.slow.bytes_read()).contains(&fetched));
    assert_eq!(found["read_ahead"]["bytes_used"], counted.borrow()["bytes_used"]);
    assert!(trial.sandbox.warmfs().args(["report", "trace"]).succeed().contains("of that, used"));

    let found = trial.run(&["--immutable", "--read-ahead", advised_value(&found, "use --read-ahead ")], job);
    assert_eq!((trial.slow.bytes_read(), advice_with(&found, "unused")), (asked, None));
}

#[test]
fn epochs_that_the_page_cache_hid_predict_nothing_and_the_advised_recording_does() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 50, 10 * KIB..=20 * KIB);
    settle(&sandbox.source);
    let job = |mount: Mount| {
        for epoch in 0..3 {
            dataset.read_epoch(&mount.path, epoch);
            drop_pages(&mount.join(&dataset.files[0].0));
        }
        mount.unmount();
        report(&sandbox.path("trace"))
    };
    let mount = sandbox.mount(&["--immutable"]);
    sandbox.warmfs().args(["trace", "start", "mount", "trace"]).succeed();
    let found = job(mount);
    assert_eq!(found["predicted_hit_rates"], serde_json::json!([]));
    let text = sandbox.warmfs().args(["report", "trace"]).succeed();
    assert!(text.contains("has no opens") && text.contains("`mount --trace`"), "{text}");

    let found = job(sandbox.mount(&["--immutable", "--trace", "trace"]));
    let largest = found["predicted_hit_rates"].as_array().unwrap().last().unwrap();
    assert!((number(&largest["hit_rate"]) - 2.0 / 3.0).abs() < 0.01 && found["no_prediction"].is_null());
}

#[test]
fn pfio_job_waits_for_neither_the_source_nor_the_server_behind_the_advised_local_cache() {
    let sandbox = Sandbox::new();
    Dataset::create(&sandbox.source, 1, 5, KIB..=KIB);
    let trial = Trial::new(sandbox, 0);
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let run = |caches: &[&str]| {
        let mut python = program(project.join("target/tools/venv/bin/python"));
        python.arg(project.join("tests/suite/report/pfio_job.py")).arg(trial.slow.path().join("d00")).args(caches);
        report(&save(&trial.sandbox, "trace", python.succeed()))
    };
    let server = ScriptedServer::start(|request| {
        if request.method == "GET" {
            std::thread::sleep(Duration::from_millis(200));
        }
        Answer::Store
    });
    let (url, local) = (server.url(), trial.sandbox.cache.to_str().unwrap());
    let expect_cure = |caches: &[&str], advice: &str, wait: &str| {
        let found = run(caches);
        assert!(advice_with(&found, advice).is_some(), "{found:#}");
        let found = run(&[&[local], caches].concat());
        assert_eq!((advice_with(&found, advice), number(&found["waits"][wait])), (None, 0.0));
    };
    expect_cure(&[&url], "cache on a local disk in front of it", "http_us");
    trial.slow.set_delay(Duration::from_millis(50));
    expect_cure(&[], "with pfio's file cache", "source_us");
}
