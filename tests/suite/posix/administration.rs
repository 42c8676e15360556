//! The ways in which a system starts a mount. The system's files are replaced in the test's namespace only.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use rustix::mount::{mount_bind, mount_move};
use rustix::process::Signal;

use crate::support::*;

/// Puts `warmfs` and `mount.warmfs` in /usr/sbin, and moves root's home into the sandbox.
fn install(sandbox: &Sandbox) {
    let added = sandbox.directory("sbin");
    for name in ["warmfs", "mount.warmfs"] {
        symlink(WARMFS, added.join(name)).unwrap();
    }
    let layers = format!("lowerdir={}:/usr/sbin", added.display());
    program("mount").args(["-t", "overlay", "overlay", "/usr/sbin", "-o", &layers]).succeed();
    fs::write(sandbox.path("passwd"), format!("root:x:0:0::{}:/bin/sh\n", sandbox.directory("home").display()))
        .unwrap();
    mount_bind(sandbox.path("passwd"), "/etc/passwd").unwrap();
    // mount(8) keeps options such as _netdev in /run.
    mount_bind(sandbox.directory("run"), "/run").unwrap();
}

/// Gives the test a /dev in which everyone may use FUSE, and in which nothing listens on /dev/log.
fn replace_devices(sandbox: &Sandbox) {
    let devices = sandbox.tmpfs("dev", "size=1m");
    shell("cp -a /dev/{null,urandom,fuse} .; chmod 666 fuse").current_dir(&devices).succeed();
    mount_move(devices, "/dev").unwrap();
}

fn mount_table(column: &str, mountpoint: &Path) -> String {
    program("findmnt").args(["-no", column]).arg(mountpoint).succeed().trim().to_owned()
}

fn receive(socket: &UnixDatagram) -> String {
    let mut message = [0; 4096];
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = rustix::io::retry_on_intr(|| rustix::io::read(socket, &mut message)).unwrap();
    String::from_utf8_lossy(&message[..length]).into_owned()
}

#[test]
fn mount_8_mounts_by_type_and_passes_options() {
    let sandbox = Sandbox::new();
    install(&sandbox);
    sandbox.write("file", "x");
    shell("mount --fake -t warmfs source mount -o log-file=log").current_dir(sandbox.path("")).succeed();
    assert!(!is_mounted(&sandbox.mountpoint));
    for kind in ["warmfs", "fuse.warmfs"] {
        let options = format!("ro,noexec,noatime,allow_other,ttl=5s,cache_dir=cache,log-file={kind}.log");
        let mut command = program("mount");
        command
            .args(["-t", kind, "-o", &options])
            .args([&sandbox.source, &sandbox.mountpoint])
            .current_dir(sandbox.path(""));
        let mount = Mount::start(&mut command, &sandbox.mountpoint);
        assert_eq!(User::NOBODY.program("cat").arg(mount.join("file")).succeed(), "x");
        assert_eq!(mount_table("FSTYPE", &mount.path), "fuse.warmfs");
        let options = mount_table("VFS-OPTIONS", &mount.path);
        assert!(
            ["ro", "noexec", "noatime"].iter().all(|wanted| options.split(',').any(|option| option == *wanted)),
            "{options}"
        );
        assert!(!names_in(&sandbox.cache).is_empty() && sandbox.path(format!("{kind}.log")).exists());
        program("mount").args(["-o", "remount,exec"]).arg(&mount.path).succeed();
        assert!(!mount_table("VFS-OPTIONS", &mount.path).contains("noexec"));
        mount.unmount();
    }
}

#[test]
fn fstab_entry_mounts_with_an_empty_environment() {
    let sandbox = Sandbox::new();
    install(&sandbox);
    sandbox.write("file", "x");
    let [source, mountpoint, log] = ["source", "mount", "log"].map(|name| sandbox.path(name).display().to_string());
    for kind in ["warmfs", "fuse.warmfs"] {
        let options =
            format!("defaults,rw,_netdev,nofail,noauto,x-systemd.automount,x-systemd.requires=a.mount,log-file={log}");
        fs::write(sandbox.path("fstab"), format!("{source} {mountpoint} {kind} {options} 0 0\n")).unwrap();
        let mut command = program("/bin/mount");
        command.env_clear().arg("--fstab").arg(sandbox.path("fstab"));

        let mount = Mount::start(command.arg(&mountpoint), &sandbox.mountpoint);
        fs::write(mount.join("copy"), mount.read("file")).unwrap();
        assert_eq!(mount_table("SOURCE", &mount.path), source);
        mount.unmount();
    }
    assert!(sandbox.path("home/.cache/warmfs").is_dir());
}

