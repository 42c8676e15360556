//! Which runs on a machine are ranks of one job, and how they find each other.

use std::env;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::Context;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, getegid, geteuid, getgroups};
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use crate::daemon::keeper::ranks::{FromRank, ToRank};
use crate::daemon::link::Link;
use crate::daemon::settings::Plan;
use crate::descriptors::peer_of;
use crate::source::process;

/// A launcher has started us if one of these is set. A batch script has a Slurm job, but no step.
const LAUNCHER_VARIABLES: [&str; 8] = [
    "SLURM_STEP_ID",
    "SLURM_STEPID",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PALS_APID",
    "FLUX_TASK_RANK",
];
/// Equal in all ranks of a job. Launchers nest, so all of them count.
const JOB_VARIABLES: [&str; 13] = [
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_STEPID",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_JOBID",
    "PMI_PORT",
    "PALS_APID",
    "FLUX_JOB_ID",
];
/// Together, different in each rank.
const RANK_VARIABLES: [&str; 9] = [
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "RANK",
    "LOCAL_RANK",
    "PMIX_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PALS_RANKID",
    "FLUX_TASK_RANK",
];
/// The first that is set gives the most ranks that this machine will have.
const SIZE_VARIABLES: [&str; 5] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"];

/// Any user can take the name of the socket, so the wait for it to answer is bounded.
const PATIENCE: Duration = Duration::from_secs(5);
/// Longer than a keeper takes to start or to end. One that is stopped would hold a rank for good.
const KEEPER_PATIENCE: Duration = Duration::from_secs(60);
const MAX_WAITING_RANKS: i32 = 4096;

pub struct Job {
    socket_name: String,
    pub rank: Option<String>,
    pub expected_ranks: usize,
}

pub enum Standing {
    /// We make the mounts. Further ranks connect to this listener, if there is one.
    First(Option<OwnedFd>),
    Joined {
        keeper: Link,
        namespaces: Vec<OwnedFd>,
    },
}

impl Job {
    /// `None` for a run that is on its own.
    pub fn of_this_process(name: Option<&str>, plans: &[Plan]) -> anyhow::Result<Option<Self>> {
        let has_launcher = LAUNCHER_VARIABLES.iter().any(|variable| env::var_os(variable).is_some());
        let (identity, rank, expected_ranks) = match name {
            Some(name) => (format!("{name:?}"), None, 0),
            None if has_launcher => {
                let identity = format!("{:?} {:?}", JOB_VARIABLES.map(env::var_os), pmi_server());
                let rank = RANK_VARIABLES.map(env::var_os);
                let rank = rank.iter().any(Option::is_some).then(|| format!("{rank:?}"));
                let size = SIZE_VARIABLES.iter().find_map(|variable| env::var(variable).ok()?.parse().ok());
                (identity, rank, size.unwrap_or(0))
            }
            None => return Ok(None),
        };
        // A rank must gain and lose nothing by joining: no group, and no view of the files.
        let namespaces = ["mnt", "user", "pid"]
            .map(|kind| std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |link| link.ino()));
        let root = std::fs::metadata("/")?;
        let circumstances = format!("{:?}", (getegid(), getgroups()?, namespaces, root.dev(), root.ino()));
        let all = serde_json::to_vec(&(env!("CARGO_PKG_VERSION"), identity, circumstances, plans))?;
        let socket_name = format!("warmfs-job/{}/{}", geteuid().as_raw(), blake3::hash(&all));
        Ok(Some(Self { socket_name, rank, expected_ranks }))
    }

    /// A launcher may pin each rank to one core, and the daemon of all of them would inherit the first one's.
    pub fn use_launchers_cpus(&self) {
        if self.rank.is_some()
            && let Some(launcher) = launcher()
            && let Ok(cpus) = sched_getaffinity(Some(launcher))
        {
            // The kernel keeps us within our cgroup's.
            let _ = sched_setaffinity(None, &cpus);
        }
    }

    /// Of ranks that start at one instant, the kernel gives the socket's name to one.
    pub fn join_or_begin(&self) -> anyhow::Result<Standing> {
        let address = SocketAddrUnix::new_abstract_name(self.socket_name.as_bytes())?;
        let mut deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
            match net::bind(&socket, &address) {
                Ok(()) => {
                    net::listen(&socket, MAX_WAITING_RANKS)?;
                    return Ok(Standing::First(Some(socket)));
                }
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(error).context("cannot open the socket on which ranks meet"),
            }
            if net::connect(&socket, &address).is_ok() {
                if peer_of(socket.as_fd())?.uid != geteuid().as_raw() {
                    break;
                }
                rustix::io::ioctl_fionbio(&socket, false)?;
                let keeper = Link::from(socket);
                keeper.tell(&FromRank::Join(self.rank.clone()));
                if !keeper.is_ready(KEEPER_PATIENCE) {
                    break;
                }
                if let Some((Some(ToRank::Joined), namespaces)) = keeper.receive() {
                    return Ok(Standing::Joined { keeper, namespaces });
                }
                // That job has ended, or could not start.
                deadline = Instant::now() + PATIENCE;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        log::warn!("another process has the socket on which this job's ranks meet, so this rank has its own mounts");
        Ok(Standing::First(None))
    }
}

/// Our nearest ancestor that is not part of this rank.
fn launcher() -> Option<Pid> {
    let mut ancestor = rustix::process::getppid()?;
    loop {
        let found = process(ancestor.as_raw_pid() as u32)?;
        // Slurm's is root's, and cannot be read.
        let Ok(theirs) = found.environ() else { return Some(ancestor) };
        if RANK_VARIABLES.iter().any(|name| theirs.get(OsStr::new(name)) != env::var_os(name).as_ref()) {
            return Some(ancestor);
        }
        ancestor = Pid::from_raw(found.stat().ok()?.ppid)?;
    }
}

/// MPICH and Intel MPI name no job, but one process makes the sockets of all its ranks on a machine.
fn pmi_server() -> Option<i32> {
    let number = env::var("PMI_FD").ok()?.parse().ok().filter(|number| *number >= 0)?;
    // SAFETY: it is only asked about, and the kernel checks the number.
    peer_of(unsafe { BorrowedFd::borrow_raw(number) }).ok().map(|peer| peer.pid)
}
