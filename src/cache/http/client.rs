//! HTTP/1.1 to one server, with bounded bodies and neither proxies nor redirects. Deadlines are the caller's.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Method, Response, StatusCode, redirect};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use url::{Position, Url};

use super::failure::Failure;
use super::lease;
use crate::cache::token::TokenFile;

const MAX_IDLE_CONNECTIONS: usize = 128;
/// Below the idle timeout of any usual server.
const MAX_IDLE_TIME: Duration = Duration::from_secs(20);
/// The most that we read of an error page, to keep its connection.
const MAX_IGNORED_BODY: usize = 16 << 10;

pub struct Client {
    http: reqwest::Client,
    /// Without its user and password.
    base: Url,
    credentials: Option<Credentials>,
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
    pub body: Option<Bytes>,
}

impl Client {
    pub fn new(url: Url, token: Option<TokenFile>) -> anyhow::Result<Self> {
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .retry(reqwest::retry::never())
            .user_agent(concat!("warmfs/", env!("CARGO_PKG_VERSION")))
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .pool_idle_timeout(MAX_IDLE_TIME)
            .tls_backend_preconfigured(tls_config(&url)?)
            .build()
            .context("cannot set up the client for --remote")?;
        let credentials = token.map(Credentials::Token).or_else(|| basic_credentials(&url));
        let base = Url::parse(&format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPath]))?;
        Ok(Self { http, base, credentials })
    }

    /// Resolves once the head of the response is there.
    pub async fn send(&self, request: &Request<'_>) -> Result<Response, Failure> {
        let response = match self.http.execute(self.build(request)).await {
            // A server may close a pooled connection just as we use it.
            Err(error) if !error.is_connect() => self.http.execute(self.build(request)).await,
            response => response,
        };
        Ok(response?)
    }

    fn build(&self, request: &Request) -> reqwest::Request {
        let mut url = self.base.clone();
        let prefix = self.base.path().trim_end_matches('/');
        url.set_path(&[prefix, "v1", &request.name[..2], request.name].join("/"));
        let mut built = reqwest::Request::new(request.method.clone(), url);
        if let Some(authorization) = self.credentials.as_ref().and_then(Credentials::header) {
            built.headers_mut().insert(AUTHORIZATION, authorization);
        }
        if let Some(value) = request.lease.and_then(|lease| HeaderValue::try_from(lease.to_string()).ok()) {
            built.headers_mut().insert(lease::HEADER, value);
        }
        *built.body_mut() = request.body.clone().map(Into::into);
        built
    }

    /// Whether the server is there and lets us in.
    pub async fn check(&self) -> Result<(), Failure> {
        let status = if self.credentials.is_some() || self.base.scheme() == "https" {
            let request = Request { method: Method::HEAD, name: &"0".repeat(40), lease: None, body: None };
            self.send(&request).await?.status()
        } else if self.wants_token().await? {
            StatusCode::UNAUTHORIZED
        } else {
            StatusCode::OK
        };
        // Other errors may only mean that the server does not know HEAD.
        let is_unusable = matches!(status.as_u16(), 301..=308 | 401 | 403 | 500 | 502..=504);
        if is_unusable { Err(Failure::Status(status)) } else { Ok(()) }
    }

    /// Connects and sends no request, which would count as a miss. Any live server then closes the connection, and
    /// `warmfs serve` first says if it wants a token.
    async fn wants_token(&self) -> Result<bool, Failure> {
        let host = self.base.host_str().unwrap_or_default();
        let port = self.base.port_or_known_default().unwrap_or_default();
        let connected = TcpStream::connect(format!("{host}:{port}")).await;
        let mut stream = connected.map_err(|error| Failure::Connect(error.to_string()))?;
        let mut line = [0; "HTTP/1.1 401".len()];
        let has_answered = stream.shutdown().await.is_ok() && stream.read_exact(&mut line).await.is_ok();
        Ok(has_answered && line.ends_with(b"401"))
    }
}

impl Credentials {
    fn header(&self) -> Option<HeaderValue> {
        let text = match self {
            Self::Token(token) => format!("Bearer {}", token.current()),
            Self::Basic(value) => value.clone(),
        };
        let mut value = HeaderValue::try_from(text).ok()?;
        value.set_sensitive(true);
        Some(value)
    }
}

/// Never holds more than `limit` bytes, whatever the server says or sends.
///
/// A chunk is a slice of the connection's read buffer. Keeping it would pin that whole buffer unaccounted, and make the
/// connection allocate another, so it is copied once, into a buffer of the body's own size.
pub async fn read_body(mut response: Response, limit: usize) -> Result<Vec<u8>, Failure> {
    let announced = response.content_length().unwrap_or_default();
    if announced > limit as u64 {
        return Err(Failure::TooLong);
    }
    let mut body = Vec::with_capacity(announced as usize);
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > limit {
            return Err(Failure::TooLong);
        }
        body.extend_from_slice(&chunk);
    }
    body.shrink_to_fit();
    Ok(body)
}

/// The status has said it all, but only a connection whose body was read can be used again.
pub async fn ignore_body(response: Response) {
    let _ = read_body(response, MAX_IGNORED_BODY).await;
}

fn basic_credentials(url: &Url) -> Option<Credentials> {
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let decoded: Vec<u8> = percent_decode_str(&pair).collect();
    (pair != ":").then(|| Credentials::Basic(format!("Basic {}", BASE64_STANDARD.encode(decoded))))
}

/// The system's certificates are read now, so that no request waits for a file.
fn tls_config(url: &Url) -> anyhow::Result<rustls::ClientConfig> {
    let mut roots = rustls::RootCertStore::empty();
    // Loading them is slow, and fails where there are none.
    if url.scheme() == "https" {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(
            !roots.is_empty(),
            "https needs the system's certificates; install ca-certificates, or set SSL_CERT_FILE"
        );
    }
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds in a fraction of the time")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
