//! Models are read whole, though in no order. Once a job is past a model's header, the file is fetched, and then the
//! model's other shards. A job that reads only headers starts nothing.

use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::{FutureExt, StreamExt, stream};
use lru::LruCache;
use parking_lot::Mutex;

use super::prefetch::walk::{Found, Tree, Walk};
use super::requester::{Pace, Requester};
use super::rotation;
use crate::cache::store::Admission;
use crate::cache::{BLOCK_SIZE, Key};
use crate::fetch::tuning::{LONGEST_MODEL_HEADER, MAX_WINDOW, MODEL_IDLE, STREAM_SLACK};
use crate::fetch::{CachedFile, Producer};
use crate::source::User;
use crate::{clock, runtime};

const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Several times the shards of the largest models.
const MAX_SHARDS: u64 = 2000;

pub fn has_model_name(path: &Path) -> bool {
    let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
    match name.rsplit_once('.') {
        Some((_, "safetensors" | "gguf" | "ggml" | "onnx" | "onnx_data" | "ckpt" | "pth")) => true,
        // Token files and tensors of data have these too, and are sampled.
        Some((stem, "bin" | "pt")) => stem.contains("model") || stem.contains("checkpoint"),
        _ => false,
    }
}

/// Hugging Face's cache names a file by its hash, so only its first bytes tell.
pub fn is_model_header(bytes: &[u8]) -> bool {
    let is_safetensors = bytes.get(4..10) == Some(b"\0\0\0\0{\"");
    is_safetensors || bytes.starts_with(b"GGUF")
}

/// How far a job has come in one file that may be a model.
pub struct ModelReads {
    is_model: bool,
    /// The end of the run of reads that began at the start.
    header_end: u64,
    /// The block of the latest read that was past the header.
    tensor_block: Option<u64>,
    is_fetched: bool,
}

impl ModelReads {
    pub fn new(file: &CachedFile) -> Self {
        Self { is_model: has_model_name(&file.path), header_end: 0, tensor_block: None, is_fetched: false }
    }

    pub fn recognise(&mut self) {
        self.is_model = true;
    }

    pub fn is_model(&self) -> bool {
        self.is_model
    }

    pub fn is_being_fetched(&self) -> bool {
        self.is_fetched
    }

    pub fn note_read(&mut self, file: &CachedFile, read: &Range<u64>) {
        let continues_header = read.start <= self.header_end + STREAM_SLACK / 2;
        if continues_header {
            self.header_end = self.header_end.max(read.end);
        }
        let is_too_long = self.header_end > LONGEST_MODEL_HEADER.min(file.size / 4);
        // A zip archive, as PyTorch saves, has its table of contents at the end.
        let is_trailer = read.start + STREAM_SLACK / 2 >= file.size;
        if is_too_long || !(continues_header || is_trailer) {
            self.tensor_block = Some(read.start / BLOCK_SIZE);
        }
    }
}

pub struct Models {
    requester: Arc<Requester>,
    fetches_shards: bool,
    /// The shards of this load. Each that the job opens would otherwise begin a round over all the others.
    begun: Mutex<LruCache<Key, ()>>,
    last_read_ns: AtomicU64,
}

impl Models {
    pub fn new(requester: Arc<Requester>, fetches_shards: bool) -> Arc<Self> {
        let begun = Mutex::new(LruCache::sparse(MAX_REMEMBERED));
        Arc::new(Self { requester, fetches_shards, begun, last_read_ns: AtomicU64::new(0) })
    }

    /// For a read of a model that this machine did not have before the job.
    pub fn note_read(
        self: &Arc<Self>,
        file: &Arc<CachedFile>,
        user: &User,
        reads: &mut ModelReads,
        admission: Admission,
    ) {
        let last_read = self.last_read_ns.swap(clock::monotonic_ns(), Relaxed);
        if clock::since(last_read) > MODEL_IDLE {
            self.begun.lock().clear();
        }
        let Some(first_block) = reads.tensor_block.filter(|_| !reads.is_fetched) else { return };
        reads.is_fetched = true;
        let (models, file, user) = (self.clone(), file.clone(), user.clone());
        runtime::handle().spawn(async move {
            let is_first = models.fetch_file(&file, first_block, admission, Pace::Free).await;
            if is_first && models.fetches_shards {
                models.fetch_other_shards(&file, &user).await;
            }
        });
    }

