//! Start-up profiles, with Python importing generated packages from a source that counts its calls.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::support::*;

/// The system's, which any user may run.
const PYTHON: &str = "/usr/bin/python3";
/// Of each package. A package has a directory for every twenty.
const MODULES: usize = 100;

/// Imports the packages that it is given. At `pause`, it waits until the file that it then creates is removed.
const PROGRAM: &str = r#"
import importlib, os, sys, time
root, paused, *packages = sys.argv[1:]
sys.path.insert(0, root)
total = 0
for package in packages:
    if package == "pause":
        open(paused, "w").close()
        while os.path.exists(paused):
            time.sleep(0.005)
    else:
        total += importlib.import_module(package).total
print(total)
"#;

struct Environment {
    slow: SlowSource,
    sandbox: Sandbox,
}

impl Environment {
    fn new(packages: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        for package in packages {
            install(&sandbox, package, "module", 1);
        }
        settle(&sandbox.source);
        Self { slow: sandbox.slow_source(SlowOptions::default()), sandbox }
    }

    fn mount(&self, machine: &str, flags: &[&str]) -> Mount {
        let mount = mount(&self.sandbox, self.slow.path(), machine, flags);
        self.slow.reset_counts();
        mount
    }

    /// Imports on a new mount, which then stores the profile.
    fn import_once(&self, machine: &str, flags: &[&str], packages: &[&str]) -> usize {
        let mount = self.mount(machine, flags);
        let total = start(&self.sandbox, &mount, packages).total();
        mount.unmount();
        total
    }

    /// Whether the source has been asked about each of the package's files, all of which an import uses.
    fn has_checked(&self, package: &str) -> bool {
        let source = &self.sandbox.source;
        let is_checked = |file: &PathBuf| self.slow.count_under(Call::Stat, file.strip_prefix(source).unwrap()) > 0;
        files_under(&source.join(package)).iter().all(is_checked)
    }

    fn calls(&self) -> u64 {
        Call::ALL.iter().map(|call| self.slow.count(*call)).sum()
    }

    /// Waits until the calls that are under way have been made.
    fn wait_until_quiet(&self) {
        let mut earlier = [u64::MAX; 8];
        wait_until("the source is quiet", || {
            earlier.rotate_left(1);
            earlier[0] = self.calls();
            std::thread::sleep(Duration::from_millis(20));
            earlier.iter().all(|calls| *calls == earlier[0])
        });
    }
}

fn mount(sandbox: &Sandbox, source: &Path, machine: &str, flags: &[&str]) -> Mount {
    let (mountpoint, cache) = (sandbox.directory(format!("{machine}-mount")), sandbox.path(format!("{machine}-cache")));
    sandbox.mount_with(source, &mountpoint, &cache, &[&["--remote-timeout", "30s"], flags].concat())
}

/// A package whose `total` is `value` for each module.
fn install(sandbox: &Sandbox, package: &str, stem: &str, value: usize) {
    let _ = fs::remove_dir_all(sandbox.source.join(package));
    let mut init = String::from("total = 0\n");
    for number in 0..MODULES {
        let part = format!("part{}", number / 20);
        sandbox.write(format!("{package}/{part}/__init__.py"), "");
        sandbox.write(format!("{package}/{part}/{stem}{number}.py"), format!("value = {value}\n"));
        init += &format!("from .{part}.{stem}{number} import value\ntotal += value\n");
    }
    sandbox.write(format!("{package}/__init__.py"), init);
    program(PYTHON).args(["-I", "-m", "compileall", "-q"]).arg(sandbox.source.join(package)).succeed();
}

struct Import {
    process: Process,
    paused: PathBuf,
}

/// Returns once it has come to its `pause`, if it has one.
fn start(sandbox: &Sandbox, mount: &Mount, packages: &[&str]) -> Import {
    let paused = sandbox.path(mount.path.with_extension("paused"));
    let process = program(PYTHON).args(["-IBS", "-c", PROGRAM]).args([&mount.path, &paused]).args(packages).start();
    if packages.contains(&"pause") {
        wait_until("the import pauses", || paused.exists());
    }
    Import { process, paused }
}

impl Import {
    fn total(self) -> usize {
        let _ = fs::remove_file(&self.paused);
        self.process.finish().expect_code(0).stdout.trim().parse().unwrap()
    }
}

