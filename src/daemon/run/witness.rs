//! Telling a signal to `warmfs run` alone from one to its whole process group or job. The kernel does not say.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Pid;

/// How long a scheduler may take from one process to the next.
const SWEEP_TIME: Duration = Duration::from_millis(100);
/// What the witness has had for this long, and we have not, was meant for it alone.
const STALE_TIME: Duration = Duration::from_secs(1);

/// An idle process beside the command, with our signals blocked: what is pending in it went to more than us. It is
/// `cat`, since `pkill warmfs` must not find it. Without one, every signal counts as ours alone.
pub struct Witness {
    process: Option<Child>,
    /// What its predecessors had, and we have not yet asked about.
    inherited: u64,
    /// When we last looked, and whether it had any signal then.
    last_look: (Instant, bool),
}

impl Witness {
    pub fn start() -> Self {
        let mut cat = Command::new("/bin/cat");
        cat.current_dir("/").stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { process: cat.spawn().ok(), inherited: 0, last_look: (Instant::now(), false) }
    }

    /// One bit for each, from the lowest.
    fn signals(&self) -> u64 {
        let pending = self.process.as_ref().and_then(|process| crate::source::process_status(process.id(), "ShdPnd"));
        self.inherited | pending.and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0)
    }

    /// Whether it has had this signal too. Each that it has had counts once.
    pub fn has_had(&mut self, signal: i32) -> bool {
        let bit = 1 << (signal - 1);
        let began = Instant::now();
        while self.signals() & bit == 0 {
            if began.elapsed() > SWEEP_TIME {
                return false;
            }
            std::thread::sleep(SWEEP_TIME / 20);
        }
        // A pending signal cannot be taken back, so the next needs a new process.
        let mut next = Self::start();
        next.inherited = self.signals() & !bit;
        *self = next;
        true
    }

    /// Call it while no signal of ours is pending.
    pub fn forget_stale_signals(&mut self) {
        let (looked, had_any) = self.last_look;
        if looked.elapsed() < STALE_TIME {
            return;
        }
        if had_any {
            *self = Self::start();
        } else {
            self.last_look = (Instant::now(), self.signals() != 0);
        }
    }

    pub fn note_reaped(&mut self, child: Pid) {
        self.process.take_if(|process| Pid::from_child(process) == child);
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}
