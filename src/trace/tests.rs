//! Writers with queues of their own, so that these tests never turn tracing on for the process.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::span::Event;
use super::*;
use crate::stats::Op;

fn event(op: Op, end_ns: u64, path: &str) -> Event {
    let args = Args { path: Some(Path::new(path).into()), ..Args::default() };
    Event { op, start_ns: end_ns - 1, end_ns, thread: None, args, stages: Vec::new() }
}

/// Has the writer take these events, and stops it.
fn write(writer: Writer, events: impl IntoIterator<Item = Event>) -> Summary {
    let queue = Queue::default();
    events.into_iter().for_each(|event| queue.push(event));
    let (_, stopped) = crossbeam_channel::bounded(0);
    writer.run(&queue, &stopped)
}

/// What the keeper has.
type HeldTrace = (Handover, Arc<File>);

fn begin(max_size: u64) -> (tempfile::TempDir, PathBuf, Writer, HeldTrace) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace");
    let writer = Writer::create(&path, max_size, json!({})).unwrap();
    let handover = writer.handover();
    (directory, path, writer, handover)
}

fn reopen((handover, file): &HeldTrace) -> io::Result<Writer> {
    Writer::resume(serde_json::from_value(json!(handover)).unwrap(), file.clone())
}

fn events_in(path: &Path) -> Vec<Value> {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn append_torn_at_any_byte_resumes_as_one_timeline() {
    let (_directory, path, writer, handover) = begin(MIN_SIZE);
    write(writer, [event(Op::Read, 10, "first")]);
    // As if another process had begun it.
    let before = fs::read_to_string(&path).unwrap().replace(&format!(r#""pid":{}"#, std::process::id()), r#""pid":1"#);
    fs::write(&path, &before).unwrap();
    let forged = "\n{\"name\":\"warmfs_checkpoint\",\"args\":{}}";
    write(reopen(&handover).unwrap(), [event(Op::HttpGet, 20, forged)]);
    let (before, after) = (before.into_bytes(), fs::read(&path).unwrap());

    let closer = "\n]\n".len();
    for cut in before.len() - closer..=after.len() {
        fs::write(&path, [&after[..cut], before.get(cut..).unwrap_or_default()].concat()).unwrap();
        let successor = reopen(&handover).unwrap();
        assert!(events_in(&path).len() > 3, "it parses before the successor's first flush");
        let summary = write(successor, [event(Op::DiskGet, 30, "last")]);

        let events = events_in(&path);
        let spans = Vec::from_iter(events.iter().filter(|event| event["ph"] == "X"));
        let expected = if cut >= after.len() - closer { vec!["first", forged, "last"] } else { vec!["first", "last"] };
        assert_eq!(Vec::from_iter(spans.iter().map(|span| &span["args"]["path"])), expected, "{cut}");
        assert_eq!(summary.events, expected.len() as u64);
        assert!(events.iter().all(|event| event["pid"] == 1));
        assert!(spans.is_sorted_by(|a, b| a["tid"].as_u64() < b["tid"].as_u64()), "each family has its own track");
    }
}

#[test]
fn trace_of_many_flushes_resumes_with_its_totals() {
    let (_directory, path, writer, handover) = begin(1 << 30);
    let name = "n".repeat(4000);
    write(writer, (1..=1000).map(|index| event(Op::Read, 2 * index, &name)));
    let file = fs::OpenOptions::new().write(true).open(&path).unwrap();
    file.set_len(3 << 20).unwrap();
    let summary = write(reopen(&handover).unwrap(), []);
    assert!((500..750).contains(&summary.events), "{summary:?}");
    assert_eq!(events_in(&path).iter().filter(|event| event["ph"] == "X").count() as u64, summary.events);
}

#[test]
fn size_cap_holds_over_any_number_of_successors() {
    let (_directory, path, writer, handover) = begin(MIN_SIZE);
    write(writer, []);
    let summaries = Vec::from_iter((1..300).map(|n| write(reopen(&handover).unwrap(), [event(Op::Read, n, "file")])));
    assert!((MIN_SIZE * 3 / 4..=MIN_SIZE).contains(&fs::metadata(&path).unwrap().len()));
    assert!(summaries[20].ended_early.is_none() && summaries[298].ended_early.as_ref().unwrap().contains("size cap"));
    assert_eq!(events_in(&path).iter().filter(|event| event["name"] == "warmfs_ended_early").count(), 1);
}

#[test]
fn file_that_is_in_use_or_no_longer_the_trace_is_left_alone() {
    let (directory, path, writer, handover) = begin(MIN_SIZE);
    assert!(Writer::create(&path, MIN_SIZE, json!({})).err().unwrap().to_string().contains("another process"));
    write(writer, []);
    let moved = directory.path().join("moved");
    fs::rename(&path, &moved).unwrap();
    fs::write(&path, "notes\n").unwrap();
    write(reopen(&handover).unwrap(), [event(Op::Read, 1, "later")]);
    assert!(events_in(&moved).iter().any(|event| event["args"]["path"] == "later"));
    drop(Writer::create(&moved, MIN_SIZE, json!({})).unwrap());
    fs::copy(&path, &moved).unwrap();
    assert!(reopen(&handover).err().unwrap().to_string().contains("no longer"));
    assert_eq!([path, moved].map(|path| fs::read_to_string(path).unwrap()), ["notes\n"; 2]);
}

#[test]
fn queue_gives_events_in_order_drops_past_its_limit_and_recovers() {
    let queue = Queue::default();
    for _ in 0..2 {
        thread::scope(|scope| {
            for thread in 0..4 {
                let queue = &queue;
                scope.spawn(move || (1..=20_000).for_each(|n| queue.push(event(Op::Read, 4 * n + thread, ""))));
            }
        });
        let (early, late) = (queue.take(1000), queue.take(u64::MAX));
        assert!(early.iter().all(|event| event.end_ns <= 1000) && late.iter().all(|event| event.end_ns > 1000));
        assert!(!early.is_empty() && late.is_sorted_by_key(|event| event.end_ns));
        let kept = (early.len() + late.len()) as u64;
        assert!((60_000..=65_536).contains(&kept), "{kept}");
        assert_eq!(kept + queue.take_dropped(), 80_000);
    }
}
