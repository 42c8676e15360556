//! Python loaders, which are the functions of loaders.py.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_close, column, number, partial_report};
use crate::support::{Dataset, MIB, Run, Sandbox, WARMFS, settle, shell, wait_until, warmfs};

/// A user's working directory.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        fs::write(directory.path().join("loaders.py"), include_str!("loaders.py")).unwrap();
        Self(directory)
    }

    fn bench(&self, function: &str, flags: &str) -> Command {
        let mut command = warmfs();
        command.args(["bench", "--python", function]).args(flags.split_whitespace()).current_dir(&self.0);
        command
    }

    fn report(&self, function: &str, flags: &str) -> Value {
        self.bench(function, flags).arg("--json").run().json()
    }

    /// None of the processes that `start_children` listed is left, not even as a zombie.
    #[track_caller]
    fn assert_no_process_is_left(&self) {
        let pids = fs::read_to_string(self.0.path().join("pids")).unwrap();
        let left: Vec<_> = pids.split(' ').filter(|pid| Path::new("/proc").join(pid).exists()).collect();
        assert!(left.is_empty(), "{left:?} of {pids} are left");
    }
}

#[test]
fn steps_sample_points_and_rates_match_a_loader_with_known_sleeps() {
    let report = Project::new().report("loaders:Sleeper", "--epochs 2 --sampling-frequency 3 --profile loaders:clock");
    assert_eq!(column(&report["epochs"], "steps"), json!([7, 7]));
    assert!(number(&report["build_time_s"]) >= 0.05);
    assert_close(&report["steps_per_s"], 14.0 / number(&report["total_time_s"]));
    assert_close(&report["samples_per_s"], 4.0 * number(&report["steps_per_s"]));

    let since_start = |time: &Value| (time.as_u64().unwrap() - report["start_time_ns"].as_u64().unwrap()) as f64 / 1e9;
    assert_close(&report["total_time_s"], since_start(&report["end_time_ns"]));
    assert_eq!(column(&report["epochs"][1]["samples"], "global_step"), json!([8, 10, 13]));
    for epoch in report["epochs"].as_array().unwrap() {
        let (creation, iteration) = (number(&epoch["iterator_creation_s"]), number(&epoch["iteration_s"]));
        assert!(creation >= 0.03 && iteration >= 7.0 * 0.02, "{epoch}");
        assert_close(
            &json!(creation + iteration),
            since_start(&epoch["end_time_ns"]) - since_start(&epoch["start_time_ns"]),
        );
        assert_eq!(column(&epoch["samples"], "epoch_step"), json!([1, 3, 6]));
        for sample in epoch["samples"].as_array().unwrap() {
            assert_close(&sample["global_rate"], number(&sample["global_step"]) / since_start(&sample["time_ns"]));
            // A busy machine stretches a sleep, so the upper bound is the loader's own reading of its clock.
            let step = 1.0 / number(&sample["local_rate"]);
            assert!((0.02..=number(&sample["profile"]["loaders:clock"])).contains(&step), "{sample}");
        }
    }
}

#[test]
fn generators_get_every_epoch_and_endless_ones_end_at_the_step_limit() {
    let project = Project::new();
    assert_eq!(column(&project.report("loaders:ragged", "--epochs 2")["epochs"], "steps"), json!([4, 4]));
    let report = project.report("itertools:count", "--epochs 2 --steps-per-epoch 250");
    assert_eq!(column(&report["epochs"][1]["samples"], "global_step"), json!([251, 350, 450]));
    assert_eq!((&report["total_steps"], &report["samples_per_s"]), (&json!(500), &Value::Null));
}

