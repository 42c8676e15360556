//! One `warmfs run` for each rank of a real launcher.

use super::*;

/// Alice owns `source/out`, and has this environment of `target/tools` at `env`: the checkout may be closed to her.
fn node_with(environment: &str, script: &str) -> Node {
    let node = Node::new();
    let tools = format!("{}/target/tools/{environment}", env!("CARGO_MANIFEST_DIR"));
    let bound = rustix::mount::mount_bind(&tools, node.sandbox.directory("env"));
    bound.unwrap_or_else(|error| panic!("{tools}: {error}; scripts/setup installs it"));
    node.install(script);
    node.sandbox.write("model", seeded_bytes(1, 8 * MIB));
    chown(node.sandbox.directory("source/out"), Some(ALICE.uid), None).unwrap();
    settle(&node.sandbox.source);
    node
}

/// Launchers listen on every address, so they get a network that has only loopback.
fn launch(node: &Node, line: &str) -> Finished {
    // SAFETY: the descriptor table, which is what makes `unshare` unsafe, stays shared.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
    let bring_up =
        "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))";
    program("/usr/bin/python3").args(["-c", bring_up]).succeed();
    let mut command = node.shell(ALICE, line);
    command.env("HOME", node.sandbox.path("home")).env("TMPDIR", node.sandbox.path("home"));
    let finished = command.start().finish_within(3 * PATIENCE).expect_code(0);
    assert_eq!(finished.stderr.matches("waited").count(), 1, "{}", finished.stderr);
    node.expect_nothing_left();
    finished
}

#[test]
fn mpi_ranks_exchange_32_mib_and_map_one_copy_of_a_model() {
    let node = node_with("mpi", "allreduce.py");
    let line = "export PATH=$TOP/env/bin:$PATH {OPAL,PRTE,PMIX}_PREFIX=$TOP/env
        mpiexec --oversubscribe --bind-to none -n 2 --mca pml ob1 --mca btl self,sm \
            warmfs run --immutable source -- python bin/allreduce.py source/model";
    assert_eq!(launch(&node, line).stdout, "sum 3, 1 copy\n");
}

#[test]
fn torchrun_job_saves_waits_at_a_barrier_and_resumes() {
    let node = node_with("torch", "train.py");
    let line = "GLOO_SOCKET_IFNAME=lo env/bin/python -m torch.distributed.run --nproc-per-node 2 --no-python \
        warmfs run --immutable source --writable source/out -- env/bin/python bin/train.py source";
    assert_eq!(launch(&node, line).stdout, "steps 0 to 2, 1 namespace\n");
    assert_eq!(launch(&node, line).stdout, "steps 2 to 4, 1 namespace\n");
}
