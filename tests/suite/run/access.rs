//! The command is who it was, and may do just what the source lets it.

use super::*;

const OTHERS_FILES: &str = "cd source
    for name in public secret group foreign denied granted revoked shared; do echo $name >$name; done
    chown 4002:4200 *; chgrp 4100 group denied shared
    chmod 600 secret granted; chmod 640 group foreign; chmod 604 denied; chmod 660 shared
    setfacl -m u:4001:r granted; setfacl -m u:4001:- revoked
    mkdir -m 700 closed; mkdir -m 711 blind; mkdir -m 2770 team; mkdir -m 1777 sticky; chgrp 4100 team
    for name in closed blind team sticky; do echo $name >$name/file; done
    cp /bin/true tool; cp /bin/true private-tool; chmod 744 private-tool";

/// Prints each action with its output, or `refused`.
fn attempts(actions: &[&str]) -> String {
    let attempt = |action| format!("echo \"{action}: $( ({action}) 2>/dev/null || echo refused)\"\n");
    format!("cd source\n{}", actions.iter().map(attempt).collect::<String>())
}

#[test]
fn user_reads_just_what_the_source_allows_cold_and_warm() {
    let node = Node::new();
    node.shell(ROOT, OTHERS_FILES).succeed();
    settle(&node.sandbox.source);
    let names = "public secret group foreign denied granted closed/file blind/file team/file".split(' ');
    let reads: Vec<_> = names.flat_map(|name| [format!("cat {name}"), format!("test -r {name}")]).collect();
    let others = ["cat revoked", "ls closed", "ls blind", "ls team", "./tool", "./private-tool"];
    let script = attempts(&reads.iter().map(String::as_str).chain(others).collect::<Vec<_>>());
    let bare = node.shell(ALICE, &script).succeed();
    assert!(bare.contains("cat group: group") && bare.contains("cat secret: refused"), "{bare}");
    for arguments in ["source", "source", "--immutable source", "--immutable source"] {
        assert_eq!(node.run(ALICE, arguments, &script).succeed(), bare, "{arguments}");
    }
}

#[test]
fn files_have_their_true_modes_and_keep_their_group() {
    let script = "cd source; sed -i s/team/edited/ team/notes; cp public team/copy; stat -c '%n %a' public team/*";
    // The second has no fusermount3, and the third is nested.
    for (user, arguments) in [(ALICE, "source"), (BOB, "source"), (ALICE, "mount -- warmfs run source")] {
        let node = Node::new();
        let notes = "echo team >team/notes; chown 4002 team/notes; chmod 660 team/notes; chmod 2775 team";
        node.shell(ROOT, &format!("{OTHERS_FILES}; rm team/file; {notes}")).succeed();
        assert_eq!(node.run(user, arguments, script).succeed(), "public 644\nteam/copy 644\nteam/notes 660\n");
        let outside = node.shell(ROOT, "stat -c %g:%a source/team/*; cat source/team/notes").succeed();
        assert_eq!(outside, "4100:644\n4100:660\nedited\n", "{user:?} {arguments}");
    }
}

#[test]
fn file_that_an_acl_denies_is_refused_though_it_is_cached() {
    let node = Node::new();
    node.shell(ROOT, &format!("{OTHERS_FILES}; setfacl -m u:4003:- revoked")).succeed();
    settle(&node.sandbox.source);
    let server = Serve::start(&node.sandbox.cache, &[]);
    let flags = format!("--immutable source --disk-size 0 --remote {} --remote-private", server.url());
    node.shell(
        ROOT,
        "printf '%032d' 0 >secret; for uid in 4001 4003; do install -m 600 -o $uid secret secret-$uid; done",
    )
    .succeed();
    node.run(ROOT, &format!("{flags} --secret-file secret-4001"), "cat source/revoked source/public").succeed();
    node.expect_nothing_left();
    for user in [ALICE, BOB] {
        let script = "cat source/revoked || cat source/public; warmfs stats source --json";
        let output = node.run(user, &format!("{flags} --secret-file secret-{}", user.uid), script).succeed();
        assert!(output.starts_with("public\n"), "{user:?}: {output}");
        assert_eq!(stats_in(&output).tier("source", "bytes_read"), 0);
    }
}

