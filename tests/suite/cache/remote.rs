//! The HTTP tier with a server that behaves: what is sent, to where, and what is not.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::thread;
use std::time::Duration;

use super::*;

fn store() -> ScriptedServer {
    ScriptedServer::start(|_| Answer::Store)
}

/// Reads an epoch on a mount with these variables and no disk tier, and gives the source bytes and the log.
fn epoch_with(sandbox: &Sandbox, data: &Dataset, url: &str, variables: &[(&str, &str)]) -> (u64, String) {
    let (mut command, log) = (sandbox.warmfs(), sandbox.path("log"));
    fs::write(&log, "").unwrap();
    command.args(["mount", "source", "mount", "--disk-size=0", "--log-file=log", "--remote", url]);
    command.env_remove("SSL_CERT_DIR").env_remove("NO_PROXY").env_remove("no_proxy").envs(variables.iter().copied());
    let mount = Mount::start(&mut command, &sandbox.mountpoint).logging_to(log);
    (epoch(&mount, data, 0), mount.unmount())
}

#[test]
fn https_needs_a_trusted_certificate_and_is_only_a_miss_without() {
    const CERTIFY: &str = r#"cd "$1"
        for name in server other; do
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name -days 2 \
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout $name.key -out $name.pem
        done"#;
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB, 2 * MIB + 1]);
    let keys = sandbox.directory("keys").display().to_string();
    shell(CERTIFY).arg(&keys).succeed();
    let tls = format!("ssl_certificate {keys}/server.pem; ssl_certificate_key {keys}/server.key;");
    let nginx = Nginx::with_config(
        &sandbox,
        &format!("server {{ listen @ADDRESS@ ssl; root @ROOT@; {tls} {} }}", Nginx::STORE),
    );
    let url = format!("https://127.0.0.1:{}", nginx.port);
    let trusting = |name: &str| epoch_with(&sandbox, &data, &url, &[("SSL_CERT_FILE", &format!("{keys}/{name}.pem"))]);
    assert_eq!([trusting("server").0, trusting("server").0], [data.bytes(), 0]);
    let (fetched, log) = trusting("other");
    assert!(fetched == data.bytes() && log.contains("certificate"), "{log}");
    assert_eq!(nginx.count("GET", 200), 4);
}

#[test]
fn neither_proxies_nor_redirects_are_followed() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB]);
    let elsewhere = store();
    let url = elsewhere.url();
    let redirect = format!("HTTP/1.1 307 Moved\r\nLocation: {url}/x\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
    let server = ScriptedServer::start(move |_| Answer::Raw(redirect.clone().into_bytes()));
    let proxies = ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"].map(|name| (name, url.as_str()));
    let (_, log) = epoch_with(&sandbox, &data, &server.url(), &proxies);
    assert!(log.contains("redirects are not followed"), "{log}");
    assert_eq!((server.requests().len(), elsewhere.requests().len()), (2, 0));
}

#[test]
fn remote_fills_the_disk_over_pooled_connections_below_its_prefix() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB; 100]);
    let nginx = Nginx::start(&sandbox);
    let url = format!("127.0.0.1:{}/team/cache/", nginx.port);
    mounted_epoch(&sandbox, &data, &["--remote", &url, "--disk-size", "0"]);
    assert_eq!([mounted_epoch(&sandbox, &data, &["--remote", &url]), mounted_epoch(&sandbox, &data, &[])], [0, 0]);
    let accesses = nginx.accesses();
    assert_eq!(
        [nginx.count("GET", 404), nginx.count("PUT", 201), nginx.count("GET", 200), accesses.len()],
        [100, 100, 100, 300]
    );
    assert!(accesses.iter().all(|access| access.path.starts_with("/team/cache/v1/")));
    assert!(accesses.iter().map(|access| access.connection).collect::<HashSet<_>>().len() < 50);
}

#[test]
fn files_over_max_file_size_bypass_disk_and_remote() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[100 * KIB, 100 * KIB + 1, 2 * MIB]);
    let server = store();
    let flags = ["--max-file-size", "100KiB", "--remote", &server.url()];
    let fetched = [(); 2].map(|()| mounted_epoch(&sandbox, &data, &flags));
    assert_eq!(fetched, [data.bytes(), data.bytes() - 100 * KIB as u64]);
    assert_eq!([server.count("GET"), server.count("PUT")], [1, 1]);
    assert_eq!(cache_command(&sandbox.cache, "info").json()["entries"], 1);
}

