//! One Tidegate key as the file has it, and the checks on it.

use serde::{Deserialize, Serialize};
use tidegate_policy::{Amount, BudgetPeriod, ConfiguredLimits, Limit, Period, Priority, Refill, Resource, Source};
use wildmatch::WildMatch;

use super::{Expiry, Grant, Role};
use crate::hash::short_hash;

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyEntry {
    pub name: String,
    pub blake3: String,
    #[serde(default)]
    pub role: Role,
    pub team: Option<String>,
    /// Patterns for the models and routes that the key may request. Empty allows all.
    #[serde(default)]
    pub routes: Vec<String>,
    /// Patterns for the targets that the key may never reach, even through a route.
    #[serde(default)]
    pub except: Vec<String>,
    pub max_profile: Option<Priority>,
    /// `usd` and `tokens` are the key's budget for each `period`.
    pub usd: Option<f64>,
    pub tokens: Option<u64>,
    pub period: Option<BudgetPeriod>,
    /// Requests and tokens per minute.
    pub rpm: Option<u64>,
    pub tpm: Option<u64>,
    #[serde(default)]
    pub shared: bool,
    #[serde(default)]
    pub passthrough: bool,
    pub created: Option<String>,
    pub expires: Option<Expiry>,
    /// The hash of the key's first secret, once it has been rotated. It keeps the caller's identity the same.
    pub first_blake3: Option<String>,
    /// The secret that the last rotation replaced, if it was given a grace period, and when that ends.
    pub replaced_blake3: Option<String>,
    pub replaced_expires: Option<Expiry>,
}

fn check_name(name: &str, owner: &str) -> Result<(), String> {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.@".contains(character);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_allowed) {
        return Err(format!("a {owner}'s name has 1 to {MAX_NAME_BYTES} ASCII letters, digits, `-`, `_`, `.` and `@`"));
    }
    Ok(())
}

impl KeyEntry {
    pub(super) fn parse_hash(&self, hex: &str) -> Result<blake3::Hash, String> {
        blake3::Hash::from_hex(hex)
            .map_err(|_| format!("the key `{}`: `blake3` must be 64 hexadecimal digits", self.name))
    }

    fn rate_limits(&self) -> ConfiguredLimits {
        let rate = |(resource, amount): (Resource, Option<u64>)| {
            let limit =
                Limit { resource, period: Period::Minute, amount: amount? as f64, source: Source::Configuration };
            // A window never lets any minute exceed the limit, as a bucket would after a burst.
            Some((limit, Refill::Window))
        };
        let rates =
            [(Resource::Requests, self.rpm), (Resource::Tokens, self.tpm)].into_iter().filter_map(rate).collect();
        ConfiguredLimits { rates, concurrency: None }
    }

    pub(super) fn grant(&self) -> Result<Grant, String> {
        check_name(&self.name, "key")?;
        let invalid = |what: &str| format!("the key `{}`: {what}", self.name);
        self.team.iter().try_for_each(|team| check_name(team, "team")).map_err(|what| invalid(&what))?;
        let first_hash = self.parse_hash(self.first_blake3.as_ref().unwrap_or(&self.blake3))?;
        if self.rpm == Some(0) || self.tpm == Some(0) {
            return Err(invalid("a rate limit must be above zero"));
        }
        if self.tokens == Some(0) || self.usd.is_some_and(|usd| !usd.is_finite() || usd <= 0.0) {
            return Err(invalid("a budget must be above zero"));
        }
        let tokens = self.tokens.map_or(f64::INFINITY, |tokens| tokens as f64);
        let limit = Amount { tokens, usd: self.usd.unwrap_or(f64::INFINITY) };
        let budget = match (self.period, self.usd.is_some() || self.tokens.is_some()) {
            (Some(period), true) => Some((period, limit)),
            (None, false) => None,
            _ => return Err(invalid("a budget needs a `period`, and `usd` or `tokens`")),
        };
        let limits = self.rate_limits();
        let is_restricted = !(self.routes.is_empty()
            && self.except.is_empty()
            && self.max_profile.is_none()
            && limits.rates.is_empty());
        if self.role != Role::Agent && (is_restricted || budget.is_some() || self.shared || self.passthrough) {
            return Err(invalid(
                "only an agent's key calls models, so only that has routes, a profile, a budget or rate limits",
            ));
        }
        if self.role == Role::Admin && self.team.is_some() {
            return Err(invalid(
                "an admin acts on the whole fleet, so it has no team; a viewer can be confined to one",
            ));
        }
        let patterns = |texts: &[String]| texts.iter().map(|text| WildMatch::new(text.trim())).collect();
        Ok(Grant {
            name: self.name.clone(),
            role: self.role,
            team: self.team.clone(),
            expires: self.expires,
            hash: self.parse_hash(&self.blake3)?,
            is_replaced: false,
            tenant: short_hash([&first_hash.as_bytes()[..]]),
            allowed_routes: patterns(&self.routes),
            forbidden_targets: patterns(&self.except),
            max_profile: self.max_profile.unwrap_or(Priority::Interactive),
            budget,
            limits,
            shared: self.shared,
            passthrough: self.passthrough,
        })
    }
}
