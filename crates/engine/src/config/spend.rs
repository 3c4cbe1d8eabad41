//! Validates the file's budgets, prices and alerts.

use tidegate_policy::{Amount, BudgetPeriod, Price, Scope};
use toml::Spanned;
use wildmatch::WildMatch;

use super::environment::Variables;
use super::secrets::secret_from_env;
use super::text::{SpanError, error_at};
use super::units::Dollars;
use super::{ModelPrice, PriceRule, UnknownModels, Webhook, file};
use crate::budget_text::tenant_name;
use crate::identity::identity_hash;

#[derive(Clone, Debug)]
pub struct BudgetRule {
    pub scope: Scope,
    /// Each matching name gets its own budget. For an API key, the name is its hash.
    pub names: Vec<WildMatch>,
    pub period: BudgetPeriod,
    pub limit: Amount,
}

impl BudgetRule {
    pub(crate) fn covers(&self, scope: Scope, name: &str) -> bool {
        self.scope == scope && self.names.iter().any(|pattern| pattern.matches(name))
    }
}

pub(super) fn budget(entry: &Spanned<file::Budget>, variable: Variables) -> Result<BudgetRule, SpanError> {
    let raw = entry.get_ref();
    if raw.usd.is_none() && raw.tokens.is_none() {
        return Err(error_at(entry, "a budget needs `usd` or `tokens`"));
    }
    let names = match (raw.scope, &raw.names, &raw.key_env) {
        (_, None, None) => vec![WildMatch::new("*")],
        (Scope::Key, None, Some(name)) => {
            vec![WildMatch::new(&tenant_name(identity_hash(secret_from_env(name, variable)?.as_bytes())))]
        }
        (Scope::Team | Scope::Key | Scope::Agent | Scope::Task, Some(names), None) if !names.is_empty() => {
            names.iter().map(|name| WildMatch::new(name.trim())).collect()
        }
        _ => {
            let message = "`names` lists teams, agents, tasks or Tidegate's keys, and `key_env` singles out a provider's \
                           key; each needs that `scope`";
            return Err(error_at(entry, message));
        }
    };
    if let Some(usd) = raw.usd.as_ref().filter(|usd| usd.get_ref().0 == 0.0) {
        return Err(error_at(usd, "a budget must be above zero"));
    }
    let tokens = raw.tokens.map_or(f64::INFINITY, |count| count.0 as f64);
    let limit = Amount { tokens, usd: raw.usd.as_ref().map_or(f64::INFINITY, |usd| usd.get_ref().0) };
    Ok(BudgetRule { scope: raw.scope, names, period: raw.period, limit })
}

fn token_prices(input: f64, output: f64, cache_read: Option<Dollars>, cache_write: Option<Dollars>) -> Price {
    let [cache_read, cache_write] = [cache_read, cache_write].map(|usd| usd.map_or(input, |usd| usd.0));
    let long_cache_write = if cache_write > input { cache_write.max(2.0 * input) } else { cache_write };
    Price { input, cache_read, cache_write, long_cache_write, output, ..Price::default() }
}

pub(super) fn price(models: &str, raw: &file::Price) -> PriceRule {
    let price = ModelPrice {
        price: token_prices(raw.input.0, raw.output.0, raw.cache_read, raw.cache_write),
        max_output: raw.max_output.map(|count| count.0),
        max_input: raw.max_input.map(|count| count.0),
        ..ModelPrice::default()
    };
    let [cache_read, cache_write] = [raw.cache_read, raw.cache_write].map(|usd| usd.map(|usd| usd.0));
    PriceRule { models: WildMatch::new(models.trim()), price, cache_read, cache_write }
}

pub(super) fn unknown_models(raw: &file::UnknownModels) -> UnknownModels {
    let default = UnknownModels::default().price;
    let output = raw.output.map_or(default.output, |usd| usd.0);
    let price = raw.input.map_or(Price { output, ..default }, |input| token_prices(input.0, output, None, None));
    UnknownModels { price, refuse: raw.refuse }
}

/// Reads a setting that may hold a password, and so can be given either as text or by an environment variable's name.
pub(super) fn text_or_variable(
    text: &Option<Spanned<String>>,
    name: &Option<Spanned<String>>,
    variable: Variables,
) -> Result<Option<Spanned<String>>, SpanError> {
    match (text, name) {
        (Some(_), Some(name)) => Err(error_at(name, "this is given both as text and as a variable")),
        (None, Some(name)) => Ok(Some(Spanned::new(name.span(), secret_from_env(name, variable)?))),
        (text, None) => Ok(text.clone()),
    }
}

pub(super) fn webhook(raw: &file::Alerts, variable: Variables) -> Result<Option<Webhook>, SpanError> {
    let secret = raw.secret_env.as_ref().map(|name| secret_from_env(name, variable)).transpose()?;
    let url = text_or_variable(&raw.webhook, &raw.webhook_env, variable)?;
    url.map(|url| Webhook::new(url.get_ref(), secret.as_deref()).map_err(|error| error_at(&url, error))).transpose()
}
