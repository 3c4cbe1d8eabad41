//! Mutations that keep JSON valid, which random byte changes rarely do.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use fastrand::Rng;
use serde::de::IgnoredAny;

const VALUES: [&str; 15] = [
    "null",
    "true",
    "false",
    "0",
    "7",
    "-1",
    "1e308",
    "18446744073709551615",
    "\"\"",
    "{}",
    "[]",
    "[{}]",
    r#""\ud800""#,
    "\"private words\"",
    r#""\\\"\n""#,
];

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// Every key and word that the parsers know, in its quotes.
static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let source = files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let source: String = source.iter().map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let is_word =
        |word: &&str| word.len() > 1 && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.$".contains(&byte));
    let mut words: Vec<_> = source.split('"').filter(is_word).map(|word| format!("\"{word}\"")).collect();
    words.sort();
    words
});

/// Byte range of the value that starts at `start`.
fn value_at(json: &[u8], start: usize) -> Option<Range<usize>> {
    let mut values = serde_json::Deserializer::from_slice(&json[start..]).into_iter::<IgnoredAny>();
    values.next()?.ok().map(|_| start..start + values.byte_offset())
}

/// Picks a random field, and returns the byte ranges of its key and value.
fn random_field(json: &[u8], random: &mut Rng) -> Option<(Range<usize>, Range<usize>)> {
    let colon = random.choice(memchr::memmem::find_iter(json, b"\":").collect::<Vec<_>>())? + 1;
    Some((memchr::memrchr(b'"', &json[..colon - 1])?..colon, value_at(json, colon + 1)?))
}

/// Replaces, adds or repeats one field.
pub fn mutate(json: &mut Vec<u8>, random: &mut Rng) -> Option<()> {
    let ((key, old), (_, other)) = (random_field(json, random)?, random_field(json, random)?);
    let word = |random: &mut Rng| WORDS[random.usize(..WORDS.len())].as_bytes().to_vec();
    let value = match random.u8(..4) {
        0 => word(random),
        1 => json[other].to_vec(),
        _ => random.choice(VALUES)?.into(),
    };
    let (place, text) = match random.u8(..6) {
        0 => (key, word(random)),
        1 => (old.end..old.end, [b",", &json[key], b":", &value].concat()),
        2 | 3 => (old.end..old.end, [&b","[..], &word(random), b":", &value].concat()),
        _ => (old, value),
    };
    json.splice(place, text);
    Some(())
}
