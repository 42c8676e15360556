//! Which runs share their mounts, and that ranks may come and go in any order.

use std::collections::BTreeSet;

use rustix::process::{Signal, kill_process_group};

use super::*;

/// Prints what it shares with others, and goes on once `go-NAME` is released.
fn start(node: &Node, user: User, name: &str, variables: &str, arguments: &str) -> Process {
    let script = format!(
        "echo $(readlink /proc/self/ns/{{mnt,user}}) $(stat -c %d source); echo ready; await go-{name}; cat source/file"
    );
    let mut command = node.run(user, arguments, &script);
    command.envs(variables.split_whitespace().map(|variable| variable.split_once('=').unwrap())).start()
}

fn view_of(rank: &Process) -> String {
    await_line(rank, "ready");
    rank.stdout().lines().next().unwrap().to_owned()
}

fn node_with_file() -> Node {
    let node = Node::new();
    node.sandbox.write("file", "text");
    node
}

#[test]
fn ranks_that_start_at_once_share_one_namespace_one_trace_and_one_summary() {
    let launchers = [
        (ALICE, "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=#", ""),
        (ALICE, "PMI_RANK=# PMI_SIZE=6", ""),
        (BOB, "TORCHELASTIC_RUN_ID=none MASTER_PORT=29500 LOCAL_RANK=#", ""),
        (ROOT, "", "--job name"),
    ];
    for (user, variables, flag) in launchers {
        let node = node_with_file();
        chown(&node.sandbox.cache, Some(user.uid), None).unwrap();
        let arguments = format!("source --trace cache/trace {flag}");
        let begin = |rank: usize| start(&node, user, "all", &variables.replace('#', &rank.to_string()), &arguments);
        let ranks: Vec<_> = (0..6).map(begin).collect();
        assert_eq!(ranks.iter().map(view_of).collect::<BTreeSet<_>>().len(), 1, "{variables}");
        node.release("go-all");
        let messages: String = ranks.into_iter().map(|rank| rank.finish().expect_code(0).stderr).collect();
        assert!(messages.matches("waited").count() == 1 && !messages.contains("warning"), "{messages}");
        node.expect_nothing_left();
        assert!(Trace::read(&node.sandbox.path("cache/trace")).named("fs:open").len() >= 6);
    }
}

#[test]
fn rank_that_starts_after_another_has_finished_still_joins() {
    let node = node_with_file();
    let begin = |rank| start(&node, ALICE, "all", &format!("PMI_RANK={rank} PMI_SIZE=2"), "source");
    node.release("go-all");
    // The first waits only so long, which a busy machine may miss.
    wait_until("both are one job", || {
        let first = begin(0);
        wait_until("its command ends", || first.stdout().ends_with("text"));
        let messages = [begin(1), first].map(|rank| rank.finish().expect_code(0).stderr).concat();
        messages.matches("waited").count() == 1
    });
    node.expect_nothing_left();
}

#[test]
fn others_go_on_and_more_can_join_however_the_first_rank_ends() {
    for is_killed in [false, true] {
        let node = node_with_file();
        let begin = |name| start(&node, ALICE, name, "", "--job j source");
        let first = begin("first");
        let view = view_of(&first);
        let second = begin("second");
        assert_eq!(view_of(&second), view);
        if is_killed {
            kill_process_group(first.pid(), Signal::KILL).unwrap();
        } else {
            node.release("go-first");
        }
        // Its output ends too.
        assert_eq!(first.finish().stderr, "");

        let third = begin("third");
        assert_eq!(view_of(&third), view);
        for (rank, name, summaries) in [(third, "go-third", 0), (second, "go-second", 1)] {
            node.release(name);
            let finished = rank.finish().expect_code(0);
            assert!(finished.stdout.ends_with("text") && finished.stderr.matches("waited").count() == summaries);
        }
        node.expect_nothing_left();
    }
}