#[test]
fn second_job_and_new_machine_wait_for_no_call_once_they_have_begun_alike() {
    let environment = Environment::new(&["first", "second"]);
    let nginx = Nginx::start(&environment.sandbox);
    let flags = ["--immutable", "--remote", &nginx.url()];
    environment.import_once("one", &flags, &["first", "second"]);
    for entry in files_under(&nginx.root) {
        assert!(!String::from_utf8_lossy(&fs::read(entry).unwrap()).contains("module"), "names in the clear");
    }
    for machine in ["one", "new"] {
        // The replay's last check may take several calls, and a stall can part them.
        assert_in_four_attempts(&format!("the rest of the import makes no call on {machine}"), || {
            let _ = fs::remove_dir_all(environment.sandbox.path("new-cache"));
            let mount = environment.mount(machine, &flags);
            let import = start(&environment.sandbox, &mount, &["first", "pause", "second"]);
            wait_until("the rest is checked", || environment.has_checked("second"));
            if machine == "new" {
                wait_until("the rest is fetched", || mount.stats().tier("http", "hits") >= 2 * MODULES as u64);
            }
            environment.wait_until_quiet();
            assert_eq!([Call::Open, Call::Read].map(|call| environment.slow.count(call)), [0, 0], "{machine}");
            environment.slow.reset_counts();
            assert_eq!(import.total(), 2 * MODULES);
            let calls = environment.calls();
            println!("{machine}: {calls} calls");
            mount.unmount();
            calls == 0
        });
    }
}

#[test]
fn later_jobs_fetch_nothing_between_the_ranges_that_they_read_of_a_library() {
    let environment = Environment::new(&["first", "last"]);
    let sandbox = &environment.sandbox;
    let library = sandbox.write("native/library.so", vec![1; 20 * MIB]);
    let reads = "for offset in 9 << 20, (9 << 20) + 900_000:\n    os.pread(library, 100, offset)";
    let code = format!("import os\nlibrary = os.open(__path__[0] + '/library.so', os.O_RDONLY)\n{reads}\ntotal = 0\n");
    fs::write(library.with_file_name("__init__.py"), code).unwrap();
    settle(&sandbox.source);
    let nginx = Nginx::start(sandbox);
    let flags = ["--immutable", "--remote", &nginx.url()];
    environment.import_once("one", &flags, &["first", "native", "last"]);

    for machine in ["one", "new"] {
        let mount = environment.mount(machine, &flags);
        let import = start(sandbox, &mount, &["first", "pause", "native", "last"]);
        wait_until("the profile is replayed", || environment.has_checked("last"));
        environment.wait_until_quiet();
        assert_eq!(import.total(), 2 * MODULES);
        mount.unmount();
        assert_eq!(environment.slow.bytes_read_under("native/library.so"), 0, "{machine}");
    }
}

#[test]
fn file_that_a_job_only_opens_is_not_fetched_for_the_next() {
    let environment = Environment::new(&["first", "last"]);
    let sandbox = &environment.sandbox;
    sandbox.write("prober/weights", vec![1; 500 * KIB]);
    sandbox.write("prober/__init__.py", "import os\nos.close(os.open(__path__[0] + '/weights', 0))\ntotal = 0\n");
    settle(&sandbox.source);
    environment.import_once("one", &[], &["first", "prober", "last"]);

    let mount = environment.mount("one", &[]);
    sandbox.warmfs().arg("evict").arg(mount.join("last")).succeed();
    let import = start(sandbox, &mount, &["first", "pause", "prober", "last"]);
    wait_until("the profile is replayed past it", || environment.slow.count_under(Call::Read, "last/part0") > 0);
    assert_eq!(import.total(), 2 * MODULES);
    assert_eq!(environment.slow.bytes_read_under("prober/weights"), 0);
}

