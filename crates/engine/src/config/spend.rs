//! Validates the file's budgets, prices and alerts.

use tidegate_policy::{Amount, Price, Scope};
use toml::Spanned;
use wildmatch::WildMatch;

use super::environment::Variables;
use super::resolve::secret_in;
use super::text::{SpanError, error_at};
use super::units::Dollars;
use super::{ModelPrice, PriceRule, UnknownModels, Webhook, file};
use crate::budget_text::tenant_name;
use crate::identity::identity_of;
use tidegate_policy::BudgetPeriod;

#[derive(Clone, Debug)]
pub struct BudgetRule {
    pub scope: Scope,
    /// Each matching name gets its own budget. An API key is named by its hash.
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
    let given = entry.get_ref();
    if given.usd.is_none() && given.tokens.is_none() {
        return Err(error_at(entry, "a budget needs `usd` or `tokens`"));
    }
    let names = match (given.scope, &given.names, &given.key_env) {
        (_, None, None) => vec![WildMatch::new("*")],
        (Scope::Key, None, Some(name)) => {
            vec![WildMatch::new(&tenant_name(identity_of(secret_in(name, variable)?.as_bytes())))]
        }
        (Scope::Agent | Scope::Task | Scope::Key, Some(names), None) if !names.is_empty() => {
            names.iter().map(|name| WildMatch::new(name.trim())).collect()
        }
        _ => {
            return Err(error_at(
                entry,
                "`names` lists agents, tasks or Tidegate's keys, and `key_env` singles out a provider's key; each needs that `scope`",
            ));
        }
    };
    if let Some(usd) = given.usd.as_ref().filter(|usd| usd.get_ref().0 == 0.0) {
        return Err(error_at(usd, "a budget must be above zero"));
    }
    let tokens = given.tokens.map_or(f64::INFINITY, |count| count.0 as f64);
    let limit = Amount { tokens, usd: given.usd.as_ref().map_or(f64::INFINITY, |usd| usd.get_ref().0) };
    Ok(BudgetRule { scope: given.scope, names, period: given.period, limit })
}

fn token_prices(input: f64, output: f64, cache_read: Option<Dollars>, cache_write: Option<Dollars>) -> Price {
    let [cache_read, cache_write] = [cache_read, cache_write].map(|usd| usd.map_or(input, |usd| usd.0));
    let long_cache_write = if cache_write > input { cache_write.max(2.0 * input) } else { cache_write };
    Price { input, cache_read, cache_write, long_cache_write, output, ..Price::default() }
}

pub(super) fn price(models: &str, given: &file::Price) -> PriceRule {
    PriceRule {
        models: WildMatch::new(models.trim()),
        price: ModelPrice {
            price: token_prices(given.input.0, given.output.0, given.cache_read, given.cache_write),
            max_output: given.max_output.map(|count| count.0),
            max_input: given.max_input.map(|count| count.0),
            ..ModelPrice::default()
        },
    }
}

pub(super) fn unknown_models(given: &file::UnknownModels) -> UnknownModels {
    let usual = UnknownModels::default().price;
    let output = given.output.map_or(usual.output, |usd| usd.0);
    let price = given.input.map_or(Price { output, ..usual }, |input| token_prices(input.0, output, None, None));
    UnknownModels { price, refuse: given.refuse }
}

/// Reads a setting that is given either as text or, because it may hold a password, as a variable's name.
pub(super) fn text_or_variable(
    text: &Option<Spanned<String>>,
    name: &Option<Spanned<String>>,
    variable: Variables,
) -> Result<Option<Spanned<String>>, SpanError> {
    match (text, name) {
        (Some(_), Some(name)) => Err(error_at(name, "this is given both as text and as a variable")),
        (None, Some(name)) => Ok(Some(Spanned::new(name.span(), secret_in(name, variable)?))),
        (text, None) => Ok(text.clone()),
    }
}

pub(super) fn webhook(given: &file::Alerts, variable: Variables) -> Result<Option<Webhook>, SpanError> {
    let secret = given.secret_env.as_ref().map(|name| secret_in(name, variable)).transpose()?;
    let url = text_or_variable(&given.webhook, &given.webhook_env, variable)?;
    url.map(|url| Webhook::new(url.get_ref(), secret.as_deref()).map_err(|error| error_at(&url, error))).transpose()
}
