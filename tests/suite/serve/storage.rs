//! What the server keeps on disk: limits, restarts, damage, and the format.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, SystemTime};

use super::client::{Client, metric};
use crate::support::*;

fn entries(cache: &Path) -> Vec<PathBuf> {
    files_under(cache).into_iter().filter(|file| file.file_name().unwrap().len() == 32).collect()
}

fn put_all(client: &mut Client, keys: std::ops::Range<u64>, length: usize) {
    keys.for_each(|key| assert_eq!(client.put(&format!("/{key}"), seeded_bytes(key, length)), 201, "{key}"));
}

#[test]
fn least_recently_used_body_makes_room() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &["--disk-size", "4MiB"]);
    let mut client = Client::of(&server);
    for key in 0..100 {
        put_all(&mut client, key..key + 1, 110_000);
        assert!(client.get("/0").is_some());
    }
    assert_eq!(client.get("/1"), None);
    assert!((70..100).all(|key| client.get(&format!("/{key}")) == Some(seeded_bytes(key, 110_000))));
    assert_eq!(metric(&server, "warmfs_server_evictions_total") + entries(&sandbox.cache).len() as u64, 100);
    assert_eq!(client.put("/larger-than-the-store", vec![0; 5 * MIB]), 413);
    assert!(Client::of(&server).get("/99").is_some());
}

#[test]
fn disk_use_stays_within_the_cap_for_tiny_and_large_bodies_from_many_clients() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &["--disk-size", "8MiB"]);
    for (count, length) in [(600, 1), (5, 1500 * KIB)] {
        thread::scope(|scope| {
            for first in (0..4).map(|writer| writer * count) {
                let mut client = Client::of(&server);
                scope.spawn(move || put_all(&mut client, first..first + count, length));
            }
        });
        let used = allocated_bytes(&sandbox.cache) as usize;
        assert!((6 * MIB..8 * MIB + 256 * KIB).contains(&used), "{used}");
        assert_eq!(metric(&server, "warmfs_server_entries"), entries(&sandbox.cache).len() as u64);
    }
}

#[test]
fn epoch_policy_keeps_its_share_yet_takes_replacements() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &["--disk-size", "1MiB", "--eviction", "epoch"]);
    let mut client = Client::of(&server);
    put_all(&mut client, 0..10, 100_000);
    assert_eq!(client.put("/10", vec![0; 100_000]), 507);
    assert!((0..10).all(|key| client.get(&format!("/{key}")).is_some()));
    assert_eq!(client.put("/9", vec![9; 100_000]), 201);
}

#[test]
fn server_leaves_free_space_and_inodes_and_yields_to_a_neighbour() {
    let sandbox = Sandbox::new();
    let disk = sandbox.tmpfs("disk", "size=10m,nr_inodes=200");
    let free = || rustix::fs::statvfs(&disk).map(|disk| (disk.f_bavail * disk.f_frsize) as usize).unwrap();
    let server = Serve::start(&disk, &["--min-free", "4MiB"]);
    let mut client = Client::of(&server);
    put_all(&mut client, 0..400, 1);
    put_all(&mut client, 400..450, 300_000);
    assert!((4 * MIB..5 * MIB).contains(&free()), "{}", free());

    fs::write(disk.join("neighbour"), vec![1; 3 * MIB]).unwrap();
    wait_until("the server gives space back", || free() >= 4 * MIB);
    fs::write(disk.join("another"), vec![1; 3 * MIB]).unwrap();
    assert_eq!(client.put("/key", "body"), 507);
    fs::remove_file(disk.join("another")).unwrap();
    wait_until("no other test's child holds it open", || free() > 4 * MIB);
    assert_eq!(client.put("/key", "body"), 201);
}

#[test]
fn killed_server_restarts_with_its_bodies_and_without_its_leftovers() {
    let sandbox = Sandbox::new();
    let incoming = sandbox.cache.join("server-v1/incoming");
    let server = Serve::start(&sandbox.cache, &[]);
    let (mut client, address) = (Client::of(&server), server.address.to_string());
    put_all(&mut client, 0..20, 1000);
    client.begin("PUT", "/0", &["Content-Length: 9000000"]);
    client.send(vec![1; 3 * MIB]);
    wait_until("the upload begins", || !files_under(&incoming).is_empty());
    drop(server);

    let server = Serve::start(&sandbox.cache, &["--listen", &address]);
    let mut client = Client::of(&server);
    assert!((0..20).all(|key| client.get(&format!("/{key}")) == Some(seeded_bytes(key, 1000))));
    assert!(files_under(&incoming).is_empty());
}

