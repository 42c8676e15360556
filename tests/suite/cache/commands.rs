//! `warmfs cache info`, `verify` and `clear`.

use std::thread;

use super::*;

#[test]
fn commands_work_while_mounted_and_touch_nothing_else() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[KIB, 100 * KIB, 3 * MIB]);
    let key = format!("{:032x}", 1);
    let others = ["notes", &key, &format!("v1/0/{key}"), &format!("server-v1/0/{key}"), "mount-v1/0/notes"];
    for other in others.map(|name| sandbox.cache.join(name)) {
        fs::create_dir_all(other.parent().unwrap()).unwrap();
        fs::write(other, "mine").unwrap();
    }
    let describe_others =
        || shell(r#"cd "$1"; shift; stat -c '%n %a %s %z' v1 v1/* "$@""#).arg(&sandbox.cache).args(others).succeed();
    let (before, ours) = (describe_others(), sandbox.cache.join("mount-v1"));

    let mount = sandbox.mount(&["--memory-size", "0"]);
    epoch(&mount, &data, 0);
    wait_until_written(&mount, "disk", data.bytes());
    let info = cache_command(&sandbox.cache, "info").json();
    assert!(info["entries"] == 3 && info["in_use"] == true, "{info}");
    assert!(info["bytes"].as_u64().unwrap().abs_diff(allocated_bytes(&ours)) <= 16 * KIB as u64, "{info}");
    assert_eq!(cache_command(&sandbox.cache, "verify").json()["removed_entries"], 0);

    flip(&cache_files(&ours, "")[0], 0);
    flip(&cache_files(&ours, ".data")[0], 3 * MIB as u64 - 1);
    let verify = warmfs().args(["cache", "verify", "--cache-dir"]).arg(&sandbox.cache).run().expect_code(1);
    assert!(verify.stdout.contains("checked 3 entries; 2 damaged"), "{}", verify.stdout);
    assert_eq!(cache_command(&sandbox.cache, "verify").json()["entries"], 1);
    let fetched = data.bytes() + epoch(&mount, &data, 0);
    wait_until_written(&mount, "disk", fetched);

    assert_eq!(cache_command(&sandbox.cache, "clear").json()["removed_entries"], 3);
    assert_eq!(epoch(&mount, &data, 0), data.bytes());
    wait_until_cached(&mount, &data);
    assert_eq!(mount.stats().tier("disk", "errors"), 0);
    mount.unmount();
    assert_eq!(cache_command(&sandbox.cache, "info").json()["in_use"], false);
    assert_eq!(describe_others(), before);
}

#[test]
fn verify_and_clear_in_the_middle_of_fills_find_and_cause_no_damage() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[[100 * KIB; 20].as_slice(), &[2 * MIB + 1; 5]].concat());
    let mount = sandbox.mount(&no_memory_and(&["--disk-size", "6MiB", "--eviction", "lru"]));
    thread::scope(|scope| {
        let reader = scope.spawn(|| (0..6).map(|seed| epoch(&mount, &data, seed)).sum::<u64>());
        while !reader.is_finished() {
            for verb in ["verify", "verify", "clear"] {
                cache_command(&sandbox.cache, verb).expect_code(0);
            }
        }
    });
    assert_eq!(mount.stats().tier("disk", "errors"), 0, "{}", mount.log());
}

#[test]
fn verify_reclaims_half_evicted_data_without_calling_it_damage() {
    let sandbox = Sandbox::new();
    mounted_epoch(&sandbox, &files_of(&sandbox, &[2 * MIB]), &[]);
    fs::remove_file(&cache_files(&sandbox.cache, ".sums")[0]).unwrap();
    cache_command(&sandbox.cache, "verify").expect_code(0);
    assert!(cache_files(&sandbox.cache, ".data").is_empty());
}

#[test]
fn missing_cache_is_empty_and_a_file_is_no_cache() {
    let sandbox = Sandbox::new();
    let (missing, file) = (sandbox.path("missing"), sandbox.write("file", ""));
    for verb in ["info", "verify", "clear"] {
        assert_eq!(cache_command(&missing, verb).json()["entries"], 0);
        cache_command(&file, verb).expect_error(1, "not a directory");
    }
    assert!(!missing.exists());
}

#[test]
fn info_names_the_directories_whose_data_it_holds() {
    let sandbox = Sandbox::new();
    let names = ["large", "small \x1b[31m"];
    for (name, size) in names.into_iter().zip([3 * MIB, 100 * KIB]) {
        sandbox.write(format!("{name}/file"), seeded_bytes(0, size));
    }
    settle(&sandbox.source);
    let directories = names.map(|name| sandbox.source.join(name));
    let began = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let mut run = sandbox.warmfs();
    run.arg("run").arg("--cache-dir").arg(&sandbox.cache).args(&directories);
    run.args(["--", "cksum"]).args(directories.iter().map(|directory| directory.join("file"))).succeed();

    wait_until("the run has ended", || cache_command(&sandbox.cache, "info").json()["in_use"] == false);
    let info = cache_command(&sandbox.cache, "info").json();
    assert_eq!(info["directories"].as_array().unwrap().len(), 2, "{info}");
    for (index, size) in [3 * MIB as u64, 100 * KIB as u64].into_iter().enumerate() {
        let found = &info["directories"][index];
        assert_eq!(found["path"].as_str(), directories[index].to_str());
        assert!((size..size + 32 * KIB as u64).contains(&found["bytes"].as_u64().unwrap()), "{info}");
        assert!(found["entries"] == 1 && found["last_used"].as_u64().unwrap() >= began, "{info}");
    }
    let text = warmfs().args(["cache", "info", "--cache-dir"]).arg(&sandbox.cache).succeed();
    assert!(text.contains(directories[0].to_str().unwrap()) && !text.contains('\x1b'), "{text}");
}
