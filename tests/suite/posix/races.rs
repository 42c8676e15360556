//! Programs that race each other through one mount meet only the errors that a local directory would give.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;

use rand::prelude::*;

use super::python;
use crate::support::*;

const THREADS: u64 = 6;

/// Repeats `step` on several threads, each with a seed and a spare name of its own.
fn race(root: &Path, steps: usize, step: impl Fn(&mut StdRng, &Path) -> io::Result<()> + Sync, allowed: &[i32]) {
    let run = |seed| {
        let (mut random, spare) = (StdRng::seed_from_u64(seed), root.join(format!("spare{seed}")));
        (0..steps).map(|_| errno(step(&mut random, &spare))).filter(|errno| *errno != 0).collect::<Vec<_>>()
    };
    let mut errors: Vec<i32> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|seed| scope.spawn(move || run(seed))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    errors.retain(|errno| !allowed.contains(errno));
    assert_eq!(errors, [0; 0]);
}

#[test]
fn directories_that_come_and_go_are_found_or_missing_but_never_stale() {
    let sandbox = Sandbox::new();
    let mount = sandbox.mount(&["--ttl", "0"]);
    let step = |random: &mut StdRng, _: &Path| {
        let [path, other] = [(); 2].map(|()| mount.join(["a", "b", "a/a", "b/a"].choose(random).unwrap()));
        match random.random_range(0..7) {
            0 | 1 => fs::create_dir(path),
            2 => fs::remove_dir(path),
            3 => fs::rename(path, other),
            4 => fs::set_permissions(path, Permissions::from_mode(0o755)),
            5 => fs::read_dir(path)?.try_for_each(|entry| entry.map(drop)),
            _ => File::open(path).and_then(|open| (0..3).try_for_each(|_| open.metadata().map(drop))),
        }
    };
    race(&mount.path, 600, step, &[libc::ENOENT, libc::EEXIST, libc::ENOTEMPTY, libc::EINVAL]);
}

#[test]
fn file_and_link_that_are_replaced_again_and_again_are_always_there() {
    let sandbox = Sandbox::new();
    sandbox.write("file", "content");
    symlink("file", sandbox.source.join("link")).unwrap();
    let mount = sandbox.mount(&["--ttl", "10ms"]);
    let (file, link) = (mount.join("file"), mount.join("link"));
    let step = |random: &mut StdRng, spare: &Path| match random.random_range(0..6) {
        0 => fs::write(spare, "content").and_then(|()| fs::rename(spare, &file)),
        1 => symlink("file", spare).and_then(|()| fs::rename(spare, &link)),
        2 => fs::read_link(&link).map(|target| assert_eq!(target, Path::new("file"))),
        3 => fs::read(&file).map(|content| assert_eq!(content, b"content")),
        4 => fs::set_permissions(&file, Permissions::from_mode(0o644)),
        _ => File::options().write(true).open(&file)?.write_all_at(b"content", 0),
    };
    race(&mount.path, 600, step, &[]);
}

#[test]
fn readers_never_fail_while_files_are_replaced_and_their_directory_moves() {
    let sandbox = Sandbox::new();
    sandbox.write("here/file", [0; 100]);
    let mount = sandbox.mount(&["--ttl", "10ms"]);
    let read = "os.chdir(sys.argv[1])
print('ready')
while not os.path.exists('done'):
    os.stat('file')
    content = open('file', 'rb').read()
    assert content == content[:1] * (100 + content[0]), content
    assert 'file' in os.listdir()";
    let readers = [(); 3].map(|()| python(read).arg(mount.join("here")).start());
    wait_until("the readers are inside", || readers.iter().all(|reader| reader.stdout().contains("ready")));
    for round in 1..=200 {
        fs::write(mount.join("next"), vec![round; 100 + usize::from(round)]).unwrap();
        for (from, to) in [("here", "there"), ("next", "there/file"), ("there", "here")] {
            fs::rename(mount.join(from), mount.join(to)).unwrap();
        }
    }
    fs::write(mount.join("here/done"), "").unwrap();
    for reader in readers {
        reader.finish().expect_code(0);
    }
}

#[test]
fn working_directory_stays_usable_while_it_is_renamed_back_and_forth_and_looked_up() {
    let sandbox = Sandbox::new();
    sandbox.write("here/file", "content");
    let mount = sandbox.mount(&["--ttl", "0"]);
    let inside = "os.chdir(sys.argv[1] + '/here')
print('ready')
while not os.path.exists(sys.argv[2]):
    assert os.listdir() == ['file']
    assert open('file').read() == 'content'";
    let outside = "print('ready')
while not os.path.exists(sys.argv[2]):
    os.path.exists(sys.argv[1] + '/here'), os.path.exists(sys.argv[1] + '/there')";
    let users = [inside, inside, inside, outside, outside]
        .map(|script| python(script).arg(&mount.path).arg(sandbox.path("done")).start());
    wait_until("all have begun", || users.iter().all(|user| user.stdout().contains("ready")));
    for (from, to) in [("here", "there"), ("there", "here")].repeat(1000) {
        fs::rename(mount.join(from), mount.join(to)).unwrap();
    }
    fs::write(sandbox.path("done"), "").unwrap();
    for user in users {
        user.finish().expect_code(0);
    }
}
