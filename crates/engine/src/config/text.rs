//! Reads hand-written TOML files, and reports errors with their position and likely cause.

use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;
use toml::Spanned;

/// An error with its position. It never quotes the line, because the line may contain an API key.
#[derive(Debug, thiserror::Error)]
#[error("line {line}, column {column}: {message}")]
pub struct ConfigError {
    pub line: usize,
    pub column: usize,
    pub message: String,
}

pub(super) struct SpanError(Range<usize>, String);

pub(super) fn error_at<T>(at: &Spanned<T>, message: impl ToString) -> SpanError {
    SpanError(at.span(), message.to_string())
}

impl SpanError {
    pub(super) fn located(self, text: &str) -> ConfigError {
        let before = &text[..text.floor_char_boundary(self.0.start)];
        let column = before.chars().rev().take_while(|character| *character != '\n').count() + 1;
        ConfigError { line: before.matches('\n').count() + 1, column, message: self.1 }
    }
}

impl ConfigError {
    pub(crate) fn in_file(&self, path: &Path) -> String {
        format!("{}:{}:{}: {}", path.display(), self.line, self.column, self.message)
    }
}

pub(crate) fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, ConfigError> {
    toml::from_str(text).map_err(|error| {
        let span = error.span().unwrap_or(0..0);
        let located = SpanError(span.clone(), String::new()).located(text);
        let line = text.lines().nth(located.line - 1).unwrap_or_default();
        ConfigError { message: explain(error.message(), line, text.get(span).unwrap_or_default()), ..located }
    })
}

fn explain(message: &str, line: &str, bad_text: &str) -> String {
    let uncommented = line.split('#').next().unwrap_or_default().trim();
    let has_grouped_digits =
        uncommented.as_bytes().windows(3).any(|three| matches!(three, [b'0'..=b'9', b',', b'0'..=b'9']));
    if message.starts_with("unknown field `api_key`") {
        "keys do not belong in this file; name the variable that holds the key in `api_key_env`".into()
    } else if message == "duplicate key" {
        format!("`{bad_text}` is given twice")
    } else if uncommented.contains(['“', '”', '‘', '’']) {
        "this line has curly quotes; use straight ones".into()
    } else if line.contains('\u{a0}') {
        "this line has a no-break space; use a plain one".into()
    } else if uncommented.starts_with('[') && message.ends_with("expected a sequence") {
        format!("this is a list, so it takes double brackets: [{uncommented}]")
    } else if uncommented.starts_with("[routes.") && !uncommented.contains(['"', '\'']) {
        format!(
            "{}; a route's name needs quotes if it has a `.`, `*`, `/` or `:`, as in [routes.\"gpt-5.4\"]",
            message.trim()
        )
    } else if has_grouped_digits && !uncommented.contains(['"', '\'', '[']) {
        "a number has no commas; write it as 200_000 or 2.5".into()
    } else if let Some((before, quoted)) = message.split_once(" string \"") {
        // Leave the string out of the message, since it may be a misplaced API key.
        format!("{before} string{}", quoted.rsplit_once('"').map_or("", |(_, after)| after))
    } else {
        message.trim().into()
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let text = str::from_utf8(&bytes).map_err(|error| {
        let valid = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
        let message = "this is not UTF-8, but perhaps UTF-16 or Latin-1; save the file as UTF-8";
        SpanError(valid.len()..valid.len(), message.into()).located(&valid).in_file(path)
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
