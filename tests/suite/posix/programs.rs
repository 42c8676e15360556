//! Real programs at work in a mount with default flags.

use std::path::Path;

use super::python;
use crate::support::*;

const PROJECT_SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

#[test]
fn git_clones_commits_and_checks() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&[]);
    let script = r#"export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
        git() { command git -c user.name=test -c user.email=test@example.invalid -c gc.autoDetach=false "$@"; }
        cp -r "$1" origin; cd origin; git init -q; git add .; git commit -qm first; cd ../mount
        git clone -q --no-local ../origin work; git clone -q work linked; cd work
        git checkout -qb topic; git mv lib.rs moved.rs; echo // >>main.rs; git commit -qam second
        git checkout -q -; git merge -q topic; git gc -q; git fsck --strict; git status --porcelain
        cd ../../source/work; git fsck --strict; git status --porcelain; git log --format=%s"#;
    assert_eq!(shell(script).arg(PROJECT_SOURCES).current_dir(sandbox.path("")).succeed(), "second\nfirst\n");
    mount.unmount();
}

#[test]
fn cargo_builds_runs_and_notices_an_edit() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&[]);
    let script = r#"PATH=$1:$PATH; unset CARGO_TARGET_DIR
        cargo new -q --vcs none hello; cd hello; cargo run -q --offline
        sed -i s/world/mount/ src/main.rs; cargo run -q --offline; cargo build -v --offline 2>&1 | grep -o Fresh"#;
    let mut build = shell(script);
    build.arg(Path::new(env!("CARGO")).parent().unwrap()).env("CARGO_HOME", sandbox.directory("cargo"));
    assert_eq!(build.current_dir(&mount.path).succeed(), "Hello, world!\nHello, mount!\nFresh\n");
}

#[test]
fn rsync_and_tar_keep_everything() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&["--allow-other"]);
    let script = r#"cp -r "$1" tree; cd tree; ln lib.rs twin; ln -s lib.rs link; mkfifo pipe; truncate -s 3M sparse
        chown 12:34 main.rs; setfattr -n user.key -v value main.rs; setfacl -m u:56:r main.rs; chmod 555 cli; cd ..
        rsync -aHAXS tree/ mount/synced/
        echo // >>tree/lib.rs; rm tree/link; rsync -aHAX --delete tree/ mount/synced/
        mkdir mount/unpacked; tar --format=posix --xattrs --acls -C mount/synced -cf mount/tree.tar .
        tar --xattrs --acls -C mount/unpacked -xpf mount/tree.tar
        for copy in {mount,source}/{synced,unpacked}; do rsync -aHAXcn --delete --itemize-changes tree/ $copy/; done"#;
    let copying = shell(script).arg(PROJECT_SOURCES).current_dir(sandbox.path("")).start();
    assert_eq!(copying.finish_within(3 * PATIENCE).expect_code(0).stdout, "");
    mount.unmount();
}

/// Each writer adds one to a counter a hundred times.
fn count_in_sqlite(journal_mode: &str, writers: [&Path; 2], source: &Path) {
    let create =
        format!("pragma journal_mode={journal_mode}; create table counts(n, filler); insert into counts values (0, 0)");
    assert_eq!(program("sqlite3").arg(writers[0].join("db")).arg(create).succeed().trim(), journal_mode);
    let count = "import sqlite3
database = sqlite3.connect(sys.argv[1], timeout=50, isolation_level=None)
database.execute('pragma synchronous=off')
database.execute('pragma wal_autocheckpoint=20')
for _ in range(100):
    database.execute('begin immediate')
    database.execute('insert into counts select max(n) + 1, randomblob(3000) from counts')
    database.execute('commit')
    time.sleep(0.005)
database.close()";
    for writer in writers.map(|root| python(count).arg(root.join("db")).start()) {
        writer.finish().expect_code(0);
    }
    for root in [writers[0], source] {
        let check = "pragma integrity_check; select max(n), count(*) from counts";
        assert_eq!(program("sqlite3").arg(root.join("db")).arg(check).succeed(), "ok\n200|201\n");
    }
}

#[test]
fn sqlite_in_wal_mode_takes_two_writers() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&[]);
    count_in_sqlite("wal", [&mount.path; 2], &sandbox.source);
}

#[test]
fn sqlite_with_a_journal_takes_writers_inside_and_outside_the_mount() {
    let sandbox = Sandbox::new();
    // Whether the journal exists is part of the protocol, and a lock renews only its own file.
    let mount = sandbox.mount(&["--ttl", "0"]);
    count_in_sqlite("delete", [&mount.path, &sandbox.source], &sandbox.source);
}
