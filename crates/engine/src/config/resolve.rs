//! Checks a file, and fills in its defaults.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tidegate_policy::{Ceiling, Limit, Metering, Period, Priority, Profile, Refill, Resource, RetryPolicy, Source};
use tidegate_wire::Dialect;
use toml::Spanned;
use wildmatch::WildMatch;

use super::environment::Variables;
use super::units::Seconds;
use super::{BaseUrl, Key, Kind, LimitGroup, Provider, Settings, Timeouts, file, protection, routes, spend};
use crate::route::short_hash;

/// Says where the fault is and never quotes the line, where someone may have pasted a key.
#[derive(Debug, thiserror::Error)]
#[error("line {line}, column {column}: {message}")]
pub struct ConfigError {
    pub line: usize,
    pub column: usize,
    pub message: String,
}

pub(super) struct Fault(Range<usize>, String);

pub(super) fn fault<T>(at: &Spanned<T>, message: impl ToString) -> Fault {
    Fault(at.span(), message.to_string())
}

impl Settings {
    /// `variable` looks up an environment variable.
    pub fn from_toml(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Settings, ConfigError> {
        let parsed =
            toml::from_str(text).map_err(|error| Fault(error.span().unwrap_or(0..0), explain(error.message())));
        parsed.and_then(|file| resolve(file, &variable)).map_err(|Fault(span, message)| {
            let before = &text[..text.floor_char_boundary(span.start)];
            let column = before.chars().rev().take_while(|character| *character != '\n').count() + 1;
            ConfigError { line: before.matches('\n').count() + 1, column, message }
        })
    }
}

fn explain(message: &str) -> String {
    if message.starts_with("unknown field `api_key`") {
        "keys do not belong in this file; name the variable that holds the key in `api_key_env`".into()
    } else if let Some((before, quoted)) = message.split_once(" string \"") {
        // The value may be a key in the wrong place.
        format!("{before} string{}", quoted.rsplit_once('"').map_or("", |(_, after)| after))
    } else {
        message.trim().into()
    }
}

fn resolve(file: file::File, variable: Variables) -> Result<Settings, Fault> {
    let mut settings = Settings::default();
    let file::Server { listen, data_dir, redis, redis_env, max_body, max_queue } = file.server;
    if let Some(listen) = listen {
        settings.listen_on(*listen.get_ref()).map_err(|error| fault(&listen, error))?;
    }
    settings.data_dir = data_dir;
    let redis = spend::text_or_variable(&redis, &redis_env, variable)?;
    settings.redis = redis.map(|url| url.get_ref().parse().map_err(|error| fault(&url, error))).transpose()?;
    settings.max_body_bytes = max_body.map_or(settings.max_body_bytes, |size| size.0);
    settings.max_queue_bytes = max_queue.map_or(settings.max_queue_bytes, |size| size.0);
    let (given, default) = (file.timeouts, settings.timeouts);
    settings.timeouts = Timeouts {
        connect: above_zero(&given.connect)?.unwrap_or(default.connect),
        reply: above_zero(&given.reply)?,
        first_content: above_zero(&given.first_content)?.unwrap_or(default.first_content),
        silence: above_zero(&given.silence)?.unwrap_or(default.silence),
        no_progress: above_zero(&given.no_progress)?.unwrap_or(default.no_progress),
    };
    settings.reservation_idle = above_zero(&given.reservation)?.unwrap_or(settings.reservation_idle);
    settings.saturated_after = above_zero(&file.alerts.saturated_after)?.unwrap_or(settings.saturated_after);
    settings.webhook = spend::webhook(&file.alerts, variable)?;
    settings.budgets = file.budgets.iter().map(|entry| spend::budget(entry, variable)).collect::<Result<_, _>>()?;
    settings.prices =
        in_order(file.prices).iter().map(|(models, given)| spend::price(models.get_ref(), given)).collect();
    for (name, given) in in_order(file.providers) {
        settings.providers.push(provider(&name, given, variable)?);
    }
    for (name, given) in &file.routes {
        settings.routes.insert(plain_name(name)?, routes::route(given, &settings.providers)?);
    }
    settings.cache = routes::cache(&file.cache, &settings.providers)?;
    (settings.breaker, settings.guards) = (protection::breaker(&file.breaker)?, protection::guards(&file.guards)?);
    for (name, given) in file.profiles {
        let name = plain_name(&name)?;
        let built_in = settings.profiles.get(&name).map(|profile| profile.priority);
        settings.profiles.insert(name, profile(built_in, &given)?);
    }
    Ok(settings)
}

fn in_order<T>(table: BTreeMap<Spanned<String>, T>) -> Vec<(Spanned<String>, T)> {
    let mut entries: Vec<_> = table.into_iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    entries
}

pub(super) fn above_zero(given: &Option<Spanned<Seconds>>) -> Result<Option<Duration>, Fault> {
    match given {
        Some(seconds) if seconds.get_ref().0.is_zero() => Err(fault(seconds, "this duration must be above zero")),
        _ => Ok(given.as_ref().map(|seconds| seconds.get_ref().0)),
    }
}

/// Names travel in headers and model names.
fn plain_name(name: &Spanned<String>) -> Result<String, Fault> {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    if name.get_ref().is_empty() || !name.get_ref().chars().all(is_plain) {
        return Err(fault(name, "a name may hold only ASCII letters, digits, `-`, `_` and `.`"));
    }
    Ok(name.get_ref().clone())
}

fn profile(built_in: Option<Priority>, given: &file::Profile) -> Result<Profile, Fault> {
    let base = Profile::of(built_in.or(given.queue).unwrap_or(Priority::Standard));
    let or = |given: Option<Seconds>, default| given.map_or(default, |seconds| seconds.0);
    let retry = RetryPolicy {
        max_retries: given.max_retries.unwrap_or(base.retry.max_retries),
        backoff: or(given.backoff, base.retry.backoff),
        factor: given.factor.as_ref().map_or(base.retry.factor, |factor| *factor.get_ref()),
        max_backoff: or(given.max_backoff, base.retry.max_backoff),
        jitter: or(given.jitter, base.retry.jitter),
        respect_retry_after: given.respect_retry_after.unwrap_or(base.retry.respect_retry_after),
    };
    if let (Err(error), Some(factor)) = (retry.validate(), &given.factor) {
        return Err(fault(factor, error));
    }
    Ok(Profile { priority: given.queue.unwrap_or(base.priority), retry, max_wait: or(given.max_wait, base.max_wait) })
}

fn provider(name: &Spanned<String>, given: file::Provider, variable: Variables) -> Result<Provider, Fault> {
    let kind = given.kind;
    let base = match &given.base_url {
        Some(url) => url.get_ref().parse::<BaseUrl>().map_err(|error| fault(url, error))?,
        None => kind.default_url().ok_or_else(|| fault(name, format!("kind `{}` needs a `base_url`", kind.name())))?,
    };
    let exact_tokens = given.exact_tokens.filter(|exact| *exact.get_ref());
    if let Some(exact) = exact_tokens.as_ref().filter(|_| kind.dialect() != Dialect::OpenAi) {
        return Err(fault(exact, "only OpenAI's tokenizers are public, so this provider's counts stay estimates"));
    }
    let mut limits: Vec<LimitGroup> = Vec::new();
    for entry in &given.limits {
        let group = limit_group(entry, name.get_ref(), kind)?;
        let covered = |pattern: &&WildMatch| limits.iter().any(|earlier| earlier.covers(&pattern.to_string()));
        if let Some(pattern) = group.models.iter().find(covered) {
            let advice = "a model goes by the first entry that matches, so put the narrower entry first or merge them";
            return Err(fault(entry, format!("an earlier entry already covers `{pattern}`; {advice}")));
        }
        limits.push(group);
    }
    let preset = kind.metering();
    Ok(Provider {
        name: plain_name(name)?,
        configured: true,
        takes_paths_as_they_come: false,
        kind,
        base,
        key: given.api_key_env.map(|name| key(&name, kind, variable)).transpose()?,
        metering: Metering {
            rule: given.charges.unwrap_or(preset.rule),
            input: given.counts_input_as.unwrap_or(preset.input),
            output_weight: given.output_weight.map_or(preset.output_weight, Into::into),
        },
        exact_tokens: exact_tokens.is_some(),
        limits,
        deployments: given.deployments,
    })
}

pub(super) fn secret_in(name: &Spanned<String>, variable: Variables) -> Result<String, Fault> {
    let secret = variable(name.get_ref()).map(|secret| secret.trim().to_owned()).filter(|secret| !secret.is_empty());
    secret.ok_or_else(|| {
        // What does not look like a variable's name may be the key itself.
        if name.get_ref().chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_') {
            fault(name, format!("the environment variable {} is not set", name.get_ref()))
        } else {
            fault(name, "no environment variable has this name; this takes a variable's name, not a key")
        }
    })
}