#[test]
fn package_that_reads_all_its_own_modules_has_them_checked_ahead() {
    let environment = Environment::new(&["first"]);
    let sandbox = &environment.sandbox;
    let plugins: Vec<_> = (0..150).map(|number| format!("scanner/{}/plugin{number}.py", number / 10)).collect();
    for plugin in &plugins {
        sandbox.write(plugin, "pass\n");
    }
    let scan = "[open(f'{top}/{name}').read() for top, _, names in os.walk(__path__[0]) for name in names]";
    sandbox.write("scanner/__init__.py", format!("import os\n{scan}\ntotal = 0\n"));
    settle(&sandbox.source);
    environment.import_once("one", &["--immutable"], &["first", "scanner"]);

    let mount = environment.mount("one", &["--immutable"]);
    let import = start(sandbox, &mount, &["first", "pause", "scanner"]);
    let is_checked = |plugin: &String| environment.slow.count_under(Call::Stat, plugin) > 0;
    wait_until("the plugins are checked", || plugins.iter().all(is_checked));
    assert_eq!(import.total(), MODULES);
}

#[test]
fn programs_that_begin_alike_each_get_their_own_profile() {
    let environment = Environment::new(&["common", "a1", "a2", "b1", "b2"]);
    let programs = [["common", "a1", "a2"], ["common", "b1", "b2"]];
    // On one mount, where the kernel spares the second program the names of the first.
    let mount = environment.mount("one", &["--immutable"]);
    for packages in programs {
        start(&environment.sandbox, &mount, &packages).total();
    }
    mount.unmount();
    for [common, own, rest] in programs {
        let mount = environment.mount("one", &["--immutable"]);
        let import = start(&environment.sandbox, &mount, &[common, own, "pause", rest]);
        wait_until("the rest is checked", || environment.has_checked(rest));
        assert_eq!(import.total(), 3 * MODULES);
        assert!(own == "b1" || environment.slow.count_under(Call::Stat, "b1/part0/module0.py") == 0);
        mount.unmount();
    }
}

#[test]
fn stale_profile_changes_no_answer_and_follows_the_environment() {
    let environment = Environment::new(&["first", "second"]);
    environment.import_once("one", &["--immutable"], &["first", "second"]);
    install(&environment.sandbox, "first", "module", 10);
    install(&environment.sandbox, "second", "renamed", 100);
    settle(&environment.sandbox.source);
    assert_eq!(environment.import_once("one", &["--immutable"], &["first", "second"]), 110 * MODULES);

    let mount = environment.mount("one", &["--immutable"]);
    let import = start(&environment.sandbox, &mount, &["first", "pause", "second"]);
    wait_until("the new modules are checked", || environment.has_checked("second"));
    assert_eq!(import.total(), 110 * MODULES);
}

#[test]
fn damaged_profile_changes_no_answer_and_is_stored_again() {
    let environment = Environment::new(&["first", "second"]);
    let nginx = Nginx::start(&environment.sandbox);
    let flags = ["--immutable", "--remote", &nginx.url()];
    environment.import_once("one", &flags, &["first", "second"]);
    // The largest is the profile, whose index stays whole.
    let profile = files_under(&nginx.root).into_iter().max_by_key(|entry| fs::metadata(entry).unwrap().len()).unwrap();
    fs::write(&profile, "damaged").unwrap();
    assert_eq!(environment.import_once("two", &flags, &["first", "second"]), 2 * MODULES);

    let mount = environment.mount("three", &flags);
    let import = start(&environment.sandbox, &mount, &["first", "pause", "second"]);
    wait_until("the rest is checked", || environment.has_checked("second"));
    assert_eq!(import.total(), 2 * MODULES);
}

#[test]
fn shuffled_epoch_leaves_no_profile() {
    let sandbox = Sandbox::new();
    let dataset = Dataset::create(&sandbox.source, 1, 300, 1..=100);
    let nginx = Nginx::start(&sandbox);
    settle(&sandbox.source);
    let mount = mount(&sandbox, &sandbox.source, "one", &["--immutable", "--remote", &nginx.url()]);
    // Names alone: a stat of a file that is not read until much later could pass for a search.
    let listed: usize = names_in(&mount.path).iter().map(|directory| names_in(&mount.join(directory)).len()).sum();
    assert_eq!(listed, 300);
    dataset.read_epoch(&mount.path, 1);
    mount.unmount();
    assert_eq!(files_under(&nginx.root).len(), 300 + 4, "the files and the listings");
}

