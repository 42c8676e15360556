//! HTTP/1.1 to one server, on the calling thread: pooled connections, one deadline for a whole request,
//! bounded bodies, and neither proxies nor redirects.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, iter};

use anyhow::ensure;
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use ureq::config::Config;
use ureq::http::{Method, Response, StatusCode, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{ConnectionDetails, Connector, NextTimeout, RustlsConnector, Transport};
use ureq::{Agent, Body};
use url::{Position, Url};

use super::failure::{Failure, RequestError};
use super::host::Host;
use super::lease;
use super::socket::{Deadline, INPUT_BUFFER, OUTPUT_BUFFER, Socket};
use crate::cache::token::TokenFile;

const MAX_IDLE_CONNECTIONS: usize = 128;
const MAX_IDLE_TIME: Duration = Duration::from_secs(20);
const MAX_RESPONSE_HEAD: usize = 32 << 10;
/// The most that we read of an error page, to keep its connection.
const MAX_IGNORED_BODY: usize = 16 << 10;

pub struct Client {
    /// The URL without its password or a final slash.
    base: String,
    credentials: Option<Credentials>,
    config: Config,
    host: Arc<Host>,
    tls: Arc<RustlsConnector>,
    /// With the time of last use, newest last.
    idle: Mutex<VecDeque<(Connection, Instant)>>,
}

enum Credentials {
    Token(TokenFile),
    /// The header's value, from the user and password in the URL.
    Basic(String),
}

pub struct Request<'a> {
    pub method: Method,
    /// An entry's name, in hex.
    pub name: &'a str,
    pub lease: Option<lease::Request>,
    pub body: Option<&'a [u8]>,
    pub timeout: Duration,
}

/// An agent with one connection at most. ureq's own pool walks all its connections under a lock,
/// twice for each request.
struct Connection {
    agent: Agent,
    deadline: Deadline,
}

impl Client {
    pub fn new(url: Url, token: Option<TokenFile>) -> anyhow::Result<Self> {
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("warmfs/", env!("CARGO_PKG_VERSION")))
            .max_response_header_size(MAX_RESPONSE_HEAD)
            .input_buffer_size(INPUT_BUFFER)
            .output_buffer_size(OUTPUT_BUFFER)
            .max_idle_age(MAX_IDLE_TIME);
        // Loading the system's certificates is slow, and fails where there are none.
        let config = if url.scheme() == "https" { config.tls_config(system_tls()?) } else { config };
        Ok(Self {
            base: format!(
                "{}://{}",
                url.scheme(),
                url[Position::BeforeHost..Position::AfterPath].trim_end_matches('/')
            ),
            credentials: token.map(Credentials::Token).or_else(|| basic_credentials(&url)),
            config: config.build(),
            host: Host::new(move || url.socket_addrs(|| None)),
            tls: Arc::default(),
            idle: Mutex::default(),
        })
    }

    /// Sends `request`, and has `read` take the response within the same deadline.
    pub fn send<T>(
        &self,
        request: &Request,
        read: impl FnOnce(Response<Body>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let now = Instant::now();
        let connection = self.take_connection(now);
        *connection.deadline.lock() = now + request.timeout.min(Duration::from_secs(u32::MAX.into()));
        let response = match self.run(&connection.agent, request) {
            // A server may close a pooled connection just as we use it.
            Err(RequestError::Broken(_)) => self.run(&connection.agent, request),
            answer => answer,
        };
        let result = read(response?);
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push_back((connection, Instant::now()));
        }
        result
    }

    /// Whether the server is there and lets us in.
    pub fn check(&self, timeout: Duration) -> Result<(), Failure> {
        let status = if self.credentials.is_some() || self.base.starts_with("https") {
            let request = Request { method: Method::HEAD, name: &"0".repeat(40), lease: None, body: None, timeout };
            Some(self.send(&request, |response| Ok(response.status()))?)
        } else {
            self.hang_up(Instant::now() + timeout)?.filter(|status| *status == StatusCode::UNAUTHORIZED)
        };
        // A server need not know HEAD.
        let is_bad = |status: &StatusCode| matches!(status.as_u16(), 301..=308 | 401 | 403 | 500 | 502..=504);
        status.filter(is_bad).map_or(Ok(()), |status| Err(Failure::Status(status)))
    }

    /// With nothing to prove, a connection without a request is enough. Any live server closes it, and
    /// `warmfs serve` first says whether it wants a token.
    fn hang_up(&self, deadline: Instant) -> Result<Option<StatusCode>, RequestError> {
        let mut stream = self.host.connect(deadline).map_err(|error| while_connecting(error.into()))?;
        stream
            .set_read_timeout(Some(deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))))?;
        let mut line = [0; "HTTP/1.1 401".len()];
        match stream.shutdown(Shutdown::Write).and_then(|()| stream.read(&mut line)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(RequestError::TimedOut),
            _ => Ok(line.last_chunk::<3>().and_then(|code| StatusCode::from_bytes(code).ok())),
        }
    }

    fn run(&self, agent: &Agent, request: &Request) -> Result<Response<Body>, RequestError> {
        let Request { method, name, lease, body, .. } = request;
        let mut head =
            ureq::http::Request::builder().method(method).uri(format!("{}/v1/{}/{name}", self.base, &name[..2]));
        head = match &self.credentials {
            Some(Credentials::Token(token)) => {
                head.header(header::AUTHORIZATION, format!("Bearer {}", token.current()))
            }
            Some(Credentials::Basic(value)) => head.header(header::AUTHORIZATION, value),
            None => head,
        };
        if let Some(lease) = lease {
            head = head.header(lease::HEADER, lease.to_string());
        }
        let sent = match body {
            Some(body) => head.body(*body).map(|request| agent.run(request)),
            None => head.body(()).map(|request| agent.run(request)),
        };
        Ok(sent.map_err(ureq::Error::from)??)
    }

    fn take_connection(&self, now: Instant) -> Connection {
        let mut idle = self.idle.lock();
        let is_old = |(_, used): &mut (Connection, Instant)| now.saturating_duration_since(*used) > MAX_IDLE_TIME;
        let old: Vec<_> = iter::from_fn(|| idle.pop_front_if(is_old)).collect();
        let newest = idle.pop_back();
        drop(idle);
        drop(old);
        newest.map_or_else(|| self.new_connection(now), |(connection, _)| connection)
    }

    fn new_connection(&self, now: Instant) -> Connection {
        let deadline = Arc::new(Mutex::new(now));
        let dialer = Dialer { host: self.host.clone(), tls: self.tls.clone(), deadline: deadline.clone() };
        Connection { agent: Agent::with_parts(self.config.clone(), dialer, ResolveWhenDialing), deadline }
    }
}

