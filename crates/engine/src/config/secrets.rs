//! Reads the environment variables that the file names for its secrets.

use std::collections::HashSet;

use toml::Spanned;

use super::environment::Variables;
use super::file::File;
use super::providers::one_or_more;
use super::text::{SpanError, error_at};

/// Anything else must not be echoed, since it may be the API key itself.
fn looks_like_a_name(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
}

pub(super) fn secret_from_env(name: &Spanned<String>, variable: Variables) -> Result<String, SpanError> {
    let secret = variable(name.get_ref()).map(|secret| secret.trim().to_owned()).filter(|secret| !secret.is_empty());
    secret.ok_or_else(|| match looks_like_a_name(name.get_ref()) {
        true => error_at(name, format!("the environment variable {} is not set", name.get_ref())),
        false => error_at(name, "no environment variable has this name; this takes a variable's name, not a key"),
    })
}

/// The variables that the file names, in its order, and each once.
fn named_variables(file: &File) -> Vec<Spanned<String>> {
    let mut settings = vec![&file.server.redis_env, &file.alerts.webhook_env, &file.alerts.secret_env];
    settings.extend(file.budgets.iter().map(|budget| &budget.get_ref().key_env));
    let mut names = Vec::new();
    for raw in file.providers.values() {
        settings.extend([&raw.access_key_id_env, &raw.secret_access_key_env, &raw.session_token_env]);
        settings.push(&raw.credentials_env);
        names.extend(raw.api_key_env.iter().flat_map(one_or_more).flatten());
        names.extend(raw.headers_env.values().cloned());
    }
    names.extend(settings.into_iter().flatten().cloned());
    names.sort_by_key(|name| name.span().start);
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.get_ref().clone()));
    names
}

/// Fails if several variables are not set, and names them all. A single one is reported when it is read.
pub(super) fn check_all_set(file: &File, variable: Variables) -> Result<(), SpanError> {
    let mut unset = named_variables(file);
    unset.retain(|name| looks_like_a_name(name.get_ref()) && secret_from_env(name, variable).is_err());
    let [first, _, ..] = &unset[..] else { return Ok(()) };
    let names: Vec<_> = unset.iter().map(|name| name.get_ref().as_str()).collect();
    Err(error_at(first, format!("these environment variables are not set: {}", names.join(", "))))
}
