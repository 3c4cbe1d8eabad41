//! Normalizes English clauses. Content words keep their order, since order says who does what.

use super::english::*;
use super::words::Clause;

type Words<'a> = Vec<&'a str>;

pub(super) fn is_safe_to_normalize(clauses: &[Clause]) -> bool {
    let words: Words = clauses.iter().flat_map(|clause| &clause.words).map(String::as_str).collect();
    let contains = |phrases| (0..words.len()).any(|at| strip_phrase(phrases, &words[at..]).is_some());
    contains(SIGNS_OF_ENGLISH) && !contains(ABOUT_WORDING)
}

pub(super) fn match_when_normalized(a: &[Clause], b: &[Clause]) -> bool {
    let (a, b) = (normalize(a), normalize(b));
    a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| a == b || is_direct_form_of(a, b) || is_direct_form_of(b, a))
}

/// Matches a direct question with its indirect form: "how does it work" and "how it works".
fn is_direct_form_of(direct: &[&str], indirect: &[&str]) -> bool {
    match (direct, indirect) {
        ([question_word, "does", subject @ .., verb], [same_question_word, same_subject @ .., verb_with_s]) => {
            (question_word, subject) == (same_question_word, same_subject)
                && verb_with_s.strip_suffix('s') == Some(verb)
        }
        _ => false,
    }
}

fn normalize(mut clauses: &[Clause]) -> Vec<Words<'_>> {
    let is_only = |phrases, clause: &Clause| is_one_of(phrases, &clause.words.join(" "));
    if clauses.len() > 1 && is_only(GREETINGS, &clauses[0]) {
        clauses = &clauses[1..];
    }
    if let [rest @ .., last] = clauses
        && !rest.is_empty()
        && is_only(THANKS, last)
    {
        clauses = rest;
    }
    let mut normalized: Vec<Words> = clauses.iter().map(normalize_clause).collect();
    // "In Python, how do I sort?" is "How do I sort in Python?"
    if let [setting, question] = &mut normalized[..]
        && clauses[0].ends_in_comma
        && strip_phrase(PLACE_PREPOSITIONS, setting).is_some()
        && strip_phrase(QUESTION_WORDS, question).is_some()
    {
        question.append(setting);
        normalized.remove(0);
    }
    normalized
}

fn normalize_clause(clause: &Clause) -> Words<'_> {
    let mut words = rewrite_anywhere(&clause.words.iter().map(String::as_str).collect::<Words>());
    // In "how do you boil an egg", "you" is generic and can become "I". In "how do you feel" it cannot.
    if let ["how", "do", "you", _, "a", ..] = words[..] {
        words[2] = "i";
    }
    let mut words = rewrite_start(OPENINGS, without_courtesies(&words));
    let verb_at = strip_phrase(BEFORE_VERB, &words).map_or(0, |rest| words.len() - rest.len());
    if words.len() > verb_at + 1 {
        let predicate = words.split_off(verb_at);
        words.extend(rewrite_start(VERBS, &predicate));
    }
    rearrange(&mut words);
    without_articles(&words)
}

fn without_courtesies<'a, 'w>(mut words: &'a [&'w str]) -> &'a [&'w str] {
    while let Some(rest) = strip_phrase(COURTESIES, words).filter(|rest| !rest.is_empty()) {
        words = rest;
    }
    if let [rest @ .., "please"] = words {
        words = rest;
    }
    if let ["explain", .., "to" | "for", "me"] = words {
        words = &words[..words.len() - 2];
    }
    strip_phrase(LEAD_INS, words).filter(|rest| strip_phrase(QUESTION_WORDS, rest).is_some()).unwrap_or(words)
}

fn rearrange(words: &mut Words) {
    match words[..] {
        // "Explain my bill" does not ask what the bill is.
        ["explain" | "define", next, ..] if !is_one_of(DEMONSTRATIVES_AND_POSSESSIVES, next) => {
            words.splice(..1, ["what", "is"]);
        }
        ["what", "does", term, "mean"] | ["what", "is", "the", "meaning", "of", term] => {
            *words = vec!["what", "is", term];
        }
        // "Why the sky is blue" is "why is the sky blue".
        ["what" | "why" | "where", "the" | "a" | "my", ..] => {
            if let Some(at) = words.iter().position(|word| matches!(*word, "is" | "are")) {
                words[1..=at].rotate_right(1);
            }
        }
        ["convert", ..] => words.iter_mut().filter(|word| **word == "into").for_each(|word| *word = "to"),
        _ => {}
    }
    if let ["what" | "who", "is", ref middle @ .., owned] = words[..]
        && let [owner] | ["the", owner] = *middle
        && let Some(owner) = owner.strip_suffix("'s")
    {
        words.splice(2.., [owned, "of", owner]);
    }
}

fn without_articles<'a>(words: &[&'a str]) -> Words<'a> {
    // "What is the time" is not "what is time".
    if let ["what", "is", "the", _] = words {
        return words.to_vec();
    }
    let normalize_word = |(at, &word): (usize, &&'a str)| {
        let is_article = matches!(word, "a" | "the")
            && words.get(at + 1).is_some_and(|next| next.len() > 1 && !is_one_of(CHANGED_BY_ARTICLE, next));
        match is_article {
            true if at == 0 || is_one_of(BEFORE_ARTICLE, words[at - 1]) => None,
            true => Some("the"),
            false => Some(word),
        }
    };
    words.iter().enumerate().filter_map(normalize_word).collect()
}

fn rewrite_anywhere<'a>(mut words: &[&'a str]) -> Words<'a> {
    let mut normalized = Vec::with_capacity(words.len());
    while let [first, rest @ ..] = words {
        let (replacement, rest) = find_rewrite(ANYWHERE, words).unwrap_or((first, rest));
        normalized.extend(replacement.split(' '));
        words = rest;
    }
    normalized
}

fn rewrite_start<'a>(rewrites: Rewrites, words: &[&'a str]) -> Words<'a> {
    match find_rewrite(rewrites, words) {
        Some((replacement, rest)) => replacement.split(' ').chain(rest.iter().copied()).collect(),
        None => words.to_vec(),
    }
}

fn find_rewrite<'a, 'w>(rewrites: Rewrites, words: &'a [&'w str]) -> Option<(&'static str, &'a [&'w str])> {
    rewrites.iter().find_map(|&(phrases, replacement)| Some((replacement, strip_phrase(phrases, words)?)))
}

/// If `words` starts with one of `phrases`, returns the remaining words. The first match wins.
fn strip_phrase<'a, 'w>(phrases: Phrases, words: &'a [&'w str]) -> Option<&'a [&'w str]> {
    let first = words.first()?;
    let mut candidates = phrases.split('|').filter(|phrase| phrase.starts_with(first));
    candidates.find_map(|phrase| phrase.split(' ').try_fold(words, |rest, word| rest.strip_prefix(&[word])))
}

fn is_one_of(phrases: Phrases, text: &str) -> bool {
    phrases.split('|').any(|phrase| phrase == text)
}
