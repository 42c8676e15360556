//! Caches written by earlier builds still serve. docs/formats.md tells how the fixture was made.
//!
//! Keys hold the source's times, so the source is an image too.

use super::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/mount-v1");
/// The fixture's listings never expire.
const FLAGS: [&str; 3] = ["--immutable", "--namespace=fixture", "--listing-max-age=876000h"];

fn content() -> Dataset {
    let large = [b"first".as_slice(), &vec![0; 3 * MIB - 5], b"last"].concat();
    Dataset { files: vec![("small".into(), b"a small file\n".to_vec()), ("large".into(), large)] }
}

/// Mounts the image, whose `dated` and `undated` hold the same files, and unpacks `cache` and `remote`.
fn unpack(sandbox: &Sandbox) -> Process {
    program("tar")
        .args(["--no-same-owner", "-xf", &format!("{FIXTURE}/entries.tar.gz"), "-C"])
        .arg(sandbox.path(""))
        .succeed();
    let image = program("squashfuse").args(["-f", &format!("{FIXTURE}/source.squashfs")]).arg(&sandbox.source).start();
    wait_until("the image is mounted", || is_mounted(&sandbox.source));
    image
}

/// Reads everything that the fixture holds, and gives the calls to the source that this took.
fn read_what_is_held(mount: &Mount) -> [u64; 2] {
    assert_eq!(names_in(&mount.path), ["large", "link", "small"]);
    assert_eq!(fs::read_link(mount.join("link")).unwrap(), Path::new("small"));
    assert_eq!(mount.read("small"), content().files[0].1);
    let large = File::open(mount.join("large")).unwrap();
    for (offset, expected) in [(0, b"firs"), (3 * MIB as u64, b"last")] {
        let mut found = [0; 4];
        large.read_exact_at(&mut found, offset).unwrap();
        assert_eq!(&found, expected);
    }
    let stats = mount.stats();
    [stats.count("source:read"), stats.count("source:list")]
}

#[test]
fn disk_cache_of_version_1_opens_whole_and_is_served() {
    let sandbox = Sandbox::new();
    let _image = unpack(&sandbox);
    assert_eq!(cache_command(&sandbox.cache, "verify").json()["entries"], 3);
    let mount = sandbox.mount_source(&sandbox.source.join("dated"), &FLAGS);
    assert_eq!(read_what_is_held(&mount), [0, 0]);
    assert_eq!(epoch(&mount, &content(), 0), 2 * MIB as u64, "the blocks that the sparse entry lacks");
    assert_eq!(lines_with(&mount.unmount(), "warning"), 0);
}

#[test]
fn http_entries_of_version_1_are_served() {
    let sandbox = Sandbox::new();
    let _image = unpack(&sandbox);
    let root = sandbox.path("remote");
    let nginx = Nginx::with_config(&sandbox, &format!("server {{ listen @ADDRESS@; root {}; }}", root.display()));
    let url = nginx.url();
    let mount = sandbox.mount_source(
        &sandbox.source.join("dated"),
        &[&FLAGS[..], &["--disk-size=0", "--remote-plain", "--remote", &url]].concat(),
    );
    assert_eq!(read_what_is_held(&mount), [0, 0]);
}

#[test]
fn entries_are_still_written_as_in_version_1() {
    let sandbox = Sandbox::new();
    let _image = unpack(&sandbox);
    let (server, fresh) = (ScriptedServer::start(|_| Answer::Store), sandbox.path("fresh"));
    let url = server.url();
    let mount = sandbox.mount_with(
        &sandbox.source.join("dated"),
        &sandbox.mountpoint,
        &fresh,
        &[&FLAGS[..], &["--remote-plain", "--remote", &url]].concat(),
    );
    read_what_is_held(&mount);
    mount.unmount();

    let mut paths: Vec<_> = server.stored().into_keys().collect();
    paths.sort();
    assert_eq!(
        paths,
        [
            "/v1/34/341fc291b5503bd2456b537b0ec2042000000000",
            "/v1/7b/7b6641623d3ea3df3b6b7250dd8c77ec00000000",
            "/v1/7b/7b6641623d3ea3df3b6b7250dd8c77ec00000003",
            "/v1/de/de77824041c8532bb2eb7a346e62494000000000",
        ]
    );
    // A listing holds the time when it was built, and a checksum file a stamp.
    let same_puts = server
        .stored()
        .into_iter()
        .filter(|(path, body)| fs::read(sandbox.path("remote").join(&path[1..])).unwrap() == *body);
    assert_eq!(same_puts.count(), 3);
    let entries = |cache: &Path, suffix| cache_files(cache, suffix).into_iter().map(|path| fs::read(path).unwrap());
    let same =
        |suffix| entries(&fresh, suffix).zip(entries(&sandbox.cache, suffix)).filter(|(new, old)| new == old).count();
    assert_eq!([same(""), same(".data")], [1, 1]);
    let without_stamp =
        |cache| entries(cache, ".sums").map(|sums| [&sums[..24], &sums[32..]].concat()).collect::<Vec<_>>();
    assert_eq!(without_stamp(&fresh), without_stamp(&sandbox.cache));
}

