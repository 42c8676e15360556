//! What a mount does without flags: where its cache goes, and what reaches the remote.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

const CONTENT: &str = "the telling content";

/// A sandbox whose source holds `file`.
fn with_file() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("file", CONTENT);
    settle(&sandbox.source);
    sandbox
}

struct Job {
    read: String,
    from_source: u64,
    stderr: String,
}

/// Mounts the source with `command`'s environment, reads `file`, and unmounts.
#[track_caller]
fn job(sandbox: &Sandbox, command: &mut Command, flags: &[&str]) -> Job {
    let mounted = command.args(["mount", "source", "mount", "--remote-timeout=30s"]).args(flags).run().expect_code(0);
    let mount = Mount::adopt(&sandbox.mountpoint);
    let read = String::from_utf8(mount.read("file")).unwrap();
    let from_source = mount.stats().tier("source", "bytes_read");
    mount.unmount();
    Job { read, from_source, stderr: mounted.stderr }
}

#[track_caller]
fn plain_job(sandbox: &Sandbox, flags: &[&str]) -> Job {
    job(sandbox, &mut sandbox.warmfs(), flags)
}

fn store() -> ScriptedServer {
    ScriptedServer::start(|_| Answer::Store)
}

fn has_seen(server: &ScriptedServer, text: &str) -> bool {
    server.stored().values().any(|body| String::from_utf8_lossy(body).contains(text))
}

fn holds_content(cache_dir: &Path) -> bool {
    cache_dir.exists()
        && files_under(cache_dir).iter().any(|file| fs::read(file).unwrap().starts_with(CONTENT.as_bytes()))
}

