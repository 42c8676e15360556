//! An HTTP server whose every answer a test decides, for the faults that no real server shows on demand.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

#[derive(Clone, Debug)]
pub struct HttpRequest {
    pub method: String,
    pub path: String,
    /// By lower-case name.
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

#[derive(Clone, Debug)]
pub enum Answer {
    /// Behave: store a PUT, and answer a GET with what is stored or 404.
    Store,
    Status(u16),
    Body(u16, Vec<u8>),
    /// These bytes in place of a response; then hang up.
    Raw(Vec<u8>),
    /// Nothing, until the client hangs up.
    Silent,
    /// 200, and then one byte per interval.
    Drip(Duration),
    /// 200, with a body that has no length and no end.
    Endless,
}

pub struct ScriptedServer {
    address: SocketAddr,
    shared: Arc<Shared>,
}

type Script = Arc<dyn Fn(&HttpRequest) -> Answer + Send + Sync>;

struct Shared {
    script: Mutex<Script>,
    requests: Mutex<Vec<HttpRequest>>,
    stored: Mutex<HashMap<String, Vec<u8>>>,
    is_stopped: AtomicBool,
}

impl ScriptedServer {
    /// `script` runs on the connection's own thread, so it may sleep.
    pub fn start(script: impl Fn(&HttpRequest) -> Answer + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new(Shared {
            script: Mutex::new(Arc::new(script)),
            requests: Mutex::default(),
            stored: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        });
        let server = Self { address: listener.local_addr().unwrap(), shared: shared.clone() };
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !shared.is_stopped.load(SeqCst)) {
                let shared = shared.clone();
                thread::spawn(move || shared.converse(&stream));
            }
        });
        server
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn set_script(&self, script: impl Fn(&HttpRequest) -> Answer + Send + Sync + 'static) {
        *self.shared.script.lock() = Arc::new(script);
    }

    pub fn requests(&self) -> Vec<HttpRequest> {
        self.shared.requests.lock().clone()
    }

    pub fn count(&self, method: &str) -> usize {
        self.shared.requests.lock().iter().filter(|request| request.method == method).count()
    }

    /// The bodies that [`Answer::Store`] has kept, by path.
    pub fn stored(&self) -> HashMap<String, Vec<u8>> {
        self.shared.stored.lock().clone()
    }
}

impl Drop for ScriptedServer {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, SeqCst);
        let _wakes_the_listener = TcpStream::connect(self.address);
    }
}

impl Shared {
    fn converse(&self, mut stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut reader = BufReader::new(stream);
        while let Some(request) = read_request(&mut reader).filter(|_| !self.is_stopped.load(SeqCst)) {
            self.requests.lock().push(request.clone());
            let script = self.script.lock().clone();
            let (status, body) = match script(&request) {
                Answer::Store if request.method == "PUT" => {
                    self.stored.lock().insert(request.path, request.body);
                    (201, Vec::new())
                }
                Answer::Store => {
                    self.stored.lock().get(&request.path).map_or((404, Vec::new()), |body| (200, body.clone()))
                }
                Answer::Status(status) => (status, Vec::new()),
                Answer::Body(status, body) => (status, body),
                Answer::Raw(bytes) => return stream.write_all(&bytes),
                Answer::Silent => return io::copy(&mut reader, &mut io::sink()).map(drop),
                Answer::Drip(interval) => return stream_forever(stream, b"x", interval),
                Answer::Endless => return stream_forever(stream, &[b'x'; 65536], Duration::ZERO),
            };
            let head = format!("HTTP/1.1 {status} Scripted\r\nContent-Length: {}\r\n\r\n", body.len());
            stream.write_all(&[head.as_bytes(), &body].concat())?;
        }
        Ok(())
    }
}

fn stream_forever(mut stream: &TcpStream, piece: &[u8], pause: Duration) -> io::Result<()> {
    stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")?;
    loop {
        stream.write_all(piece)?;
        thread::sleep(pause);
    }
}

fn read_request(reader: &mut BufReader<&TcpStream>) -> Option<HttpRequest> {
    let mut lines = reader.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let header =
        |line: String| line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().to_owned()));
    let headers: HashMap<_, _> = lines.filter_map(header).collect();
    let mut body = vec![0; headers.get("content-length").map_or(Some(0), |length| length.parse().ok())?];
    reader.read_exact(&mut body).ok()?;
    Some(HttpRequest { method: words.next()?, path: words.next()?, headers, body })
}
