//! An open gets the source's verdict, cold and warm, on both kinds of mount, however the caller came to the file.

use std::fs;
use std::os::unix::fs::chown;

use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::support::*;

const KINDS: [&[&str]; 2] = [&["--ttl", "1h"], &["--immutable"]];
const MEMBER: User = User { uid: 4002, gid: 4002, groups: &[4500] };
const STRANGER: User = User { uid: 4003, gid: 4003, groups: &[] };

fn sandbox_with(script: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    shell(script).current_dir(&sandbox.source).succeed();
    settle(&sandbox.source);
    sandbox
}

#[test]
fn user_who_mounts_reads_what_only_an_acl_entry_allows() {
    let sandbox = sandbox_with(
        "mkdir closed; for name in granted closed/file private masked; do echo $name >$name; done
        chmod 600 granted private masked; chmod 700 closed; chgrp 4500 masked
        setfacl -m u:65534:r granted; setfacl -m u:65534:rx closed; setfacl -m u:4003:r masked",
    );
    // fusermount3 needs a user with a name.
    let user = User { groups: &[4500], ..User::NOBODY };
    let devices = sandbox.tmpfs("dev", "size=1m");
    shell("cp -a /dev/fuse .; chmod 666 fuse").current_dir(&devices).succeed();
    mount_bind(devices.join("fuse"), "/dev/fuse").unwrap();
    let binary = sandbox.path("warmfs");
    fs::write(&binary, "").and_then(|()| Ok(mount_bind(WARMFS, &binary)?)).unwrap();
    let home = sandbox.directory("home");
    [&home, &sandbox.mountpoint].iter().for_each(|path| chown(path, Some(user.uid), Some(user.gid)).unwrap());
    for (round, flags) in KINDS.iter().flat_map(|flags| [flags; 2]).enumerate() {
        let mut command = user.program(&binary);
        command.arg("mount").args([&sandbox.source, &sandbox.mountpoint]).args(*flags).env("XDG_CACHE_HOME", &home);
        let _mount =
            Mount::start(command.arg("--cache-dir").arg(home.join((round / 2).to_string())), &sandbox.mountpoint);
        let read = user.shell("cd $1; cat granted closed/file private masked").arg(&sandbox.mountpoint).run();
        assert_eq!(read.stdout, "granted\nclosed/file\n", "{flags:?}: {}", read.stderr);
        assert_eq!(read.stderr.matches("Permission denied").count(), 2);
        user.program(&binary).arg("unmount").arg(&sandbox.mountpoint).succeed();
    }
    unmount("/dev/fuse", UnmountFlags::DETACH).unwrap();
}

#[test]
fn descriptor_and_directory_that_root_hands_over_can_be_used() {
    let sandbox = sandbox_with(
        "mkdir -p closed/open/below; for name in private linked closed/open/below/file; do echo $name >$name; done
        truncate -s 1M sparse; chmod 600 private linked sparse; chmod 700 closed",
    );
    let as_nobody = r#"import os
print(os.read(3, 99).decode() + os.read(4, 99).decode() + open("below/file").read(), os.listdir("below"), sep="")
print(os.lseek(5, 0, os.SEEK_HOLE))"#;
    let script = "cd $1; exec 3<private 4<linked 5<sparse; ln -f $2/linked $2/../link; cd closed/open
        setpriv --reuid=65534 --regid=65534 --clear-groups /usr/bin/python3 -c \"$3\"";
    for flags in KINDS {
        let cache = sandbox.directory(flags[0]);
        for _cold_then_warm in 0..2 {
            let flags = [flags, &["--allow-other"]].concat();
            let mount = sandbox.mount_with(&sandbox.source, &sandbox.mountpoint, &cache, &flags);
            sandbox.warmfs().arg("prefetch").arg(mount.join("sparse")).succeed();
            let _ = fs::remove_file(sandbox.path("link"));
            let read = shell(script).args([&mount.path, &sandbox.source]).arg(as_nobody).succeed();
            assert_eq!(read, "private\nlinked\nclosed/open/below/file\n['file']\n0\n", "{flags:?}");
            for name in ["private", "closed/open/below/file"] {
                User::NOBODY.program("cat").arg(mount.join(name)).run().expect_error(1, "Permission denied");
            }
            mount.unmount();
        }
    }
}

