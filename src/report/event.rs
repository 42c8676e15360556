//! One event of a Chrome trace, borrowed from the reader's buffer.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::text::whole;

/// About 146 years, so that the sum or difference of two times cannot overflow.
const MAX_TIME_NS: i64 = i64::MAX / 2;

#[derive(Deserialize)]
#[serde(expecting = "a trace event, which is a JSON object")]
pub struct Event<'a> {
    #[serde(borrow, default)]
    pub name: Cow<'a, str>,
    #[serde(borrow, default, rename = "ph")]
    pub phase: Cow<'a, str>,
    #[serde(borrow, default)]
    pub ts: Option<Time<'a>>,
    #[serde(borrow, default)]
    pub dur: Option<Time<'a>>,
    /// A number or a string, as are `tid` and `id`.
    #[serde(borrow, default)]
    pub pid: Option<&'a RawValue>,
    #[serde(borrow, default)]
    pub tid: Option<&'a RawValue>,
    #[serde(borrow, default)]
    pub id: Option<&'a RawValue>,
    #[serde(borrow, default)]
    args: Option<&'a RawValue>,
    /// The whole event as it was written.
    #[serde(skip)]
    pub text: &'a [u8],
}

/// A timestamp or duration, with the microseconds that it was read from.
#[derive(Clone, Copy)]
pub struct Time<'a> {
    pub nanoseconds: i64,
    pub raw: &'a RawValue,
}

/// The `args` of a span that warmfs wrote.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SpanArgs<'a> {
    #[serde(borrow)]
    pub path: Cow<'a, str>,
    path_hex: Option<&'a str>,
    #[serde(deserialize_with = "whole")]
    directory: Option<u16>,
    #[serde(deserialize_with = "whole")]
    pub pid: Option<u32>,
    #[serde(deserialize_with = "whole")]
    pub tid: Option<u32>,
    #[serde(deserialize_with = "whole")]
    pub errno: Option<i32>,
    #[serde(deserialize_with = "whole")]
    pub offset: Option<u64>,
    #[serde(deserialize_with = "whole")]
    pub size: Option<u64>,
    #[serde(deserialize_with = "whole")]
    pub file_size: Option<u64>,
    pub tier: Option<&'a str>,
}

impl<'a> Event<'a> {
    /// Other tools put anything in `args`, so those of another shape give `None`, not an error.
    pub fn args<T: Deserialize<'a>>(&self) -> Option<T> {
        serde_json::from_str(self.args.map_or("{}", RawValue::get)).ok()
    }

    /// The directories of a run, if this is its settings.
    pub fn directories(&self) -> Option<Vec<String>> {
        #[derive(Deserialize)]
        struct Settings {
            directories: Vec<Directory>,
        }
        #[derive(Deserialize)]
        struct Directory {
            source: String,
        }
        if self.name != "warmfs_settings" {
            return None;
        }
        let settings: Settings = self.args()?;
        Some(settings.directories.into_iter().map(|directory| directory.source).collect())
    }

    pub fn is_metadata(&self) -> bool {
        self.phase == "M"
    }

    pub fn process(&self) -> &'a str {
        identifier(self.pid)
    }

    pub fn thread(&self) -> &'a str {
        identifier(self.tid)
    }
}

impl SpanArgs<'_> {
    /// Which of [`Event::directories`] the path is relative to.
    pub fn directory(&self) -> usize {
        self.directory.unwrap_or(0).into()
    }

    /// The path's own bytes; empty if the span has none.
    pub fn path_bytes(&self) -> Cow<'_, [u8]> {
        self.path_hex.and_then(|digits| hex::decode(digits).ok()).map_or(self.path.as_bytes().into(), Cow::Owned)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Time<'a> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = <&RawValue>::deserialize(deserializer)?;
        let nanoseconds = nanoseconds(raw.get().trim_matches('"'));
        let nanoseconds = nanoseconds.ok_or_else(|| serde::de::Error::custom("expected a time in microseconds"))?;
        Ok(Self { nanoseconds, raw })
    }
}

/// As written, but `12.0` is `12`.
pub fn identifier(raw: Option<&RawValue>) -> &str {
    let text = raw.map_or("0", RawValue::get);
    match text.split_once('.') {
        Some((digits, fraction)) if fraction.bytes().all(|digit| digit == b'0') => digits,
        _ => text,
    }
}

/// Reads the whole and the fraction apart, since wall-clock microseconds lose their fraction in a double.
fn nanoseconds(microseconds: &str) -> Option<i64> {
    let (whole, fraction) = microseconds.split_at(microseconds.find('.').unwrap_or(microseconds.len()));
    let total = if microseconds.contains(['e', 'E', '-']) {
        (microseconds.parse::<f64>().ok()? * 1e3).round() as i64
    } else {
        let fraction = if fraction.is_empty() { 0.0 } else { fraction.parse::<f64>().ok()? };
        whole.parse::<i64>().ok()?.checked_mul(1000)?.checked_add((fraction * 1e3).round() as i64)?
    };
    (-MAX_TIME_NS..=MAX_TIME_NS).contains(&total).then_some(total)
}

#[cfg(test)]
mod tests {
    use super::nanoseconds;

    #[test]
    fn times_keep_every_nanosecond() {
        assert_eq!(nanoseconds("1767225600123456.789"), Some(1_767_225_600_123_456_789));
        assert_eq!(nanoseconds("12"), Some(12_000));
        assert_eq!(nanoseconds("0.9996"), Some(1000));
        assert_eq!(nanoseconds("-1.5"), Some(-1500));
        assert_eq!(nanoseconds("1.5e3"), Some(1_500_000));
        for text in ["", "soon", "1e300", "NaN", "99999999999999999999", "[1]"] {
            assert_eq!(nanoseconds(text), None, "{text}");
        }
    }
}
