//! The points in a budget or a daily limit of which every replica is told.
//!
//! A replica follows only the rows that it uses. If the store fails, it must still know roughly what is left of the rest.

/// Whether the fraction that is used has passed a milestone in going from `before` to `after`. There is one at each
/// eighth, and after the seventh at each halving of what is left.
pub(crate) fn passes_milestone(before: f64, after: f64) -> bool {
    let count =
        |used: f64| (8.0 * used).floor().min(7.0) + (0.125 / (1.0 - used).max(0.0)).log2().clamp(0.0, 8.0).floor();
    count(after) > count(before)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn milestones_get_closer_toward_the_end() {
        let passed =
            (1..=1100).filter(|step| passes_milestone(f64::from(step - 1) / 1024.0, f64::from(*step) / 1024.0));
        let expected = [128, 256, 384, 512, 640, 768, 896, 960, 992, 1008, 1016, 1020, 1022, 1023, 1024];
        assert_eq!(passed.collect::<Vec<_>>(), expected);
    }
}
