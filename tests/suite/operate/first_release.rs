//! New commands on a mount of the first release. bindfs plays the mount, and a thread its control socket.

use std::io::{BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use super::*;

/// Like that release, it ignores fields that it does not know.
fn answer(lines: &mut impl Iterator<Item = String>) -> Value {
    let request: Value = serde_json::from_str(&lines.next().unwrap_or_default()).unwrap_or_default();
    match request.get("Prefetch") {
        Some(_) => json!({"Prefetched": {"files_done": lines.take_while(|line| line != "null").count()}}),
        None => json!({"Failed": "the daemon does not know this request; remount to upgrade it: unknown variant"}),
    }
}

#[test]
fn prefetch_and_list_reach_it_and_the_rest_say_why_not() {
    let sandbox = Sandbox::new();
    let path = &sandbox.mountpoint;
    let _bindfs = program("bindfs").args(["-f", "-o", "subtype=warmfs"]).args([&sandbox.source, path]).start();
    wait_until("bindfs has mounted", || is_mounted(path));
    let device = program("findmnt").args(["-no", "MAJ:MIN"]).arg(path).succeed();
    let name = SocketAddr::from_abstract_name(format!("warmfs/{}/0", device.trim())).unwrap();
    let listener = UnixListener::bind_addr(&name).unwrap();
    let closer = listener.try_clone().unwrap();
    std::thread::spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            let _ = writeln!(&stream, "{}", answer(&mut BufReader::new(&stream).lines().map_while(Result::ok)));
        }
    });
    let (prefetched, listed) = (on(path, "prefetch").run(), warmfs().arg("list").run());
    let refused = ["status", "evict", "prefetch --pin"].map(|words| on(path, words).run());
    // Before any assertion, since the next mount may get this device number.
    rustix::net::shutdown(closer, rustix::net::Shutdown::Both).unwrap();
    assert!(prefetched.expect_code(0).stdout.starts_with("1 file,"));
    assert!(listed.expect_code(0).stdout.contains(path.to_str().unwrap()));
    refused.into_iter().for_each(|finished| drop(finished.expect_error(1, "unmount it and mount it again")));
}
