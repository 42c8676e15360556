//! Mounts against real cache servers, set up from the files in docs/examples.

use std::{fs, thread};

use super::node;
use crate::support::*;

const CACHE_RECIPE: &str = include_str!("../../../docs/examples/nginx-cache.conf");
const HASH_RECIPE: &str = include_str!("../../../docs/examples/nginx-hash.conf");

fn nginx_from(sandbox: &Sandbox, recipe: &str) -> Nginx {
    let local = recipe.replace("127.0.0.1:7480", "@ADDRESS@").replace("/var/cache/warmfs-nginx", "@ROOT@");
    Nginx::with_config(sandbox, &local)
}

/// The servers, and the nginx before them.
pub fn three_servers(sandbox: &Sandbox) -> (Vec<Serve>, Nginx) {
    let servers: Vec<_> = (0..3).map(|index| Serve::start(&sandbox.path(format!("server{index}")), &[])).collect();
    let recipe = servers
        .iter()
        .zip(7481..)
        .fold(HASH_RECIPE.replace("127.0.0.1:7479", "@ADDRESS@"), |recipe, (server, port)| {
            recipe.replace(&format!("127.0.0.1:{port} "), &format!("{} ", server.address))
        });
    let front = Nginx::with_config(sandbox, &recipe);
    (servers, front)
}

/// Four empty mounts read at once, racing to PUT the same keys. Then four more must not need the source.
fn four_mounts_share(sandbox: &Sandbox, flags: &[&str]) {
    let mut dataset = Dataset::create(&sandbox.source, 1, 150, 0..=50_000);
    dataset.files.push(("large".into(), seeded_bytes(2, 3 * MIB + 1)));
    sandbox.write("large", &dataset.files[150].1);
    settle(&sandbox.source);
    for round in ["cold", "warm"] {
        let mounts = [0, 1, 2, 3].map(|index| node(sandbox, &sandbox.source, &format!("{round}{index}"), flags));
        thread::scope(|scope| {
            for (seed, mount) in mounts.iter().enumerate() {
                let dataset = &dataset;
                scope.spawn(move || dataset.read_epoch(&mount.path, seed as u64 / 2));
            }
        });
        for mount in mounts {
            let stats = mount.stats();
            assert_eq!(stats.tier("http", "errors"), 0, "{round}: {}", mount.log());
            assert!(round == "cold" || stats.tier("source", "bytes_read") == 0);
            mount.unmount();
        }
    }
}

#[test]
fn four_mounts_share_the_built_in_server() {
    let sandbox = Sandbox::new();
    let server = Serve::start(&sandbox.cache, &[]);
    four_mounts_share(&sandbox, &["--remote", &server.url()]);
}

#[test]
fn four_mounts_share_nginx_with_its_token_on() {
    let sandbox = Sandbox::new();
    let nginx = nginx_from(&sandbox, &CACHE_RECIPE.replace("#if", "if"));
    fs::write(sandbox.path("token"), "REPLACE-WITH-THE-TOKEN\n").unwrap();
    four_mounts_share(&sandbox, &["--remote", &nginx.url(), "--token-file", "token"]);
    let stranger = node(&sandbox, &sandbox.source, "stranger", &["--remote", &nginx.url()]);
    stranger.read("large");
    assert_eq!(stranger.stats().tier("http", "hits"), 0);
}

#[test]
fn losing_one_of_three_servers_mid_epoch_costs_only_its_share() {
    let sandbox = Sandbox::new();
    let (mut servers, front) = three_servers(&sandbox);
    let flags = ["--remote", &front.url()];
    four_mounts_share(&sandbox, &flags);
    assert!((0..3).all(|index| files_under(&sandbox.path(format!("server{index}"))).len() > 20));

    let files = files_under(&sandbox.source);
    let total: u64 = files.iter().map(|file| file.metadata().unwrap().len()).sum();
    let mut source_bytes_of_epoch = |name, lose_at| {
        let mount = node(&sandbox, &sandbox.source, name, &flags);
        for (index, file) in files.iter().enumerate() {
            if Some(index) == lose_at {
                servers.pop();
            }
            assert!(mount.read(file.strip_prefix(&sandbox.source).unwrap()) == fs::read(file).unwrap());
        }
        let stats = mount.stats();
        assert_eq!(stats.tier("http", "errors"), 0);
        mount.unmount();
        stats.tier("source", "bytes_read")
    };
    let lost = source_bytes_of_epoch("during", Some(50)) + source_bytes_of_epoch("after", None);
    assert!((1..total * 4 / 5).contains(&lost), "{lost} of {total}");
    assert_eq!(source_bytes_of_epoch("healed", None), 0);
}