#[test]
fn profilers_see_what_a_child_allocates_and_reads() {
    let flags = "--sampling-frequency 1 --profile memory_uss,memory_pss,memory_swap,io_read_chars";
    let report = Project::new().report("loaders:hungry_child", flags);
    let profiles = column(&report["epochs"][0]["samples"], "profile");
    let mebibytes = |step: usize, name: &str| number(&profiles[step][name]) / MIB as f64;
    for memory in ["memory_uss", "memory_pss"] {
        let held = |step| mebibytes(step, memory) + mebibytes(step, "memory_swap");
        // The interpreters' own 20 MiB count or not, as other processes happen to share them.
        assert!(held(0) < 50.0 && (100.0..150.0).contains(&held(1)) && held(2) < 50.0, "{profiles}");
    }
    assert_eq!([0, 1, 2].map(|step| mebibytes(step, "io_read_chars").round()), [0.0, 30.0, 0.0], "{profiles}");
    assert!(report["warnings"][0].as_str().unwrap().contains("profilers cost time"));
}

#[test]
fn the_loaders_processes_are_found_in_the_proc_of_another_pid_namespace() {
    let project = Project::new();
    let mut script = shell(
        r#"unshare --pid --fork "$1" bench --python loaders:hungry_child --json \
            --sampling-frequency 1 --profile io_read_chars"#,
    );
    let report = script.arg(WARMFS).current_dir(&project.0).run().json();
    let read = number(&report["epochs"][0]["samples"][1]["profile"]["io_read_chars"]);
    assert_eq!((read / MIB as f64).round(), 30.0);
}

#[test]
fn a_spec_gives_the_nesting_with_shapes_and_dtypes() {
    let project = Project::new();
    let report = project.report("loaders:nested", "");
    let array = |shape: Value, dtype: &str| json!({"type": "array", "shape": shape, "dtype": dtype});
    let spec = json!({"type": "dict", "fields": {
        "image": array(json!([4, 3]), "float32"),
        "pair": {"type": "tuple", "items": [array(json!([4]), "int64"), {"type": "NoneType"}]},
        "names": {"type": "list", "length": 4, "item": {"type": "str"}},
        "7": {"type": "Box", "fields": {"scale": array(json!([]), "float32")}},
        "odd?\u{1b}": {"type": "dict"},
    }});
    assert_eq!(report["batch_specs"], json!([{"epoch": 1, "epoch_step": 1, "count": 2, "spec": spec}]));
    assert_eq!(report["warnings"], json!([]));
    let text = project.bench("loaders:nested", "").succeed();
    let spec = r"{7: Box(scale: float32[]), image: float32[4, 3], names: [4 x str], odd?\u{1b}: dict, pair: (int64[4],";
    assert!(text.contains(spec), "{text}");
}

#[test]
fn batches_that_differ_are_listed_and_warned_of_and_have_no_sample_rate() {
    let project = Project::new();
    let report = project.bench("loaders:ragged", "--epochs 2 --json").run().expect_error(0, "2 different specs").json();
    assert_eq!(column(&report["batch_specs"], "epoch_step"), json!([1, 3]));
    assert_eq!(column(&report["batch_specs"], "count"), json!([6, 2]));
    assert_eq!(report["samples_per_s"], Value::Null);
    let report = project.bench("loaders:uneven", "--json").run().expect_error(0, "leading dimensions differ").json();
    assert_eq!(report["samples_per_s"], Value::Null);
}

#[test]
fn what_the_loader_prints_stays_out_of_the_report() {
    let finished = Project::new().bench("loaders:noisy", "--json").run();
    assert_eq!(finished.stderr.matches("noise").count(), 3);
    assert_eq!(finished.json()["total_steps"], 1);
}

#[test]
fn an_exception_gives_its_place_its_traceback_and_the_figures_so_far() {
    let project = Project::new();
    let finished = project.bench("loaders:Failing", "--epochs 3 --json").run();
    let finished =
        finished.expect_error(1, "raised ValueError in epoch 2, step 3").expect_error(1, "loaders.py\", line");
    assert!(finished.stderr.contains("\nValueError: bad record\n"), "{}", finished.stderr);
    assert_eq!(column(&partial_report(finished, 1)["epochs"], "steps"), json!([4, 2]));
    project.assert_no_process_is_left();
}

