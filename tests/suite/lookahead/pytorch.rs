//! Real PyTorch. Importing it takes seconds, so most cases are Python's own tests, in cases/, and share one process.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use super::{Data, FILE_SIZE, hint_counter, in_project};
use crate::support::*;

const NEW_PYTHON: &str = "target/tools/torch/bin/python";
const OLD_PYTHON: &str = "target/tools/torch-old/bin/python";

fn run_cases(python: &str, modules: &[&str]) {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&["--ttl", "1s"]);
    let mut command = program(in_project(python));
    command.args(["-m", "unittest"]).args(modules).current_dir(in_project("tests/suite/lookahead/cases"));
    command.env("PYTHONPATH", in_project("python")).env("SCRATCH", sandbox.directory("scratch"));
    command.env("SOURCE", &sandbox.source).env("MOUNT", &mount.path);
    command.start().finish_within(10 * PATIENCE).expect_code(0);
}

#[test]
fn every_case_passes_on_a_recent_pytorch() {
    run_cases(NEW_PYTHON, &["discover"]);
}

#[test]
fn the_cases_without_other_libraries_pass_on_an_old_pytorch_and_python() {
    run_cases(OLD_PYTHON, &["test_training", "test_datasets", "test_isolation"]);
}

/// Runs job.py as a launcher would, until it pauses after its first batch. Gives what it has printed.
fn start_job(data: &Data, python: &str, flags: &[&str]) -> (Process, serde_json::Value) {
    let mut command = data.sandbox.warmfs();
    command.args(["run", "--lookahead"]).args(flags).arg(data.slow.path()).arg("--");
    command.args(["python3", "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"]);
    command.args([in_project(python), in_project("tests/suite/lookahead/job.py")]).arg(data.slow.path());
    let mut job = command.arg(WARMFS).start();
    let line = wait_for("the job has its first batch", || {
        assert!(job.is_running(), "{}", job.stderr());
        job.stdout().split_once('\n').map(|(line, _)| line.to_owned())
    });
    (job, serde_json::from_str(&line).unwrap())
}

#[test]
fn one_rank_of_an_unchanged_job_finds_its_files_ready_and_fetches_only_its_share() {
    let data = Data::new(600);
    let (job, state) = start_job(&data, NEW_PYTHON, &["--immutable"]);
    let order = state["order"].as_array().unwrap();
    assert_eq!(order.len(), 300);
    let next = &order[24..40];
    wait_until("files are fetched that no worker has asked for", || {
        next.iter().all(|name| data.was_fetched(name.as_str().unwrap()))
    });
    fs::write(data.sandbox.path("go"), "").unwrap();

    let finished = job.finish().expect_code(0);
    assert!(!finished.stderr.contains("no lookahead"), "{}", finished.stderr);
    let stats = serde_json::from_str(finished.stdout.split_once('\n').unwrap().1).unwrap();
    assert!(hint_counter(&stats, "hinted_ready") >= 16, "{stats}");
    assert!(data.slow.bytes_read() <= 315 * FILE_SIZE as u64, "{} files were fetched", data.fetched().len());
}

#[test]
fn the_child_dies_with_a_job_that_is_killed() {
    let data = Data::new(600);
    let (job, state) = start_job(&data, OLD_PYTHON, &[]);
    let pid = &state["pid"];
    let is_helper = |pid: &&str| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"warmfs-ahead\n");
    let helper = wait_for("the job has its helper", || {
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
        children.split_whitespace().find(is_helper).map(str::to_owned)
    });
    kill_process(Pid::from_raw(pid.as_i64().unwrap() as i32).unwrap(), Signal::KILL).unwrap();
    // A zombie has no executable.
    wait_until("the helper dies", || fs::read_link(format!("/proc/{helper}/exe")).is_err());
    drop(job);
}
