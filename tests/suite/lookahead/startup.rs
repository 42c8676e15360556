//! How `run --lookahead` gets into an interpreter, and what it leaves as it was.

use std::fs;
use std::process::Command;

use crate::support::*;

/// Runs a bash script in a run with `--lookahead`, in the sandbox.
fn run(sandbox: &Sandbox, script: &str) -> Command {
    let mut command = sandbox.warmfs();
    command.args(["run", "--quiet", "--lookahead"]).arg(&sandbox.source).args(["--", "bash", "-ec", script]);
    command.env_remove("PYTHONPATH");
    command
}

/// A directory for PYTHONPATH.
fn modules(sandbox: &Sandbox, files: &[(&str, &str)]) -> std::path::PathBuf {
    let top = sandbox.directory("modules");
    for (name, text) in files {
        fs::create_dir_all(top.join(name).parent().unwrap()).unwrap();
        fs::write(top.join(name), text).unwrap();
    }
    top
}

#[test]
fn the_package_is_there_without_being_installed_and_leaves_nothing_behind() {
    let sandbox = Sandbox::new();
    let temporary = sandbox.directory("tmp");
    let script = r#"python3 -c 'import sys, warmfs; warmfs.hint([]); print("torch" in sys.modules, "" in sys.path[1:])'
        ls -A "$TMPDIR""#;
    let finished = run(&sandbox, script).env("TMPDIR", &temporary).env("PYTHONPATH", "").run().expect_code(0);
    assert_eq!((&*finished.stdout, &*finished.stderr), ("False False\n", ""));
    assert!(names_in(&temporary).is_empty());
}

#[test]
fn an_existing_sitecustomize_runs_once_and_keeps_its_name_even_in_nested_runs() {
    let sandbox = Sandbox::new();
    let path = modules(&sandbox, &[("sitecustomize.py", "print('customised'); MARK = 'theirs'")]);
    let script = r#"job='import sitecustomize; print(sitecustomize.MARK)'
        python3 -c "$job"
        "$WARMFS" run --quiet --lookahead inner -- python3 -c "$job""#;
    sandbox.directory("inner");
    let output = run(&sandbox, script).env("PYTHONPATH", path).env("WARMFS", WARMFS).succeed();
    assert_eq!(output, "customised\ntheirs\n".repeat(2));
}

#[test]
fn the_error_of_an_existing_sitecustomize_is_still_shown() {
    let sandbox = Sandbox::new();
    let path = modules(&sandbox, &[("sitecustomize.py", "import absent_module")]);
    run(&sandbox, "python3 -c pass").env("PYTHONPATH", path).run().expect_error(0, "absent_module");
}

#[test]
fn a_process_that_outlives_the_command_still_has_the_package() {
    let sandbox = Sandbox::new();
    let script = "(while [ -e /proc/$$/fd/0 ]; do sleep 0.02; done; python3 -c 'import warmfs; print(1)') &";
    assert_eq!(run(&sandbox, script).succeed(), "1\n");
}

#[test]
fn a_pytorch_with_other_internals_gets_one_line_and_runs_as_before() {
    const WITHOUT_ITERATORS: &str = "def DataLoader(dataset): return dataset";
    const WITH_OTHER_FIELDS: &str = "
class _BaseDataLoaderIter:
    def __init__(self, loader): self.rest = iter(loader.dataset)
    def _reset(self): pass
    def _next_index(self): return next(self.rest)
    def __next__(self): return self._next_index()
class _MultiProcessingDataLoaderIter(_BaseDataLoaderIter): pass
class DataLoader:
    def __init__(self, dataset): self.dataset = dataset
    def __iter__(self): return _BaseDataLoaderIter(self)
";
    let sandbox = Sandbox::new();
    for internals in [WITHOUT_ITERATORS, WITH_OTHER_FIELDS] {
        let data = "from .dataloader import DataLoader\nclass IterableDataset: pass";
        let files = [
            ("torch/__init__.py", "__version__ = '9.0'"),
            ("torch/utils/data/__init__.py", data),
            ("torch/utils/data/dataloader.py", internals),
        ];
        let script = "python3 -B -c 'from torch.utils.data import *; print(*DataLoader([1, 2]), *DataLoader([3]))'";
        let finished = run(&sandbox, script).env("PYTHONPATH", modules(&sandbox, &files)).run();
        let finished = finished.expect_error(0, "the internals of PyTorch 9.0 are not as expected");
        assert_eq!((&*finished.stdout, finished.stderr.lines().count()), ("1 2 3\n", 1));
    }
}