#[test]
fn read_only_remote_is_read_and_never_written() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB, 2 * MIB]);
    let (server, first) = (store(), Dataset { files: data.files[..1].to_vec() });
    let url = server.url();
    mounted_epoch(&sandbox, &first, &["--disk-size=0", "--remote", &url]);
    let mount = sandbox.mount(&no_memory_and(&["--remote", &url, "--remote-read-only"]));
    assert_eq!(epoch(&mount, &data, 0), 2 * MIB as u64);
    for verb in ["prefetch", "refresh"] {
        warmfs().arg(verb).arg(&mount.path).succeed();
    }
    mount.unmount();
    assert_eq!(server.count("PUT"), 1);
}

#[test]
fn what_others_may_not_read_is_put_only_with_a_token_or_remote_private() {
    let sandbox = Sandbox::new();
    let names = ["open/public", "open/own", "closed/hidden-name", "closed/below/deep"];
    let files = names.map(|name| (PathBuf::from(name), format!("content of {name}").into_bytes()));
    files.iter().for_each(|(name, content)| drop(sandbox.write(name, content)));
    for (name, mode) in [("open/own", 0o640), ("closed", 0o750)] {
        fs::set_permissions(sandbox.source.join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    fs::write(sandbox.path("token"), "token").unwrap();
    settle(&sandbox.source);
    let data = Dataset { files: files.to_vec() };
    for allowing in [&[][..], &["--immutable"], &["--immutable", "--remote-private"], &["--token-file=token"]] {
        let server = store();
        let mount =
            sandbox.mount(&[allowing, &["--disk-size=0", "--remote-plain", "--remote", &server.url()]].concat());
        shell(r#"ls -lR "$1""#).arg(&mount.path).succeed();
        data.read_epoch(&mount.path, 0);
        let log = mount.unmount();
        let sent = String::from_utf8_lossy(&server.stored().into_values().collect::<Vec<_>>().concat()).into_owned();
        let is_allowed = allowing.last().is_some_and(|flag| *flag != "--immutable");
        assert!(sent.contains("content of open/public"));
        for private in ["content of open/own", "hidden-name", "deep"] {
            assert_eq!(sent.contains(private), is_allowed, "{private} with {allowing:?}");
        }
        assert_eq!(lines_with(&log, "--remote-private"), usize::from(!is_allowed), "{log}");
    }
}

#[test]
fn reads_do_not_wait_for_puts_but_unmount_does() {
    let sandbox = Sandbox::new();
    // More than may wait in memory: the rest waits on the disk.
    let data = files_of(&sandbox, &[MIB; 20]);
    let (release, held) = crossbeam_channel::bounded::<()>(0);
    let server = ScriptedServer::start(move |request| {
        if request.method == "PUT" && held.recv().is_err() {
            thread::sleep(Duration::from_millis(200));
        }
        Answer::Store
    });
    let mount = sandbox.mount(&["--memory-size=0", "--remote", &server.url(), "--remote-timeout=1m"]);
    data.read_epoch(&mount.path, 0);
    assert!(server.stored().is_empty());
    drop(release);
    mount.unmount();
    assert_eq!(server.stored().len(), 20);
}

#[test]
fn puts_beyond_the_budget_are_dropped_and_counted() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[MIB; 20]);
    let server = ScriptedServer::start(|request| if request.method == "PUT" { Answer::Silent } else { Answer::Store });
    let mount = sandbox.mount(&["--memory-size=0", "--disk-size=0", "--remote", &server.url(), "--remote-timeout=1m"]);
    data.read_epoch(&mount.path, 0);
    wait_until("each block is pending or dropped", || {
        server.count("PUT") as u64 + mount.stats().tier("http", "dropped") == 20
    });
    assert!(server.count("PUT") <= 8);
}

#[test]
fn one_source_under_two_paths_is_shared_by_namespace_alone() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB, 2 * MIB]);
    let (alias, server) = (sandbox.directory("alias"), store());
    rustix::mount::mount_bind(&sandbox.source, &alias).unwrap();
    let url = server.url();
    for tier in [&[][..], &["--disk-size=0", "--remote", &url]] {
        let fetched = |source: &Path, namespace: &[&str]| {
            let mount = sandbox.mount_source(source, &[tier, namespace].concat());
            (epoch(&mount, &data, 0), mount.unmount()).0
        };
        assert_eq!([fetched(&sandbox.source, &[]), fetched(&alias, &[])], [data.bytes(); 2]);
        assert_eq!(
            [fetched(&sandbox.source, &["--namespace=a"]), fetched(&alias, &["--namespace=a"])],
            [data.bytes(), 0]
        );
        assert_eq!(fetched(&alias, &["--namespace=b"]), data.bytes());
    }
}
