//! Decides whether the semantic cache may serve one prompt's answer for another.
//!
//! Embeddings barely reflect negations, opposites, numbers, names or who does what to whom. So both texts are also
//! normalized by rewrites that preserve meaning, and any remaining difference is a cache miss.

mod english;
mod normalize;
#[cfg(test)]
mod tests;
mod words;

use normalize::{is_safe_to_normalize, match_when_normalized};

/// The minimum [`similarity`] at which an answer is served, provided that [`may_mean_the_same`] agrees.
pub const DEFAULT_SIMILARITY: f32 = 0.85;

/// The cosine similarity of two vectors, or 0 if their lengths differ or either is zero.
pub fn similarity(a: &[f32], b: &[f32]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(x, y)| x * y).sum::<f32>();
    let cosine = dot(a, b) / (dot(a, a).sqrt() * dot(b, b).sqrt());
    if a.len() == b.len() && cosine.is_finite() { cosine.clamp(-1.0, 1.0) } else { 0.0 }
}

/// Whether every difference between two texts is known to be one of phrasing. Takes linear time.
///
/// Only English prose is rephrased. Other languages may differ in spacing, the first capital and the closing
/// punctuation; quotations, code and pasted material may not differ at all.
pub fn may_mean_the_same(a: &str, b: &str) -> bool {
    let (a, a_material) = words::split_off_material(a.trim());
    let (b, b_material) = words::split_off_material(b.trim());
    if a_material != b_material {
        return false;
    }
    // Capitals distinguish "Turkey" from "turkey" only if both texts use capitals.
    let keep_capitals = [a, b].iter().all(|text| text.contains(char::is_uppercase));
    let (a, b) = (words::clauses(a, keep_capitals), words::clauses(b, keep_capitals));
    a == b || (is_safe_to_normalize(&a) && is_safe_to_normalize(&b) && match_when_normalized(&a, &b))
}