fn key(name: &Spanned<String>, kind: Kind, variable: Variables) -> Result<Key, Fault> {
    Key::new(kind, name.get_ref(), &secret_in(name, variable)?)
        .ok_or_else(|| fault(name, format!("the key in {} holds a line break or control character", name.get_ref())))
}

fn limit_group(entry: &Spanned<file::Limits>, provider: &str, kind: Kind) -> Result<LimitGroup, Fault> {
    let given = entry.get_ref();
    let models = match &given.models {
        Some(models) if models.get_ref().is_empty() => {
            return Err(fault(models, "this list names no model; leave it out to cover them all"));
        }
        Some(models) => models.get_ref().iter().map(|pattern| WildMatch::new(pattern.trim())).collect(),
        None => vec![WildMatch::new("*")],
    };
    let burst = above_zero(&given.burst)?.map(|burst| burst.as_secs_f64());
    if let Some(at) = &given.burst
        && (given.refill == Some(file::Refill::Window) || burst > Some(60.0))
    {
        return Err(fault(at, "`burst` is at most 60 s, and only for `refill = \"continuous\"`"));
    }
    let refill = |resource, period| match (period, given.refill, burst) {
        (Period::Day, ..) => given.midnight.map_or(kind.refill(resource, period), Refill::AtMidnight),
        (_, Some(file::Refill::Window), _) => Refill::Window,
        (_, None, None) => kind.refill(resource, period),
        (_, _, burst) => Refill::Continuous { burst: burst.unwrap_or(60.0) },
    };
    let by_period = [
        (Period::Minute, [given.rpm, given.tpm, given.input_tpm, given.output_tpm]),
        (Period::Day, [given.rpd, given.tpd, given.input_tpd, given.output_tpd]),
    ];
    let mut ceiling = Ceiling::default();
    for (period, counts) in by_period {
        for (resource, count) in Resource::ALL.into_iter().zip(counts) {
            let limit =
                count.map(|count| Limit { resource, period, amount: count.0 as f64, source: Source::Configuration });
            ceiling.rates.extend(limit.map(|limit| (limit, refill(resource, period))));
        }
    }
    ceiling.concurrency = given.concurrency.map(|count| u32::try_from(count.0).unwrap_or(u32::MAX));
    let mut group = LimitGroup { models, ceiling, name_hash: 0 };
    group.name_hash = short_hash([provider.as_bytes(), group.name().as_bytes()]);
    Ok(group)
}
