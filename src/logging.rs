//! The log: standard error, a file or syslog, with a limit on how often one statement may speak.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;

use crate::text::printable;

const QUIET_PERIOD: Duration = Duration::from_secs(60);

/// The target of a statement that is never held back, since something else bounds how often it runs.
pub const EVERY_TIME: &str = "warmfs::every_time";

/// Whether a user is waiting for the mount, and should see warnings that go to a file.
static IS_STARTING: AtomicBool = AtomicBool::new(false);

enum Sink {
    Stderr,
    File(File),
    Syslog,
}

struct Statement {
    last_written: Instant,
    suppressed: u64,
}

struct Logger {
    sink: Mutex<Sink>,
    /// By source file and line, so that a message which names a different file each time is limited too.
    statements: Mutex<HashMap<(&'static str, u32), Statement>>,
}

static LOGGER: LazyLock<Logger> =
    LazyLock::new(|| Logger { sink: Mutex::new(Sink::Stderr), statements: Mutex::default() });

/// Starts logging to standard error.
pub fn init() {
    if log::set_logger(&*LOGGER).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// Tells the user why the command has failed.
pub fn complain(error: anyhow::Error) -> ExitCode {
    let _ = writeln!(io::stderr(), "warmfs: {}", printable(&format!("{error:#}")));
    ExitCode::FAILURE
}

pub fn to_file(file: File) {
    *LOGGER.sink.lock() = Sink::File(file);
}

pub fn set_starting(is_starting: bool) {
    IS_STARTING.store(is_starting, Relaxed);
}

/// Moves a log that goes to standard error to syslog, for a process that has left its terminal.
pub fn detach() {
    std::panic::set_hook(Box::new(|panic| log::error!("a bug: {panic}")));
    let mut sink = LOGGER.sink.lock();
    if matches!(*sink, Sink::Stderr) {
        *sink = Sink::Syslog;
    }
}

impl Logger {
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
        let label = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        // A log that cannot be written has nowhere to say so.
        let to_stderr = || io::stderr().write_all(format!("warmfs: {label}{message}\n").as_bytes());
        let _ = match &mut *self.sink.lock() {
            Sink::Stderr => to_stderr(),
            Sink::File(file) => {
                if IS_STARTING.load(Relaxed) && record.level() <= Level::Warn {
                    let _ = to_stderr();
                }
                let now = humantime::format_rfc3339_seconds(SystemTime::now());
                file.write_all(format!("{now} {label}{message}\n").as_bytes())
            }
            Sink::Syslog => write_syslog(record.level(), &message).map_err(io::Error::other),
        };
    }

    fn flush(&self) {}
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
