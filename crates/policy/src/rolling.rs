//! A sum over the recent past, in constant space.

use serde::{Deserialize, Serialize};

use crate::Time;

/// A sum over the last `window` seconds, kept as two fixed windows.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rolling {
    began: Time,
    current: f64,
    previous: f64,
}

impl Rolling {
    /// Adds `amount`. If a new window starts, returns the sum of the one that ended.
    pub fn add(&mut self, amount: f64, window: f64, now: Time) -> Option<f64> {
        let age = now - self.began;
        let ended_window = (age >= window).then_some(self.current);
        if age >= 2.0 * window {
            *self = Rolling { began: now, ..Rolling::default() };
        } else if age >= window {
            *self = Rolling { began: self.began + window, current: 0.0, previous: self.current };
        }
        self.current += amount;
        ended_window
    }

    /// An estimate: the part of a fixed window that is too old is subtracted in proportion to its duration.
    pub fn sum(&self, window: f64, now: Time) -> f64 {
        let windows = now.since(self.began) / window;
        self.current * (2.0 - windows).clamp(0.0, 1.0) + self.previous * (1.0 - windows).max(0.0)
    }
}
