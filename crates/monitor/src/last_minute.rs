//! Sums over the last minute.

use std::collections::VecDeque;

use tidegate_policy::Time;

const BUCKET_SECS: f64 = 2.0;
pub(crate) const WINDOW_SECS: f64 = 60.0;

/// Keeps a sum for each bucket of time that has had an amount, with the time at which the bucket began.
#[derive(Clone, Default)]
pub(crate) struct LastMinute<const N: usize>(VecDeque<(Time, [f64; N])>);

impl<const N: usize> LastMinute<N> {
    pub fn add(&mut self, amounts: [f64; N], now: Time) {
        match self.0.back_mut().filter(|(began, _)| now - *began < BUCKET_SECS) {
            Some((_, sums)) => sums.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum += amount),
            None => {
                while self.0.pop_front_if(|(began, _)| now - *began >= WINDOW_SECS).is_some() {}
                self.0.push_back((now, amounts));
            }
        }
    }

    /// Never counts an amount that is older than a minute. A negative sum is zero.
    pub fn sums(&self, now: Time) -> [u64; N] {
        let recent = || self.0.iter().filter(|(began, _)| now - *began < WINDOW_SECS);
        std::array::from_fn(|index| recent().map(|(_, sums)| sums[index]).sum::<f64>().round() as u64)
    }
}
