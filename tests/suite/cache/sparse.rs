//! Reads of a part of a large file cost about that part, and a model comes whole.

use std::os::unix::fs::{OpenOptionsExt, symlink};

use rand::prelude::*;

use super::*;

const PIECE: u64 = 16 * KIB as u64;

fn formats(action: &str, directory: &Path) -> String {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python = project.join("target/tools/torch/bin/python");
    program(python).arg(project.join("tests/suite/cache/sparse.py")).arg(action).arg(directory).succeed()
}

#[test]
fn parquet_columns_hdf5_chunks_and_mapped_tokens_cost_little_more_than_on_the_bare_source_and_then_nothing() {
    const FILES: [&str; 3] = ["table.parquet", "volume.h5", "tokens.bin"];
    let sandbox = Sandbox::new();
    formats("make", &sandbox.source);
    settle(&sandbox.source);
    let slow = sandbox.slow_source(SlowOptions::default());
    let job = |directory: &Path| {
        for file in FILES {
            drop_pages(&slow.path().join(file));
        }
        slow.reset_counts();
        (formats("read", directory), FILES.map(|file| slow.bytes_read_under(file)))
    };
    let (expected, bare) = job(slow.path());

    let mount = sandbox.mount_source(slow.path(), &[]);
    let (digest, cold) = job(&mount.path);
    assert_eq!(digest, expected);
    assert!((0..FILES.len()).all(|file| cold[file] <= 3 * bare[file] + 4 * MIB as u64), "{cold:?} against {bare:?}");
    mount.unmount();
    assert_eq!(job(&sandbox.mount_source(slow.path(), &["--immutable"]).path), (expected, [0; 3]));
}

fn read_rows(mount: &Mount, name: &str, rows: u64, count: usize) {
    let file = File::open(mount.join(name)).unwrap();
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..count {
        file.read_exact_at(&mut [0; 2048], random.random_range(1..rows) * 2048).unwrap();
    }
}

#[test]
fn scattered_rows_are_fetched_kept_and_read_back_at_the_size_of_a_piece() {
    let sandbox = Sandbox::new();
    huge_file(&sandbox);
    let server = Serve::start(&sandbox.path("server"), &[]);
    let url = server.url();
    let job = |flags: &[&str]| {
        let mount = sandbox.mount(&[&["--remote", &url, "--remote-timeout=30s"], flags].concat());
        read_rows(&mount, "huge", 1 << 29, 300);
        let stats = mount.stats();
        mount.unmount();
        let (hits, misses) = (stats.tier("http", "hits"), stats.tier("http", "misses"));
        assert!(hits == 0 || misses < 10, "{misses} requests in vain for {hits} pieces");
        ["disk", "http", "source"].map(|tier| stats.tier(tier, "bytes_read") / PIECE)
    };
    assert_eq!(job(&[]), [0, 0, 300]);
    assert!(allocated_bytes(&sandbox.cache) < 3 * 300 * PIECE);
    assert_eq!(job(&["--immutable"]), [300, 0, 0]);
    assert_eq!(job(&["--disk-size=0"]), [0, 300, 0]);
    assert_eq!(job(&["--max-file-size=8MiB"]), [0, 0, 300]);
}

#[test]
fn headers_of_small_files_soon_stop_costing_the_files_and_an_epoch_still_stores_them() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[1_000_000; 80]);
    let mount = sandbox.mount(&[]);
    for (name, content) in &data.files {
        let mut header = [0; 128];
        File::open(mount.join(name)).unwrap().read_exact_at(&mut header, 0).unwrap();
        assert_eq!(header, content[..128]);
    }
    assert!(source_bytes(&mount) < data.bytes() / 2, "{}", source_bytes(&mount));
    data.read_epoch(&mount.path, 0);
    mount.unmount();
    assert_eq!(mounted_epoch(&sandbox, &data, &[]), 0);
}

#[test]
fn model_that_does_not_fit_is_read_about_once_by_each_job_and_hits_its_share() {
    let sandbox = Sandbox::new();
    let shards = Vec::from_iter((1..=6).map(|number| format!("model-{number}-of-6.safetensors")));
    for shard in &shards {
        File::create(sandbox.source.join(shard)).unwrap().set_len(16 * MIB as u64).unwrap();
    }
    settle(&sandbox.source);
    let fetched = [(); 4].map(|()| {
        let mount = sandbox.mount(&no_memory_and(&["--disk-size=50MiB"]));
        mount.wait_until_indexed();
        shell("cat model-* >/dev/null").current_dir(&mount.path).succeed();
        let fetched = source_bytes(&mount) / MIB as u64;
        mount.unmount();
        fetched
    });
    assert!(fetched[0] < 150 && fetched[1..].iter().all(|fetched| *fetched < 96), "{fetched:?} MiB");
}

