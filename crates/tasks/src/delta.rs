//! The difference between two inputs: for the journal, and for a person to read.

use serde::{Deserialize, Serialize};

/// A larger change is not stored.
const MAX_DELTA_BYTES: usize = 64 << 10;
/// How many unchanged bytes are shown on either side of a change.
const CONTEXT_BYTES: usize = 60;
const MAX_SHOWN_BYTES: usize = 2000;

/// A text, stored as its difference from an earlier one. A model step's input is typically the whole conversation so
/// far, so without deltas the journal would grow quadratically.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delta {
    /// Bytes shared at the start.
    prefix: usize,
    middle: String,
    /// Bytes shared at the end.
    suffix: usize,
}

fn common_prefix_and_suffix_lens(old: &str, new: &str) -> (usize, usize) {
    const BLOCK: usize = 256;
    let is_same = |(old, new): &(&[u8; BLOCK], &[u8; BLOCK])| old == new;
    let (left, right) = (old.as_bytes(), new.as_bytes());
    let blocks = left.as_chunks().0.iter().zip(right.as_chunks().0).take_while(is_same).count() * BLOCK;
    let rest = left[blocks..].iter().zip(&right[blocks..]).take_while(|(old, new)| old == new).count();
    let prefix = new.floor_char_boundary(blocks + rest);
    let ends = left[prefix..].iter().rev().zip(right[prefix..].iter().rev());
    let suffix = ends.take_while(|(old, new)| old == new).count();
    (prefix, new.len() - new.ceil_char_boundary(new.len() - suffix))
}

impl Delta {
    pub(crate) fn between(base: &str, text: &str) -> Option<Delta> {
        let (prefix, suffix) = common_prefix_and_suffix_lens(base, text);
        let middle = &text[prefix..text.len() - suffix];
        (middle.len() <= MAX_DELTA_BYTES).then(|| Delta { prefix, middle: middle.into(), suffix })
    }

    /// Restores the text. A wrong base gives a wrong result, so the caller checks it against a digest.
    pub(crate) fn apply(&self, base: &str) -> Option<String> {
        Some([base.get(..self.prefix)?, &self.middle, base.get(base.len().checked_sub(self.suffix)?..)?].concat())
    }
}

/// The part of `text` between the common prefix and suffix, with some context.
fn excerpt(text: &str, (prefix, suffix): (usize, usize)) -> String {
    let start = text.floor_char_boundary(prefix.saturating_sub(CONTEXT_BYTES));
    let end = text.ceil_char_boundary((text.len() - suffix + CONTEXT_BYTES).min(start + MAX_SHOWN_BYTES));
    let dots = |is_truncated| if is_truncated { "..." } else { "" };
    format!("{}{}{}", dots(start > 0), &text[start..end], dots(end < text.len()))
}

/// Two lines: `-` with the recorded input, if it is known, and `+` with the code's current input.
pub(crate) fn diff(recorded: Option<&str>, current: &str) -> String {
    let ends = common_prefix_and_suffix_lens(recorded.unwrap_or_default(), current);
    let recorded = recorded.map_or("(not stored)".into(), |recorded| excerpt(recorded, ends));
    format!("- {recorded}\n+ {}", excerpt(current, ends))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_is_restored_from_its_delta() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |max| -> String {
            (0..random.usize(..max)).map(|_| ['a', 'é', 'è', 'ũ', '€'][random.usize(..5)]).collect()
        };
        for _ in 0..2000 {
            let (start, end) = (text(400), text(4));
            let (old, new) = (format!("{start}{}{end}", text(3)), format!("{start}{}{end}", text(3)));
            let delta = Delta::between(&old, &new).unwrap();
            assert!(delta.middle.len() <= 6, "{delta:?}");
            assert_eq!(delta.apply(&old).unwrap(), new);
            assert!(diff(Some(&old), &new).len() < 200);
        }
    }
}
