//! Learning a provider's limits from what it says.
//!
//! Headers feed a [`Mirror`] of each counter. A refusal that no header explains feeds a [`Stated`] limit if it
//! names one, and a [`Pace`] or a number of [`Slots`] if it does not. [`Refusals`] keeps stray ones from teaching
//! anything, and [`Trust`] has every lesson tested.

mod ledger;
mod mirror;
mod pace;
mod refusals;
mod shape;
mod slots;
mod stated;
mod trust;

use serde::{Deserialize, Serialize};

pub(crate) use ledger::{Ledger, Sent};
pub(crate) use mirror::Mirror;
pub(crate) use pace::Pace;
pub(crate) use refusals::Refusals;
pub(crate) use slots::{Crowding, Slots};
pub(crate) use stated::Stated;
pub(crate) use trust::{MAX_UNTESTED, Trust};

use crate::{Period, Resource};

/// A figure that a provider has rounded.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub low: f64,
    pub high: f64,
}

/// One counter as a reply's headers show it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub resource: Resource,
    /// The period, if the header's name gives it.
    pub period: Option<Period>,
    /// A project's own limit, beside its organisation's.
    pub project: bool,
    pub limit: Option<f64>,
    pub remaining: Range,
    /// Seconds until the allowance is full again.
    pub reset: Option<Range>,
}
