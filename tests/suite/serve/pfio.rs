//! The real pfio against the server.

use std::path::Path;

use super::client::metric;
use crate::support::*;

#[test]
fn pfio_caches_by_index_and_by_file_name() {
    let sandbox = Sandbox::new();
    // pfio sends the file as it is, so this one has no final newline.
    let token = sandbox.write("token", "s3cret");
    let server = Serve::start(&sandbox.cache, &["--token-file", token.to_str().unwrap()]);
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut python = program(project.join("target/tools/venv/bin/python"));
    python.arg(project.join("tests/suite/serve/pfio_client.py")).arg(server.url());
    python.args([sandbox.directory("data"), token]).succeed();
    assert_eq!(metric(&server, "warmfs_server_entries"), 4 + 1 + 7);
}
