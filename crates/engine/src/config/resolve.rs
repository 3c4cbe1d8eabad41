//! Validates a parsed file, and fills in its defaults.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tidegate_policy::{Priority, Profile, RetryPolicy};
use tidegate_store::RedisAddress;
use toml::Spanned;

use super::environment::Variables;
use super::text::{ConfigError, SpanError, error_at, parse_toml};
use super::units::{ByteSize, Seconds, above_zero};
use super::{Settings, Timeouts, file, guards, providers, routes, secrets, spend};

const DEFAULT_FLEX_PATIENCE: Duration = Duration::from_secs(60);

impl Settings {
    /// `variable` looks up an environment variable. Relative paths in the text are resolved against `folder`.
    pub fn from_toml(
        text: &str,
        folder: &Path,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Settings, ConfigError> {
        let file = parse_toml(text)?;
        let settings = secrets::check_all_set(&file, &variable).and_then(|()| resolve(file, folder, &variable));
        settings.map_err(|error| error.located(text))
    }

    /// Leaves out the providers' API keys, the store and the webhook, so it works when no secret is set.
    pub(super) fn offline_from_toml(text: &str, folder: &Path) -> Result<Settings, ConfigError> {
        const PLACEHOLDER: &str = "placeholder";
        let mut file = parse_toml::<file::File>(text)?;
        file.providers.values_mut().for_each(|provider| provider.replace_secrets(PLACEHOLDER));
        (file.server.redis, file.server.redis_env, file.alerts) = Default::default();
        let variable =
            |name: &str| if name == PLACEHOLDER { Some(name.into()) } else { super::environment::variable(name) };
        resolve(file, folder, &variable).map_err(|error| error.located(text))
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
        settings.providers.extend(providers::providers(&name, raw, folder, variable)?);
    }
    for (name, raw) in in_file_order(file.routes) {
        settings.route_patterns.extend(name.get_ref().contains('*').then(|| name.get_ref().clone()));
        if raw.targets.get_ref().is_empty() {
            settings.closed_routes.push(name.into_inner());
            continue;
        }
        let route = routes::route(&name, &raw, &settings.providers)?;
        settings.routes.insert(name.into_inner(), route);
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
pub(super) fn timeout_overrides(raw: &file::Timeouts) -> Result<Timeouts, SpanError> {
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

/// The name of a provider or profile must be safe to use in headers and model names.
pub(super) fn validate_name(name: &Spanned<String>) -> Result<String, SpanError> {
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
    let flex_for = match (raw.tier, &raw.fallback_after) {
        (Some(file::Tier::Flex), after) => {
            Some(after.as_ref().map_or(DEFAULT_FLEX_PATIENCE, |after| after.get_ref().0))
        }
        (_, Some(after)) => return Err(error_at(after, "in a profile, `fallback_after` goes with `tier = \"flex\"`")),
        (_, None) => None,
    };
    Ok(Profile {
        flex_for,
        priority: raw.queue.unwrap_or(base.priority),
        retry,
        max_wait: or(raw.max_wait, base.max_wait),
        attempts_configured: raw.max_retries.is_some(),
        backoff_configured: raw.backoff.or(raw.max_backoff).is_some() || raw.factor.is_some(),
    })
}
