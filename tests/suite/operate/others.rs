//! What other users may do on a mount with `--allow-other`.

use super::*;

const MEMBER: User = User { uid: 4001, gid: 4001, groups: &[4500] };

#[test]
fn status_and_prefetch_reach_just_what_the_user_may_read_cold_and_warm() {
    for mode in MODES {
        let sandbox = Sandbox::new();
        let allowed = ["open/file", "team/file", "granted/file", "search-only/file", "open/granted"];
        let denied =
            ["closed/file", "closed", "denied/file", "denied", "search-only", "list-only", "secret", "link", "acl"];
        for name in allowed.iter().chain(&["closed/file", "denied/file", "list-only/file", "secret", "acl"]) {
            sandbox.write(name, "12345");
        }
        let restrict =
            "chmod 700 closed granted; chmod 600 secret open/granted; chmod 711 search-only; chmod 744 list-only
            chgrp 4500 team; chmod 750 team; setfacl -m u:4001:rx granted open/granted; setfacl -m u:4001:- denied acl
            ln -s closed/file link";
        shell(restrict).current_dir(&sandbox.source).succeed();
        settle(&sandbox.source);
        let mount = sandbox.mount(&[mode, &["--allow-other"]].concat());
        let run = |words: &str, name: &str| as_user(&sandbox, MEMBER, &format!("./warmfs {words} mount/{name}")).run();
        for cached_files in [allowed.len(), 10] {
            for name in allowed {
                run("prefetch", name).expect_code(0);
                assert_eq!(totals(&run("status --json", name).json()), [1, 5, 1, 5, 0]);
            }
            for name in denied {
                run("prefetch", name).expect_error(1, "Permission denied");
                assert_eq!(run("status", name).expect_error(1, "Permission denied").stdout, "");
            }
            let whole = run("status --json", "").expect_error(1, "mount/closed: Permission denied");
            assert!(!whole.stderr.contains("/file") && whole.stdout.contains("team"), "{whole:?}");
            run("prefetch", "").expect_code(1);
            assert_eq!(status(&mount.path)[2], cached_files);
            on(&mount.path, "prefetch").succeed();
        }
    }
}

#[test]
fn steering_stays_with_the_owner_and_a_private_mount_answers_nobody_else() {
    let sandbox = Sandbox::new();
    fill(&sandbox, &[("d", 1)]);
    let run = |words: &str| as_user(&sandbox, User::NOBODY, &format!("./warmfs {words}")).run();
    let mount = sandbox.mount(&["--allow-other"]);
    on(&mount.path, "prefetch").succeed();
    assert!(run("stats --json mount").json()["tiers"].is_object());
    for words in [
        "prefetch --pin mount",
        "evict mount",
        "evict --unpin-all mount",
        "refresh mount",
        "trace start mount t",
        "trace stop mount",
        "upgrade mount",
    ] {
        run(words).expect_error(1, "permission denied");
    }
    assert_eq!(status(&mount.path), [1, MIB, 1, MIB, 0]);
    mount.unmount();
    let _mount = sandbox.mount(&[]);
    for words in ["stats mount", "status mount", "prefetch mount"] {
        run(words).expect_error(1, "permission denied");
    }
}

#[test]
fn ordinary_users_mount_lends_nobody_its_owners_rights() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "12345");
    set_fuse_mode(&sandbox, "666");
    let prepare = "chown 65534 cache mount; echo user_allow_other >fuse.conf; mount --bind fuse.conf /etc/fuse.conf";
    shell(prepare).current_dir(sandbox.path("")).succeed();
    let mount = "./warmfs mount source mount --cache-dir cache --allow-other --log-file cache/log";
    let _mount = Mount::start(&mut as_user(&sandbox, User::NOBODY, mount), &sandbox.mountpoint);
    as_user(&sandbox, User::NOBODY, "./warmfs prefetch --pin mount; ./warmfs status mount; ./warmfs evict mount")
        .succeed();
    as_user(&sandbox, MEMBER, "./warmfs stats mount").succeed();
    as_user(&sandbox, MEMBER, "./warmfs status mount").run().expect_error(1, "unless the mount is root's");
}
