//! Formats text, tables and times for a terminal.

use std::borrow::Borrow;
use std::io::Write;

use serde::Serialize;
use tidegate_engine::wall_time;
use tidegate_policy::Time;
use unicode_width::UnicodeWidthStr;

/// Escapes control and bidirectional characters, so that untrusted text cannot move the cursor, start a new line or
/// reorder one.
pub fn sanitize(text: &str) -> String {
    let needs_escape = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if needs_escape(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub fn truncate(text: &str, max_chars: usize) -> String {
    text.char_indices().nth(max_chars).map_or(text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// Such as `1 call` or `2 calls`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Joins the parts that are not `None`.
pub fn join_present<S: Borrow<str>>(parts: impl IntoIterator<Item = Option<S>>, separator: &str) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(separator)
}

/// Formats a time relative to the present, such as `5 min ago` or `in 2 h`.
pub fn relative_time(time: Time) -> String {
    let seconds = time - wall_time();
    let units = [(86_400.0, "days"), (3600.0, "h"), (60.0, "min")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds.abs() >= 2.0 * size).unwrap_or((1.0, "s"));
    let amount = (seconds.abs() / size).round();
    if seconds > 0.0 { format!("in {amount} {unit}") } else { format!("{amount} {unit} ago") }
}

pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    aligned([headings.map(String::from)].into_iter().chain(rows).map(Vec::from), N)
}

/// Lays out rows in columns. Those from `first_number` on are aligned to the right.
pub fn aligned(rows: impl Iterator<Item = Vec<String>>, first_number: usize) -> String {
    let rows: Vec<Vec<_>> = rows.map(|row| row.iter().map(|cell| sanitize(cell)).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].width()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let pad = |(column, cell): (usize, &String)| {
        let space = " ".repeat(widths[column] - cell.width());
        if column < first_number { format!("{cell}{space}  ") } else { format!("{space}{cell}  ") }
    };
    rows.iter().map(|row| format!("{}\n", row.iter().enumerate().map(pad).collect::<String>().trim_end())).collect()
}

/// Treats a broken pipe as success, because a reader such as `head` may exit early.
pub fn ignore_broken_pipe(written: std::io::Result<()>) -> anyhow::Result<()> {
    match written {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        other => Ok(other?),
    }
}

pub fn print<T: Serialize>(as_json: bool, value: &T, to_text: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
    let text = if as_json { serde_json::to_string(value)? } else { to_text(value) };
    ignore_broken_pipe(writeln!(std::io::stdout(), "{}", text.trim_end()))
}

/// The name that a unit variant has in JSON.
pub fn variant_name(variant: impl Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|value| value.as_str().map(Into::into)).unwrap_or_default()
}
