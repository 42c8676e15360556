//! Text for people: names that cannot steer a terminal, and quantities. And numbers as their tools write them.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Escapes control and direction characters, so that a file name stays one line of plain text.
pub fn printable(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            plain.extend(character.escape_default());
        } else {
            plain.push(character);
        }
    }
    plain
}

/// A byte count such as `1.5 MiB`.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// A share such as `12.5%`.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// A latency such as `1.2ms`.
pub fn latency(microseconds: f64) -> String {
    format!("{:.1?}", Duration::from_nanos((microseconds * 1e3) as u64))
}

/// Aligns rows in columns: the first to the left, the others to the right.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let mut text = String::new();
    for row in rows {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| match column {
            0 => format!("{cell:<width$}"),
            _ => format!("  {cell:>width$}"),
        });
        text.push_str(cells.collect::<String>().trim_end());
        text.push('\n');
    }
    text
}

/// An integer, also as the tools that people filter traces with write one: `12.0`, `1.2e1` or `"12"`.
pub fn whole<'de, D: Deserializer<'de>, T: TryFrom<i128>>(deserializer: D) -> Result<Option<T>, D::Error> {
    let from_float = |value: f64| (value.fract() == 0.0).then_some(value as i128);
    let value = match Value::deserialize(deserializer)? {
        Value::Null => return Ok(None),
        Value::Number(number) => number.as_i128().or_else(|| from_float(number.as_f64()?)),
        Value::String(text) => text.parse().ok().or_else(|| from_float(text.parse().ok()?)),
        _ => None,
    };
    match value.map(T::try_from) {
        Some(Ok(value)) => Ok(Some(value)),
        _ => Err(D::Error::custom("expected a whole number")),
    }
}

/// As [`whole`], for a number that must be there.
pub fn required_whole<'de, D: Deserializer<'de>, T: TryFrom<i128>>(deserializer: D) -> Result<T, D::Error> {
    whole(deserializer)?.ok_or_else(|| D::Error::custom("expected a whole number"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_cannot_steer_a_terminal() {
        assert_eq!(super::printable("é\n\x1b[2J\u{202e}"), "é\\n\\u{1b}[2J\\u{202e}");
    }
}
