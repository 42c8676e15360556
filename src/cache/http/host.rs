//! The addresses of the server. The system's resolver knows no deadline, so it runs on a thread of its
//! own, one look-up at a time, and only a caller with no address at all waits for it.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

const MAX_AGE: Duration = Duration::from_secs(5);

pub struct Host {
    resolve: Box<dyn Fn() -> io::Result<Vec<SocketAddr>> + Send + Sync>,
    state: Mutex<State>,
    resolved: Condvar,
}

#[derive(Default)]
struct State {
    /// The last good answer, with the address that last took a connection first.
    addresses: Vec<SocketAddr>,
    error: String,
    asked: Option<Instant>,
    is_resolving: bool,
}

impl Host {
    pub fn new(resolve: impl Fn() -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { resolve: Box::new(resolve), state: Mutex::default(), resolved: Condvar::new() })
    }

    pub fn connect(self: &Arc<Self>, deadline: Instant) -> io::Result<TcpStream> {
        let addresses = self.addresses(deadline)?;
        let mut failure = ErrorKind::TimedOut.into();
        for (tried, address) in addresses.iter().enumerate() {
            let share = deadline.saturating_duration_since(Instant::now()) / (addresses.len() - tried) as u32;
            match TcpStream::connect_timeout(address, share.max(Duration::from_millis(1))) {
                Ok(stream) => {
                    self.state.lock().addresses.sort_by_key(|other| other != address);
                    return stream.set_nodelay(true).map(|()| stream);
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    fn addresses(self: &Arc<Self>, deadline: Instant) -> io::Result<Vec<SocketAddr>> {
        let mut state = self.state.lock();
        let is_due = state.addresses.is_empty() || state.asked.is_none_or(|asked| asked.elapsed() > MAX_AGE);
        if is_due && !state.is_resolving {
            let host = self.clone();
            thread::Builder::new().name("http resolve".into()).spawn(move || host.look_up())?;
            (state.is_resolving, state.asked) = (true, Some(Instant::now()));
        }
        self.resolved.wait_while_until(&mut state, |state| state.addresses.is_empty() && state.is_resolving, deadline);
        match state.addresses.is_empty() {
            false => Ok(state.addresses.clone()),
            true if state.is_resolving => Err(ErrorKind::TimedOut.into()),
            true => Err(io::Error::other(state.error.clone())),
        }
    }

    fn look_up(&self) {
        let answer = (self.resolve)();
        let mut state = self.state.lock();
        match answer {
            Ok(mut addresses) => {
                addresses.sort_by_key(|address| Some(address) != state.addresses.first());
                state.addresses = addresses;
            }
            Err(error) => state.error = error.to_string(),
        }
        state.is_resolving = false;
        self.resolved.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn hung_resolver_costs_one_thread_and_no_wait_once_an_address_is_known() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let ((answer, answers), (asked, questions)) = (crossbeam_channel::unbounded(), crossbeam_channel::unbounded());
        let host = Host::new(move || {
            let _ = asked.send(());
            answers.recv().map_err(io::Error::other)
        });
        for _ in 0..3 {
            let error = host.connect(Instant::now() + Duration::from_millis(5)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
        }
        answer.send(vec![server.local_addr().unwrap()]).unwrap();
        let later = Instant::now() + Duration::from_secs(60);
        host.connect(later).unwrap();
        assert_eq!(questions.try_iter().count(), 1);

        host.state.lock().asked = None;
        host.connect(later).unwrap();
        questions.recv_deadline(later).expect("an old answer is refreshed");
    }
}
