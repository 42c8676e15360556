//! The daemon's end of the control socket: who is let in, and a thread for each connection.

use std::io;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::handler::Handler;
use super::peer::Peer;
use super::tunnel::Tunnels;
use super::{Reply, hints, peer_of, send, socket};
use crate::fuse::{self, Ioctl};

const MAX_OWNERS: usize = 256;
const MAX_OTHERS: usize = 32;
/// So that other users cannot keep their share of the connections by saying nothing.
const PATIENCE_WITH_OTHERS: Duration = Duration::from_secs(10);

pub struct Server {
    listener: UnixListener,
    /// The connection to the kernel.
    device: OwnedFd,
    handler: Handler,
    /// Each connection holds a reference to one of these.
    owners: Arc<()>,
    others: Arc<()>,
}

impl Server {
    pub fn new(listener: UnixListener, device: OwnedFd, handler: Handler) -> Arc<Self> {
        Arc::new(Self { listener, device, handler, owners: Arc::default(), others: Arc::default() })
    }

    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        let server = self.clone();
        let accept = move || {
            for stream in server.listener.incoming() {
                match stream.and_then(|stream| Ok((peer_of(&stream)?, stream))) {
                    Ok((caller, stream)) => _ = server.accept(stream, Peer { caller, is_tunnelled: false }),
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    // Out of descriptors, for now.
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        };
        thread::Builder::new().name("control".into()).spawn(accept).map(drop)
    }

    /// What takes connections that come through the mount.
    pub fn tunnels(self: &Arc<Self>) -> io::Result<Ioctl> {
        let name = self.listener.local_addr()?.as_abstract_name().unwrap_or_default().to_vec();
        let (server, tunnels) = (self.clone(), Tunnels::new(name));
        Ok(Box::new(move |caller, command, input| {
            if command == hints::COMMAND {
                return hints::answer(&*server.handler.fs, caller, input);
            }
            tunnels.answer(command, input, |stream| server.accept(stream, Peer { caller, is_tunnelled: true }))
        }))
    }

    pub fn close(&self) {
        socket::close(&self.listener);
    }

    fn accept(self: &Arc<Self>, stream: UnixStream, peer: Peer) -> bool {
        // The command may mean the next mount with this device number.
        if !fuse::is_connected(&self.device) {
            self.close();
            return false;
        }
        let (place, most) = if peer.is_owner() { (&self.owners, MAX_OWNERS) } else { (&self.others, MAX_OTHERS) };
        if Arc::strong_count(place) > most {
            // It fits the socket's buffer, and a client that has gone needs no answer.
            let _ = send(&stream, &Reply::Failed("the mount has too many commands running; try again".into()));
            return false;
        }
        let patience = (!peer.is_owner()).then_some(PATIENCE_WITH_OTHERS);
        let (server, place) = (self.clone(), place.clone());
        let serve = move || {
            let _place = place;
            if stream.set_read_timeout(patience).and(stream.set_write_timeout(patience)).is_ok() {
                server.handler.serve(&stream, peer);
            }
        };
        thread::Builder::new().name("control".into()).spawn(serve).is_ok()
    }
}