#[test]
fn job_can_fork_under_a_process_limit_while_the_daemon_is_busy() {
    // The limit counts all of a user's threads, and other tests are Alice.
    const CAROL: User = User { uid: 4104, gid: 4104, groups: &[] };
    let node = Node::new();
    Dataset::create(&node.sandbox.source, 1, 600, KIB..=KIB);
    settle(&node.sandbox.source);
    let _slow = node.sandbox.slow_source(SlowOptions::delay_ms(3));
    let script = r#"ulimit -u 100; warmfs run --disk-size 0 --immutable slow -- bash -euo pipefail -c "$1""#;
    let job = "ls slow/*/* | xargs -P 16 -n 10 cat | wc -c; for _ in {1..45}; do sleep 0.3 & done; wait";
    let finished = node.shell(CAROL, script).arg(job).run().expect_code(0);
    assert!(finished.stdout == "614400\n" && !finished.stderr.contains("fork"), "{finished:?}");
}

#[test]
fn user_changes_just_what_the_source_allows() {
    let script = attempts(&[
        "echo more >>shared",
        "echo more >>public",
        "test -w public",
        "touch new",
        "echo new >team/new",
        "mkdir team/made && mv team/file team/made/",
        "echo new >sticky/new && chmod 600 sticky/new",
        "rm -f sticky/file",
        "chmod 666 public",
        "touch shared",
        "touch -d 2001-01-01 shared",
        "chown 4002 team/new",
        "cp -p public team/copy && rm -f team/copy",
    ]);
    let outcome = |is_cached: bool| {
        let node = Node::new();
        node.shell(ROOT, OTHERS_FILES).succeed();
        let mut job = if is_cached { node.run(ALICE, "source", &script) } else { node.shell(ALICE, &script) };
        job.succeed() + &node.shell(ROOT, "find source -type f -printf '%p %U:%G %m %s\n' | sort").succeed()
    };
    let bare = outcome(false);
    assert!(bare.contains("source/team/new 4001:4100 644 4") && bare.contains("touch new: refused"), "{bare}");
    assert_eq!(outcome(true), bare);
}

#[test]
fn command_keeps_its_identity_environment_limits_and_descriptors() {
    let node = Node::new();
    let describe = "id -u; id -g; umask; ulimit -Sn; pwd -P; env | grep -v '^_=\\|^SHLVL=' | sort; ls /proc/self/fd
        grep -E '^(Sig(Blk|Ign)|Cap(Eff|Prm|Amb)|NoNewPrivs)' /proc/self/status; cat - /dev/fd/7";
    for user in [ALICE, ROOT] {
        let [bare, cached] = ["", "warmfs run . --"].map(|prefix| {
            let script = format!(
                r#"cd source; umask 027; ulimit -Sn 500; trap '' HUP; exec 7< <(echo seven)
                echo input | {prefix} bash -c "$1""#
            );
            node.shell(user, &script).arg(describe).succeed()
        });
        assert!(bare.ends_with("input\nseven\n"), "{bare}");
        assert_eq!(cached, bare);
    }
}

