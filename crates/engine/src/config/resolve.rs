//! Validates a parsed file, and fills in its defaults.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tidegate_policy::{
    ConfiguredLimits, Limit, Metering, Period, Priority, Profile, Refill, Resource, RetryPolicy, Source,
};
use tidegate_store::RedisAddress;
use tidegate_wire::Dialect;
use toml::Spanned;
use wildmatch::WildMatch;

use super::environment::Variables;
use super::text::{ConfigError, SpanError, error_at, parse_toml};
use super::units::{ByteSize, Seconds, above_zero, saturating_u32};
use super::{BaseUrl, Key, Kind, LimitGroup, Provider, Settings, Timeouts, file, guards, routes, spend};
use crate::hash::short_hash;

impl Settings {
    /// `variable` looks up an environment variable. Relative paths in the text are resolved against `folder`.
    pub fn from_toml(
        text: &str,
        folder: &Path,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Settings, ConfigError> {
        resolve(parse_toml(text)?, folder, &variable).map_err(|error| error.located(text))
    }

    /// Reads only the paths of the Tidegate key file and the data directory, so it works when the environment variables
    /// for secrets are not set.
    pub(super) fn paths_from_toml(text: &str, folder: &Path) -> Result<Settings, ConfigError> {
        Ok(resolve_paths(&parse_toml::<file::File>(text)?.server, folder))
    }

    /// Like `paths_from_toml`, and also reads the address of Redis.
    pub(super) fn store_from_toml(text: &str, folder: &Path) -> Result<Settings, ConfigError> {
        let server = parse_toml::<file::File>(text)?.server;
        let redis = resolve_redis(&server, &super::environment::variable).map_err(|error| error.located(text))?;
        Ok(Settings { redis, ..resolve_paths(&server, folder) })
    }
}

fn resolve_redis(server: &file::Server, variable: Variables) -> Result<Option<RedisAddress>, SpanError> {
    let url = spend::text_or_variable(&server.redis, &server.redis_env, variable)?;
    url.map(|url| url.get_ref().parse().map_err(|error| error_at(&url, error))).transpose()
}

fn resolve_paths(server: &file::Server, folder: &Path) -> Settings {
    let [keys, data_dir] = [&server.keys, &server.data_dir].map(|path| path.as_ref().map(|path| locate(folder, path)));
    Settings { keys, data_dir, ..Settings::default() }
}

/// Expands a leading `~`, or else resolves `path` against `folder`.
pub(super) fn locate(folder: &Path, path: impl AsRef<Path>) -> PathBuf {
    match (path.as_ref().strip_prefix("~"), dirs::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

fn resolve(file: file::File, folder: &Path, variable: Variables) -> Result<Settings, SpanError> {
    let mut settings = resolve_paths(&file.server, folder);
    set_sizes(&mut settings, &file.server);
    settings.redis = resolve_redis(&file.server, variable)?;
    let file::Server { listen, tls_cert, tls_key, .. } = file.server;
    settings.listen = listen.unwrap_or(settings.listen);
    settings.tls = match (tls_cert, tls_key) {
        (Some(chain), Some(key)) => Some((locate(folder, chain.get_ref()), locate(folder, key.get_ref()))),
        (Some(one), None) | (None, Some(one)) => return Err(error_at(&one, "TLS needs both `tls_cert` and `tls_key`")),
        (None, None) => None,
    };
    let raw = file.timeouts;
    settings.timeouts = Timeouts::read(&raw)?;
    settings.unread_timeout = above_zero(&raw.unread)?.unwrap_or(settings.unread_timeout);
    settings.reservation_idle = above_zero(&raw.reservation)?.unwrap_or(settings.reservation_idle);
    settings.saturated_after = above_zero(&file.alerts.saturated_after)?.unwrap_or(settings.saturated_after);
    settings.webhook = spend::webhook(&file.alerts, variable)?;
    settings.budgets = file.budgets.iter().map(|entry| spend::budget(entry, variable)).collect::<Result<_, _>>()?;
    settings.unknown_models = spend::unknown_models(&file.unknown_models);
    settings.prices =
        in_file_order(file.prices).iter().map(|(models, raw)| spend::price(models.get_ref(), raw)).collect();
    for (name, raw) in in_file_order(file.providers) {
        settings.providers.push(provider(&name, raw, folder, variable)?);
    }
    for (name, raw) in &file.routes {
        settings.routes.insert(validate_name(name)?, routes::route(raw, &settings.providers)?);
    }
    settings.cache = routes::cache(&file.cache, &settings.providers)?;
    settings.breaker = guards::breaker_rules(&file.breaker)?;
    settings.guards = guards::guard_rules(&file.guards)?;
    for (name, raw) in file.profiles {
        let name = validate_name(&name)?;
        let built_in_priority = settings.profiles.get(&*name).map(|profile| profile.priority);
        if let Some(connect) = &raw.timeouts.connect {
            return Err(error_at(connect, "profiles share their connections, so set `connect` for the provider"));
        }
        settings.profile_timeouts.insert(name.as_str().into(), timeout_overrides(&raw.timeouts)?);
        settings.profiles.insert(name.into(), profile(built_in_priority, &raw)?);
    }
    Ok(settings)
}

/// Sets the size limits. `max_queue` is capped at four fifths of `max_body_memory`, to leave room for calls that need
/// not wait. The default `max_body_memory` is raised if `max_queue` or `max_body` needs more.
fn set_sizes(settings: &mut Settings, server: &file::Server) {
    let or = |raw: Option<ByteSize>, default| raw.map_or(default, |size| size.0);
    let (body, queue) = (or(server.max_body, settings.max_body_bytes), or(server.max_queue, settings.max_queue_bytes));
    let memory = or(server.max_body_memory, settings.max_body_memory_bytes.max(queue + queue / 4).max(4 * body));
    (settings.max_body_bytes, settings.max_body_memory_bytes) = (body, memory);
    settings.max_queue_bytes = queue.min(memory - memory / 5);
    settings.max_stored_answers_bytes = or(server.max_stored_answers, settings.max_stored_answers_bytes);
}

/// The timeouts of one provider or profile.
fn timeout_overrides(raw: &file::Timeouts) -> Result<Timeouts, SpanError> {
    if let Some(misplaced) = raw.unread.as_ref().or(raw.reservation.as_ref()) {
        return Err(error_at(misplaced, "this is one timeout for all calls, so it belongs under [timeouts]"));
    }
    Timeouts::read(raw)
}

fn in_file_order<T>(table: BTreeMap<Spanned<String>, T>) -> Vec<(Spanned<String>, T)> {
    let mut entries: Vec<_> = table.into_iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    entries
}

/// The name of a provider, route or profile must be safe to use in headers and model names.
fn validate_name(name: &Spanned<String>) -> Result<String, SpanError> {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    if name.get_ref().is_empty() || !name.get_ref().chars().all(is_allowed) {
        return Err(error_at(name, "a name may hold only ASCII letters, digits, `-`, `_` and `.`"));
    }
    Ok(name.get_ref().clone())
}

fn profile(built_in_priority: Option<Priority>, raw: &file::Profile) -> Result<Profile, SpanError> {
    let base = Profile::of(built_in_priority.or(raw.queue).unwrap_or(Priority::Standard));
    let or = |raw: Option<Seconds>, default| raw.map_or(default, |seconds| seconds.0);
    let retry = RetryPolicy {
        max_retries: raw.max_retries.unwrap_or(base.retry.max_retries),
        backoff: or(raw.backoff, base.retry.backoff),
        factor: raw.factor.as_ref().map_or(base.retry.factor, |factor| *factor.get_ref()),
        max_backoff: or(raw.max_backoff, base.retry.max_backoff),
        jitter: or(raw.jitter, base.retry.jitter),
        respect_retry_after: raw.respect_retry_after.unwrap_or(base.retry.respect_retry_after),
    };
    if let (Err(error), Some(factor)) = (retry.validate(), &raw.factor) {
        return Err(error_at(factor, error));
    }
    Ok(Profile {
        priority: raw.queue.unwrap_or(base.priority),
        retry,
        max_wait: or(raw.max_wait, base.max_wait),
        attempts_configured: raw.max_retries.is_some(),
        backoff_configured: raw.backoff.or(raw.max_backoff).is_some() || raw.factor.is_some(),
    })
}

fn provider(
    name: &Spanned<String>,
    raw: file::Provider,
    folder: &Path,
    variable: Variables,
) -> Result<Provider, SpanError> {
    let kind = raw.kind;
    let missing_url = || error_at(name, format!("kind `{}` needs a `base_url`", kind.name()));
    let base = match &raw.base_url {
        Some(url) => url.get_ref().parse::<BaseUrl>().map_err(|error| error_at(url, error))?,
        None => kind.default_url().ok_or_else(missing_url)?,
    };
    let exact_tokens = raw.exact_tokens.filter(|exact| *exact.get_ref());
    if let Some(exact) = exact_tokens.as_ref().filter(|_| kind.dialect() != Dialect::OpenAi) {
        return Err(error_at(exact, "only OpenAI's tokenizers are public, so this provider's counts stay estimates"));
    }
    let mut limits: Vec<LimitGroup> = Vec::new();
    for entry in &raw.limits {
        let group = limit_group(entry, name.get_ref(), kind)?;
        let covered = |pattern: &&WildMatch| limits.iter().any(|earlier| earlier.covers(&pattern.to_string()));
        if let Some(pattern) = group.models.iter().find(covered) {
            let advice = "a model goes by the first entry that matches, so put the narrower entry first or merge them";
            return Err(error_at(entry, format!("an earlier entry already covers `{pattern}`; {advice}")));
        }
        limits.push(group);
    }
    let key = match (&raw.api_key_env, &raw.api_key_file) {
        (Some(_), Some(path)) => return Err(error_at(path, "this provider has both `api_key_env` and `api_key_file`")),
        (Some(name), None) => Some(key_from_env(name, kind, variable)?),
        (None, Some(path)) => Some(key_in_file(path, kind, folder)?),
        (None, None) => None,
    };
    let default = Provider::implied(&validate_name(name)?, kind, base);
    Ok(Provider {
        configured: true,
        key,
        metering: Metering {
            rule: raw.charges.unwrap_or(default.metering.rule),
            input: raw.counts_input_as.unwrap_or(default.metering.input),
            output_weight: raw.output_weight.map_or(default.metering.output_weight, Into::into),
        },
        exact_tokens: exact_tokens.is_some(),
        limits,
        timeouts: timeout_overrides(&raw.timeouts)?,
        deployments: raw.deployments,
        ..default
    })
}

pub(super) fn secret_from_env(name: &Spanned<String>, variable: Variables) -> Result<String, SpanError> {
    let secret = variable(name.get_ref()).map(|secret| secret.trim().to_owned()).filter(|secret| !secret.is_empty());
    secret.ok_or_else(|| {
        // Do not echo a value that does not look like a variable's name: it may be the API key itself.
        if name.get_ref().chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_') {
            error_at(name, format!("the environment variable {} is not set", name.get_ref()))
        } else {
            error_at(name, "no environment variable has this name; this takes a variable's name, not a key")
        }
    })
}

fn key_from_env(name: &Spanned<String>, kind: Kind, variable: Variables) -> Result<Key, SpanError> {
    Key::new(kind, &format!("${}", name.get_ref()), &secret_from_env(name, variable)?)
        .ok_or_else(|| error_at(name, format!("the key in {} holds a line break or control character", name.get_ref())))
}

fn key_in_file(configured_path: &Spanned<String>, kind: Kind, folder: &Path) -> Result<Key, SpanError> {
    let path = locate(folder, configured_path.get_ref());
    if !path.exists() {
        // Do not echo the value: it may be the API key itself.
        return Err(error_at(configured_path, "there is no such file; this takes a path, not a key"));
    }
    Key::in_file(kind, configured_path.get_ref(), path).map_err(|message| error_at(configured_path, message))
}

fn limit_group(entry: &Spanned<file::Limits>, provider: &str, kind: Kind) -> Result<LimitGroup, SpanError> {
    let raw = entry.get_ref();
    let models = match &raw.models {
        Some(models) if models.get_ref().is_empty() => {
            return Err(error_at(models, "this list names no model; leave it out to cover them all"));
        }
        Some(models) => models.get_ref().iter().map(|pattern| WildMatch::new(pattern.trim())).collect(),
        None => vec![WildMatch::new("*")],
    };
    let burst = above_zero(&raw.burst)?.map(|burst| burst.as_secs_f64());
    if let Some(at) = &raw.burst
        && (raw.refill == Some(file::Refill::Window) || burst.is_some_and(|burst| !(0.1..=60.0).contains(&burst)))
    {
        return Err(error_at(at, "`burst` is from 0.1 to 60 s, and only for `refill = \"continuous\"`"));
    }
    let refill = |resource, period| match (period, raw.refill, burst) {
        (Period::Day, ..) => raw.midnight.map_or(kind.refill(resource, period), Refill::AtMidnight),
        (_, Some(file::Refill::Window), _) => Refill::Window,
        (_, None, None) => kind.refill(resource, period),
        (_, _, burst) => Refill::Continuous { burst: burst.unwrap_or(60.0) },
    };
    let by_period = [
        (Period::Minute, [raw.rpm, raw.tpm, raw.input_tpm, raw.output_tpm]),
        (Period::Day, [raw.rpd, raw.tpd, raw.input_tpd, raw.output_tpd]),
    ];
    let mut limits = ConfiguredLimits::default();
    for (period, counts) in by_period {
        for (resource, count) in Resource::ALL.into_iter().zip(counts) {
            let limit =
                count.map(|count| Limit { resource, period, amount: count.0 as f64, source: Source::Configuration });
            limits.rates.extend(limit.map(|limit| (limit, refill(resource, period))));
        }
    }
    limits.concurrency = saturating_u32(raw.concurrency);
    let mut group = LimitGroup { models, limits, name_hash: 0 };
    group.name_hash = short_hash([provider.as_bytes(), group.name().as_bytes()]);
    Ok(group)
}