#[test]
fn runs_are_one_job_only_if_launcher_user_groups_directories_and_flags_agree() {
    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0";
    let node = node_with_file();
    let runs = [
        (ALICE, "", "source"),
        (ALICE, "", "source"),
        // A batch script's commands.
        (ALICE, "SLURM_JOB_ID=7 SLURM_PROCID=0", "source"),
        (ALICE, "SLURM_JOB_ID=7 SLURM_PROCID=1", "source"),
        // Two commands of one rank, as in `srun --pty bash`.
        (ALICE, STEP, "source"),
        (ALICE, STEP, "source"),
        (ALICE, "SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_PROCID=1", "source"),
        (ALICE, "", "--job a source"),
        (ALICE, "", "--job b source"),
        (ALICE, "", "--job a source mount"),
        (ALICE, "", "--job a source --immutable"),
        (User { groups: &[], ..ALICE }, "", "--job a source"),
        (BOB, "", "--job a source"),
        (ROOT, "", "--job a source"),
    ];
    let started = runs.map(|(user, variables, arguments)| start(&node, user, "all", variables, arguments));
    assert_eq!(started.iter().map(view_of).collect::<BTreeSet<_>>().len(), runs.len());
    node.release("go-all");
    for run in started {
        run.finish().expect_error(0, "waited");
    }
    node.expect_nothing_left();
}

#[test]
fn another_user_gets_nothing_from_a_jobs_socket_and_cannot_stand_in_for_it() {
    let node = node_with_file();
    let begin = || start(&node, ALICE, "all", "", "--job j source");
    let first = begin();
    view_of(&first);
    let find = "for pid; do readlink /proc/$pid/fd/* || :; done | sed -n 's/socket:.\\(.*\\)./ \\1 @warmfs-job/p' |
        grep -aFf - /proc/net/unix | sed 's/.* @//' | sort -u";
    let name = node.shell(ROOT, find).args(node.processes().iter().map(Pid::to_string)).succeed();
    let as_bob = |text: &str| {
        let prelude = "import socket, sys, time; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)";
        let text = format!("{prelude}; name = '\\0' + sys.argv[1]\n{text}");
        node.shell(BOB, r#"exec python3 -uc "$@""#).args([&text, name.trim()]).start()
    };
    let join = r#"s.connect(name)
try: s.send(b'{"Join":null}'); print(socket.recv_fds(s, 99, 9)[:2])
except ConnectionError: print((b'', []))"#;
    assert_eq!(as_bob(join).finish().expect_code(0).stdout, "(b'', [])\n");
    node.release("go-all");
    first.finish().expect_code(0);
    node.expect_nothing_left();

    let stranger = as_bob("s.bind(name); s.listen(); print('ready'); time.sleep(300)");
    await_line(&stranger, "ready");
    assert!(begin().finish().expect_error(0, "has its own mounts").stdout.ends_with("text"));
}

#[test]
fn each_rank_keeps_its_own_working_directory_and_survives_an_upgrade() {
    let node = node_with_file();
    node.sandbox.write("inner/file", "inner");
    let begin = |directory: &str| {
        let script = format!(r#"cd {directory}; exec warmfs run --job j $TOP/source -- bash -ec "$1""#);
        let rank = node.shell(ALICE, &script).arg("echo ready; await go; cat file; stat -f -c %T .").start();
        await_line(&rank, "ready");
        rank
    };
    let first = begin("source");
    node.shell(ALICE, "warmfs upgrade source").succeed();
    let second = begin("source/inner");
    node.release("go");
    let [first, second] = [first, second].map(|rank| rank.finish().expect_code(0));
    assert!(first.stdout.contains("textfuse") && second.stdout.contains("innerfuse"), "{first:?} {second:?}");
    assert_eq!((first.stderr + &second.stderr).matches("waited").count(), 1);
    node.expect_nothing_left();
}

#[test]
fn daemon_has_the_launchers_cpus_and_each_rank_its_own() {
    let node = node_with_file();
    let script = r#"cpus() { sed -n 's/^Cpus_allowed_list:\t//p' /proc/$1/status; }; export -f cpus
        all=$(cpus $$); first=${all%%[-,]*}; echo $first $all
        PMI_RANK=0 taskset -c $first bash -c 'warmfs run source -- bash -c "$0"; :' "$1""#;
    let rank = r#"echo $(cpus $$) $(cpus $(warmfs stats source --json | sed -n 's/.*"pid": \(.*\),/\1/p'))"#;
    let output = node.shell(ALICE, script).arg(rank).succeed();
    let [expected, found] = output.lines().collect::<Vec<_>>()[..] else { panic!("{output}") };
    assert_eq!(found, expected);
}
