//! `warmfs list`.

use super::*;

#[test]
fn shows_each_mount_with_its_settings_and_what_is_known_of_a_dead_or_private_one() {
    let (sandbox, server) = (Sandbox::new(), ScriptedServer::start(|_| Answer::Store));
    let ours = |finished: Finished| -> Vec<Value> {
        let is_ours = |row: &&Value| Path::new(row["mountpoint"].as_str().unwrap()).starts_with(sandbox.path(""));
        finished.json().as_array().unwrap().iter().filter(is_ours).cloned().collect()
    };
    let list = || ours(warmfs().args(["list", "--json"]).run());
    assert_eq!(list().len(), 0);
    let mount = sandbox.mount(&["--immutable", "--remote", &server.url().replace("//", "//me:password@")]);
    let live = sandbox.mount_with(&sandbox.source, &sandbox.directory("a b"), &sandbox.cache, &["--disk-size=0"]);
    let rows = list();
    let expected = json!({
        "mountpoint": mount.path, "source": sandbox.source, "immutable": true, "cache_dir": sandbox.cache,
        "remote": server.url().trim_end_matches('/').to_owned() + "/", "pid": mount.stats().0["pid"], "version": env!("CARGO_PKG_VERSION"),
    });
    assert_eq!((rows.len(), &rows[0]), (2, &expected));
    assert_eq!(
        ["mountpoint", "immutable", "cache_dir"].map(|name| rows[1][name].clone()),
        [json!(live.path), json!(false), json!(null)]
    );
    assert!(warmfs().arg("list").succeed().lines().any(|line| line.contains("a b") && line.contains("live")));

    let private = ours(as_user(&sandbox, User::NOBODY, "./warmfs list --json").run());
    assert!(private[0]["source"] == json!(sandbox.source) && private[0]["cache_dir"].is_null(), "{private:?}");
    live.crash();
    wait_until("the dead mount has no pid", || list()[1]["pid"].is_null());
    assert_eq!(list()[0], expected);
}
