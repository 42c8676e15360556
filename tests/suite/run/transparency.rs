//! Tools and keys give the same results with and without `warmfs run`. docs/run.md lists what differs.

use super::*;

/// A team's directory, with a teammate's files, root's, and Alice's own.
const FILES: &str = "cd source; chgrp 4100 .; chmod 2775 .
    for name in mate roots own; do printf 'b\na\n' >$name; done; mkdir -m 2775 sub acl; cp /bin/echo tool; ln -s own link
    chown 4002 mate; chmod 660 mate; chown 0:0 roots; chown 4001:4001 own; setfacl -d -m u:4002:rw acl
    touch -d 2020-01-01 mate roots own";

const TOOLS: [&str; 24] = [
    "stat -c '%n %a %h %s %Y' mate roots own",
    "for name in mate roots own; do test -w $name; echo $?; test -O $name; echo $?; done",
    "sed -i s/a/c/ mate; cat mate",
    "perl -i -pe s/b/d/ own; cat own",
    "cp roots copy; cp -r tool sub/; cp -p own kept",
    "install -m 750 tool installed; ./installed runs",
    "echo more >>roots",
    "chmod 600 roots",
    "umask 077; mkdir private; touch private/file acl/file",
    "mv copy sub/; ln own sub/hard; readlink -f link | sed s,$TOP,,",
    "sort -o mate mate; cat mate",
    "tar cf ../home/all.tar own sub; mkdir out; tar xf ../home/all.tar -C out; diff -r sub out/sub",
    "gzip kept; zcat kept.gz",
    "git init -q repo; cd repo; echo x >f; git add f; git -c user.name=a -c user.email=a@b commit -qm m; git status -s",
    "find . -path ./repo -prune -o -type f -writable -print | sort",
    "flock own flock -n own true; echo $?",
    "mkfifo pipe; echo through >pipe & cat pipe",
    "truncate -s 1M sparse; dd if=own of=sparse bs=1 seek=9 conv=notrunc status=none; cksum sparse",
    r#"python3 -c 'import sqlite3; c = sqlite3.connect("db"); c.execute("create table t(a)"); print(c.total_changes)'"#,
    "exec 3<own; rm own; cat <&3",
    "timeout 0.1 sleep 9; echo $?",
    "yes | head -1; echo ${PIPESTATUS[0]}",
    "id -u; id -g; nice; ulimit -Sn",
    "rm -rf out repo; ls",
];

#[test]
fn ordinary_tools_give_the_same_output_and_leave_the_same_files() {
    let [bare, cached] = ["", "warmfs run --quiet . --"].map(|prefix| {
        let node = Node::new();
        node.shell(ROOT, FILES).succeed();
        let results = TOOLS.map(|tool| {
            let mut command = node.shell(ALICE, &format!(r#"cd source; exec {prefix} bash -c "$1""#));
            let finished = command.arg(tool).env("HOME", node.sandbox.path("home")).run();
            let files = "cd source; find . -path ./repo -prune -o -printf '%p %y %U:%G %m\n' | sort; getfacl -Rsn acl";
            (finished.status, finished.stdout, finished.stderr, node.shell(ROOT, files).succeed())
        });
        node.expect_nothing_left();
        results
    });
    assert_eq!(bare.iter().filter(|(status, ..)| !status.success()).count(), 2, "{bare:#?}");
    for ((tool, bare), cached) in TOOLS.iter().zip(bare).zip(cached) {
        assert_eq!(cached, bare, "{tool}");
    }
}

#[test]
fn inherited_descriptors_and_ignored_signals_are_the_commands_alone() {
    let scripts = [
        // A lock is released, and a pipe ends, when the command closes it.
        "exec 9>home/lock; flock 9; RUN bash -c 'exec 9>&-; await home/$1' _ $$ & exec 9>&-
            flock -w 30 home/lock echo free; touch home/$$; wait",
        "RUN bash -c 'exec >&-; await home/$1' _ $$ | { timeout 30 cat; echo ended; touch home/$$; }",
        "{ timeout 30 yes || echo $? >&3; touch home/$$; } 3>&2 | RUN bash -c 'exec <&-; await home/$1' _ $$",
        "RUN bash -c '[[ -e /proc/$$/fd/0 ]] || echo closed' <&-",
        "trap '' PIPE; RUN grep SigIgn /proc/self/status",
        "RUN true; env --ignore-signal=CHLD RUN grep SigIgn /proc/self/status",
    ];
    let node = Node::new();
    for script in scripts {
        let [bare, cached] = ["", "warmfs run --quiet source --"].map(|prefix| {
            let finished = node.shell(ALICE, &script.replace("RUN", prefix)).run().expect_code(0);
            finished.stdout + &finished.stderr
        });
        assert!(!bare.is_empty() && cached == bare, "{script}: {cached} is not {bare}");
    }
}

#[test]
fn keys_at_a_terminal_and_job_control_do_the_same() {
    let node = Node::new();
    node.install("terminal.py");
    let [bare, cached] = ["", "warmfs run --quiet source --"]
        .map(|prefix| node.shell(ALICE, r#"exec python3 bin/terminal.py "$1""#).arg(prefix).start());
    let [bare, cached] = [bare, cached].map(|typist| typist.finish_within(2 * PATIENCE).expect_code(0).stdout);
    assert!(["130", "131", "148"].iter().all(|status| bare.contains(status)), "{bare}");
    assert_eq!(cached, bare);
    node.expect_nothing_left();
}