#[test]
fn row_from_the_disk_is_kept_in_memory_once_it_is_read_again() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[12 * MIB]);
    mounted_epoch(&sandbox, &data, &[]);
    // A read that comes before the last one's fetch has ended shares that, and is no second read of the disk.
    assert_in_four_attempts("the third read alone comes from memory", || {
        let mount = sandbox.mount(&["--immutable"]);
        let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(mount.join(&data.files[0].0)).unwrap();
        let from_memory = [(); 3].map(|()| {
            let before = mount.stats().tier("memory", "bytes_read");
            file.read_exact_at(&mut [0; 100], 5 * MIB as u64).unwrap();
            mount.stats().tier("memory", "bytes_read") - before
        });
        drop(file);
        mount.unmount();
        from_memory == [0, 0, 100]
    });
}

#[test]
fn rows_are_found_in_the_whole_blocks_that_a_prefetch_sent_to_the_remote() {
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[12 * MIB]);
    let server = Serve::start(&sandbox.path("server"), &[]);
    let flags = ["--disk-size=0", "--remote", &server.url(), "--remote-timeout=30s"];
    let first = sandbox.mount(&flags);
    warmfs().arg("prefetch").arg(&first.path).succeed();
    first.unmount();
    let second = sandbox.mount(&flags);
    read_rows(&second, "d00/f00000", 6000, 20);
    data.read_epoch(&second.path, 0);
    assert_eq!(source_bytes(&second), 0);
}

#[test]
fn job_that_goes_on_sampling_a_file_ends_up_with_all_of_it_for_less_than_two_copies() {
    const SIZE: usize = 24 * MIB;
    let sandbox = Sandbox::new();
    let data = files_of(&sandbox, &[SIZE]);
    let mount = sandbox.mount(&["--immutable"]);
    // By themselves, so many reads would leave a fiftieth of the pieces out.
    read_rows(&mount, "d00/f00000", SIZE as u64 / 2048, 6000);
    wait_until("all of it is cached", || {
        let status = warmfs().arg("status").arg(&mount.path).arg("--json").run().json();
        status["cached_bytes"] == SIZE
    });
    let fetched = source_bytes(&mount);
    mount.unmount();
    assert!(fetched < 2 * SIZE as u64, "{fetched}");
    assert_eq!(mounted_epoch(&sandbox, &data, &["--immutable"]), 0);
}

const SHARD: usize = 12 * MIB;

/// Three shards under `plain`, and three as Hugging Face's cache keeps them. Returns the names of each model's second.
fn models(sandbox: &Sandbox) -> [PathBuf; 2] {
    let header = [&100u64.to_le_bytes()[..], format!("{:100}", r#"{"weight":{}}"#).as_bytes()].concat();
    let name = |number| format!("model-0000{number}-of-00003.safetensors");
    let snapshot = sandbox.directory(sandbox.source.join("hub/snapshots/main"));
    for number in 1..=3 {
        for path in [format!("plain/{}", name(number)), format!("hub/blobs/{number:064}")] {
            File::options().write(true).open(sandbox.write(path, &header)).unwrap().set_len(SHARD as u64).unwrap();
        }
        symlink(format!("../../blobs/{number:064}"), snapshot.join(name(number))).unwrap();
    }
    sandbox.write("plain/model-00001-of-00002.bin", vec![0; 2 * MIB]);
    settle(&sandbox.source);
    ["plain", "hub/snapshots/main"].map(|directory| Path::new(directory).join(name(2)))
}

#[test]
fn header_of_a_model_costs_the_header_and_one_tensor_brings_all_its_shards() {
    let sandbox = Sandbox::new();
    let models = models(&sandbox);
    for (model, flags) in models.iter().zip([&[][..], &["--immutable"]]) {
        let mount = sandbox.mount(flags);
        let file = File::open(mount.join(model)).unwrap();
        file.read_exact_at(&mut [0; 108], 0).unwrap();
        let header = source_bytes(&mount);
        assert!(header <= 4 * PIECE, "{header} for {model:?}");

        file.read_exact_at(&mut [0; 100], 5 * MIB as u64).unwrap();
        wait_until_written(&mount, "disk", 3 * SHARD as u64);
        let fetched = source_bytes(&mount);
        assert!(fetched <= 3 * SHARD as u64 + 8 * PIECE, "{fetched} for {model:?}");
    }
}

#[test]
fn sequential_mode_fetches_no_other_shard() {
    let sandbox = Sandbox::new();
    let [model, _] = models(&sandbox);
    let mount = sandbox.mount(&["--read-ahead=sequential"]);
    File::open(mount.join(model)).unwrap().read_exact_at(&mut [0; 100], 5 * MIB as u64).unwrap();
    wait_until_written(&mount, "disk", SHARD as u64);
    mount.unmount();
    assert!(allocated_bytes(&sandbox.cache) < (SHARD + MIB) as u64);
}
