//! The kernel goes by the TTLs that a worker gave it, whatever becomes of that worker.

use std::fs;

use super::*;

fn size(mount: &Mount, name: &str) -> Option<u64> {
    fs::metadata(mount.join(name)).map(|metadata| metadata.len()).ok()
}

#[test]
fn lock_ends_what_earlier_workers_gave_out() {
    let sandbox = Sandbox::new();
    sandbox.write("database", "old");
    let mount = sandbox.mount(&["--ttl=1h"]);
    let sizes = || ["database", "journal"].map(|name| size(&mount, name));
    assert_eq!(sizes(), [Some(3), None]);

    kill_worker(&mount);
    upgrade(&mount, &[]).expect_code(0);
    sandbox.write("database", "newer");
    sandbox.write("journal", "hot");
    assert_eq!(sizes(), [Some(3), None], "the TTL holds until then");

    File::open(mount.join("database")).unwrap().lock().unwrap();
    assert_eq!(sizes(), [Some(5), Some(3)]);
}

#[test]
fn upgrade_to_a_shorter_ttl_ends_the_longer_one() {
    let sandbox = Sandbox::new();
    for name in ["edited", "replaced"] {
        sandbox.write(name, "old");
    }
    let mount = sandbox.mount(&["--ttl=1h"]);
    assert_eq!(["edited", "replaced", "new"].map(|name| size(&mount, name)), [Some(3), Some(3), None]);

    upgrade(&mount, &["--ttl=0"]).expect_code(0);
    for name in ["edited", "new"] {
        sandbox.write(name, "newer");
        wait_until(name, || size(&mount, name) == Some(5));
    }
    let _reader = File::open(mount.join("replaced")).unwrap();
    fs::rename(sandbox.write("next", "newer"), sandbox.source.join("replaced")).unwrap();
    wait_until("replaced", || size(&mount, "replaced") == Some(5));
}
