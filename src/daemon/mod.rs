//! The life of a mount: checking its settings, starting it, and ending it without losing anything.

mod assemble;
mod detach;
mod remote;
mod settings;

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use detach::Side;
pub use settings::Settings;

use crate::fs::{Fs, Handover};
use crate::fuse::Session;
use crate::fuse::mounts::{Mount, WhenBusy};
use crate::service::{notify_systemd, raise_descriptor_limit};
use crate::source::Source;
use crate::{control, logging, trace};

/// How long pending writes to the disk and the remote may take after an unmount, and after a signal.
const DRAIN_AFTER_UNMOUNT: Duration = Duration::from_secs(20);
const DRAIN_AFTER_SIGNAL: Duration = Duration::from_secs(5);
/// How long the dirty pages of shared mappings may take to reach the source after a signal.
const SYNC_PATIENCE: Duration = Duration::from_secs(3);

enum Ending {
    Unmounted(std::io::Result<()>),
    Signal,
}

/// Mounts, and serves until the mount ends. Unless in the foreground, this process returns once it answers.
pub fn run(mut settings: Settings) -> anyhow::Result<ExitCode> {
    let waiting_parent = match (!settings.foreground).then(detach::fork).transpose()? {
        Some(Side::Parent(outcome)) => return Ok(outcome),
        Some(Side::Daemon(parent)) => Some(parent),
        None => None,
    };
    tune_process();
    let source = Arc::new(settings.check()?);
    let fs = build(&mut settings, &source)?;
    // Not earlier, so that a start that hangs on the source can be ended; not later, or the mount would be left dead.
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM, SIGHUP, SIGXFSZ])?;
    let session = Session::mount(&fs, source.path(), &settings.kernel_options)?;
    let mount = session.mount.clone();
    let server = control::Server::start(fs.clone(), mount.clone(), settings.for_trace(&source))
        .context("cannot open the control socket")?;

    let (ended, ending) = crossbeam_channel::bounded(2);
    let signalled = ended.clone();
    thread::Builder::new().name("session".into()).spawn(move || ended.send(Ending::Unmounted(session.run())))?;
    // SIGXFSZ is caught only so that a write past the limit fails instead of killing us.
    let is_fatal = move |signal: &i32| *signal != SIGXFSZ && (*signal != SIGHUP || settings.foreground);
    thread::Builder::new()
        .name("signals".into())
        .spawn(move || signals.forever().find(is_fatal).map(|_| signalled.send(Ending::Signal)))?;
    announce(&mount, &source, waiting_parent);

    let ending = ending.recv()?;
    notify_systemd(&[NotifyState::Stopping]);
    drop(server);
    let (result, patience) = match ending {
        Ending::Unmounted(result) => (result.context("the connection to the kernel failed"), DRAIN_AFTER_UNMOUNT),
        Ending::Signal => (unmount_now(&mount, &*fs), DRAIN_AFTER_SIGNAL),
    };
    if !fs.drain(Instant::now() + patience) {
        log::warn!("some blocks had not reached the disk or the remote after {patience:?}, and are dropped");
    }
    trace::stop();
    log::info!("unmounted {}", mount.mountpoint.display());
    result.map(|()| ExitCode::SUCCESS)
}

fn build(settings: &mut Settings, source: &Arc<Source>) -> anyhow::Result<Arc<Fs>> {
    if let Some(path) = &settings.log_file {
        let file = OpenOptions::new().append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK).open(path);
        logging::to_file(file.with_context(|| format!("cannot use the log file {}", path.display()))?);
    }
    let fs = assemble::filesystem(settings, source, Handover::without_keeper()?)?;
    if let Some(path) = &settings.trace {
        trace::start(path, settings.trace_max_size, settings.for_trace(source))
            .with_context(|| format!("cannot write the trace {}", path.display()))?;
    }
    Ok(fs)
}

fn tune_process() {
    // Files that callers hold open for writing are ours too.
    raise_descriptor_limit();
    // Blocks are allocated on one thread and freed on another. With an arena per thread, each would
    // grow to its own peak; and mapping each block anew would cost a page fault per 4 KiB.
    #[cfg(target_env = "gnu")]
    for (parameter, value) in
        [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 16 << 20)]
    {
        // SAFETY: no other thread exists yet.
        unsafe { libc::mallopt(parameter, value) };
    }
}

fn announce(mount: &Mount, source: &Source, waiting_parent: Option<detach::Parent>) {
    // So that we keep no directory busy. Every path that we still need is absolute.
    let _ = std::env::set_current_dir("/");
    notify_systemd(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]);
    if let Some(parent) = waiting_parent {
        parent.release();
    }
    log::info!("mounted {} on {}", source.path().display(), mount.mountpoint.display());
}

/// Takes the mount away, even from those who are using it.
fn unmount_now(mount: &Mount, fs: &Fs) -> anyhow::Result<()> {
    let Some(on_top) = Mount::at(&mount.mountpoint)? else { return Ok(()) };
    ensure!(on_top == *mount, "another mount covers {}", mount.mountpoint.display());
    if !fs.config().read_only {
        let (done, synced) = crossbeam_channel::bounded(1);
        let (mountpoint, written) = (mount.mountpoint.clone(), fs.paths_open_for_writing());
        thread::Builder::new().spawn(move || {
            // syncfs starts every write, but on FUSE the kernel waits for them only in fsync.
            let _ = File::open(&mountpoint).map(rustix::fs::syncfs);
            for path in written {
                // A file that cannot be saved must not keep the others from it.
                let _ = File::open(mountpoint.join(path)).and_then(|file| file.sync_data());
            }
            done.send(())
        })?;
        // A stalled source must not keep us from ending.
        let _ = synced.recv_timeout(SYNC_PATIENCE);
    }
    mount.unmount(WhenBusy::Abort)
}
