//! Anthropic's beta flags. A cloud rejects a request that has a flag that it does not know.

use std::collections::HashSet;

use http::{HeaderMap, HeaderName, HeaderValue};

pub const BETA_HEADER: HeaderName = HeaderName::from_static("anthropic-beta");

/// Flags, without their dates, for Anthropic's own sign-in and services.
const ONLY_AT_ANTHROPIC: &[&str] =
    &["oauth-", "prompt-caching-", "extended-cache-ttl-", "files-api-", "skills-", "mcp-client-", "redact-thinking-"];
/// Flags that both clouds are known to take.
const AT_THE_CLOUDS: &[&str] = &[
    "compact-2026-01",
    "computer-use-2025",
    "context-1m-",
    "context-management-",
    "effort-",
    "fine-grained-tool-streaming-",
    "interleaved-thinking-",
    "per-turn-control-",
    "thinking-token-count-",
    "tool-search-tool-",
];
/// Anthropic's flag for tool search, and the clouds' own.
const TOOL_SEARCH: (&str, &str) = ("advanced-tool-use-2025-11-20", "tool-search-tool-2025-10-19");

pub fn betas(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lists = headers.get_all(BETA_HEADER).into_iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim).filter(|beta| !beta.is_empty())
}

fn is_in(prefixes: &[&str], beta: &str) -> bool {
    prefixes.iter().any(|prefix| beta.starts_with(prefix))
}

/// Removes the flags in `rejected`, and for a cloud those that only Anthropic has. Adds their names to `dropped`.
pub fn adapt_betas(headers: &mut HeaderMap, is_cloud: bool, rejected: &[String], dropped: &mut Vec<String>) {
    let rejected: HashSet<_> = rejected.iter().map(String::as_str).collect();
    let renamed = betas(headers).map(|beta| if is_cloud && beta == TOOL_SEARCH.0 { TOOL_SEARCH.1 } else { beta });
    let is_kept = |beta: &&str| !(is_cloud && is_in(ONLY_AT_ANTHROPIC, beta)) && !rejected.contains(beta);
    let (kept, removed): (Vec<_>, Vec<_>) = renamed.partition(is_kept);
    if kept.iter().copied().eq(betas(headers)) {
        return;
    }
    dropped.extend(removed.into_iter().map(str::to_owned));
    match HeaderValue::try_from(kept.join(",")) {
        Ok(list) if !list.is_empty() => headers.insert(BETA_HEADER, list),
        _ => headers.remove(BETA_HEADER),
    };
}

/// The flags to leave out after an error about them. Bedrock's error names none, so those that no cloud is known to
/// take go first, and the rest only if it comes again.
pub(super) fn rejected_betas(headers: &HeaderMap, error: &str) -> Vec<String> {
    let suspects: [&dyn Fn(&str) -> bool; 3] =
        [&|beta| error.contains(beta), &|beta| !is_in(AT_THE_CLOUDS, beta), &|_| true];
    let matching = |is_suspect: &dyn Fn(&str) -> bool| -> Vec<_> {
        betas(headers).filter(|beta| is_suspect(beta)).map(str::to_owned).collect()
    };
    suspects.into_iter().map(matching).find(|found| !found.is_empty()).unwrap_or_default()
}
