//! Streams the events of a Chrome trace: an array, or an object with `traceEvents`, plain or gzipped.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::marker::PhantomData;
use std::path::Path;

use anyhow::Context;
use flate2::bufread::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::event::Event;
use super::window::{Shape, Stop, Window};

/// What a trace says outside its events.
#[derive(Debug, Default, PartialEq)]
pub struct Envelope {
    /// The wall-clock time that timestamps count from, in torch.profiler's traces and merged ones.
    pub base_time_ns: Option<i64>,
    pub cut_off: bool,
}

#[derive(serde::Deserialize)]
struct BaseTime(#[serde(deserialize_with = "crate::text::whole")] Option<i64>);

struct Events;

impl Shape for Events {
    type Value<'a> = Event<'a>;
}

struct Owned<T>(PhantomData<T>);

impl<T: DeserializeOwned> Shape for Owned<T> {
    type Value<'a> = T;
}

/// Calls `visit` for each event in the order of the file, and stops at its first error.
pub fn read(path: &Path, visit: impl FnMut(&Event) -> anyhow::Result<()>) -> anyhow::Result<Envelope> {
    let mut visitor = Visitor { visit, failure: None };
    let envelope = open(path).and_then(|input| parse(input, &mut visitor));
    match visitor.failure {
        Some(failure) => Err(failure),
        None => envelope.with_context(|| format!("cannot read the trace {}", path.display())),
    }
}

pub fn cut_off_warning(path: &Path) -> String {
    format!("{} is cut off; using the events before the cut", path.display())
}

struct Visitor<F> {
    visit: F,
    /// Kept apart from the trace's own faults, so that a full output disk is not blamed on the input.
    failure: Option<anyhow::Error>,
}

fn open(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    // A running trace overwrites its closing bracket as it grows: what lies past today's end does not fit on.
    let length = if metadata.is_file() { metadata.len() } else { u64::MAX };
    let progress = if metadata.is_file() { ProgressBar::new(length) } else { ProgressBar::hidden() };
    let style = ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes}")?;
    let progress = progress.with_style(style).with_finish(ProgressFinish::AndClear);
    let mut input = BufReader::with_capacity(1 << 16, progress.wrap_read(file.take(length)));
    let gzipped = input.fill_buf()?.starts_with(&[0x1f, 0x8b]);
    Ok(if gzipped { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) })
}

fn parse<F: FnMut(&Event) -> anyhow::Result<()>>(
    input: impl Read,
    visitor: &mut Visitor<F>,
) -> anyhow::Result<Envelope> {
    let mut parser =
        Parser { window: Window::new(input)?, visitor, envelope: Envelope::default(), found_events: false };
    match parser.document() {
        Ok(()) => Ok(parser.envelope),
        Err(Stop::CutOff) if parser.found_events => Ok(Envelope { cut_off: true, ..parser.envelope }),
        Err(Stop::CutOff) => anyhow::bail!("it is empty, or ends before its list of events begins"),
        Err(Stop::Failed(error)) => Err(error),
    }
}

struct Parser<'a, R, F> {
    window: Window<R>,
    visitor: &'a mut Visitor<F>,
    envelope: Envelope,
    found_events: bool,
}

