//! What mounts and `warmfs serve` say to each other so that a cluster fetches a block once.
//!
//! A lease lasts while it is renewed, and a waiter decides for itself when it has waited too long. It all
//! travels in headers, which other servers and clients ignore. docs/formats.md has the protocol.

use std::fmt;
use std::time::Duration;

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

pub const HEADER: HeaderName = HeaderName::from_static("warmfs-lease");
const AGE_HEADER: HeaderName = HeaderName::from_static("warmfs-lease-age");
/// The longest that a GET is held. Behind our nginx recipe, 2 s would mark the server as down.
pub const MAX_HOLD: Duration = Duration::from_millis(1500);
/// How long a lease lasts after its grant or its last renewal.
pub const TERM: Duration = Duration::from_secs(1);

/// A random number that names one lease. Whoever asks for the lease chooses it.
pub type LeaseId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub verb: Verb,
    pub id: LeaseId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// On a GET: if this misses, we will fetch and PUT it. If another is doing so, wait up to `hold`.
    /// With `max_age`, an entry counts only if it was PUT under a lease granted at most that long ago.
    Ask { hold: Duration, max_age: Option<Duration> },
    /// On a GET: as `Ask` with a `max_age`, but we will not PUT it.
    Check { max_age: Duration },
    /// On the PUT of a leased entry.
    Fill,
    /// On a HEAD: we are still fetching it.
    Renew,
    /// On a HEAD: we will not PUT it.
    Release,
}

/// Goes with the 404 that answers [`Verb::Ask`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Granted,
    /// The hold has run out, and another mount is still fetching it, under a lease of this age.
    Pending {
        age: Duration,
    },
}

impl Request {
    /// Words after the known ones are left for later releases.
    pub fn read(headers: &HeaderMap) -> Option<Self> {
        let mut words = headers.get(HEADER)?.to_str().ok()?.split_ascii_whitespace();
        let verb = words.next()?;
        let id = LeaseId::from_str_radix(words.next()?, 16).ok()?;
        let mut durations = words.map_while(parse_milliseconds);
        let verb = match verb {
            "ask" => Verb::Ask { hold: durations.next()?.min(MAX_HOLD), max_age: durations.next() },
            "check" => Verb::Check { max_age: durations.next()? },
            "fill" => Verb::Fill,
            "renew" => Verb::Renew,
            "release" => Verb::Release,
            _ => return None,
        };
        Some(Self { verb, id })
    }
}

impl fmt::Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let id = self.id;
        match self.verb {
            Verb::Ask { hold, max_age: None } => write!(formatter, "ask {id:016x} {}", hold.as_millis()),
            Verb::Ask { hold, max_age: Some(max_age) } => {
                write!(formatter, "ask {id:016x} {} {}", hold.as_millis(), max_age.as_millis())
            }
            Verb::Check { max_age } => write!(formatter, "check {id:016x} {}", max_age.as_millis()),
            Verb::Fill => write!(formatter, "fill {id:016x}"),
            Verb::Renew => write!(formatter, "renew {id:016x}"),
            Verb::Release => write!(formatter, "release {id:016x}"),
        }
    }
}

impl Reply {
    pub fn read(headers: &HeaderMap) -> Option<Self> {
        match headers.get(HEADER)?.as_bytes() {
            b"granted" => Some(Self::Granted),
            b"pending" => Some(Self::Pending { age: read_age(headers).unwrap_or_default() }),
            _ => None,
        }
    }

    pub fn write(self, headers: &mut HeaderMap) {
        let word = match self {
            Self::Granted => "granted",
            Self::Pending { age } => {
                write_age(age, headers);
                "pending"
            }
        };
        headers.insert(HEADER, HeaderValue::from_static(word));
    }
}

/// How long ago the server granted the lease that an answer is about.
pub fn read_age(headers: &HeaderMap) -> Option<Duration> {
    parse_milliseconds(headers.get(AGE_HEADER)?.to_str().ok()?)
}

/// Rounds up, so that a lease never seems younger than it is.
pub fn write_age(age: Duration, headers: &mut HeaderMap) {
    headers.insert(AGE_HEADER, HeaderValue::from(age.as_nanos().div_ceil(1_000_000) as u64));
}

fn parse_milliseconds(text: &str) -> Option<Duration> {
    text.parse().ok().map(Duration::from_millis)
}
