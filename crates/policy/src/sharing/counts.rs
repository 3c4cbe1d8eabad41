//! Named numbers that the store adds up.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Amount;

/// A name that is absent counts as zero, so a release may add names that older ones ignore.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Counts(BTreeMap<String, f64>);

impl Counts {
    /// A sum smaller than this is what floating-point error leaves of zero.
    pub const EPSILON: f64 = 1e-9;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> f64 {
        self.0.get(name).copied().unwrap_or(0.0)
    }

    /// The value as a whole number of things.
    pub fn count(&self, name: &str) -> u32 {
        self.get(name).round() as u32
    }

    pub fn add(&mut self, name: &str, amount: impl Into<f64>) {
        let amount = amount.into();
        if amount == 0.0 || !amount.is_finite() {
            return;
        }
        match self.0.get_mut(name) {
            Some(sum) => *sum += amount,
            None => drop(self.0.insert(name.into(), amount)),
        }
    }

    /// Adds `factor` times `other`, and drops the names that come to zero.
    pub fn add_all(&mut self, other: &Counts, factor: f64) {
        other.0.iter().for_each(|(name, amount)| self.add(name, factor * amount));
        self.0.retain(|_, sum| sum.abs() >= Counts::EPSILON);
    }

    /// Rounds gauges so that the store's sums are exact, and so return to zero.
    pub(crate) fn round(&mut self) {
        const FINE: f64 = (1 << 30) as f64;
        self.0.retain(|name, amount| {
            let is_fraction = name.ends_with(".usd") || name == "lease";
            *amount = if is_fraction { (*amount * FINE).floor() / FINE } else { amount.round() };
            *amount != 0.0
        });
    }

    pub(crate) fn plus(mut self, other: &Counts) -> Counts {
        self.add_all(other, 1.0);
        self
    }

    pub(crate) fn minus(mut self, other: &Counts) -> Counts {
        self.add_all(other, -1.0);
        self
    }

    pub(crate) fn with_prefix(&self, prefix: &str) -> Counts {
        Counts(self.0.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(name, n)| (name.clone(), *n)).collect())
    }

    pub(crate) fn get_in(&self, name: &str, unit: &str) -> f64 {
        if self.is_empty() { 0.0 } else { self.get(&format!("{name}.{unit}")) }
    }

    pub(crate) fn add_in(&mut self, name: &str, unit: &str, amount: f64) {
        if amount != 0.0 {
            self.add(&format!("{name}.{unit}"), amount);
        }
    }

    pub(crate) fn amount(&self, name: &str) -> Amount {
        Amount { tokens: self.get_in(name, "tokens").max(0.0), usd: self.get_in(name, "usd").max(0.0) }
    }

    pub(crate) fn add_amount(&mut self, name: &str, amount: Amount) {
        self.add_in(name, "tokens", amount.tokens);
        self.add_in(name, "usd", amount.usd);
    }
}
