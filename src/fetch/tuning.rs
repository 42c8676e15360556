//! The numbers that decide what is fetched ahead and how fast, each with its reason.

use std::time::Duration;

use super::budget::WasteRule;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

// The window rule: see `window.rs`.

/// Few enough to be polite to a source that is short of bandwidth. No other file is guessed at this size.
pub const MIN_WINDOW: usize = 8;
/// A job's first batch is waited for, and one noisy round should not bring the window to its least.
pub const FIRST_WINDOW: usize = 32;
/// Hides 30 ms a file at 5,000 files a second, and leaves the source's lane room for readers.
pub const MAX_WINDOW: usize = 160;
/// Trying a window that was too wide costs readers one slow round, which should be a small share of their time.
pub const ROUNDS_AFTER_HALVING: u32 = 8;
/// The source's window rules for as long as it served one of this many fetches; after that the remote's does.
pub const SOURCE_IN_USE_FOR: u32 = 16;

// The waste rule: see `budget.rs`.

/// A request costs the source about as much as this many bytes, so no file counts for less.
pub const LEAST_COST: u64 = 16 * KIB;

/// A stream that ends has fetched at most three times what was read of it.
pub const STREAM: WasteRule = WasteRule { start: 0, factor: 3, max: 64 * MIB };
/// Whole files for readers who begin at the start. A job that reads only headers soon uses it up.
pub const FILE_STARTS: WasteRule = WasteRule { start: 24 * MIB, factor: 3, max: 128 * MIB };
/// The rest of a file that is read here and there. Saved up without limit, since it is spent late.
pub const SAMPLING: WasteRule = WasteRule { start: 0, factor: 3, max: u64::MAX };
/// Other files, earned by all that the job reads. A shuffled epoch has them all after a ninth of its reads, half of which wait.
pub const GUESSES: WasteRule = WasteRule { start: 0, factor: 8, max: u64::MAX };
/// Each of those is paid from this too, which only guesses that get read fill. Early in an epoch few do, so each earns much.
pub const PROVEN_GUESSES: WasteRule = WasteRule { start: 16 * MIB, factor: 128, max: u64::MAX };
/// The start covers a first batch, and is all that a wrong or abandoned list costs.
pub const HINTS: WasteRule = WasteRule { start: 8 * MIB, factor: 3, max: 64 * MIB };

// Streams and large files.

/// The kernel sends the reads of one stream out of order, by up to its own read-ahead.
pub const STREAM_SLACK: u64 = MIB;
/// A chunk of a table or an array is often a MiB long, so a run must be longer to be a stream.
pub const SEQUENTIAL_AFTER: u64 = 2 * MIB;
/// A run from the start of a file need only be longer than a header.
pub const SEQUENTIAL_FROM_START_AFTER: u64 = 384 * KIB;
/// The kernel asks for less than this when a program reads only a header.
pub const BULK_READ: u64 = 64 * KIB;
/// The rest of a small file takes less time than the call that would fetch it later, up to this size.
pub const NEGLIGIBLE_REST: u64 = 256 * KIB;
/// A file up to this size is over before a stream could grow, so its blocks start at once.
pub const FEW_BLOCKS: u64 = 8 * MIB;
/// A local disk needs no deeper queue, and the blocks are still in the processor's cache when they are read.
pub const STREAM_DEPTH_ON_DISK: u64 = 8 * MIB;
/// The rest of a file is guessed once one part in this many is here. Before that, few guesses would be read.
pub const SAMPLED_SHARE: u64 = 5;
/// More than the header of any model, a tokenizer included.
pub const LONGEST_MODEL_HEADER: u64 = 16 * MIB;
/// A loader that has read nothing for this long does not want the other shards.
pub const MODEL_IDLE: Duration = Duration::from_secs(30);

// Guesses across files.

/// A job that has missed no more files than this is not reading a dataset.
pub const FREE_MISSES: usize = 32;
/// A guess costs our processors about as much as a shorter wait costs the job.
pub const LATENCY_WORTH_A_GUESS: Duration = Duration::from_micros(1500);
/// Guesses stop this long after the job's last new read, or while hints were read this lately.
pub const JOB_PAUSED: Duration = Duration::from_secs(1);
/// After this long, whoever reads next is another job.
pub const JOB_ENDED: Duration = Duration::from_secs(5);
/// A file that is this many times the job's largest is another kind, such as the dataset's archive.
pub const UNLIKE_SIZE: u64 = 4;

// Hints.

/// Hints are fetched as far ahead as the job reads in this time. A live mount trusts a lookup for twice as long.
pub const HINT_LEAD: Duration = Duration::from_millis(2500);
/// And this many more: however slow a job's steps are, it reads a batch at once.
pub const LEAST_HINTS_AHEAD: usize = 64;
/// A loader's workers read their batches side by side, so a hint is given up only this long after a later one was read.
pub const HINT_REORDERING: Duration = Duration::from_secs(2);
/// How many hints are looked up ahead of those being fetched.
pub const HINT_LOOKUPS: usize = 64;
/// After this many opens with no read, the kernel evidently has the job's files, and only their lookups are of use.
pub const OPENS_WITHOUT_READ: u32 = 256;
/// A list that nobody has read from or asked about for this long is abandoned.
pub const HINT_LIST_IDLE: Duration = Duration::from_secs(60);

// The backends.

/// For one call to the cache disk. It is longer than another process's fetch is waited for.
pub const DISK_DEADLINE: Duration = Duration::from_secs(5);
/// How long a reader is held back so that the disk can catch up, before it goes on without storing.
pub const MEMORY_PATIENCE: Duration = Duration::from_secs(1);
