//! Removes from a provider's error message whatever it quotes from the request, so that the dashboard shows no prompt.

use std::fmt::Write;
use std::ops::Range;

use memchr::memmem::{find, find_iter};

const MAX_MESSAGE_CHARS: usize = 400;
/// Each word of the message is searched for in the request, so the message for a longer request is withheld.
const MAX_REQUEST_BYTES: usize = 4 << 20;
/// This many words in a row are a quote, if the request has them too.
const QUOTE_WORDS: usize = 3;
/// A single word is a quote if it is this long, like an address or a password, unless it names a field or the model.
const LONG_WORD_BYTES: usize = 10;

/// Where each word is. Some scripts have no spaces, so a character beyond ASCII counts as a word.
fn words(text: &str) -> Vec<Range<usize>> {
    let mut words: Vec<Range<usize>> = Vec::new();
    for (at, character) in text.char_indices() {
        let is_inner =
            "_-./@".contains(character) && text[at + 1..].starts_with(|next: char| next.is_ascii_alphanumeric());
        let is_escape = character == '\\';
        match words.last_mut().filter(|last| last.end == at && text.as_bytes()[at - 1].is_ascii()) {
            Some(last) if character.is_ascii_alphanumeric() || is_inner || is_escape => last.end += 1,
            _ if character.is_alphanumeric() || is_escape => words.push(at..at + character.len_utf8()),
            _ => {}
        }
    }
    words
}

/// `text` as a JSON encoder writes it if it keeps to ASCII.
fn escaped(text: &str) -> String {
    let mut escaped = String::new();
    for unit in text.encode_utf16() {
        let _ = match u8::try_from(unit) {
            Ok(b'\n') => escaped.write_str("\\n"),
            Ok(b'"') => escaped.write_str("\\\""),
            Ok(byte) if byte.is_ascii() => escaped.write_char(byte.into()),
            _ => write!(escaped, "\\u{unit:04x}"),
        };
    }
    escaped
}

/// `target` is the `provider/model` that was asked. Returns `None` if the message cannot be checked.
pub(super) fn without_quotes(message: &str, request: &[u8], target: &str) -> Option<String> {
    if request.len() > MAX_REQUEST_BYTES {
        return None;
    }
    let end = message.char_indices().nth(MAX_MESSAGE_CHARS).map_or(message.len(), |(end, _)| end);
    let words = words(&message[..end]);
    let is_value = |word: &str| {
        let is_field = |at: usize| request[at + word.len()..].starts_with(b"\":");
        word.len() >= LONG_WORD_BYTES && !target.contains(word) && find_iter(request, word).any(|at| !is_field(at))
    };
    // An escape such as `\u00e9` shows that the provider has encoded the request again, in a form that may not match.
    let is_encoded = |word: &str| word.split('\\').skip(1).any(|rest| rest.starts_with(char::is_alphabetic));
    let texts = words.iter().map(|word| &message[word.clone()]);
    let mut is_quoted: Vec<_> = texts.map(|word| is_encoded(word) || is_value(word)).collect();
    for (index, run) in words.windows(QUOTE_WORDS).enumerate() {
        let text = &message[run[0].start..run[QUOTE_WORDS - 1].end];
        let escaped = Some(escaped(text)).filter(|escaped| escaped != text);
        if escaped.iter().map(String::as_str).chain([text]).any(|text| find(request, text.as_bytes()).is_some()) {
            is_quoted[index..index + QUOTE_WORDS].fill(true);
        }
    }
    let (mut kept, mut copied) = (String::new(), 0);
    for (index, word) in words.iter().enumerate().filter(|(index, _)| is_quoted[*index]) {
        if index == 0 || !is_quoted[index - 1] {
            kept.extend([&message[copied..word.start], "[…]"]);
        }
        copied = word.end;
    }
    Some(kept + &message[copied..end] + if end < message.len() { "…" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prompt_is_removed_and_the_names_of_fields_and_the_model_stay() {
        let request = br#"{"model": "claude-sonnet-5", "max_completion_tokens": 5, "messages": [{"content":
            "The merger with Acme closes on Friday.\nWrite to dana@example.com \u79d8\u5bc6\u306e\u8a08\u753b"}]}"#;
        let cases = [
            ("'max_completion_tokens' is not supported with claude-sonnet-5.", None),
            ("The request is not valid on this plan", None),
            ("bad input 'The merger with Acme closes on Friday.\nWrite to' here", Some("bad input '[…]' here")),
            (r"got '\u0418\u0432 M\xfcller'", Some("got '[…]'")),
            ("cannot reach dana@example.com.", Some("cannot reach […].")),
            ("無効: 秘密の計画", Some("無効: […]")),
        ];
        for (message, expected) in cases {
            let kept = without_quotes(message, request, "main/claude-sonnet-5").unwrap();
            assert_eq!(kept, expected.unwrap_or(message));
        }
    }
}