fn set_mode(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Mode 755 for all, but nothing for one user.
fn deny_one_user(path: &Path) {
    let entries: [(u16, u16, u32); 5] = [(1, 7, !0), (2, 0, 4001), (4, 5, !0), (0x10, 5, !0), (0x20, 5, !0)];
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, permissions, id) in entries {
        acl.extend([&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    rustix::fs::setxattr(path, "system.posix_acl_access", &acl, rustix::fs::XattrFlags::empty()).unwrap();
}

#[test]
fn remote_alone_is_sealed_with_a_secret_that_is_made_once_and_can_be_shared() {
    let sandbox = with_file();
    let server = store();
    let flags = ["--disk-size=0", "--remote", &server.url()];
    let secret = sandbox.path("xdg-config/warmfs/secret");

    let first = plain_job(&sandbox, &flags);
    assert!(first.stderr.contains(secret.to_str().unwrap()) && first.stderr.contains("share"), "{}", first.stderr);
    assert!(!server.stored().is_empty() && !has_seen(&server, CONTENT));
    assert_eq!(secret.metadata().unwrap().mode() & 0o777, 0o600);

    let second = plain_job(&sandbox, &flags);
    assert!(second.from_source == 0 && !second.stderr.contains("secret"), "{}", second.stderr);

    fs::copy(&secret, sandbox.path("copy")).unwrap();
    let as_another_user = |more: &[&str]| {
        job(&sandbox, sandbox.warmfs().env("XDG_CONFIG_HOME", sandbox.path("other")), &[&flags, more].concat())
    };
    assert_eq!(as_another_user(&["--secret-file=copy"]).from_source, 0);
    assert_eq!(as_another_user(&[]).from_source, CONTENT.len() as u64);
}

#[test]
fn jobs_that_start_together_make_one_secret() {
    let sandbox = with_file();
    let server = store();
    let start = |_| {
        let flags = ["run", "source", "--disk-size=0", "--remote-timeout=30s", "--remote", &server.url()];
        sandbox.warmfs().args(flags).args(["--", "cat", "source/file"]).start()
    };
    let jobs: Vec<_> = (0..8).map(start).collect();
    let outputs: Vec<_> = jobs.into_iter().map(|job| job.finish().expect_code(0)).collect();
    assert_eq!(outputs.iter().filter(|output| output.stderr.contains("made the secret")).count(), 1);
    sandbox.wait_until_jobs_end();
    assert_eq!(server.stored().len(), 1);
}

#[test]
fn own_secret_leaves_the_disk_cache_warm() {
    let sandbox = with_file();
    let server = store();
    plain_job(&sandbox, &[]);
    assert_eq!(plain_job(&sandbox, &["--remote", &server.url()]).from_source, 0);
    assert!(sandbox.path("xdg-config/warmfs/secret").exists());
}

#[test]
fn remote_that_an_upgrade_adds_is_sealed() {
    let sandbox = with_file();
    let server = store();
    let mount = sandbox.mount(&[]);
    warmfs().arg("upgrade").arg(&mount.path).args(["--remote", &server.url()]).succeed();
    mount.read("file");
    mount.unmount();
    assert!(!server.stored().is_empty() && !has_seen(&server, CONTENT));
}

/// A well-formed plain entry with other bytes, for the URL path of a file's first block.
fn forge(path: &str, data: &[u8]) -> Vec<u8> {
    let key = hex::decode(&path.rsplit('/').next().unwrap()[..32]).unwrap();
    let sum = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, &[&key[..], &[0; 8], data].concat());
    [data, b"warmfs\x00\x01", &(data.len() as u64).to_le_bytes(), &sum.to_le_bytes()].concat()
}

#[test]
fn what_a_plain_mount_took_from_a_forger_is_not_believed_by_a_sealed_one() {
    let sandbox = with_file();
    let forged = CONTENT.to_uppercase();
    let body = forged.clone();
    let forger = ScriptedServer::start(move |request| Answer::Body(200, forge(&request.path, body.as_bytes())));
    assert_eq!(plain_job(&sandbox, &["--remote", &forger.url(), "--remote-plain"]).read, forged);
    assert_eq!(plain_job(&sandbox, &[]).read, forged, "it is on the disk");

    let server = store();
    let sealed = ["--remote", &server.url()];
    assert_eq!(plain_job(&sandbox, &sealed).read, CONTENT);
    // It still has a disk tier, and still shares entries with machines whose disks are clean.
    assert_eq!(plain_job(&sandbox, &["--remote", &store().url()]).from_source, 0);
    assert_eq!(plain_job(&sandbox, &[&sealed[..], &["--cache-dir=clean"]].concat()).from_source, 0);
}

#[test]
fn forged_entry_is_not_believed_though_the_cache_was_deleted_under_the_plain_mount() {
    let sandbox = with_file();
    let forged = CONTENT.to_uppercase();
    let forger = ScriptedServer::start(move |request| Answer::Body(200, forge(&request.path, forged.as_bytes())));
    let plain = sandbox.mount(&["--remote", &forger.url(), "--remote-plain", "--memory-size=0"]);
    fs::remove_dir_all(&sandbox.cache).unwrap();
    wait_until("it is stored", || {
        drop_pages(&plain.join("file"));
        plain.read("file");
        plain.stats().tier("disk", "hits") > 0
    });
    plain.unmount();
    assert_eq!(plain_job(&sandbox, &["--cache-dir=cache", "--remote", &store().url()]).read, CONTENT);
}

#[test]
fn plain_mount_keeps_off_a_disk_cache_that_a_sealed_one_is_using() {
    let sandbox = with_file();
    let server = store();
    let url = server.url();
    let beside = sandbox.directory("beside");
    let _sealed = sandbox.mount_with(&sandbox.source, &beside, &sandbox.cache, &["--remote", &url]);
    let plain = plain_job(&sandbox, &["--cache-dir=cache", "--remote", &url, "--remote-plain"]);
    assert!(plain.stderr.contains("without a disk cache"), "{}", plain.stderr);
    assert!(has_seen(&server, CONTENT) && !holds_content(&sandbox.cache));
}

#[test]
fn plain_remote_gets_nothing_that_an_acl_or_a_directory_above_keeps_from_anyone() {
    let sandbox = Sandbox::new();
    let names = ["public", "denied", "no-group", "guarded/below/telling-name"];
    for name in names {
        sandbox.write(name, format!("content of {name}"));
    }
    deny_one_user(&sandbox.source.join("denied"));
    deny_one_user(&sandbox.source.join("guarded"));
    set_mode(sandbox.source.join("no-group"), 0o604);
    settle(&sandbox.source);
    let sent_by = |mode: &str| {
        let server = store();
        let mount = sandbox.mount(&[mode, "--disk-size=0", "--remote-plain", "--remote", &server.url()]);
        shell(r#"ls -lR "$1"; cat "$1"/{public,denied,no-group,guarded/below/*}"#).arg(&mount.path).succeed();
        warmfs().arg("prefetch").arg(&mount.path).succeed();
        assert!(mount.unmount().contains("--remote-private"));
        ["content of public", "content of denied", "content of no-group", "telling-name"]
            .map(|text| has_seen(&server, text))
    };
    for mode in ["--read-only", "--immutable"] {
        assert_eq!(sent_by(mode), [true, false, false, false], "{mode}");
    }
    set_mode(sandbox.path(""), 0o700);
    assert_eq!(sent_by("--immutable"), [false; 4]);
    deny_one_user(&sandbox.path(""));
    assert_eq!(sent_by("--read-only"), [false; 4]);
}

#[test]
fn token_of_pfio_is_sent_but_makes_nothing_private_go_in_the_clear() {
    let sandbox = with_file();
    set_mode(sandbox.source.join("file"), 0o600);
    settle(&sandbox.source);
    fs::write(sandbox.path("token"), "pfio").unwrap();
    for (flag, puts) in [("--read-only", 1), ("--remote-plain", 0)] {
        let server = store();
        let flags = ["--disk-size=0", "--remote", &server.url(), flag];
        job(&sandbox, sandbox.warmfs().env("PFIO_HTTP_BEARER_TOKEN_PATH", "token"), &flags);
        assert!(server.count("PUT") == puts && !has_seen(&server, CONTENT), "{flag}");
        assert!(server.count("GET") > 0);
        assert!(server.requests().iter().all(|request| request.headers["authorization"] == "Bearer pfio"));
    }
}

/// Mounts an ext4 filesystem of this size on the directory `name`.
fn small_disk(sandbox: &Sandbox, name: &str, size: &str) -> PathBuf {
    let path = sandbox.directory(name);
    let script = r#"truncate -s "$2" "$1.img"; /usr/sbin/mkfs.ext4 -q -m 0 -O ^has_journal "$1.img"; mount -o loop "$1.img" "$1""#;
    shell(script).arg(&path).arg(size).succeed();
    path
}

#[test]
fn default_cache_leaves_the_job_half_of_the_room() {
    let sandbox = Sandbox::new();
    let home = small_disk(&sandbox, "xdg-cache", "40M");
    Dataset::create(&sandbox.source, 1, 40, MIB..=MIB);
    settle(&sandbox.source);
    let script = "cat source/*/* >/dev/null";
    sandbox.warmfs().args(["run", "source", "--", "sh", "-c", script]).succeed();
    sandbox.wait_until_jobs_end();
    assert!(allocated_bytes(&home.join("warmfs")) > 4 * MIB as u64);
    fs::write(home.join("checkpoint"), vec![1; 14 * MIB]).unwrap();
}

#[test]
fn default_cache_is_on_the_first_local_disk_that_can_take_it() {
    let sandbox = with_file();
    let memory = sandbox.tmpfs("memory", "size=8m");
    let network = SlowSource::mount(&sandbox.cache, &sandbox.directory("network"), SlowOptions::default()).unwrap();
    let inside = sandbox.source.join("home");
    let temporary = sandbox.directory("temporary");
    let var_tmp = Path::new("/var/tmp");
    let cases: [(&Path, &Path, &Path); 4] = [
        (&memory, &temporary, &temporary),
        (network.path(), &temporary, &temporary),
        (&inside, &temporary, &temporary),
        (&memory, &memory, var_tmp),
    ];
    for (home, tmpdir, expected) in cases {
        let with_variables = || {
            let mut command = sandbox.warmfs();
            command.env("XDG_CACHE_HOME", home).env("TMPDIR", tmpdir);
            command
        };
        job(&sandbox, &mut with_variables(), &[]);
        let cache_dir = expected.join("warmfs-0");
        assert!(holds_content(&cache_dir) && !home.join("warmfs").exists(), "{home:?}");
        assert_eq!(cache_dir.metadata().unwrap().mode() & 0o777, 0o700);
        if home != inside {
            assert_eq!(with_variables().args(["cache", "info", "--json"]).run().json()["entries"], 1);
        }
        fs::remove_dir_all(cache_dir).unwrap();
    }
}

#[test]
fn default_cache_is_never_what_another_user_has_put_there() {
    let sandbox = with_file();
    let memory = sandbox.tmpfs("memory", "size=8m");
    let theirs = sandbox.directory("temporary/warmfs-0");
    chown(&theirs, Some(4001), None).unwrap();
    symlink(&sandbox.cache, "/var/tmp/warmfs-0").unwrap();
    let done =
        job(&sandbox, sandbox.warmfs().env("XDG_CACHE_HOME", memory).env("TMPDIR", sandbox.path("temporary")), &[]);
    assert!(done.read == CONTENT && done.stderr.contains("without a disk cache"), "{}", done.stderr);
    assert!(names_in(&theirs).is_empty() && names_in(&sandbox.cache).is_empty());
}

#[test]
fn root_makes_no_cache_in_another_users_home() {
    let sandbox = with_file();
    let home = sandbox.directory("theirs");
    chown(&home, Some(4001), None).unwrap();
    job(&sandbox, sandbox.warmfs().env("XDG_CACHE_HOME", home.join(".cache")), &[]);
    assert!(names_in(&home).is_empty());
}

#[test]
fn job_with_a_read_only_home_runs_and_sends_nothing_unsealed() {
    let sandbox = with_file();
    let home = sandbox.directory("home");
    shell(r#"mount --bind -o ro "$1" "$1""#).arg(&home).succeed();
    let server = store();
    let mut command = sandbox.warmfs();
    command.env_remove("XDG_CACHE_HOME").env_remove("XDG_CONFIG_HOME").env("HOME", &home);
    let done = command.args(["run", "source", "--remote", &server.url(), "--", "cat", "source/file"]).run();
    assert_eq!(done.expect_error(0, "without the remote").stdout, CONTENT);
    sandbox.wait_until_jobs_end();
    assert!(holds_content(Path::new("/var/tmp/warmfs-0")) && server.requests().is_empty());
}

#[test]
fn variables_stand_for_flags_and_flags_win() {
    let sandbox = with_file();
    let (named, typed) = (store(), store());
    let with_variables = || {
        let mut command = sandbox.warmfs();
        command.env("WARMFS_CACHE_DIR", "named").env("WARMFS_REMOTE", named.url()).env("WARMFS_DISK_SIZE", "0");
        command
    };
    job(&sandbox, &mut with_variables(), &["--remote", &typed.url()]);
    assert!(named.requests().is_empty() && typed.count("PUT") == 1 && !sandbox.path("named").exists());
    job(&sandbox, &mut with_variables(), &["--disk-size=1G"]);
    assert!(named.count("PUT") == 1 && holds_content(&sandbox.path("named")));
    assert_eq!(with_variables().args(["cache", "info", "--json"]).run().json()["entries"], 1);

    let server = with_variables().env("WARMFS_DISK_SIZE", "1M").args(["serve", "--listen=127.0.0.1:0"]).start();
    wait_until("the server uses the named directory", || sandbox.path("named/server-v1").exists());
    drop(server);
    with_variables().args(["serve", "--listen=127.0.0.1:0"]).run().expect_error(2, "$WARMFS_DISK_SIZE");
    for name in ["WARMFS_REMOTE", "WARMFS_DISK_SIZE"] {
        sandbox.warmfs().env(name, "ftp://x").args(["run", "source", "--", "true"]).run().expect_error(2, name);
        sandbox.warmfs().env(name, "").args(["run", "source", "--", "true"]).succeed();
    }
}

#[test]
fn job_may_cache_the_home_that_holds_its_secret() {
    let sandbox = with_file();
    let server = store();
    let mut command = sandbox.warmfs();
    command.env_remove("XDG_CACHE_HOME").env_remove("XDG_CONFIG_HOME").env("HOME", &sandbox.source);
    command.args(["run", "source", "--remote-timeout=30s", "--remote", &server.url(), "--", "cat", "source/file"]);
    assert_eq!(command.succeed(), CONTENT);
    sandbox.wait_until_jobs_end();
    assert!(holds_content(Path::new("/var/tmp/warmfs-0")) && !sandbox.source.join(".cache").exists());
    assert!(!server.stored().is_empty() && !has_seen(&server, CONTENT));
}

#[test]
fn default_memory_tier_leaves_a_small_cgroup_to_the_job() {
    let sandbox = Sandbox::new();
    let data = Dataset::create(&sandbox.source, 1, 24, MIB..=MIB);
    settle(&sandbox.source);
    // Only the limit that the daemon reads, in this test's namespace.
    let cgroup = sandbox.directory("cgroup");
    fs::write(cgroup.join("memory.max"), format!("{}\n", 64 * MIB)).unwrap();
    rustix::mount::mount_bind(&cgroup, "/sys/fs/cgroup").unwrap();
    let held_with = |flags: &[&str]| {
        let mount = sandbox.mount(&[&["--disk-size=0"], flags].concat());
        data.read_epoch(&mount.path, 0);
        let held = mount.stats().tier("memory", "used_bytes");
        mount.unmount();
        held as usize
    };
    assert!((1..=8 * MIB).contains(&held_with(&[])));
    assert!(held_with(&["--memory-size=256M"]) >= 24 * MIB);
}
