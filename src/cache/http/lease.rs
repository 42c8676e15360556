//! What mounts and `warmfs serve` say to each other so that a cluster fetches a block once. It all
//! travels in one header, which other servers and clients ignore. docs/formats.md has the protocol.

use std::fmt;
use std::time::Duration;

use ureq::http::HeaderName;

pub const HEADER: HeaderName = HeaderName::from_static("warmfs-lease");
/// The longest that a GET is held. Behind our nginx recipe, 2 s would mark the server as down.
pub const MAX_HOLD: Duration = Duration::from_millis(1500);
/// A holder that sends nothing for this long is taken for dead.
pub const MAX_SILENCE: Duration = Duration::from_secs(1);
/// The longest that anyone waits for another mount's fetch.
pub const MAX_TERM: Duration = Duration::from_secs(30);

/// A random number that names a mount for as long as it runs.
pub type Holder = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub verb: Verb,
    pub holder: Holder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// On a GET: if this misses, we will fetch and PUT it. If another is doing so, wait up to `hold`.
    Ask { hold: Duration },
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
    /// The hold has run out, and another mount is still fetching it.
    Pending,
}

impl Request {
    /// Words after the known ones are left for later releases.
    pub fn parse(value: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(value).ok()?.split_ascii_whitespace();
        let (verb, holder) = (words.next()?, Holder::from_str_radix(words.next()?, 16).ok()?);
        let verb = match verb {
            "ask" => Verb::Ask { hold: Duration::from_millis(words.next()?.parse().ok()?).min(MAX_HOLD) },
            "fill" => Verb::Fill,
            "renew" => Verb::Renew,
            "release" => Verb::Release,
            _ => return None,
        };
        Some(Self { verb, holder })
    }
}

impl fmt::Display for Request {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let holder = self.holder;
        match self.verb {
            Verb::Ask { hold } => write!(formatter, "ask {holder:016x} {}", hold.as_millis()),
            Verb::Fill => write!(formatter, "fill {holder:016x}"),
            Verb::Renew => write!(formatter, "renew {holder:016x}"),
            Verb::Release => write!(formatter, "release {holder:016x}"),
        }
    }
}

impl Reply {
    pub fn parse(value: &[u8]) -> Option<Self> {
        [Self::Granted, Self::Pending].into_iter().find(|reply| reply.as_str().as_bytes() == value)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Granted => "granted",
            Self::Pending => "pending",
        }
    }
}
