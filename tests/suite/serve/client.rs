//! An HTTP client that sends exactly what it is told, and shows a body as it arrived, even cut short.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use crate::support::Serve;

pub struct Client(BufReader<TcpStream>);

pub struct Response {
    pub status: u16,
    /// In lower case.
    head: String,
    pub body: Vec<u8>,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn stated_length(&self) -> usize {
        self.header("content-length").unwrap().parse().unwrap()
    }
}

impl Client {
    pub fn of(server: &Serve) -> Self {
        let stream = server.connect();
        stream.set_nodelay(true).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    /// Sends the line and the headers of a request.
    pub fn begin(&mut self, method: &str, target: &str, headers: &[&str]) {
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        self.send(format!("{method} {target} HTTP/1.1\r\nHost: test\r\n{headers}\r\n"));
    }

    pub fn head(&mut self) -> Response {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(self.0.read_line(&mut head).unwrap(), 0, "the server closed the connection");
        }
        Response { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: Vec::new() }
    }

    pub fn body_of(&mut self, mut response: Response) -> Response {
        (&mut self.0).take(response.stated_length() as u64).read_to_end(&mut response.body).unwrap();
        response
    }

    pub fn response(&mut self) -> Response {
        let head = self.head();
        self.body_of(head)
    }

    pub fn request(&mut self, method: &str, target: &str, headers: &[&str], body: &[u8]) -> Response {
        self.begin(method, target, &[headers, &[&format!("Content-Length: {}", body.len())]].concat());
        self.send(body);
        self.response()
    }

    pub fn put(&mut self, target: &str, body: impl AsRef<[u8]>) -> u16 {
        self.request("PUT", target, &[], body.as_ref()).status
    }

    /// `None` for a 404.
    #[track_caller]
    pub fn get(&mut self, target: &str) -> Option<Vec<u8>> {
        let response = self.request("GET", target, &[], b"");
        assert!([200, 404].contains(&response.status), "GET {target}: {}", response.status);
        (response.status == 200).then_some(response.body)
    }

    /// Waits until the server closes the connection, which must send nothing more.
    pub fn expect_end(&mut self) {
        assert_eq!(self.0.read(&mut [0]).unwrap(), 0);
    }
}

/// One sample of `/metrics`, such as `warmfs_server_entries`.
#[track_caller]
pub fn metric(server: &Serve, name: &str) -> u64 {
    let text = String::from_utf8(Client::of(server).get("/metrics").unwrap()).unwrap();
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')).map_or(0, |value| value.parse().unwrap())
}
