//! Validates a provider's settings.

use std::path::Path;

use http::header::{ACCEPT_ENCODING, CONNECTION, CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue};
use tidegate_policy::{ConfiguredLimits, Limit, Metering, Period, Refill, Resource, Source};
use tidegate_wire::Dialect;
use toml::Spanned;
use wildmatch::WildMatch;

use super::environment::Variables;
use super::resolve::{locate, timeout_overrides, validate_name};
use super::secrets::secret_from_env;
use super::text::{SpanError, error_at};
use super::units::{above_zero, saturating_u32};
use super::{BaseUrl, Key, Kind, LimitGroup, Provider, clouds, file};
use crate::hash::short_hash;

/// Returns one provider for each API key.
pub(super) fn providers(
    name: &Spanned<String>,
    raw: file::Provider,
    folder: &Path,
    variable: Variables,
) -> Result<Vec<Provider>, SpanError> {
    let kind = raw.kind;
    let api_keys = api_keys(&raw, folder, variable)?;
    let (location, login) = clouds::resolve(name, &raw, !api_keys.is_empty(), folder, variable)?;
    let missing_url = || error_at(name, format!("kind `{}` needs a `base_url`", kind.name()));
    let base = match &raw.base_url {
        Some(url) => url.get_ref().parse::<BaseUrl>().map_err(|error| error_at(url, error))?,
        None => kind.default_url().or_else(|| location.as_ref()?.default_url()).ok_or_else(missing_url)?,
    };
    let exact_tokens = raw.exact_tokens.as_ref().filter(|exact| *exact.get_ref());
    if let Some(exact) = exact_tokens.filter(|_| kind.dialect() != Dialect::OpenAi) {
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
    let default = Provider::implied(&validate_name(name)?, kind, base);
    let output_weight = raw.output_weight.map(Into::into);
    let provider = Provider {
        configured: true,
        key: login,
        location,
        headers: extra_headers(&raw, variable)?,
        metering: Metering {
            rule: raw.charges.unwrap_or(default.metering.rule),
            input: raw.counts_input_as.unwrap_or(default.metering.input),
            output_weight: output_weight.unwrap_or(default.metering.output_weight),
        },
        output_weight,
        exact_tokens: exact_tokens.is_some(),
        limits,
        timeouts: timeout_overrides(&raw.timeouts)?,
        deployments: raw.deployments,
        ..default
    };
    if api_keys.is_empty() {
        return Ok(vec![provider]);
    }
    let with_key = |(key_index, key)| Provider { key: Some(key), key_index, ..provider.clone() };
    Ok(api_keys.into_iter().enumerate().map(with_key).collect())
}

/// The texts in a setting that takes one text or a list of them.
pub(super) fn one_or_more(setting: &Spanned<toml::Value>) -> Result<Vec<Spanned<String>>, SpanError> {
    let values = setting.get_ref().as_array().map_or(std::slice::from_ref(setting.get_ref()), Vec::as_slice);
    let texts: Option<Vec<_>> =
        values.iter().map(|value| Some(Spanned::new(setting.span(), value.as_str()?.into()))).collect();
    texts.filter(|texts| !texts.is_empty()).ok_or_else(|| error_at(setting, "expected a string, or a list of strings"))
}

fn api_keys(raw: &file::Provider, folder: &Path, variable: Variables) -> Result<Vec<Key>, SpanError> {
    let mut keys: Vec<Key> = match (&raw.api_key_env, &raw.api_key_file) {
        (Some(_), Some(path)) => Err(error_at(path, "this provider has both `api_key_env` and `api_key_file`")),
        (Some(names), None) => one_or_more(names)?.iter().map(|name| key_from_env(name, raw.kind, variable)).collect(),
        (None, Some(paths)) => one_or_more(paths)?.iter().map(|path| key_in_file(path, raw.kind, folder)).collect(),
        (None, None) => Ok(Vec::new()),
    }?;
    // The same key twice has only one quota.
    let mut seen = std::collections::HashSet::new();
    keys.retain(|key| seen.insert(key.identity));
    Ok(keys)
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

fn extra_headers(raw: &file::Provider, variable: Variables) -> Result<HeaderMap, SpanError> {
    let plain = raw.headers.iter().map(|(name, value)| (name, value, false));
    let mut headers = HeaderMap::new();
    for (name, value, is_secret) in plain.chain(raw.headers_env.iter().map(|(name, value)| (name, value, true))) {
        let header: HeaderName =
            name.get_ref().trim().parse().map_err(|_| error_at(name, "this is no header's name"))?;
        if [HOST, CONTENT_LENGTH, TRANSFER_ENCODING, CONNECTION, ACCEPT_ENCODING].contains(&header) {
            return Err(error_at(name, "Tidegate sets this header itself"));
        }
        let text = if is_secret { &secret_from_env(value, variable)? } else { value.get_ref() };
        let invalid = |_| error_at(value, "a header's value cannot hold a line break or control character");
        let mut text = HeaderValue::from_bytes(text.trim().as_bytes()).map_err(invalid)?;
        text.set_sensitive(is_secret);
        if headers.insert(header, text).is_some() {
            return Err(error_at(name, "this header is given twice"));
        }
    }
    Ok(headers)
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