    /// False if this load has begun it already.
    async fn fetch_file(&self, file: &Arc<CachedFile>, first_block: u64, admission: Admission, pace: Pace) -> bool {
        if self.begun.lock().put(file.key, ()).is_some() {
            return false;
        }
        let place = self.requester.place(Producer::Guess);
        let blocks = rotation::from(first_block, file.blocks()).take_while(|_| self.is_wanted());
        let fetch = |index| self.requester.guess_block(file, index, place, admission, pace).map(drop);
        stream::iter(blocks).for_each_concurrent(MAX_WINDOW, fetch).await;
        true
    }

    async fn fetch_other_shards(&self, file: &CachedFile, user: &User) {
        let place = self.requester.place(Producer::Guess);
        let path = file.path.clone();
        let Some(name) = self.requester.look_up(place, user, move |tree| users_name(tree, &path)).await else { return };
        for shard in other_shards(&name).unwrap_or_default() {
            let find = move |tree: &dyn Tree| Walk::new(tree).settled_file(&shard);
            // A missing shard ends it: the name only looked like a model's.
            let Some((_, shard)) = self.requester.look_up(place, user, find).await else { return };
            if !self.is_wanted() {
                return;
            }
            // Only the job's own reads make a pass over a file, which may displace others.
            self.fetch_file(&shard, 0, Admission::FREE_ROOM, Pace::Limited).await;
        }
    }

    fn is_wanted(&self) -> bool {
        clock::since(self.last_read_ns.load(Relaxed)) < MODEL_IDLE && !self.requester.is_stopped()
    }
}

/// The name under which the job opened a file: in Hugging Face's cache, a link from `snapshots` into `blobs`.
fn users_name(tree: &dyn Tree, path: &Path) -> Option<PathBuf> {
    let Some(blobs) = path.parent().filter(|parent| parent.ends_with("blobs")) else { return Some(path.into()) };
    let name = Mutex::new(None);
    let visit = |found: Found| {
        if let Found::File { file, named } = found
            && *file.path == *path
        {
            *name.lock() = Some(named.to_owned());
        }
    };
    Walk::new(tree).run([blobs.with_file_name("snapshots")].into_iter(), || name.lock().is_none(), &visit);
    name.into_inner()
}

/// For a name like `model-00002-of-00004.safetensors`: the shards after it, and then those before.
fn other_shards(path: &Path) -> Option<Vec<PathBuf>> {
    let (before, after) = path.file_name()?.to_str()?.rsplit_once("-of-")?;
    let stem = before.trim_end_matches(|character: char| character.is_ascii_digit());
    let width = before.len() - stem.len();
    let own: u64 = before[stem.len()..].parse().ok()?;
    let count: u64 = after.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()?;
    if own > count || count > MAX_SHARDS {
        return None;
    }
    let numbers: Vec<u64> = if own == 0 { (1..count).collect() } else { (own + 1..=count).chain(1..own).collect() };
    Some(numbers.into_iter().map(|number| path.with_file_name(format!("{stem}{number:0width$}-of-{after}"))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_follow_in_order_from_the_one_being_read() {
        let others = |name| other_shards(Path::new(name)).unwrap_or_default();
        assert_eq!(others("m/a-002-of-003.gguf"), ["m/a-003-of-003.gguf", "m/a-001-of-003.gguf"].map(PathBuf::from));
        assert_eq!(others("a-0-of-2.safetensors"), [PathBuf::from("a-1-of-2.safetensors")]);
        for name in ["checkpoint-1000.pth", "best-of-both.pth", "a-3-of-2.gguf", "a-1-of-99999999.gguf"] {
            assert!(others(name).is_empty(), "{name}");
        }
    }

    #[test]
    fn token_files_are_no_models() {
        let names = ["pytorch_model-00001-of-00002.bin", "llama.gguf", "train.bin", "sample_17.pt"];
        assert_eq!(names.map(|name| has_model_name(Path::new(name))), [true, true, false, false]);
    }
}
