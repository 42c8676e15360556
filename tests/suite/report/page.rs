//! The HTML report in a real browser, and names that try to be more than text.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use serde_json::json;

use super::{read, save, span, text_of};
use crate::support::{Run, Sandbox, program};

const NAME: &str = "</td></svg><script>document.title=1</script><img src=x>\"&amp;\x1b[2J\n";

fn save_trace(sandbox: &Sandbox) {
    let events = [
        read(NAME, "source", 0.0, 9000.0),
        span("source:read", 0.0, 8000.0, json!({"size": 1000})),
        span(NAME, 0.0, 10.0, json!({})),
        read(NAME, "memory", 9000.0, 10.0),
    ];
    save(sandbox, "trace", text_of(&events));
}

#[test]
fn chromium_shows_the_verdict_the_plots_and_names_as_text() {
    let sandbox = Sandbox::new();
    save_trace(&sandbox);
    sandbox.warmfs().args(["report", "trace", "--baseline", "trace", "--html", "page.html"]).succeed();
    let mut chromium = program("chromium");
    // The tests run as root, where Chromium cannot have its sandbox.
    chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-quic", "--no-first-run", "--dump-dom"]);
    chromium.args(["--disable-background-networking", "--disable-component-update", "--disable-sync"]);
    chromium.arg(format!("--user-data-dir={}", sandbox.directory("profile").display()));
    let document = chromium.arg(format!("file://{}", sandbox.path("page.html").display())).succeed();
    assert!(document.contains("<h1>The source is the bottleneck"), "{document}");
    assert_eq!(document.matches("<svg").count(), 3);
    assert!(document.contains("<td>&lt;/td&gt;&lt;/svg&gt;&lt;script&gt;document.title=1"), "{document}");
    for outside in ["<script", "<img", "<link", "href=", "url(", "@import"] {
        assert!(!document.contains(outside), "{outside}");
    }
}

#[test]
fn names_cannot_steer_the_terminal() {
    let sandbox = Sandbox::new();
    save_trace(&sandbox);
    let text = sandbox.warmfs().args(["report", "trace", "--baseline", "trace"]).succeed();
    assert!(text.contains(r"&amp;\u{1b}[2J\n") && !text.contains('\x1b'), "{text}");
}

#[test]
fn page_is_private_and_never_replaces_the_trace() {
    let sandbox = Sandbox::new();
    save_trace(&sandbox);
    let trace = fs::read(sandbox.path("trace")).unwrap();
    symlink("trace", sandbox.path("link")).unwrap();
    sandbox.warmfs().args(["report", "trace", "--html", "link"]).run().expect_error(1, "it is an input");
    assert_eq!(fs::read(sandbox.path("trace")).unwrap(), trace);
    let page = save(&sandbox, "page", "");
    sandbox.warmfs().args(["report", "trace", "--html", "page"]).succeed();
    assert_eq!(fs::metadata(page).unwrap().mode() & 0o777, 0o600);
}
