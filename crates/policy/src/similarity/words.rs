//! Splits a text into clauses of words, and separates the part that must match exactly.

const CODE_SYMBOLS: &str = "`{}[]=<>|\\;";
const QUOTES: &str = "\"“”„«»「『";
const SENTENCE_ENDS: &str = ".?!。\u{ff1f}\u{ff01}";

#[derive(PartialEq)]
pub(super) struct Clause {
    pub words: Vec<String>,
    pub ends_in_comma: bool,
}

/// Splits a prompt into its instruction and its material: the rest, which must match exactly. The material starts at
/// the first word that is quoted, is code, or follows a colon or a line break.
pub(super) fn split_off_material(text: &str) -> (&str, &str) {
    let mut start = 0;
    for piece in text.split_inclusive(char::is_whitespace) {
        if piece.starts_with(['\'', '‘']) || piece.contains(|c| CODE_SYMBOLS.contains(c) || QUOTES.contains(c)) {
            break;
        }
        start += piece.len();
        if piece.ends_with('\n') || piece.trim_end().ends_with(':') {
            break;
        }
    }
    text.split_at(start)
}

pub(super) fn clauses(text: &str, keep_capitals: bool) -> Vec<Clause> {
    let mut clauses = Vec::new();
    let mut words: Vec<String> = Vec::new();
    let mut starts_sentence = true;
    let mut pieces = text.split_whitespace().peekable();
    while let Some(piece) = pieces.next() {
        if piece == "?" && pieces.peek().is_none() {
            break;
        }
        let word = without_punctuation(piece);
        let may_be_unit = words.last().is_some_and(|last| last.ends_with(char::is_numeric)) && word.len() <= 4;
        let should_lowercase = word == "I" || starts_sentence || (!keep_capitals && !may_be_unit && word.len() > 2);
        words.push(if should_lowercase { without_first_capital(word) } else { word.to_owned() }.replace('’', "'"));
        let ends_in_comma = piece.ends_with(',');
        starts_sentence = word.len() < piece.len() && !ends_in_comma;
        if word.len() < piece.len() {
            clauses.push(Clause { words: std::mem::take(&mut words), ends_in_comma });
        }
    }
    if !words.is_empty() {
        clauses.push(Clause { words, ends_in_comma: false });
    }
    clauses
}

fn without_punctuation(piece: &str) -> &str {
    let word = piece.trim_end_matches(|c| c == ',' || SENTENCE_ENDS.contains(c));
    // In "5!", "n!" and "../.." the marks are part of the word.
    let is_factorial =
        piece[word.len()..].starts_with('!') && (word.len() == 1 || !word.ends_with(char::is_alphabetic));
    if word.is_empty() || is_factorial || piece.ends_with("..") || word.ends_with('/') { piece } else { word }
}

/// Lowercases an initial capital, but leaves words such as "US", "mW" and "Foo_bar" unchanged.
fn without_first_capital(word: &str) -> String {
    let is_ordinary = word.chars().skip(1).all(|c| c.is_lowercase() || "'’-".contains(c));
    if is_ordinary { word.to_lowercase() } else { word.to_owned() }
}
