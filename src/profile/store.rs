//! Profiles in the disk and HTTP tiers, and which stored one a new recording replaces.
//!
//! Writers do not lock. Of two that store at once one may lose, and its next job stores it again.

use std::path::Path;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::index::{Index, Sample, Summary};
use super::steps::{self, Action, Step};
use crate::cache::http::Http;
use crate::cache::store::{Admission, Item};
use crate::cache::{Address, Block, Key, Namespace};
use crate::fetch::Fetcher;
use crate::stats::Tier;

/// Profiles that share this much of their steps are those of one program. With less, each gets a slot: they may be two
/// programs on one framework, and if one is just outdated, it loses every tie and ages out.
const SAME_PROGRAM: f64 = 0.98;

pub struct Store {
    fetcher: Arc<Fetcher>,
    namespace: Namespace,
    /// For the trace.
    path: Arc<Path>,
}

/// A job's start-up, as far as it has come.
pub struct Draft<'a> {
    pub steps: &'a [Step],
    pub is_final: bool,
    /// The hash of what the same job has stored before.
    pub replaces: Option<[u8; 32]>,
}

impl Store {
    pub fn new(fetcher: Arc<Fetcher>, namespace: Namespace) -> Self {
        Self { fetcher, namespace, path: Path::new("").into() }
    }

    /// A profile names many files, of which some may be private.
    fn remote(&self) -> Option<&Arc<Http>> {
        self.fetcher.tiers.remote().filter(|remote| remote.accepts_private())
    }

    pub fn has_tier(&self) -> bool {
        self.fetcher.tiers.disk().is_some() || self.remote().is_some()
    }

    fn index_in(&self, tier: Tier) -> Index {
        let record = self.get(tier, self.namespace.profile_index());
        record.and_then(|record| Index::decode(record.data())).unwrap_or_default()
    }

    /// What the disk and the remote have between them.
    pub fn index(&self) -> Index {
        merged(&self.index_in(Tier::Disk), &self.index_in(Tier::Http))
    }

    pub fn profile(&self, summary: &Summary) -> Option<Vec<Step>> {
        let key = self.namespace.profile(summary.slot);
        // The slot may hold an earlier or a later profile than the index says.
        let get = |tier| self.get(tier, key).filter(|record| blake3::hash(record.data()) == summary.hash);
        if let Some(record) = get(Tier::Disk) {
            return steps::decode(record.data());
        }
        let record = get(Tier::Http)?;
        self.put(Tier::Disk, key, record.data().to_vec());
        steps::decode(record.data())
    }

    fn item(&self, key: Key) -> Item {
        Item {
            address: Address::record(key),
            source: None,
            path: self.path.clone(),
            is_public: false,
            admission: Admission::ALWAYS,
        }
    }

    fn get(&self, tier: Tier, key: Key) -> Option<Block> {
        if tier == Tier::Disk {
            return self.fetcher.get_from_disk(self.item(key));
        }
        self.remote()?;
        self.fetcher.get_from_remote(&self.item(key), false).block()
    }

    /// The tiers count and log their own failures, and a profile is only a hint.
    fn put(&self, tier: Tier, key: Key, record: Vec<u8>) {
        let item = self.item(key);
        let block = Block::from_source(&item.address, record);
        if tier == Tier::Disk {
            self.fetcher.put_on_disk(item, block);
        } else {
            let _ = self.fetcher.put_on_remote(&item, &block);
        }
    }

    /// Stores the draft, unless a stored profile covers it. Returns its hash if it is stored.
    pub fn save(&self, draft: &Draft) -> Option<[u8; 32]> {
        let on_disk = self.index_in(Tier::Disk);
        let on_remote = self.index_in(Tier::Http);
        let mut index = merged(&on_disk, &on_remote);
        let sample = Sample::of(draft.steps);
        let is_shared = self.remote().is_some_and(|remote| !remote.is_read_only());
        let mut supersets = index.summaries().iter().filter(|stored| sample.share_in(&stored.sample) >= SAME_PROGRAM);
        if !draft.is_final && supersets.clone().next().is_some() {
            return None;
        }
        let is_everywhere = |stored: &Summary| !is_shared || on_remote.summaries().contains(stored);
        let covering = supersets.find(|stored| {
            is_everywhere(stored) && self.profile(stored).is_some_and(|steps| covers(&steps, draft.steps))
        });
        let mut saved = None;
        if let Some(stored) = covering.cloned() {
            if index.summaries().first() != Some(&stored) {
                index.put_first(stored);
            }
        } else {
            let record = steps::encode(draft.steps);
            let slot = replaced_slot(&index, draft, &sample).unwrap_or_else(|| index.slot_for_new());
            let hash = blake3::hash(&record).into();
            if is_shared {
                self.put(Tier::Http, self.namespace.profile(slot), record.clone());
            }
            self.put(Tier::Disk, self.namespace.profile(slot), record);
            index.put_first(Summary { slot, used: 0, hash, is_shared, sample });
            saved = Some(hash);
        }
        if index != on_disk {
            self.put(Tier::Disk, self.namespace.profile_index(), index.encode());
        }
        let shared = Index::new(index.summaries().iter().filter(|summary| summary.is_shared).cloned());
        if is_shared && shared != on_remote {
            self.put(Tier::Http, self.namespace.profile_index(), shared.encode());
        }
        saved
    }
}

fn merged(one: &Index, other: &Index) -> Index {
    Index::new(one.summaries().iter().chain(other.summaries()).cloned())
}

fn replaced_slot(index: &Index, draft: &Draft, sample: &Sample) -> Option<u8> {
    let is_own = |stored: &&Summary| Some(stored.hash) == draft.replaces;
    let is_same =
        |stored: &&Summary| sample.share_in(&stored.sample).min(stored.sample.share_in(sample)) >= SAME_PROGRAM;
    let mut summaries = index.summaries().iter();
    Some(summaries.clone().find(is_own).or_else(|| summaries.find(is_same))?.slot)
}

/// Whether `stored` has the names of `new` and few others, and nearly all its bytes. Reads vary from run to run, with
/// what the kernel reads ahead and what it still holds.
fn covers(stored: &[Step], new: &[Step]) -> bool {
    let names = |steps: &[Step]| -> FxHashSet<_> {
        steps.iter().filter(|step| !step.is_read()).map(Step::fingerprint).collect()
    };
    let (stored_names, new_names) = (names(stored), names(new));
    let actions: FxHashMap<_, _> = stored.iter().map(|step| (step.fingerprint(), &step.action)).collect();
    let is_covered = |step: &&Step| match (actions.get(&step.fingerprint()), &step.action) {
        (Some(Action::Read(stored)), Action::Read(new)) => stored.cover(new),
        (stored, _) => stored.is_some(),
    };
    new_names.is_subset(&stored_names)
        && new_names.len() as f64 >= SAME_PROGRAM * stored_names.len() as f64
        && new.iter().filter(is_covered).count() as f64 >= SAME_PROGRAM * new.len() as f64
}
