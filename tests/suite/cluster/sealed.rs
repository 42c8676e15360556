//! `--secret-file`: the server learns nothing, and nothing that it makes up is believed.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;

use super::node;
use crate::support::*;

const SECRET: &str = "s3cret-0123456789-0123456789-0123";
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// A private file, one of the same length and one of three blocks, and the files `secret` and `other`.
fn prepare(sandbox: &Sandbox) -> Dataset {
    let contents = [
        ("telling-name", b"telling content".to_vec()),
        ("twin", b"another content".to_vec()),
        ("large", b"telling ".repeat(300_000)),
    ];
    let files: Vec<_> = contents.into_iter().map(|(name, content)| (PathBuf::from(name), content)).collect();
    files.iter().for_each(|(name, content)| drop(sandbox.write(name, content)));
    fs::set_permissions(sandbox.source.join("telling-name"), fs::Permissions::from_mode(0o600)).unwrap();
    fs::write(sandbox.path("secret"), SECRET).unwrap();
    fs::write(sandbox.path("other"), SECRET.to_uppercase()).unwrap();
    settle(&sandbox.source);
    Dataset { files }
}

/// Lists and reads everything on the machine `name`.
#[track_caller]
fn epoch(sandbox: &Sandbox, data: &Dataset, name: &str, flags: &[&str]) -> Stats {
    let mount = node(sandbox, &sandbox.source, name, flags);
    names_in(&mount.path);
    data.read_epoch(&mount.path, 0);
    (mount.stats(), mount.unmount()).0
}

fn fetched(stats: &Stats) -> u64 {
    stats.tier("source", "bytes_read")
}

#[test]
fn mounts_with_one_secret_share_everything_and_the_server_sees_nothing() {
    let sandbox = Sandbox::new();
    let data = prepare(&sandbox);
    let (nginx, serve) = (Nginx::start(&sandbox), Serve::start(&sandbox.path("serve"), &[]));
    for (kind, url, root) in [("nginx", nginx.url(), nginx.root.clone()), ("serve", serve.url(), sandbox.path("serve"))]
    {
        let run = |name: &str, secret: &str| {
            epoch(&sandbox, &data, &format!("{kind}-{name}"), &["--remote", &url, "--secret-file", secret])
        };
        assert_eq!(fetched(&run("first", "secret")), data.bytes());
        for (index, saved) in [format!("{SECRET}\n"), format!("\u{feff}{SECRET}\r\n\r\n")].into_iter().enumerate() {
            fs::write(sandbox.path("copy"), saved).unwrap();
            let stats = run(&format!("copy{index}"), "copy");
            assert_eq!([fetched(&stats), stats.count("source:list"), stats.tier("http", "errors")], [0; 3]);
        }
        assert_eq!(fetched(&run("stranger", "other")), data.bytes());
        let stored: Vec<u8> = files_under(&root).iter().flat_map(|file| fs::read(file).unwrap()).collect();
        assert!(stored.len() as u64 > 2 * data.bytes() && !stored.windows(7).any(|bytes| bytes == b"telling"));
    }
}

#[test]
fn entry_that_does_not_open_is_a_counted_miss_and_is_replaced() {
    let sandbox = Sandbox::new();
    let data = prepare(&sandbox);
    let server = ScriptedServer::start(|_| Answer::Store);
    let url = server.url();
    let [plain, foreign, own] = ["--token-file=other", "--secret-file=other", "--secret-file=secret"].map(|flag| {
        let before = server.stored();
        epoch(&sandbox, &data, "writer", &["--disk-size=0", "--remote", &url, flag]);
        server.stored().into_iter().filter(|(path, _)| !before.contains_key(path)).collect::<HashMap<_, _>>()
    });
    assert_eq!([plain.len(), foreign.len(), own.len()], [6; 3], "no name is shared");
    let closest = |among: &HashMap<String, Vec<u8>>, entry: &[u8]| {
        among
            .values()
            .filter(|other| *other != entry)
            .min_by_key(|other| other.len().abs_diff(entry.len()))
            .unwrap()
            .clone()
    };
    for fault in ["plain", "foreign", "swapped", "changed", "cut", "empty"] {
        let forge = |entry: &[u8]| match fault {
            "plain" => closest(&plain, entry),
            "foreign" => closest(&foreign, entry),
            "swapped" => closest(&own, entry),
            "changed" => [&[entry[0] ^ 1], &entry[1..]].concat(),
            "cut" => entry[..entry.len() - 1].to_vec(),
            _ => Vec::new(),
        };
        let forged: HashMap<_, _> = own.iter().map(|(path, entry)| (path.clone(), forge(entry))).collect();
        let server = ScriptedServer::start(move |request| match request.method.as_str() {
            "GET" => Answer::Body(200, forged[&request.path].clone()),
            _ => Answer::Store,
        });
        let flags = ["--disk-size=0", "--remote", &server.url(), "--secret-file=secret"];
        let stats = epoch(&sandbox, &data, "reader", &flags);
        assert_eq!([fetched(&stats), stats.tier("http", "hits")], [data.bytes(), 0], "{fault}");
        assert!(stats.tier("http", "misses") >= 6 && stats.tier("http", "errors") >= 6, "{fault}");
        server.set_script(|_| Answer::Store);
        let stats = epoch(&sandbox, &data, "reader", &flags);
        assert_eq!([fetched(&stats), stats.count("source:list")], [0, 0], "{fault}");
    }
}