#[test]
fn files_with_a_ctime_of_0_are_stored_only_under_a_namespace() {
    let sandbox = Sandbox::new();
    let _image = unpack(&sandbox);
    let (server, cache, data) = (ScriptedServer::start(|_| Answer::Store), sandbox.path("fresh"), content());
    let fetched = |flags: &[&str]| {
        let url = server.url();
        let mount = sandbox.mount_with(
            &sandbox.source.join("undated"),
            &sandbox.mountpoint,
            &cache,
            &[flags, &["--remote", &url]].concat(),
        );
        names_in(&mount.path);
        (epoch(&mount, &data, 0), mount.unmount()).0
    };
    assert!(fetched(&[]) >= data.bytes() && fetched(&["--immutable"]) >= data.bytes());
    assert!(server.requests().is_empty() && cache_command(&cache, "info").json()["entries"] == 0);
    assert_eq!([fetched(&FLAGS), fetched(&FLAGS)], [data.bytes(), 0]);
}

#[test]
fn pins_of_version_1_hold() {
    let sandbox = Sandbox::new();
    let _image = unpack(&sandbox);
    fs::copy(format!("{FIXTURE}/pins"), sandbox.cache.join("mount-v1/pins")).unwrap();
    let flags = [&FLAGS[..], &["--disk-size=8KiB", "--read-ahead=off"]].concat();
    let mount = sandbox.mount_source(&sandbox.source.join("dated"), &flags);
    let entries = || cache_command(&sandbox.cache, "info").json()["entries"].as_u64().unwrap();
    wait_until("all that is not pinned has gone", || entries() <= 1);
    assert_eq!(mount.read("small"), content().files[0].1);
    assert_eq!(mount.stats().count("source:read"), 0);
}

#[test]
fn pieces_and_index_of_version_1_are_used_as_they_are() {
    let sandbox = Sandbox::new();
    let _image = unpack(&sandbox);
    let cache = sandbox.directory("indexed");
    let archive = format!("{FIXTURE}/../index-v1/cache.tar.gz");
    program("tar").args(["--no-same-owner", "-xf", &archive, "-C"]).arg(&cache).succeed();
    let directory = cache_command(&cache, "info").json()["directories"][0].clone();
    assert!(directory["path"] == "/tmp/fixture/source/dated" && directory["entries"] == 2, "{directory}");
    assert_eq!(cache_command(&cache, "verify").json()["removed_entries"], 0);

    let flags = [&FLAGS[..], &["--read-ahead=off"]].concat();
    let mount = sandbox.mount_with(&sandbox.source.join("dated"), &sandbox.mountpoint, &cache, &flags);
    let large = File::open(mount.join("large")).unwrap();
    rustix::fs::fadvise(&large, 0, None, rustix::fs::Advice::Random).unwrap();
    let source_reads_after = |offset: usize| {
        let mut found = [1; 5];
        large.read_exact_at(&mut found, offset as u64).unwrap();
        assert_eq!(found, content().files[1].1[offset..offset + 5]);
        mount.stats().count("source:read")
    };
    assert_eq!([0, 3 * MIB / 2, MIB].map(source_reads_after), [0, 0, 1]);
    drop(large);
    assert_eq!(lines_with(&mount.unmount(), "warning"), 0);
}
