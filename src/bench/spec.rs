//! What a Python loader's batches look like, and how often each look comes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;

use serde::{Deserialize, Serialize};

/// Padded text can give a new spec at every step.
const MAX_DISTINCT_SPECS: usize = 10_000;

/// One value of a batch. `type` is `array`, `dict`, `list`, `tuple`, or else the name of its Python type.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
pub enum Spec {
    Array {
        r#type: String,
        shape: Vec<u64>,
        dtype: String,
    },
    Mapping {
        r#type: String,
        fields: BTreeMap<String, Spec>,
    },
    Sequence {
        r#type: String,
        items: Vec<Spec>,
    },
    /// A sequence whose items all look alike.
    Repeated {
        r#type: String,
        length: u64,
        item: Box<Spec>,
    },
    Other {
        r#type: String,
    },
}

#[derive(Clone, Serialize)]
pub struct BatchSpec {
    /// Where it first came.
    pub epoch: u64,
    pub epoch_step: u64,
    pub count: u64,
    pub spec: Spec,
}

#[derive(Default)]
pub struct Specs {
    distinct: Vec<BatchSpec>,
    indices: HashMap<Spec, usize>,
    latest: Option<usize>,
    unlisted_batches: u64,
}

impl Spec {
    fn leading_dimensions(&self) -> BTreeSet<u64> {
        match self {
            Spec::Array { shape, .. } => shape.first().copied().into_iter().collect(),
            Spec::Mapping { fields, .. } => fields.values().flat_map(Spec::leading_dimensions).collect(),
            Spec::Sequence { items, .. } => items.iter().flat_map(Spec::leading_dimensions).collect(),
            Spec::Repeated { item, .. } => item.leading_dimensions(),
            Spec::Other { .. } => BTreeSet::new(),
        }
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut enclose = |kind: &str, inside: Vec<String>| match kind {
            "dict" => write!(formatter, "{{{}}}", inside.join(", ")),
            "list" => write!(formatter, "[{}]", inside.join(", ")),
            "tuple" => write!(formatter, "({})", inside.join(", ")),
            class => write!(formatter, "{class}({})", inside.join(", ")),
        };
        match self {
            Spec::Mapping { r#type, fields } => {
                enclose(r#type, fields.iter().map(|(key, value)| format!("{key}: {value}")).collect())
            }
            Spec::Sequence { r#type, items } => enclose(r#type, items.iter().map(Spec::to_string).collect()),
            Spec::Repeated { r#type, length, item } => enclose(r#type, vec![format!("{length} x {item}")]),
            Spec::Array { shape, dtype, .. } => write!(formatter, "{dtype}{shape:?}"),
            Spec::Other { r#type } => formatter.write_str(r#type),
        }
    }
}

impl Specs {
    /// Counts one batch: of `new_spec`, or else like the batch before.
    pub fn count(&mut self, new_spec: Option<Spec>, epoch: u64, epoch_step: u64) {
        if let Some(spec) = new_spec {
            self.latest = self.indices.get(&spec).copied();
            if self.latest.is_none() && self.distinct.len() < MAX_DISTINCT_SPECS {
                self.latest = Some(self.distinct.len());
                self.indices.insert(spec.clone(), self.distinct.len());
                self.distinct.push(BatchSpec { epoch, epoch_step, count: 0, spec });
            }
        }
        match self.latest {
            Some(index) => self.distinct[index].count += 1,
            None => self.unlisted_batches += 1,
        }
    }

    /// In the order in which they first came.
    pub fn distinct(&self) -> &[BatchSpec] {
        &self.distinct
    }

    /// The samples in a batch, where every batch has one shape and one leading dimension.
    pub fn batch_size(&self) -> Option<u64> {
        let [only] = self.distinct.as_slice() else { return None };
        let dimensions = only.spec.leading_dimensions();
        dimensions.first().copied().filter(|_| dimensions.len() == 1)
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if let [_, second, ..] = self.distinct.as_slice() {
            warnings.push(format!(
                "batches have {} different specs, the second from epoch {}, step {}; an accelerator that compiles \
                 for fixed shapes will recompile or refuse: pad them, or drop the last batch",
                self.distinct.len(),
                second.epoch,
                second.epoch_step
            ));
        }
        if self.unlisted_batches > 0 {
            warnings.push(format!("{} batches had still other specs, which are not listed", self.unlisted_batches));
        }
        if let Some(uneven) = self.distinct.iter().find(|batch| batch.spec.leading_dimensions().len() > 1) {
            warnings.push(format!(
                "leading dimensions differ within the batch of epoch {}, step {}: {:?}; it has no one batch size, \
                 and an accelerator that splits batches may refuse it",
                uneven.epoch,
                uneven.epoch_step,
                uneven.spec.leading_dimensions()
            ));
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specs_past_the_limit_are_counted_but_not_kept() {
        let of_length = |length| Some(Spec::Array { r#type: "array".into(), shape: vec![length], dtype: "i8".into() });
        let mut specs = Specs::default();
        for length in 0..=MAX_DISTINCT_SPECS as u64 {
            specs.count(of_length(length), 1, length + 1);
        }
        specs.count(None, 2, 1);
        specs.count(of_length(0), 2, 2);
        assert_eq!((specs.distinct().len(), specs.distinct()[0].count), (MAX_DISTINCT_SPECS, 2));
        assert!(specs.warnings()[1].starts_with("2 batches"));
    }
}
