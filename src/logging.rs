//! The log: standard error, a file or syslog, with a limit on how often one statement may speak.
//!
//! Any of the three can hang, so in a daemon one thread does the writing, and lines are dropped while it is behind.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::Sender;
use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;

use crate::text::printable;

const MAX_QUEUED_LINES: usize = 256;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);
const QUIET_PERIOD: Duration = Duration::from_secs(60);

/// The target of a statement that is never held back, since something else bounds how often it runs.
pub const EVERY_TIME: &str = "warmfs::every_time";

/// Whether a user is waiting for the mount, and should see warnings that go to a file.
static IS_STARTING: AtomicBool = AtomicBool::new(false);

#[derive(Clone)]
enum Sink {
    Stderr,
    /// A file that the first line will open.
    Path(PathBuf),
    File(Arc<File>),
    Syslog,
}

struct Line {
    level: Level,
    message: String,
    time: SystemTime,
    is_starting: bool,
}

enum Queued {
    Line(Line),
    /// It is dropped once all before it is written.
    Marker(Sender<()>),
}

struct Statement {
    last_written: Instant,
    suppressed: u64,
}

struct Logger {
    /// Never held during a write.
    sink: Mutex<Sink>,
    queue: OnceLock<Sender<Queued>>,
    /// By source file and line, so that a message which names a different file each time is limited too.
    statements: Mutex<HashMap<(&'static str, u32), Statement>>,
}

static LOGGER: LazyLock<Logger> =
    LazyLock::new(|| Logger { sink: Mutex::new(Sink::Stderr), queue: OnceLock::new(), statements: Mutex::default() });

/// Starts logging to standard error.
pub fn init() {
    if log::set_logger(&*LOGGER).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// From here on, logging never waits. The process must not fork afterwards, other than to `exec`.
pub fn write_in_background() {
    let (queue, queued) = crossbeam_channel::bounded(MAX_QUEUED_LINES);
    let write = move || {
        for next in queued {
            match next {
                Queued::Line(line) => LOGGER.write(&line),
                Queued::Marker(marker) => drop(marker),
            }
        }
    };
    if std::thread::Builder::new().name("log".into()).spawn(write).is_ok() {
        LOGGER.queue.get_or_init(|| queue);
    }
}

/// Tells the user why the command has failed.
pub fn complain(error: anyhow::Error) -> ExitCode {
    LOGGER.flush();
    let _ = writeln!(io::stderr(), "warmfs: {}", printable(&format!("{error:#}")));
    ExitCode::FAILURE
}

pub fn open(path: &Path) -> io::Result<File> {
    // Without O_NONBLOCK, a FIFO would hang here.
    File::options().append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK).open(path)
}

pub fn to_file(file: File) {
    LOGGER.set_sink(Sink::File(Arc::new(file)));
}

/// The same, without waiting for the file now.
pub fn to_path(path: &Path) {
    LOGGER.set_sink(Sink::Path(path.to_owned()));
}

pub fn file() -> Option<Arc<File>> {
    match &*LOGGER.sink.lock() {
        Sink::File(file) => Some(file.clone()),
        _ => None,
    }
}

pub fn set_starting(is_starting: bool) {
    IS_STARTING.store(is_starting, Relaxed);
}

/// Moves a log that goes to standard error to syslog, for a process that has left its terminal.
pub fn detach() {
    let mut sink = LOGGER.sink.lock();
    if matches!(*sink, Sink::Stderr) {
        *sink = Sink::Syslog;
    }
}

impl Logger {
    fn set_sink(&self, sink: Sink) {
        // Closing it may wait, so not under the lock.
        let _replaced = std::mem::replace(&mut *self.sink.lock(), sink);
    }

    /// A log that cannot be written has nowhere to say so.
    fn write(&self, line: &Line) {
        let Line { level, message, time, is_starting } = line;
        let label = match level {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        let to_stderr = || drop(io::stderr().write_all(format!("warmfs: {label}{message}\n").as_bytes()));
        let sink = self.sink.lock().clone();
        match sink {
            Sink::Stderr => to_stderr(),
            Sink::Path(path) => match open(&path) {
                Ok(file) => {
                    to_file(file);
                    self.write(line);
                }
                Err(_) => to_stderr(),
            },
            Sink::File(file) => {
                if *is_starting && *level <= Level::Warn {
                    to_stderr();
                }
                let time = humantime::format_rfc3339_seconds(*time);
                let _ = (&*file).write_all(format!("{time} {label}{message}\n").as_bytes());
            }
            Sink::Syslog => drop(write_syslog(*level, message)),
        }
    }

    /// How many lines of this statement were held back before this one, or `None` to hold it back too.
    fn admit(&self, record: &Record) -> Option<u64> {
        if record.target() == EVERY_TIME {
            return Some(0);
        }
        let place = (record.file_static().unwrap_or(""), record.line().unwrap_or(0));
        let mut statements = self.statements.lock();
        if let Some(statement) = statements.get_mut(&place)
            && statement.last_written.elapsed() < QUIET_PERIOD
        {
            statement.suppressed += 1;
            return None;
        }
        let before = statements.insert(place, Statement { last_written: Instant::now(), suppressed: 0 });
        Some(before.map_or(0, |statement| statement.suppressed))
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // Our libraries' failures reach us as errors, and their own lines only alarm.
        metadata.target().starts_with("warmfs")
    }

    fn log(&self, record: &Record) {
        let Some(suppressed) = self.enabled(record.metadata()).then(|| self.admit(record)).flatten() else {
            return;
        };
        let mut message = printable(&record.args().to_string());
        if suppressed > 0 {
            message += &format!(" (and {suppressed} more like it)");
        }
        let line =
            Line { level: record.level(), message, time: SystemTime::now(), is_starting: IS_STARTING.load(Relaxed) };
        match self.queue.get() {
            Some(queue) => drop(queue.try_send(Queued::Line(line))),
            None => self.write(&line),
        }
    }

    fn flush(&self) {
        let (marker, reached) = crossbeam_channel::bounded(0);
        if self.queue.get().is_some_and(|queue| queue.try_send(Queued::Marker(marker)).is_ok()) {
            let _ = reached.recv_timeout(FLUSH_PATIENCE);
        }
    }
}

/// Connects for each line, since lines are rare and syslog may start after a mount from fstab.
fn write_syslog(level: Level, message: &str) -> syslog::Result<()> {
    let mut syslog = syslog::unix(syslog::Formatter3164 {
        facility: syslog::Facility::LOG_DAEMON,
        hostname: None,
        process: "warmfs".into(),
        pid: std::process::id(),
    })?;
    match level {
        Level::Error => syslog.err(message),
        Level::Warn => syslog.warning(message),
        _ => syslog.info(message),
    }
}
