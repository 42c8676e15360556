//! Shared mappings, inside the mount and outside, and machines whose pages are not 4 KiB.

use std::fs::{self, File};
use std::path::Path;

use rustix::process::{Signal, kill_process};

use super::python;
use crate::support::*;

/// Writes `AAAA`, then `BBBB` on SIGUSR1, into one page of a mapping that it never syncs.
const MAPPER: &str = r#"
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
file = open(sys.argv[1], "r+b")
mapping = mmap.mmap(file.fileno(), 0)
for word in [b"AAAA", b"BBBB"]:
    mapping[:4] = word
    print(word.decode())
    signal.sigwait([signal.SIGUSR1])
"#;

fn wait_for_word(mapper: &Process, word: &str) {
    wait_until("the mapping is written", || mapper.stdout().contains(word));
}

#[test]
fn second_write_to_a_mapped_page_of_the_source_is_seen() {
    let sandbox = Sandbox::new();
    let layers = ["lower", "upper", "work", "overlay"].map(|name| sandbox.directory(name));
    shell(r#"mount -t overlay -o "lowerdir=$1,upperdir=$2,workdir=$3" overlay "$4""#).args(&layers).succeed();
    let sources = [sandbox.source.clone(), sandbox.tmpfs("tmpfs", "size=1m"), layers[3].clone()];
    let mappers = sources.each_ref().map(|source| {
        fs::write(source.join("mapped"), "0000").unwrap();
        fs::write(source.join("closed"), "1111").unwrap();
        let mapper = python(MAPPER).arg(source.join("mapped")).start();
        wait_for_word(&mapper, "AAAA");
        mapper
    });
    for (source, mapper) in sources.iter().zip(mappers) {
        settle(source);
        let mount = sandbox.mount_source(source, &[]);
        assert_eq!([mount.read("mapped"), mount.read("closed")], [b"AAAA", b"1111"]);
        mapper.signal(Signal::USR1);
        wait_for_word(&mapper, "BBBB");
        assert_eq!(mount.read("mapped"), b"BBBB", "{source:?}");
        mount.unmount();

        let mount = sandbox.mount_source(source, &[]);
        mount.read("closed");
        assert_eq!(mount.stats().tier("source", "bytes_read"), 0, "a file that nobody writes is cached");
        assert_eq!(mount.read("mapped"), b"BBBB", "{source:?}");
        mount.unmount();
    }
}

/// The kernel by itself waits for `vm.dirty_expire_centisecs`, 30 s.
fn wait_until_saved(file: &Path, word: &str) {
    let began = std::time::Instant::now();
    wait_until("the page reaches the source", || fs::read(file).unwrap() == word.as_bytes());
    assert!(began.elapsed().as_secs() < 20, "it was left to the kernel");
}

#[test]
fn dirty_mapping_reaches_the_source_within_seconds_and_clean_pages_stay() {
    let sandbox = Sandbox::new();
    let file = sandbox.write("mapped", "0000");
    let mount = sandbox.mount(&[]);
    let mapper = python(MAPPER).arg(mount.join("mapped")).start();
    wait_until_saved(&file, "AAAA");
    assert_in_four_attempts("the page stays mapped", || {
        let reads = mount.stats().count("fs:read");
        mapper.signal(Signal::USR1);
        wait_until_saved(&file, "BBBB");
        mount.stats().count("fs:read") == reads
    });
}

#[test]
fn dirty_mapping_of_a_run_reaches_the_source_within_seconds() {
    let sandbox = Sandbox::new();
    let file = sandbox.write("mapped", "0000");
    let mapper = python(MAPPER);
    let mut run = sandbox.warmfs();
    run.arg("run").arg(&sandbox.source).arg("--cache-dir").arg(&sandbox.cache).arg("--");
    let _job = run.arg(mapper.get_program()).args(mapper.get_args()).arg(&file).start();
    wait_until_saved(&file, "AAAA");
}

/// Frees memory as a kernel with pages of 64 KiB does.
const LARGE_PAGES: &str = r#"
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
int madvise(void *address, size_t length, int advice) {
    unsigned long start = (unsigned long)address, mask = advice == MADV_REMOVE ? 0xffff : 0;
    return syscall(SYS_madvise, start & ~mask, ((start + length + mask) & ~mask) - (start & ~mask), advice);
}
"#;

#[test]
fn forgotten_names_erase_no_others_on_a_machine_with_large_pages() {
    let sandbox = Sandbox::new();
    let library = sandbox.path("large-pages.so");
    let mut compile = program("cc");
    compile.args(["-shared", "-fPIC", "-xc", "-", "-o"]).arg(&library);
    compile.start_with_input(LARGE_PAGES.as_bytes()).finish().expect_code(0);
    // Long names take large cells, so that few fill a page of the table.
    let name = |index: usize| format!("{index:0250}");
    for index in 0..4000 {
        sandbox.write(name(index), "");
    }
    for index in 0..100 {
        sandbox.write(format!("kept/{index}"), index.to_string());
    }
    let mut command = sandbox.warmfs();
    command.arg("mount").args([&sandbox.source, &sandbox.mountpoint]).arg("--cache-dir").arg(&sandbox.cache);
    let mount = Mount::start(command.env("LD_PRELOAD", &library), &sandbox.mountpoint);

    let mut kept = Vec::new();
    for index in 0..4000 {
        fs::metadata(mount.join(name(index))).unwrap();
        if index % 40 == 0 {
            kept.push(File::open(mount.join(format!("kept/{}", index / 40))).unwrap());
        }
    }
    for index in 0..4000 {
        fs::remove_file(mount.join(name(index))).unwrap();
    }
    // Its successor has only the table to go by.
    kill_process(mount.find_worker().unwrap(), Signal::KILL).unwrap();
    for (index, file) in kept.into_iter().enumerate() {
        assert_eq!(std::io::read_to_string(file).unwrap(), index.to_string());
    }
}

#[test]
fn daemon_that_is_killed_while_it_writes_a_mapping_back_leaves_no_hung_mount() {
    let sandbox = Sandbox::new();
    sandbox.write("mapped", "0000");
    let slow = sandbox.slow_source(SlowOptions::default());
    let mount = sandbox.mount_source(slow.path(), &[]);
    slow.inject(Call::Write, "mapped", Fault::Hang);
    let _mapper = python(MAPPER).arg(mount.join("mapped")).start();
    wait_until("the page is on its way", || slow.hung_calls() == 1);
    let worker = mount.find_worker().unwrap();
    mount.signal(Signal::KILL);
    let _ = kill_process(worker, Signal::KILL);
    slow.heal();
    program("ls").arg(&mount.path).run().expect_code(2);
}
