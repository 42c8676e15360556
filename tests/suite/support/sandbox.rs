//! A test's own directories, in a mount namespace of its own.
//!
//! The namespace belongs to the test's thread and to the threads and programs that it starts *afterwards*, so
//! make the sandbox first, and read `/proc/thread-self` where you would read `/proc/self`.

use std::cell::{Cell, RefCell};
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change, unmount};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

use super::{Mount, SlowOptions, SlowSource, processes_with, program, wait_until, warmfs};

/// Aborts and detaches every mount below `$1`: when told to, when the tests die, or after 15 minutes.
/// Only another process can do this, since a thread inside a FUSE request keeps ours from exiting.
const WATCHDOG: &str = r#"
read -r -t 900 || echo "watchdog: ending the mounts below $1" >&2
tac /proc/self/mounts | while read -r _ point _; do
    printf -v point %b "${point//\\/\\0}"
    case $point in "$1"/*) umount --force --lazy --no-canonicalize --internal-only "$point" ;; esac
done"#;

/// Where warmfs keeps its cache if the home directory will not do.
const VAR_TMP: &str = "/var/tmp";

/// Tells which sandbox a process was started in.
const MARK: &str = "TEST_SANDBOX";

thread_local!(static ROOT: RefCell<Option<PathBuf>> = const { RefCell::new(None) });

/// What stands in for the home directory: this thread's sandbox, or else a directory of the build.
pub(super) fn home() -> PathBuf {
    ROOT.with_borrow(Clone::clone).unwrap_or_else(|| env!("CARGO_TARGET_TMPDIR").into())
}

pub struct Sandbox {
    /// `source`, `cache` and `mountpoint` start as empty directories.
    pub source: PathBuf,
    pub cache: PathBuf,
    pub mountpoint: PathBuf,
    watchdog: Child,
    root: TempDir,
}

impl Sandbox {
    pub fn new() -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests mount filesystems and need root: run scripts/test");
        if let Err(error) = fs::File::options().read(true).write(true).open("/dev/fuse") {
            panic!("these tests need FUSE, but /dev/fuse cannot be opened: {error}");
        }
        enter_private_namespace();
        let root = TempDir::with_prefix_in("warmfs-test-", std::env::temp_dir().canonicalize().unwrap()).unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        for name in ["homes", "var-tmp"] {
            fs::create_dir(root.path().join(name)).unwrap();
            fs::set_permissions(root.path().join(name), Permissions::from_mode(0o1777)).unwrap();
        }
        let is_needed = root.path().starts_with(VAR_TMP) || super::WARMFS.starts_with(VAR_TMP);
        assert!(!is_needed, "these tests hide {VAR_TMP}; keep $TMPDIR and the build elsewhere");
        mount_bind(root.path().join("var-tmp"), VAR_TMP).unwrap();
        ROOT.set(Some(root.path().to_owned()));
        let mut watchdog = program("bash");
        watchdog.args(["-c", WATCHDOG, "watchdog"]).arg(root.path()).stdin(Stdio::piped()).process_group(0);
        let [source, cache, mountpoint] = ["source", "cache", "mount"].map(|name| root.path().join(name));
        for directory in [&source, &cache, &mountpoint] {
            fs::create_dir(directory).unwrap();
        }
        Self { source, cache, mountpoint, watchdog: watchdog.spawn().unwrap(), root }
    }

    /// A path in the sandbox. Nothing is created.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(name)
    }

    /// A directory in the sandbox, created if missing.
    pub fn directory(&self, name: impl AsRef<Path>) -> PathBuf {
        fs::create_dir_all(self.path(&name)).unwrap();
        self.path(name)
    }

    /// Writes a file below `source`, with its parents, and gives its path there.
    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.source.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Mounts a tmpfs on the directory `name`, with `options` such as `size=20m,nr_inodes=100`.
    pub fn tmpfs(&self, name: &str, options: &str) -> PathBuf {
        let (path, options) = (self.directory(name), std::ffi::CString::new(format!("mode=755,{options}")).unwrap());
        mount("tmpfs", &path, "tmpfs", MountFlags::empty(), options.as_c_str()).unwrap();
        path
    }

    /// Shows `source` at `slow` through the slow filesystem. Pass [`SlowSource::path`] to `mount_with`.
    pub fn slow_source(&self, options: SlowOptions) -> SlowSource {
        SlowSource::mount(&self.source, &self.directory("slow"), options).expect("mounting the slow source")
    }

    /// The binary, run in the sandbox, with its default cache directory and secret there too.
    pub fn warmfs(&self) -> Command {
        let mut command = warmfs();
        command.env("XDG_CACHE_HOME", self.path("xdg-cache")).env("XDG_CONFIG_HOME", self.path("xdg-config"));
        command.env(MARK, self.root.path()).current_dir(&self.root);
        command
    }

    /// Waits for all that [`Sandbox::warmfs`] has started. `run` may return before a late keeper has stored its blocks.
    #[track_caller]
    pub fn wait_until_jobs_end(&self) {
        wait_until("every process of the jobs ends", || processes_with(MARK, self.root.path()).is_empty());
    }

    /// Mounts `source` on `mountpoint` with `cache`.
    #[track_caller]
    pub fn mount(&self, flags: &[&str]) -> Mount {
        self.mount_source(&self.source, flags)
    }

    /// Mounts another source, such as the slow one, on `mountpoint` with `cache`.
    #[track_caller]
    pub fn mount_source(&self, source: &Path, flags: &[&str]) -> Mount {
        self.mount_with(source, &self.mountpoint, &self.cache, flags)
    }

    #[track_caller]
    pub fn mount_with(&self, source: &Path, mountpoint: &Path, cache: &Path, flags: &[&str]) -> Mount {
        let log = tempfile::Builder::new().prefix("log-").tempfile_in(&self.root).unwrap().keep().unwrap().1;
        let mut command = self.warmfs();
        command.arg("mount").args([source, mountpoint]).arg("--cache-dir").arg(cache).args(flags);
        Mount::start(command.arg("--log-file").arg(&log), mountpoint).logging_to(log)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = self.watchdog.stdin.take().unwrap().write_all(b"done\n");
        let _ = self.watchdog.wait();
        let _ = unmount(VAR_TMP, UnmountFlags::DETACH);
        ROOT.set(None);
    }
}

fn enter_private_namespace() {
    thread_local!(static IS_PRIVATE: Cell<bool> = const { Cell::new(false) });
    if !IS_PRIVATE.replace(true) {
        // SAFETY: the descriptor table, which is what makes `unshare` unsafe, stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("these tests need CAP_SYS_ADMIN for a mount namespace");
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        release_inherited_mounts();
    }
}

/// Our copies of the machine's warmfs mounts would keep their daemons alive after an unmount.
fn release_inherited_mounts() {
    let table = fs::read("/proc/thread-self/mounts").unwrap();
    let needed = [env!("CARGO_MANIFEST_DIR").into(), super::WARMFS.into(), std::env::temp_dir()];
    for line in String::from_utf8_lossy(&table).lines() {
        if let [source, point, kind, ..] = line.split(' ').collect::<Vec<_>>()[..]
            && (kind == "fuse.warmfs" || source == "slowfs")
            && !needed.iter().any(|path| path.starts_with(point))
        {
            let _ = unmount(point, UnmountFlags::DETACH);
        }
    }
}

/// Whether anything, dead or alive, is mounted on `path`. This never touches the mount.
pub fn is_mounted(path: &Path) -> bool {
    let escaped = path.to_str().unwrap().replace('\\', r"\134").replace(' ', r"\040");
    let table = fs::read("/proc/thread-self/mounts").unwrap();
    String::from_utf8_lossy(&table).lines().any(|line| line.split(' ').nth(1) == Some(&escaped))
}