#[test]
fn only_the_command_sees_the_mount_even_where_mounts_propagate() {
    let node = Node::new();
    node.sandbox.write("inner/file", "text");
    node.sandbox.directory("late");
    node.shell(ROOT, "mount --bind . .; mount --make-shared $TOP").succeed();
    let script = "stat -f -c %T . $TOP/source; echo ready; await late/arrived";
    let jobs = [ALICE, ROOT]
        .map(|user| node.shell(user, r#"cd source/inner; exec warmfs run .. -- bash -ec "$1""#).arg(script).start());
    jobs.iter().for_each(|job| await_line(job, "ready"));
    assert!(!is_mounted(&node.sandbox.source));
    // As an automounter's would.
    node.sandbox.tmpfs("late", "size=1m");
    node.release("late/arrived");
    for job in jobs {
        assert_eq!(job.finish().expect_code(0).stdout.matches("fuse").count(), 2);
    }
    rustix::mount::unmount(node.sandbox.path("."), rustix::mount::UnmountFlags::DETACH).unwrap();
}

#[test]
fn root_sees_real_owners_and_its_command_may_become_another_user() {
    let node = Node::new();
    node.shell(ROOT, OTHERS_FILES).succeed();
    let script = "cd source; stat -c %u:%g:%a secret; cat secret
        alice='setpriv --reuid 4001 --regid 4001 --groups 4100'
        $alice cat group; $alice cat secret || echo refused; $alice touch team/new";
    assert_eq!(node.run(ROOT, "source", script).succeed(), "4002:4200:600\nsecret\ngroup\nrefused\n");
    assert_eq!(node.shell(ROOT, "stat -c %u:%g source/team/new").succeed(), "4001:4100\n");
}

#[test]
fn programs_of_a_noexec_source_stay_unusable() {
    let node = Node::new();
    node.shell(ROOT, "mount -t tmpfs -o noexec,mode=755 tmpfs source; cp /bin/true source/").succeed();
    for user in [ALICE, ROOT] {
        node.shell(user, "warmfs run source -- source/true").run().expect_error(126, "Permission denied");
    }
}

#[test]
fn closed_device_or_namespaces_are_named_with_the_way_out() {
    let node = Node::new();
    // The limit is that of the test's own user namespace.
    let script = "unshare -Ur sh -ec 'echo 0 >/proc/sys/user/max_user_namespaces
        setpriv --bounding-set=-all warmfs run source -- touch home/ran'";
    let finished = node.shell(ALICE, script).run().expect_error(1, "user namespaces are closed");
    assert!(finished.stderr.contains("user.max_user_namespaces") && !finished.stderr.contains("/dev/fuse"));

    fs::set_permissions(node.sandbox.path("devices/fuse"), Permissions::from_mode(0o600)).unwrap();
    let finished = node.run(ALICE, "source", "touch home/ran").run().expect_error(1, "/dev/fuse is closed");
    assert!(finished.stderr.contains("chmod 666"));
    assert!(!node.sandbox.path("home/ran").exists());
    node.expect_nothing_left();
}

#[test]
fn bad_arguments_are_named_once_and_the_command_does_not_start() {
    let node = Node::new();
    node.shell(ROOT, "touch file; mkdir -m 700 closed; mkdir source/out").succeed();
    for (arguments, code, cause) in [
        ("missing", 1, "cannot use the directory missing"),
        ("file", 1, "not a directory"),
        ("/", 1, "name the slow directories"),
        ("source closed", 1, "Permission denied"),
        ("source --trace closed/trace", 1, "cannot write the trace"),
        ("source --log-file closed/log", 1, "closed/log"),
        ("source mount --namespace name", 2, "is for one directory"),
        ("source --writable missing", 1, "cannot use the directory missing"),
        ("--immutable source --writable source/", 1, "both read-only and --writable"),
        ("--immutable source -- warmfs run source/out", 1, "--writable"),
        ("--immutable source -- warmfs run mount --writable source/out", 1, "on a read-only mount"),
        ("source/out -- warmfs run --immutable source", 1, "--writable"),
    ] {
        let finished =
            node.run(ALICE, &format!("--quiet {arguments}"), "touch home/ran").run().expect_error(code, cause);
        assert_eq!(finished.stderr.lines().count(), 1, "{}", finished.stderr);
        assert!(!node.sandbox.path("home/ran").exists());
        node.expect_nothing_left();
    }
}