#[test]
fn a_killed_interpreter_is_noticed_though_its_workers_live() {
    let project = Project::new();
    let finished = project.bench("loaders:killed", "").run().expect_error(1, "epoch 1, step 2 (signal: 9");
    assert!(finished.stdout.contains("partial"), "{}", finished.stdout);
    project.assert_no_process_is_left();
}

#[test]
fn ctrl_c_reports_lets_the_loader_clean_up_and_leaves_no_process() {
    for is_from_terminal in [true, false] {
        let project = Project::new();
        let process = project.bench("loaders:stalling", "--json --sampling-frequency 1 --profile memory_swap").start();
        wait_until("the loader stalls", || process.stderr().contains("stalled"));
        match is_from_terminal {
            true => kill_process_group(process.pid(), Signal::INT).unwrap(),
            false => process.signal(Signal::INT),
        }
        let report = partial_report(process.finish().expect_error(130, "cleaned up"), 130);
        assert_eq!(report["total_steps"], 2);
        project.assert_no_process_is_left();
    }
}

#[test]
fn a_child_that_is_not_the_loaders_is_left_alone() {
    let mut script = shell(r#"exec "$1" bench --python os:uname > >(cat; echo survived)"#);
    assert!(script.arg(WARMFS).succeed().ends_with("survived\n"));
}

#[test]
fn a_loader_that_cannot_run_gets_a_clear_error() {
    let project = Project::new();
    fs::write(project.0.path().join("broken.py"), "def (").unwrap();
    fs::write(project.0.path().join("needy.py"), "import absent").unwrap();
    for (function, flags, code, cause) in [
        ("loaders.py", "", 2, "expected MODULE:FUNCTION"),
        ("loaders:ragged", "--workers 2", 2, "cannot be used with"),
        ("absent:loader", "", 1, "cannot import absent"),
        ("absent.inner:loader", "", 1, "run from the directory that holds it"),
        ("needy:loader", "", 1, "No module named 'absent'; install that"),
        ("loaders.py:ragged", "", 1, "name it as `import` does"),
        ("broken:loader", "", 1, "SyntaxError"),
        ("loaders:absent", "", 1, "has no function absent"),
        ("os:getpid", "", 1, "must return an iterable, not int"),
        ("builtins:list", "", 1, "yielded nothing in epoch 1"),
        ("loaders:ragged", "--profile loaders:absent", 1, "has no function absent"),
        ("loaders:ragged", "--interpreter /dev/null/python", 1, "name a Python with --interpreter"),
        ("loaders:ragged", "--interpreter false", 1, "ended before the first epoch"),
    ] {
        assert_eq!(project.bench(function, flags).run().expect_error(code, cause).stdout, "", "{function} {flags}");
    }
    project.bench("loaders:ragged", "--profile os:getcwd").run().expect_error(1, "must return a finite number");
}

#[test]
fn each_epoch_has_the_hits_of_the_mounts_that_it_read() {
    let sandbox = Sandbox::new();
    let data = Dataset::create(&sandbox.source, 0, 10, 100..=100);
    settle(&sandbox.source);
    let (mount, project) = (sandbox.mount(&["--immutable"]), Project::new());
    let _idle = sandbox.mount_with(&sandbox.source, &sandbox.directory("idle"), &sandbox.cache, &[]);
    let bench = |flags| project.bench("loaders:read_mount", flags).env("DATA", &mount.path).run();
    let report = bench("--epochs 2 --json").json();
    assert_eq!(column(&column(&column(&report["epochs"], "tiers"), "source"), "bytes_read"), json!([1000, 0]));
    assert_eq!(report["mounts"], json!([mount.path]));
    data.drop_pages(&mount.path);
    let text = bench("").expect_code(0).stdout;
    assert!(text.contains("10 (1000 B)") && text.contains(&format!("counted by {}", mount.path.display())), "{text}");
}