#[test]
fn profile_is_replayed_with_the_rights_of_its_reader() {
    let environment = Environment::new(&["first", "private", "second"]);
    let flags = ["--immutable", "--allow-other"];
    program("chmod").arg("700").arg(environment.sandbox.source.join("private")).succeed();
    environment.import_once("one", &flags, &["first", "private", "second"]);

    let mount = environment.mount("one", &flags);
    let mut python = User::NOBODY.program(PYTHON);
    python.args(["-IBS", "-c", "import sys, time; sys.path[:0] = sys.argv[1:]; import first; time.sleep(60)"]);
    let _import = python.arg(&mount.path).start();
    wait_until("what it may read is checked", || {
        environment.slow.count_under(Call::Stat, "second/part0/module0.py") > 0
    });
    assert_eq!(environment.slow.count_under(Call::Stat, "private/part0"), 0);
}

#[test]
fn eight_new_machines_make_the_calls_of_two() {
    let _turn = take_precedence();
    let environment = Environment::new(&["first", "second", "third"]);
    let sandbox = &environment.sandbox;
    let server = Serve::start(&sandbox.directory("server"), &[]);
    let flags = ["--immutable", "--remote", &server.url(), "--namespace", "environment"];
    environment.import_once("first", &flags, &["first", "second", "third"]);
    let mut numbers = 0..;
    let mut calls_of = |count: usize| {
        let options = SlowOptions { delay: Duration::from_millis(2), attr_timeout: PATIENCE };
        let machine = |number| {
            let slow =
                SlowSource::mount(&sandbox.source, &sandbox.directory(format!("slow-{number}")), options).unwrap();
            (mount(sandbox, slow.path(), &format!("machine-{number}"), &flags), slow)
        };
        let machines: Vec<_> = numbers.by_ref().take(count).map(machine).collect();
        let imports = machines.iter().map(|(mount, _)| start(sandbox, mount, &["first", "second", "third"]));
        for import in Vec::from_iter(imports) {
            assert_eq!(import.total(), 3 * MODULES);
        }
        machines.iter().flat_map(|(_, slow)| Call::ALL.map(|call| slow.count(call))).sum::<u64>()
    };
    // A job that overtakes its replay, or a holder that is late with its lease, has checks repeated.
    assert_in_four_attempts("eight machines make the calls of two", || {
        let (one, eight) = (calls_of(1), calls_of(8));
        println!("one machine made {one} calls, and eight made {eight}");
        eight <= 2 * one
    });
}

/// Entries of a server, stored by `--remote-plain` after one import of `first` and `second`.
#[test]
fn profile_of_format_version_1_is_replayed() {
    let environment = Environment::new(&["first", "second"]);
    let nginx = Nginx::start(&environment.sandbox);
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/profile-v1/.");
    program("cp").args(["-r", "--no-preserve=all", fixture]).arg(&nginx.root).succeed();
    let flags = ["--immutable", "--remote", &nginx.url(), "--remote-plain", "--remote-private", "--namespace=fixture"];
    let mount = environment.mount("new", &flags);
    let import = start(&environment.sandbox, &mount, &["first", "pause", "second"]);
    // With another version of Python, only the sources match, and not their bytecode.
    wait_until("the next package is checked", || {
        environment.slow.count_under(Call::Stat, "second/part0/module0.py") > 0
    });
    assert_eq!(import.total(), 2 * MODULES);
}

#[test]
fn default_mount_fetches_ahead_and_still_gives_the_sources_answer() {
    let environment = Environment::new(&["first", "second"]);
    let Environment { sandbox, slow } = &environment;
    environment.import_once("one", &[], &["first", "second"]);
    fs::remove_file(sandbox.source.join("second/part0/module1.py")).unwrap();
    settle(&sandbox.source);

    let mount = environment.mount("one", &[]);
    sandbox.warmfs().arg("evict").arg(mount.join("second")).succeed();
    slow.reset_counts();
    let import = start(sandbox, &mount, &["first", "pause", "second"]);
    wait_until("the next package is fetched", || slow.count_under(Call::Read, "second/part0") >= 20);
    environment.wait_until_quiet();
    assert_eq!(slow.count_under(Call::Stat, "second/part0/module1.py"), 0, "the source's client has learnt an absence");
    sandbox.write("second/part0/module0.py", "value = 1001\n");
    sandbox.write("second/part0/module1.py", "value = 10001\n");
    assert_eq!(import.total(), 2 * MODULES + 11_000);
}