#[test]
fn sealed_mount_believes_nothing_that_a_plain_one_left_on_disk() {
    let sandbox = Sandbox::new();
    let data = prepare(&sandbox);
    let flags = [&[][..], &["--secret-file=secret"], &["--secret-file=other"], &["--secret-file=secret"], &[]];
    let costs = flags
        .map(|flags| epoch(&sandbox, &data, "one", flags))
        .map(|stats| (fetched(&stats), stats.count("source:list")));
    assert_eq!(costs, [(data.bytes(), 1), (data.bytes(), 1), (data.bytes(), 1), (0, 0), (0, 0)]);
}

#[test]
fn unusable_secret_fails_the_mount_and_a_good_one_is_never_shown() {
    let sandbox = Sandbox::new();
    let data = prepare(&sandbox);
    fs::write(sandbox.path("short"), format!("{}\n\n\n", &SECRET[..31])).unwrap();
    for file in ["missing", "short", "source"] {
        let refused = sandbox.warmfs().args(["mount", "source", "mount"]).env("WARMFS_SECRET_FILE", file).run();
        assert!(!refused.stderr.contains("s3cret") && !is_mounted(&sandbox.mountpoint));
        refused.expect_error(1, "openssl rand -hex 32");
    }
    let server =
        ScriptedServer::start(|request| if request.method == "GET" { Answer::Status(200) } else { Answer::Store });
    let mount = sandbox.mount(&["--remote", &server.url(), "--secret-file=secret", "--trace=trace"]);
    data.read_epoch(&mount.path, 0);
    let shown = [
        fs::read_to_string(format!("/proc/{}/cmdline", mount.pid().as_raw_nonzero())).unwrap(),
        format!("{:?}", mount.stats()),
        mount.unmount(),
        fs::read_to_string(sandbox.path("trace")).unwrap(),
        format!("{:?}", server.requests().iter().map(|request| &request.headers).collect::<Vec<_>>()),
    ];
    assert!(shown[2].contains("forged") && !shown.concat().contains("s3cret"));
}

/// docs/formats.md tells how the fixture was made.
#[test]
fn sealed_entries_of_version_1_are_served_from_the_disk_and_the_remote() {
    let sandbox = Sandbox::new();
    program("tar")
        .args(["--no-same-owner", "-xf", &format!("{FIXTURES}/sealed-v1/entries.tar.gz"), "-C"])
        .arg(sandbox.path(""))
        .succeed();
    let _image = program("squashfuse")
        .args(["-f", &format!("{FIXTURES}/mount-v1/source.squashfs")])
        .arg(&sandbox.source)
        .start();
    wait_until("the image is mounted", || is_mounted(&sandbox.source));
    let root = sandbox.path("remote");
    let nginx = Nginx::with_config(&sandbox, &format!("server {{ listen @ADDRESS@; root {}; }}", root.display()));
    let secret = format!("--secret-file={FIXTURES}/sealed-v1/secret");
    for tier in [&[][..], &["--disk-size=0", "--remote", &nginx.url()]] {
        let flags = ["--immutable", "--namespace=fixture", "--listing-max-age=876000h", &secret];
        let mount = sandbox.mount_source(&sandbox.source.join("dated"), &[&flags, tier].concat());
        assert_eq!(names_in(&mount.path), ["large", "link", "small"]);
        assert_eq!(mount.read("small"), b"a small file\n");
        let mut last = [0; 4];
        File::open(mount.join("large")).unwrap().read_exact_at(&mut last, 3 * MIB as u64).unwrap();
        let stats = mount.stats();
        assert_eq!((&last, stats.count("source:read"), stats.count("source:list")), (b"last", 0, 0));
        mount.unmount();
    }
}
