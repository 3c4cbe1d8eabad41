//! Normalizes English clauses. Content words keep their order, since order says who does what.

use super::english::*;
use super::words::Clause;

type Words<'a> = Vec<&'a str>;

pub(super) fn can_rephrase(clauses: &[Clause]) -> bool {
    let words: Words = clauses.iter().flat_map(|clause| &clause.words).map(String::as_str).collect();
    let contains = |phrases| (0..words.len()).any(|at| after(phrases, &words[at..]).is_some());
    contains(SIGNS_OF_ENGLISH) && !contains(ABOUT_WORDING)
}

pub(super) fn agree(a: &[Clause], b: &[Clause]) -> bool {
    let (a, b) = (plain_form(a), plain_form(b));
    a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| a == b || asks_directly(a, b) || asks_directly(b, a))
}

/// Matches a direct question with its indirect form: "how does it work" and "how it works".
fn asks_directly(direct: &[&str], reported: &[&str]) -> bool {
    match (direct, reported) {
        ([ask, "does", subject @ .., verb], [same_ask, same_subject @ .., verb_with_s]) => {
            (ask, subject) == (same_ask, same_subject) && verb_with_s.strip_suffix('s') == Some(verb)
        }
        _ => false,
    }
}

fn plain_form(mut clauses: &[Clause]) -> Vec<Words<'_>> {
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
    let mut plain: Vec<Words> = clauses.iter().map(plain_clause).collect();
    // "In Python, how do I sort?" is "How do I sort in Python?"
    if let [setting, question] = &mut plain[..]
        && clauses[0].ends_in_comma
        && after(PLACE_PREPOSITIONS, setting).is_some()
        && after(QUESTION_WORDS, question).is_some()
    {
        question.append(setting);
        plain.remove(0);
    }
    plain
}

fn plain_clause(clause: &Clause) -> Words<'_> {
    let mut words = rewrite_anywhere(&clause.words.iter().map(String::as_str).collect::<Words>());
    // "You" is anyone in "how do you boil an egg", but not in "how do you feel".
    if let ["how", "do", "you", _, "a", ..] = words[..] {
        words[2] = "i";
    }
    let mut words = rewrite_start(OPENINGS, without_courtesies(&words));
    let verb_at = after(BEFORE_VERB, &words).map_or(0, |rest| words.len() - rest.len());
    if words.len() > verb_at + 1 {
        let predicate = words.split_off(verb_at);
        words.extend(rewrite_start(VERBS, &predicate));
    }
    rearrange(&mut words);
    without_articles(&words)
}

fn without_courtesies<'a, 'w>(mut words: &'a [&'w str]) -> &'a [&'w str] {
    while let Some(rest) = after(COURTESIES, words).filter(|rest| !rest.is_empty()) {
        words = rest;
    }
    if let [rest @ .., "please"] = words {
        words = rest;
    }
    if let ["explain", .., "to" | "for", "me"] = words {
        words = &words[..words.len() - 2];
    }
    after(LEAD_INS, words).filter(|rest| after(QUESTION_WORDS, rest).is_some()).unwrap_or(words)
}

fn rearrange(words: &mut Words) {
    match words[..] {
        // "Explain my bill" does not ask what the bill is.
        ["explain" | "define", next, ..] if !is_one_of(POINTING_WORDS, next) => {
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
    let plain_word = |(at, &word): (usize, &&'a str)| {
        let is_article = matches!(word, "a" | "the")
            && words.get(at + 1).is_some_and(|next| next.len() > 1 && !is_one_of(CHANGED_BY_ARTICLE, next));
        match is_article {
            true if at == 0 || is_one_of(BEFORE_ARTICLE, words[at - 1]) => None,
            true => Some("the"),
            false => Some(word),
        }
    };
    words.iter().enumerate().filter_map(plain_word).collect()
}

fn rewrite_anywhere<'a>(mut words: &[&'a str]) -> Words<'a> {
    let mut plain = Vec::with_capacity(words.len());
    while let [first, rest @ ..] = words {
        let (replacement, rest) = find_rewrite(ANYWHERE, words).unwrap_or((first, rest));
        plain.extend(replacement.split(' '));
        words = rest;
    }
    plain
}

fn rewrite_start<'a>(rewrites: Rewrites, words: &[&'a str]) -> Words<'a> {
    match find_rewrite(rewrites, words) {
        Some((replacement, rest)) => replacement.split(' ').chain(rest.iter().copied()).collect(),
        None => words.to_vec(),
    }
}

fn find_rewrite<'a, 'w>(rewrites: Rewrites, words: &'a [&'w str]) -> Option<(&'static str, &'a [&'w str])> {
    rewrites.iter().find_map(|&(phrases, replacement)| Some((replacement, after(phrases, words)?)))
}

/// What follows the first of the phrases that the words start with.
fn after<'a, 'w>(phrases: Phrases, words: &'a [&'w str]) -> Option<&'a [&'w str]> {
    let first = words.first()?;
    let mut candidates = phrases.split('|').filter(|phrase| phrase.starts_with(first));
    candidates.find_map(|phrase| phrase.split(' ').try_fold(words, |rest, word| rest.strip_prefix(&[word])))
}

fn is_one_of(phrases: Phrases, text: &str) -> bool {
    phrases.split('|').any(|phrase| phrase == text)
}
