//! Who may do what: the owner alone, or with `--allow-other` whoever the source allows.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::{LONG_TTL, SHORT_TTL, outlast_short_ttl};
use crate::support::*;

const OWNER: User = User { uid: 4001, gid: 4001, groups: &[] };
const MEMBER: User = User { uid: 4002, gid: 4002, groups: &[4500] };
const STRANGER: User = User { uid: 4003, gid: 4003, groups: &[] };

fn run_in(directory: &Path, user: User, script: &str) -> Finished {
    user.shell(&format!("cd \"$1\"; {script}")).arg(directory).run()
}

#[test]
fn only_the_owner_gets_in_by_default() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "text");
    for flags in [&[][..], &["--immutable"]] {
        let mount = sandbox.mount(flags);
        assert_eq!(mount.read("file"), b"text");
        STRANGER.program("cat").arg(mount.join("file")).run().expect_error(1, "Permission denied");
        mount.unmount();
    }
}

#[test]
fn each_user_gets_the_sources_verdict_cold_and_warm() {
    let sandbox = Sandbox::new();
    let make = "mkdir closed search-only list-only acl-directory
        for name in public private group granted denied masked {closed,search-only,list-only,acl-directory}/file; do echo $name >$name; done
        chown -R 4001:4500 ./*; chmod 600 private granted; chmod 640 group; chmod 700 closed acl-directory
        chmod 711 search-only; chmod 744 list-only; setfacl -m u:4003:r granted; setfacl -m u:4003:- denied
        chmod 600 masked; setfacl -m u:4003:rw,g::- masked; setfacl -m u:4002:rx acl-directory";
    shell(make).current_dir(&sandbox.source).succeed();
    settle(&sandbox.source);
    let verdicts = |root: &Path, user| {
        let probe = "for name in public private group granted denied masked {closed,search-only,list-only,acl-directory}/file; do
            cat $name || true; stat -c %s $name || true; ls $(dirname $name) || true; done 2>&1";
        run_in(root, user, probe).expect_code(0).stdout
    };
    assert_ne!(verdicts(&sandbox.source, MEMBER), verdicts(&sandbox.source, STRANGER));
    for flags in [&LONG_TTL[..], &["--immutable"], &["--immutable"]] {
        let mount = sandbox.mount(&[flags, &["--allow-other"]].concat());
        for user in [STRANGER, MEMBER, OWNER, STRANGER, MEMBER] {
            assert_eq!(verdicts(&mount.path, user), verdicts(&sandbox.source, user), "{user:?} with {flags:?}");
        }
        mount.unmount();
    }
}

#[test]
fn changes_have_the_same_outcome_as_in_the_source() {
    let sandbox = Sandbox::new();
    let make = "mkdir open sticky setgid inherited team; chmod 777 open inherited; chmod 1777 sticky
        chgrp 4500 setgid team; chmod 2777 setgid; chmod 770 team; setfacl -d -m u:4003:rwx,o::- inherited
        touch sticky/roots roots; for name in written truncated emptied; do echo x >open/$name; chmod 6777 open/$name; done";
    let change = "umask 027; for directory in open sticky setgid inherited team .; do
            echo x >$directory/file; mkdir $directory/directory; ln -s file $directory/link; mkfifo $directory/pipe
        done
        rm -f sticky/roots; chmod 777 roots; echo x >>roots; chown 0 open/file; chgrp 4500 open/file
        echo x >>open/written; truncate -s 1 open/truncated; : >open/emptied; touch open/written
        setfacl -m u:4001:r sticky/file; (umask 777; echo x >open/unreadable); setfattr -n user.key roots";
    let describe = r"find . -printf '%p %y %m %U %G\n' | sort; find . ! -type l | sort | xargs getfacl -n";
    let plain = sandbox.directory("plain");
    for root in [&plain, &sandbox.source] {
        shell(make).current_dir(root).succeed();
    }
    let mount = sandbox.mount(&[&LONG_TTL[..], &["--allow-other"]].concat());
    let outcome = |root| run_in(root, MEMBER, &format!("set +e; {change}")).stderr;
    assert_eq!(outcome(&mount.path), outcome(&plain));
    let [expected, source, mounted] =
        [&plain, &sandbox.source, &mount.path].map(|root| shell(describe).current_dir(root).succeed());
    assert!(expected.contains("./team/file f 640 4002 4002"));
    assert_eq!(source, expected);
    assert_eq!(mounted, expected);
}

#[test]
fn withdrawn_access_is_refused_after_ttl() {
    let sandbox = Sandbox::new();
    shell("mkdir parent; echo x | tee mode acl parent/file").current_dir(&sandbox.source).succeed();
    settle(&sandbox.source);
    let mount = sandbox.mount(&[&SHORT_TTL[..], &["--allow-other"]].concat());
    run_in(&mount.path, STRANGER, "cat mode acl parent/file").expect_code(0);
    shell("chmod 600 mode; setfacl -m u:4003:- acl; chmod 700 parent").current_dir(&sandbox.source).succeed();
    outlast_short_ttl();
    for name in ["mode", "acl", "parent/file"] {
        mount.read(name);
        STRANGER.program("cat").arg(mount.join(name)).run().expect_error(1, "Permission denied");
    }
}

#[test]
fn open_file_stays_usable_when_access_is_withdrawn() {
    let sandbox = Sandbox::new();
    shell("mkdir home; echo text >home/file; chown -R 4001 home").current_dir(&sandbox.source).succeed();
    settle(&sandbox.source);
    let mount = sandbox.mount(&[&LONG_TTL[..], &["--allow-other"]].concat());
    let script = "exec 3<home/file; chmod 0 home/file home; cat <&3";
    assert_eq!(run_in(&mount.path, OWNER, script).expect_code(0).stdout, "text\n");
}

#[test]
fn link_swapped_into_the_source_leads_nowhere() {
    let sandbox = Sandbox::new();
    let outside = sandbox.directory("outside");
    fs::write(outside.join("file"), "secret").unwrap();
    for name in ["directory/file", "file"] {
        sandbox.write(name, "public");
    }
    let mount = sandbox.mount(&[&LONG_TTL[..], &["--allow-other"]].concat());
    let held = ["directory", "file"].map(|name| {
        rustix::fs::open(mount.join(name), rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC, 0.into()).unwrap()
    });
    shell("rm -r directory file").current_dir(&sandbox.source).succeed();
    symlink(&outside, sandbox.source.join("directory")).unwrap();
    symlink(outside.join("file"), sandbox.source.join("file")).unwrap();

    // Through descriptors, since by name the kernel would rightly follow the new links itself.
    let [directory, file] =
        held.each_ref().map(|held| Path::new("/proc/self/fd").join(std::os::fd::AsRawFd::as_raw_fd(held).to_string()));
    for path in [directory.join("file"), file] {
        assert!(!fs::read(&path).is_ok_and(|bytes| bytes == b"secret"));
        assert!(fs::write(&path, "changed").is_err());
        assert!(rustix::fs::chmod(&path, 0o777.into()).is_err());
    }
    assert!(fs::write(directory.join("new"), "").is_err() && fs::remove_file(directory.join("file")).is_err());
    assert_eq!(shell("stat -c '%n %a' *; cat file").current_dir(outside).succeed(), "file 644\nsecret");
}

#[test]
fn hard_link_in_a_closed_directory_does_not_block_the_open_one() {
    let sandbox = Sandbox::new();
    shell("mkdir -m 700 closed; echo text >open; ln open closed/twin").current_dir(&sandbox.source).succeed();
    settle(&sandbox.source);
    for kind in ["--ttl=1h", "--immutable"] {
        let mount = sandbox.mount(&[kind, "--allow-other", "--disk-size=0"]);
        shell("stat open closed/twin").current_dir(&mount.path).succeed();
        assert_eq!(run_in(&mount.path, STRANGER, "cat open").expect_code(0).stdout, "text\n");
        mount.unmount();
    }
}

#[test]
fn program_that_may_be_run_but_not_read_runs() {
    let sandbox = Sandbox::new();
    shell("install -m 711 /bin/echo echo").current_dir(&sandbox.source).succeed();
    settle(&sandbox.source);
    for kind in ["--ttl=1h", "--immutable"] {
        let mount = sandbox.mount(&[kind, "--allow-other", "--disk-size=0"]);
        assert_eq!(run_in(&mount.path, STRANGER, "./echo ran").expect_code(0).stdout, "ran\n");
        run_in(&mount.path, STRANGER, "cat echo").expect_error(1, "Permission denied");
        mount.unmount();
    }
}
