//! Writes a report as CSV or JSON.

use std::borrow::Cow;
use std::io::{self, Write};

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use tidegate_store::LedgerStore;

use crate::totals::NANOS_PER_USD;
use crate::{Column, Format, Query, ReportError, Row, Totals, incompleteness, report};

const CSV_FIGURES: [&str; 6] = ["calls", "input_tokens", "cached_tokens", "output_tokens", "usd", "estimated_usd"];
/// A spreadsheet runs a cell that starts with one of these as a formula.
const FORMULA_SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
/// In some locales, a spreadsheet also starts a new cell after these.
const OTHER_SEPARATORS: [char; 4] = [';', '\t', '\r', '\n'];

/// Puts an apostrophe before anything that a spreadsheet could run.
fn as_text(name: &str) -> Cow<'_, str> {
    let is_plain = |byte: u8| byte.is_ascii_graphic() && byte != b';';
    if name.starts_with(|first: char| first.is_ascii_alphanumeric()) && name.bytes().all(is_plain) {
        return name.into();
    }
    let is_formula =
        |part: &str| part.trim_start_matches(|c: char| c.is_whitespace() || c == '"').starts_with(FORMULA_SIGNS);
    let parts = || name.split_inclusive(OTHER_SEPARATORS);
    if !parts().any(is_formula) {
        return name.into();
    }
    parts().flat_map(|part| [if is_formula(part) { "'" } else { "" }, part]).collect::<String>().into()
}

/// Writes all nine decimals, so that the rows add up exactly and no amount takes an exponent.
fn usd_text(text: &mut String, nano_usd: u64) -> &str {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(nano_usd);
    text.clear();
    text.extend([&"0000000000"[digits.len().min(10)..], digits]);
    text.insert(text.len() - 9, '.');
    text
}

async fn write_csv(store: &dyn LedgerStore, query: &Query, output: impl Write) -> Result<(), ReportError> {
    let mut csv = csv::Writer::from_writer(output);
    // The conversion that `csv` provides would hide a broken pipe.
    let to_io = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    };
    csv.write_record(query.by.iter().map(|column| column.name()).chain(CSV_FIGURES)).map_err(to_io)?;
    let mut text = String::new();
    let write_row = |Row { cells, totals }: Row| {
        cells.iter().try_for_each(|cell| csv.write_field(&*as_text(cell))).map_err(to_io)?;
        for count in [totals.calls, totals.input_tokens, totals.cached_tokens, totals.output_tokens] {
            csv.write_field(itoa::Buffer::new().format(count)).map_err(to_io)?;
        }
        for nano_usd in [totals.nano_usd, totals.estimated_nano_usd] {
            csv.write_field(usd_text(&mut text, nano_usd)).map_err(to_io)?;
        }
        csv.write_record(None::<&[u8]>).map_err(to_io)
    };
    report(store, query, write_row).await?;
    Ok(csv.flush()?)
}

struct JsonRow<'a>(&'a [Column], Row<'a>);

impl Serialize for JsonRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (JsonRow(columns, Row { cells, totals }), mut map) = (self, serializer.serialize_map(None)?);
        for (column, cell) in columns.iter().zip(*cells) {
            map.serialize_entry(column.name(), &Some(cell).filter(|cell| !cell.is_empty()))?;
        }
        let Totals { calls, input_tokens, cached_tokens, output_tokens, .. } = *totals;
        for (name, count) in CSV_FIGURES.into_iter().zip([calls, input_tokens, cached_tokens, output_tokens]) {
            map.serialize_entry(name, &count)?;
        }
        map.serialize_entry("usd", &(totals.nano_usd as f64 / NANOS_PER_USD))?;
        map.serialize_entry("estimated_usd", &(totals.estimated_nano_usd as f64 / NANOS_PER_USD))?;
        map.serialize_entry("saved_usd", &(totals.saved_nano_usd as f64 / NANOS_PER_USD))?;
        map.end()
    }
}

async fn write_json(store: &dyn LedgerStore, query: &Query, mut output: impl Write) -> Result<(), ReportError> {
    let mut opening = Some(r#"{"rows":["#);
    let write_row = |row: Row| {
        output.write_all(opening.take().unwrap_or(",").as_bytes())?;
        Ok(serde_json::to_writer(&mut output, &JsonRow(&query.by, row))?)
    };
    let totals = report(store, query, write_row).await?;
    write!(output, r#"{}],"total":"#, opening.unwrap_or_default())?;
    serde_json::to_writer(&mut output, &JsonRow(&[], Row { cells: &[], totals })).map_err(io::Error::from)?;
    writeln!(output, r#","warning":{}}}"#, serde_json::json!(incompleteness(store, query).await?))?;
    Ok(output.flush()?)
}

/// Writes each row as soon as its period has been summed. `output` should be buffered.
pub async fn export(
    store: &dyn LedgerStore,
    query: &Query,
    format: Format,
    output: impl Write,
) -> Result<(), ReportError> {
    match format {
        Format::Csv => write_csv(store, query, output).await,
        Format::Json => write_json(store, query, output).await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_looks_like_a_formula_starts_a_cell() {
        let cases = [
            ("=HYPERLINK(\"x\")", "'=HYPERLINK(\"x\")"),
            (" +1", "' +1"),
            ("@me", "'@me"),
            ("＝1", "'＝1"),
            ("a;-2+3", "a;'-2+3"),
            ("\t=1", "\t'=1"),
            ("gpt-5.4 a=b; c", "gpt-5.4 a=b; c"),
        ];
        for (name, cell) in cases {
            assert_eq!(as_text(name), cell);
        }
    }
}