#[test]
fn groups_count_though_the_daemon_is_in_another_pid_namespace() {
    let sandbox = sandbox_with(
        "mkdir team named; for name in file listed {team,named}/file; do echo $name >$name; done
        chgrp 4500 file team; chmod 640 file; chmod 770 team; chmod 600 listed; chmod 700 named
        setfacl -m g:4500:r listed; setfacl -m g:4500:rwx named",
    );
    for flags in KINDS {
        let mut command = program("unshare");
        command.args(["--pid", "--fork", "--kill-child", WARMFS, "mount", "--foreground", "--allow-other"]);
        command.args([&sandbox.source, &sandbox.mountpoint]).args(flags).arg("--cache-dir");
        let daemon = command.arg(sandbox.directory(flags[0])).start();
        wait_until("it is mounted", || is_mounted(&sandbox.mountpoint));
        let read = |user: User| user.shell("cd $1; cat file listed {team,named}/file").arg(&sandbox.mountpoint).run();
        for _cold_then_warm in 0..2 {
            assert_eq!(read(MEMBER).expect_code(0).stdout, "file\nlisted\nteam/file\nnamed/file\n");
            assert_eq!(read(STRANGER).expect_error(1, "Permission denied").stdout, "");
        }
        if flags != ["--immutable"] {
            let script = "cd $1; for name in {team,named}/new; do echo x >$name; stat -c %u:%g $name; rm $name; done";
            assert_eq!(MEMBER.shell(script).arg(&sandbox.mountpoint).succeed(), "4002:4002\n4002:4002\n");
        }
        unmount(&sandbox.mountpoint, UnmountFlags::DETACH).unwrap();
        daemon.finish();
    }
}

#[test]
fn other_users_warm_reads_do_not_ask_the_source_for_the_roots_acl() {
    let sandbox = sandbox_with("echo text >file; setfacl -m u:4003:- .");
    for flags in KINDS {
        let mount = sandbox.mount(&[flags, &["--allow-other"]].concat());
        sandbox.warmfs().arg("prefetch").arg(&mount.path).succeed();
        let read = |times: &str| {
            let script = "for _ in $(seq $2); do read -r line <$1; [ $line = text ]; done";
            User::NOBODY.shell(script).arg(mount.join("file")).arg(times).succeed();
            let stats = mount.stats();
            ["source:open", "source:stat", "source:xattr"].map(|call| stats.count(call))
        };
        assert_eq!(read("2"), read("100"), "{flags:?}");
        STRANGER.program("cat").arg(mount.join("file")).run().expect_error(1, "Permission denied");

        shell("setfacl -m u:4002:- $1").arg(&sandbox.source).succeed();
        sandbox.warmfs().arg("refresh").arg(&mount.path).succeed();
        MEMBER.program("cat").arg(mount.join("file")).run().expect_error(1, "Permission denied");
        mount.unmount();
    }
}

#[test]
fn extended_attribute_that_is_no_acl_costs_a_reader_no_call() {
    let sandbox = sandbox_with(
        "mkdir d; for name in d/{1..50} d/denied; do echo text >$name; setfattr -n user.x -v y $name; done
        setfacl -m u:65534:- d/denied",
    );
    let flags = ["--immutable", "--allow-other"];
    let first = sandbox.mount(&flags);
    sandbox.warmfs().arg("prefetch").arg(&first.path).succeed();
    first.unmount();

    let mount = sandbox.mount(&flags);
    assert_eq!(User::NOBODY.shell("cat $1/d/{1..50}").arg(&mount.path).succeed(), "text\n".repeat(50));
    let stats = mount.stats();
    assert!(stats.count("source:open") + stats.count("source:xattr") <= 4, "{stats:?}");
    User::NOBODY.program("cat").arg(mount.join("d/denied")).run().expect_error(1, "Permission denied");
    assert_eq!(shell("getfattr --only-values -n user.x $1").arg(mount.join("d/1")).succeed(), "y");
}
