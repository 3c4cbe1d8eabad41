//! Writes the imported settings as TOML.

use indexmap::{IndexMap, IndexSet};
use toml_edit::{Array, ArrayOfTables, DocumentMut, InlineTable, Item, Table, Value};

use super::deployment::{LIMITS, PRICES, Price, SIZES};
use super::providers::Provider;
use super::routes::Tier;
use super::settings::General;

/// A list that is longer than this gets a line for each item.
const MAX_LIST_WIDTH: usize = 100;

pub fn comment(text: &str) -> String {
    text.lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect::<String>() + "\n"
}

pub fn document(general: &General, providers: &[Provider], routes: &IndexMap<String, Vec<Tier>>) -> DocumentMut {
    let prices = providers.iter().flat_map(|provider| {
        provider.prices.iter().map(|(model, own)| (format!("{}/{model}", provider.name), price(own)))
    });
    let (redis_key, redis) = general.redis.clone().map_or(("redis", None), |(key, value)| (key, Some(value.into())));
    let max_body = general.max_body_mb.map(|megabytes| format!("{megabytes}MB").into());
    let retries =
        table([("max_retries", general.retries.map(Value::from)), ("backoff", general.backoff.map(duration))]);
    let breaker = table([
        ("enabled", (!general.has_breaker).then(|| false.into())),
        ("failures", general.breaker_failures.map(Value::from)),
        ("cooldown", general.cooldown.map(duration)),
    ]);
    let timeouts = [("reply", general.timeout.map(duration)), ("first_content", general.stream_timeout.map(duration))];
    let budget = general.budget.map(|(period, dollars)| {
        table([("scope", Some("fleet".into())), ("period", Some(period.into())), ("usd", Some(number(dollars)))])
    });
    let mut document = DocumentMut::new();
    document.extend([
        ("providers", self::providers(providers)),
        ("routes", tables(routes.iter().map(|(name, tiers)| (name.clone(), route(tiers))))),
        ("prices", tables(prices)),
        ("profiles", tables([("standard".into(), retries)])),
        ("timeouts", table(timeouts).into()),
        ("breaker", breaker.into()),
        ("budgets", ArrayOfTables::from_iter(budget).into()),
        ("alerts", table([("webhook_env", general.webhook.as_ref().map(Value::from))]).into()),
        ("server", table([(redis_key, redis), ("max_body", max_body)]).into()),
    ]);
    document
}

/// A table of the settings that have a value. If none has, the table is not written.
fn table<'a>(settings: impl IntoIterator<Item = (&'a str, Option<Value>)>) -> Table {
    let mut table: Table = settings.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    table.set_implicit(true);
    table
}

fn tables(children: impl IntoIterator<Item = (String, Table)>) -> Item {
    let mut parent = table([]);
    parent.extend(children);
    parent.into()
}

fn inline<'a, V: Into<Value>>(pairs: impl IntoIterator<Item = (&'a String, V)>) -> Option<Value> {
    let table: InlineTable = pairs.into_iter().map(|(key, value)| (key.as_str(), value)).collect();
    (!table.is_empty()).then(|| table.into())
}

fn list<V: Into<Value>>(items: impl IntoIterator<Item = V>) -> Value {
    let mut array: Array = items.into_iter().collect();
    if array.len() > 1 && array.to_string().len() > MAX_LIST_WIDTH {
        array.iter_mut().for_each(|item| item.decor_mut().set_prefix("\n    "));
        array.set_trailing_comma(true);
        array.set_trailing("\n");
    }
    array.into()
}

fn one_or_list<'a>(items: impl IntoIterator<Item = &'a String>) -> Option<Value> {
    let items: Vec<_> = items.into_iter().collect();
    if items.len() > 1 { Some(Value::from_iter(items)) } else { items.first().map(|item| Value::from(*item)) }
}

fn number(number: f64) -> Value {
    if number.fract() == 0.0 { (number as i64).into() } else { number.into() }
}

fn duration(seconds: f64) -> Value {
    format!("{seconds}s").into()
}

pub fn providers(providers: &[Provider]) -> Item {
    tables(providers.iter().map(|own| (own.name.clone(), provider(own))))
}

fn provider(provider: &Provider) -> Table {
    let connection = &provider.connection;
    let headers = |pairs: &[(String, String)]| inline(pairs.iter().map(|(name, value)| (name, value)));
    let timeouts = connection.timeouts.iter().map(|(name, milliseconds)| (*name, duration(*milliseconds as f64 / 1e3)));
    let timeouts = Some(InlineTable::from_iter(timeouts)).filter(|timeouts| !timeouts.is_empty());
    let start = [("kind", Some(connection.kind.into())), ("base_url", connection.url.as_ref().map(Value::from))];
    let settings = connection.settings.iter().map(|(key, value)| (*key, Some(value.into())));
    let mut output = table(start.into_iter().chain(settings).chain([
        ("api_key_env", one_or_list(&provider.keys)),
        ("headers", headers(&connection.headers)),
        ("headers_env", headers(&connection.secret_headers)),
        ("deployments", inline(&provider.base_models)),
        ("timeouts", timeouts.map(Value::from)),
    ]));
    let limits = provider.limits.iter().map(|(model, limits)| {
        let counts = LIMITS.iter().zip(limits).map(|((_, key), count)| (*key, count.map(Value::from)));
        table([("models", (model != "*").then(|| list([model])))].into_iter().chain(counts))
    });
    output.insert("limits", ArrayOfTables::from_iter(limits).into());
    output
}

fn route(tiers: &[Tier]) -> Table {
    let uneven = tiers.iter().filter(|tier| tier.len() > 1 && tier.values().any(|weight| *weight > 1));
    let weights = inline(uneven.flatten().map(|(target, weight)| (target, i64::from(*weight))));
    table([("targets", Some(list(tiers.iter().filter_map(|tier| one_or_list(tier.keys()))))), ("weights", weights)])
}

fn price(price: &Price) -> Table {
    let dollars = PRICES.iter().zip(price.dollars).map(|((_, key), dollars)| (*key, dollars.map(number)));
    table(dollars.chain(SIZES.iter().zip(price.sizes).map(|((_, key), size)| (*key, size.map(Value::from)))))
}

/// The environment variables that the file needs, each once.
pub fn variables(general: &General, providers: &[Provider]) -> Vec<String> {
    let mut names = IndexSet::new();
    for Provider { connection, keys, .. } in providers {
        names.extend(keys);
        names.extend(connection.settings.iter().filter(|(key, _)| key.ends_with("_env")).map(|(_, name)| name));
        names.extend(connection.secret_headers.iter().map(|(_, name)| name));
    }
    names.extend(general.redis.iter().filter(|(key, _)| key.ends_with("_env")).map(|(_, name)| name));
    names.into_iter().chain(&general.webhook).cloned().collect()
}