/// Never holds more than `limit` bytes, whatever the server says or sends.
pub fn read_body(response: Response<Body>, limit: usize) -> Result<Vec<u8>, Failure> {
    let announced = response.body().content_length().unwrap_or(limit as u64);
    if announced > limit as u64 {
        return Err(Failure::TooLong);
    }
    // One byte more, to meet the end of the body without growing.
    let mut body = Vec::with_capacity(announced as usize + 1);
    response.into_body().into_reader().take(announced + 1).read_to_end(&mut body).map_err(RequestError::from)?;
    if body.len() > limit { Err(Failure::TooLong) } else { Ok(body) }
}

/// The status has said it all, unless the body stalls: that would cost every request its whole deadline.
pub fn ignore_body(response: Response<Body>) -> Result<(), Failure> {
    read_body(response, MAX_IGNORED_BODY).err().filter(Failure::is_timeout).map_or(Ok(()), Err)
}

fn basic_credentials(url: &Url) -> Option<Credentials> {
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let decoded: Vec<u8> = percent_decode_str(&pair).collect();
    (pair != ":").then(|| Credentials::Basic(format!("Basic {}", BASE64_STANDARD.encode(decoded))))
}

/// Read now, so that no request waits for a file.
fn system_tls() -> anyhow::Result<TlsConfig> {
    let found = rustls_native_certs::load_native_certs().certs;
    ensure!(!found.is_empty(), "https needs the system's certificates; install ca-certificates, or set SSL_CERT_FILE");
    let roots = RootCerts::from(found.iter().map(|root| Certificate::from_der(root).to_owned()));
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in a fraction of the time")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    Ok(TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(provider).build())
}

fn while_connecting(error: RequestError) -> RequestError {
    if let RequestError::Broken(cause) = error { RequestError::Connect(cause) } else { error }
}

struct Dialer {
    host: Arc<Host>,
    /// Shared, since it keeps the parsed certificates and the sessions to resume.
    tls: Arc<RustlsConnector>,
    deadline: Deadline,
}

impl fmt::Debug for Dialer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Dialer")
    }
}

impl Connector for Dialer {
    type Out = Box<dyn Transport>;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Self::Out>, ureq::Error> {
        let deadline = *self.deadline.lock();
        let dial = || -> Result<_, RequestError> {
            let socket = Socket::new(self.host.connect(deadline)?, self.deadline.clone());
            Ok(self.tls.connect(details, Some(socket))?.map(Transport::boxed))
        };
        dial().map_err(|error| ureq::Error::Other(Box::new(while_connecting(error))))
    }
}

/// ureq would resolve the name for each request, and on a new thread.
#[derive(Debug)]
struct ResolveWhenDialing;

impl Resolver for ResolveWhenDialing {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        Ok(self.empty())
    }
}
