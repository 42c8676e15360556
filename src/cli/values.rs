//! Parsers for the values that flags take.

use std::ffi::OsString;
use std::time::Duration;

use clap::builder::PossibleValue;
use clap::error::ErrorKind;

use crate::cache::disk::MinFree;
use crate::cache::policy::Eviction;

impl clap::ValueEnum for Eviction {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::Epoch, Self::Lru]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::Epoch => {
                PossibleValue::new("epoch").help("Keep a stable share of a dataset that is larger than the cache")
            }
            Self::Lru => PossibleValue::new("lru").help("Always evict the least recently used file"),
        })
    }
}

/// An environment variable. An empty one counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// A variable that stands for a flag. A bad value ends the process as a bad flag does.
pub fn parse_variable<T>(name: &str, parse: fn(&str) -> Result<T, String>) -> Option<T> {
    let value = variable(name)?;
    match value.to_str().ok_or_else(|| "expected UTF-8".to_owned()).and_then(|text| parse(text.trim())) {
        Ok(parsed) => Some(parsed),
        // Without the value, which may hold a password.
        Err(cause) => clap::Error::raw(ErrorKind::InvalidValue, format!("invalid value of ${name}: {cause}\n")).exit(),
    }
}

/// `512`, `64MiB`, `10GB`, or `10G`, which is binary as in `du` and `df`.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let bare_prefix = text.ends_with(|unit: char| "kmgtp".contains(unit.to_ascii_lowercase()));
    let spelled_out = if bare_prefix { format!("{text}iB") } else { text.to_owned() };
    match spelled_out.parse::<bytesize::ByteSize>() {
        Ok(size) if size.0 <= i64::MAX as u64 => Ok(size.0),
        _ => Err("expected a size such as 512, 64MiB, 10GB or 10G".into()),
    }
}

/// A size, or a percentage of the disk.
pub fn min_free(text: &str) -> Result<MinFree, String> {
    let Some(percent) = text.trim().strip_suffix('%') else { return size(text).map(MinFree::Bytes) };
    let percent = percent.trim().parse::<f64>().ok().filter(|percent| (0.0..=100.0).contains(percent));
    percent.map(|percent| MinFree::Share(percent / 100.0)).ok_or_else(|| "expected a percentage from 0% to 100%".into())
}

/// The size cap of a trace.
pub fn trace_size(text: &str) -> Result<u64, String> {
    let size = size(text)?;
    if size < crate::trace::MIN_SIZE { Err("a trace needs at least 64KiB".into()) } else { Ok(size) }
}

/// `500ms`, `60s`, `2h`, or a bare number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
    let parsed = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed
        .filter(|duration| *duration <= CENTURY)
        .ok_or_else(|| "expected a duration such as 500ms, 60s or 2h, of at most 100 years".into())
}

pub fn positive_size(text: &str) -> Result<u64, String> {
    match size(text)? {
        0 => Err("expected a size above 0".into()),
        size => Ok(size),
    }
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    match duration(text)? {
        Duration::ZERO => Err("expected a duration above 0".into()),
        duration => Ok(duration),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_any_letter_case_and_bare_prefixes_are_binary() {
        for (text, bytes) in
            [("512", 512), ("64mib", 64 << 20), ("10GB", 10_000_000_000), ("10g", 10 << 30), ("1.5K", 1536)]
        {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["", "-1", "ten", "1X", "G", "99999999999PB"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_take_units_or_bare_seconds() {
        for (text, milliseconds) in [("500ms", 500), ("2h", 7_200_000), ("0", 0), ("1.5", 1500)] {
            assert_eq!(duration(text), Ok(Duration::from_millis(milliseconds)), "{text}");
        }
        for text in ["", "-1", "nan", "inf", "soon", "1e18"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