#[test]
fn restart_with_a_smaller_cap_keeps_what_was_read_last() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let mut client = Client::of(&server);
    put_all(&mut client, 0..30, 100_000);
    let yesterday = SystemTime::now() - Duration::from_secs(86_400);
    entries(&sandbox.cache).iter().for_each(|entry| File::open(entry).unwrap().set_modified(yesterday).unwrap());
    assert!((0..5).all(|key| client.get(&format!("/{key}")).is_some()));
    server.stop().expect_code(0);

    let server = Serve::start(&sandbox.cache, &["--disk-size", "600KB"]);
    wait_until("the store shrinks", || entries(&sandbox.cache).len() == 5);
    assert!((0..5).all(|key| Client::of(&server).get(&format!("/{key}")).is_some()));
}

#[test]
fn damaged_body_is_a_miss_and_can_be_put_again() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    let mut client = Client::of(&server);
    let damages: [fn(&mut Vec<u8>); 5] =
        [|file| file[5000] ^= 1, |file| file.truncate(4096), Vec::clear, |file| file.fill(0), |file| file.push(0)];
    for damage in damages {
        put_all(&mut client, 0..1, 110_000);
        let entry = entries(&sandbox.cache).remove(0);
        let mut stored = fs::read(&entry).unwrap();
        damage(&mut stored);
        fs::write(&entry, stored).unwrap();
        assert_eq!(client.get("/0"), None);
        assert!(!entry.exists());
    }
    assert_eq!(metric(&server, "warmfs_tier_errors_total{tier=\"disk\"}"), 5);
}

#[test]
fn damage_deep_in_a_large_body_cuts_the_response_short_of_it() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    put_all(&mut Client::of(&server), 0..1, 6 * MIB);
    let entry = entries(&sandbox.cache).remove(0);
    let mut stored = fs::read(&entry).unwrap();
    stored[6 * MIB] ^= 1;
    fs::write(&entry, stored).unwrap();
    let response = Client::of(&server).request("GET", "/0", &[], b"");
    assert!(response.body.len() < response.stated_length());
    assert!(seeded_bytes(0, 6 * MIB).starts_with(&response.body));
    assert_eq!(Client::of(&server).get("/0"), None);
}

#[test]
fn cache_directory_can_be_deleted_under_the_server() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &["--disk-size", "1MiB"]);
    let mut client = Client::of(&server);
    put_all(&mut client, 0..10, 100_000);
    fs::remove_dir_all(&sandbox.cache).unwrap();
    assert_eq!(client.get("/0"), None);
    put_all(&mut client, 10..20, 100_000);
    assert!((10..20).all(|key| client.get(&format!("/{key}")).is_some()));
}

#[test]
fn first_format_is_still_written_privately_and_read() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/server-v1");
    let sandbox = Sandbox::new();
    program("cp").arg("-r").args([&fixture, &sandbox.cache]).succeed();
    let server = Serve::start(&sandbox.cache, &[]);
    let mut client = Client::of(&server);
    assert_eq!(client.get("/prefix/17"), Some("a stored body\n".into()));

    fs::remove_dir_all(&sandbox.cache).unwrap();
    assert_eq!(client.put("/prefix/17", "a stored body\n"), 201);
    let (written, expected) = (entries(&sandbox.cache).remove(0), entries(&fixture).remove(0));
    assert_eq!(written, sandbox.cache.join("server-v1").join(expected.strip_prefix(&fixture).unwrap()));
    assert_eq!(fs::read(&written).unwrap(), fs::read(expected).unwrap());
    let modes: Vec<_> = written.ancestors().take(3).map(|path| fs::metadata(path).unwrap().mode() & 0o777).collect();
    assert_eq!(modes, [0o600, 0o700, 0o700]);
}
