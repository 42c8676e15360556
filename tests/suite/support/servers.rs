//! Real cache servers on loopback: nginx and `warmfs serve`.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use rustix::process::Signal;

use super::{Finished, Process, Run, Sandbox, program, wait_for, warmfs};

/// A port that was free a moment ago.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub struct Nginx {
    pub port: u16,
    /// Where the stored bodies are.
    pub root: PathBuf,
    home: PathBuf,
    process: Option<Process>,
}

/// One line of nginx's access log.
#[derive(Clone, Debug)]
pub struct Access {
    pub method: String,
    pub status: u16,
    /// Equal for requests that shared a connection.
    pub connection: u64,
    pub path: String,
}

impl Nginx {
    pub const STORE: &str = "dav_methods PUT; create_full_put_path on; client_max_body_size 0;";

    /// A server that stores what is PUT.
    pub fn start(sandbox: &Sandbox) -> Self {
        Self::with_config(sandbox, &format!("server {{ listen @ADDRESS@; root @ROOT@; {} }}", Self::STORE))
    }

    /// `http` is the inside of the `http` block, in which `@ADDRESS@` and `@ROOT@` are filled in.
    pub fn with_config(sandbox: &Sandbox, http: &str) -> Self {
        wait_for("nginx finds a free port", || {
            let port = free_port();
            let home = sandbox.directory(format!("nginx-{port}"));
            let root = sandbox.directory(home.join("root"));
            let http =
                http.replace("@ADDRESS@", &format!("127.0.0.1:{port}")).replace("@ROOT@", root.to_str().unwrap());
            let config = format!(
                "daemon off; master_process off; user root; pid nginx.pid; events {{ worker_connections 1000; }}
                http {{
                    log_format counted '$request_method $status $connection $request_uri';
                    access_log access.log counted;
                    client_body_temp_path body; proxy_temp_path proxy;
                    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
                    {http}
                }}"
            );
            fs::write(home.join("nginx.conf"), config).unwrap();
            let mut nginx = Self { port, root, home, process: None };
            nginx.launch().then_some(nginx)
        })
    }

    /// False if the port was taken.
    fn launch(&mut self) -> bool {
        let pid_file = self.home.join("nginx.pid");
        let _ = fs::remove_file(&pid_file);
        let mut process =
            program("/usr/sbin/nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&self.home).start();
        // nginx writes the file once it listens.
        if wait_for(
            "nginx starts",
            || if process.is_running() { pid_file.exists().then_some(true) } else { Some(false) },
        ) {
            self.process = Some(process);
            return true;
        }
        process.finish().expect_error(1, "Address already in use");
        false
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Kills the server. Connections are refused afterwards.
    pub fn stop(&mut self) {
        self.process = None;
    }

    /// Starts again, with the same port and files.
    pub fn restart(&mut self) {
        self.stop();
        wait_for("nginx gets its port back", || self.launch().then_some(()));
    }

    pub fn accesses(&self) -> Vec<Access> {
        let access = |line: &str| {
            let mut fields = line.strip_suffix('\n')?.splitn(4, ' ');
            let (method, status) = (fields.next()?.to_owned(), fields.next()?.parse().ok()?);
            Some(Access { method, status, connection: fields.next()?.parse().ok()?, path: fields.next()?.to_owned() })
        };
        fs::read_to_string(self.home.join("access.log")).unwrap().split_inclusive('\n').filter_map(access).collect()
    }

    /// How many requests with `method` have been answered with `status`.
    pub fn count(&self, method: &str, status: u16) -> usize {
        self.accesses().iter().filter(|access| access.method == method && access.status == status).count()
    }
}

/// `warmfs serve`. Dropping it kills it.
pub struct Serve {
    pub address: SocketAddr,
    pub process: Process,
}

impl Serve {
    /// Listens on a free port, unless `flags` has `--listen`.
    #[track_caller]
    pub fn start(cache: &Path, flags: &[&str]) -> Self {
        let mut command = warmfs();
        command.arg("serve").arg("--cache-dir").arg(cache).args(flags);
        if !flags.contains(&"--listen") {
            command.args(["--listen", "127.0.0.1:0"]);
        }
        let mut process = command.start();
        let address = wait_for("the server listens", || {
            assert!(process.is_running(), "the server exited: {}", process.stderr());
            let log = process.stderr();
            log.split_once("listening on http://")?.1.split_once(char::is_whitespace)?.0.parse().ok()
        });
        Self { address, process }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(super::PATIENCE)).unwrap();
        stream
    }

    /// Sends SIGTERM and waits for the exit.
    pub fn stop(self) -> Finished {
        self.process.signal(Signal::TERM);
        self.process.finish()
    }
}