impl<R: Read, F: FnMut(&Event) -> anyhow::Result<()>> Parser<'_, R, F> {
    fn document(&mut self) -> Result<(), Stop> {
        if self.window.accept(b'[')? {
            self.events(true)?;
        } else if self.window.accept(b'{')? {
            self.members()?;
        } else {
            return Err(self.window.error("expected `[` or `{`; a Chrome trace is JSON in UTF-8, plain or gzipped"));
        }
        match self.window.peek() {
            Ok(_) => Err(self.window.error("more text follows the trace; to join traces, use `warmfs trace merge`")),
            Err(Stop::CutOff) => Ok(()),
            Err(failed) => Err(failed),
        }
    }

    fn members(&mut self) -> Result<(), Stop> {
        while self.window.peek()? != b'}' {
            let key: String = self.owned()?;
            self.expect(b':', "expected `:`")?;
            match key.as_str() {
                "traceEvents" => {
                    self.expect(b'[', "expected `traceEvents` to be an array")?;
                    self.events(false)?;
                }
                "baseTimeNanoseconds" => self.envelope.base_time_ns = self.owned::<BaseTime>()?.0,
                _ => drop(self.owned::<IgnoredAny>()?),
            }
            if self.window.peek()? != b'}' {
                self.expect(b',', "expected `,` or `}`")?;
            }
        }
        if !self.found_events {
            return Err(self.window.error("this object has no `traceEvents`, so it is not a Chrome trace"));
        }
        self.expect(b'}', "expected `}`")
    }

    /// pytorch-pfn-extras never closes its array, so one that `may_stay_open` is whole after any comma.
    fn events(&mut self, may_stay_open: bool) -> Result<(), Stop> {
        self.found_events = true;
        loop {
            match self.window.peek() {
                Ok(b']') => return self.expect(b']', "expected `]`"),
                Ok(b'{') => self.event()?,
                Ok(_) => return Err(self.window.error("expected a trace event, which begins with `{`")),
                Err(Stop::CutOff) if may_stay_open && !self.window.lost_its_end() => return Ok(()),
                Err(stop) => return Err(stop),
            }
            if self.window.peek()? != b']' {
                self.expect(b',', "expected `,` or `]` after an event")?;
            }
        }
    }

    fn event(&mut self) -> Result<(), Stop> {
        let visit = &mut self.visitor.visit;
        let visited = self.window.value::<Events, _>(|mut event, text| {
            event.text = text;
            // Some writers end their array with `{}` to absorb the last comma.
            let is_filler = event.phase.is_empty() && text[1..].trim_ascii_start() == b"}";
            (is_filler || !event.phase.is_empty()).then(|| if is_filler { Ok(()) } else { visit(&event) })
        })?;
        let visited = visited
            .ok_or_else(|| self.window.error("the object that ends here has no `ph`, so it is no trace event"))?;
        visited.map_err(|failure| {
            self.visitor.failure = Some(failure);
            self.window.error("stopped")
        })
    }

    fn owned<T: DeserializeOwned>(&mut self) -> Result<T, Stop> {
        self.window.value::<Owned<T>, _>(|value, _| value)
    }

    fn expect(&mut self, token: u8, otherwise: &str) -> Result<(), Stop> {
        if self.window.accept(token)? { Ok(()) } else { Err(self.window.error(otherwise)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = r#"{"name":"é \"]},","ph":"X","ts":1.25e+1,"dur":0.5,"args":{"a":[-1.5,true,null,"\u00e9"]}}"#;
    const SECOND: &str = "{\r\n  \"name\": \"b\",\r\n  \"ph\": \"X\", \"pid\": \"Spans\"\r\n}";

    fn names(text: impl AsRef<[u8]>) -> anyhow::Result<(Vec<String>, Envelope)> {
        let mut names = Vec::new();
        let visit = |event: &Event| {
            names.push(event.name.to_string());
            Ok(())
        };
        let envelope = parse(text.as_ref(), &mut Visitor { visit, failure: None })?;
        Ok((names, envelope))
    }

    #[test]
    fn every_form_of_a_trace_gives_the_same_events() {
        for text in [
            format!("[{FIRST},{SECOND}]"),
            format!("\u{feff}\r\n[\r\n{FIRST} ,\r\n\r\n{SECOND}\r\n]\r\n\r\n"),
            format!("[\n{FIRST},\n{SECOND},"),
            format!("[{FIRST},{SECOND},]"),
            format!("[{FIRST},{SECOND},{{ }}]"),
            format!(r#"{{"a":{{"traceEvents":1}},"traceEvents":[{FIRST},{SECOND}],"z":[1]}}"#),
        ] {
            assert_eq!(names(&text).unwrap(), (vec!["é \"]},".into(), "b".into()], Envelope::default()), "{text}");
        }
    }

    #[test]
    fn trace_cut_at_any_byte_gives_the_events_before_the_cut() {
        let head = r#"{"baseTimeNanoseconds":17,"traceEvents":["#;
        let text = format!("{head}{FIRST},{SECOND}],\"more\":-1.5e3}}");
        let ends = [head.len() + FIRST.len(), head.len() + FIRST.len() + 1 + SECOND.len()];
        for cut in head.len()..text.len() {
            let (names, envelope) = names(&text.as_bytes()[..cut]).unwrap();
            assert_eq!(names.len(), ends.iter().filter(|&&end| end <= cut).count(), "{cut}");
            assert_eq!(envelope, Envelope { base_time_ns: Some(17), cut_off: true }, "{cut}");
        }
    }

    #[test]
    fn values_may_straddle_the_edge_of_the_window() {
        let tail = format!(r#""baseTimeNanoseconds":123456789,"traceEvents":[{FIRST}]}}"#);
        for inside in 0..tail.len() {
            let (names, envelope) =
                names(format!("{{{}{tail}", " ".repeat(crate::report::window::CHUNK_SIZE - 1 - inside))).unwrap();
            assert_eq!((names.len(), envelope.base_time_ns), (1, Some(123_456_789)), "{inside}");
        }
    }

    #[test]
    fn anything_else_is_an_error_with_its_position() {
        let far = format!("[{}oops]", format!("{FIRST},\n").repeat(30_000));
        let huge = format!("[\n{{\"name\":\"{}\"}}]", "a".repeat(34 << 20));
        for (text, expected) in [
            ("hello", "line 1, column 1: expected `[` or `{`"),
            ("[1]", "line 1, column 2: expected a trace event"),
            ("[{\"a\":1}]", "line 1, column 9: the object that ends here has no `ph`"),
            ("[\n{\"ph\":\"X\"}\n{\"ph\":\"X\"}]", "line 3, column 1: expected `,` or `]`"),
            ("[\n {\"ph\":\"X\",\n  \"ts\":?}]", "line 3, column 8: expected value"),
            ("[{\"ph\":\"X\",\"ts\":\"soon\"}]", "expected a time in microseconds"),
            ("{\"a\":1}", "line 1, column 7: this object has no `traceEvents`"),
            ("[][]", "line 1, column 3: more text follows"),
            (" ", "it is empty"),
            (&far, "line 30001, column 1: expected a trace event"),
            (&huge, "line 2, column 1: a single value is over the limit"),
        ] {
            let error = names(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