#[test]
fn bare_form_takes_the_options_that_mount_8_leaves_in() {
    let sandbox = Sandbox::new();
    let (source, mountpoint) = (sandbox.directory("a source, odd\\"), sandbox.directory("a mount point"));
    let options = "rw,_netdev,nofail,noauto,x-systemd.automount,dev,suid,user,comment=x,log-file=log";
    let mount = Mount::start(sandbox.warmfs().args([&source, &mountpoint]).args(["-o", options]), &mountpoint);
    fs::write(mount.join("file"), "x").unwrap();
    assert_eq!((names_in(&source).len(), mount.stats().count("fs:write")), (1, 1));
    mount.unmount();
}

#[test]
fn ordinary_user_mounts_through_fusermount() {
    let sandbox = Sandbox::new();
    replace_devices(&sandbox);
    // The checkout may be closed to other users.
    let binary = sandbox.path("warmfs");
    File::create(&binary).unwrap();
    mount_bind(WARMFS, &binary).unwrap();
    fs::write(sandbox.path("fuse.conf"), "").unwrap();
    mount_bind(sandbox.path("fuse.conf"), "/etc/fuse.conf").unwrap();
    shell("chown 65534:65534 source cache mount").current_dir(sandbox.path("")).succeed();
    let as_user = |script: &str| {
        let mut command = User::NOBODY.shell(script);
        command.current_dir(sandbox.path(""));
        command
    };
    let mount = "./warmfs mount source mount --cache-dir cache --log-file cache/log";
    as_user(&format!("{mount} --allow-other")).run().expect_error(1, "user_allow_other");

    Mount::start(&mut as_user(mount), &sandbox.mountpoint).crash();
    let recovered = Mount::start(&mut as_user(mount), &sandbox.mountpoint);
    let work = "mkdir mount/d; echo x >mount/d/file; cat source/d/file mount/d/file; ./warmfs stats mount >/dev/null";
    assert_eq!(as_user(work).succeed(), "x\nx\n");
    as_user("./warmfs unmount mount <mount/d/file").run().expect_error(1, "--lazy");
    as_user("./warmfs unmount mount").succeed();
    assert!(!recovered.is_running() && !is_mounted(&sandbox.mountpoint));
    drop(recovered);

    let signalled = Mount::start(&mut as_user(&format!("{mount} --immutable")), &sandbox.mountpoint);
    assert_eq!(as_user("cat mount/d/file").succeed(), "x\n");
    signalled.signal(Signal::TERM);
    wait_until("the daemon exits", || !signalled.is_running());
    assert!(!is_mounted(&sandbox.mountpoint));
    drop(signalled);

    let ended_by_root = Mount::start(&mut as_user(mount), &sandbox.mountpoint);
    ended_by_root.unmount();
}

#[test]
fn example_unit_tells_systemd_when_it_is_ready() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "x");
    let unit = include_str!("../../../docs/examples/warmfs-mount.service").replace("\\\n", " ");
    let start = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/warmfs ")).unwrap();
    let start = start
        .replace("/nfs/datasets", "source")
        .replace("/mnt/datasets", "mount")
        .replace("/var/cache/warmfs", "cache");
    let systemd = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    let daemon = sandbox.warmfs().args(start.split_whitespace()).env("NOTIFY_SOCKET", sandbox.path("notify")).start();
    assert!(receive(&systemd).contains("READY=1"));
    assert_eq!(fs::read(sandbox.mountpoint.join("file")).unwrap(), b"x");
    daemon.signal(Signal::TERM);
    daemon.finish().expect_code(0);
    assert!(!is_mounted(&sandbox.mountpoint));
}

#[test]
fn detached_daemon_logs_to_syslog_or_to_its_file() {
    let sandbox = Sandbox::new();
    replace_devices(&sandbox);
    let syslog = UnixDatagram::bind("/dev/log").unwrap();
    Mount::start(sandbox.warmfs().args(["mount", "source", "mount"]), &sandbox.mountpoint).unmount();
    while !receive(&syslog).contains("unmounted") {}
    assert!(sandbox.mount(&[]).unmount().contains("unmounted"));
}
