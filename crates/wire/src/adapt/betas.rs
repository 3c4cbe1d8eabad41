//! Anthropic's beta flags. A cloud rejects a request that has a flag that it does not know.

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
    "tool-search-tool-",
];

pub fn betas(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let lists = headers.get_all(BETA_HEADER).into_iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim).filter(|beta| !beta.is_empty())
}

fn is_in(prefixes: &[&str], beta: &str) -> bool {
    prefixes.iter().any(|prefix| beta.starts_with(prefix))
}

/// Removes the flags that only Anthropic has and those in `rejected`, and adds their names to `dropped`.
pub fn drop_betas(headers: &mut HeaderMap, is_cloud: bool, rejected: &[String], dropped: &mut Vec<String>) {
    let is_kept =
        |beta: &&str| !(is_cloud && is_in(ONLY_AT_ANTHROPIC, beta)) && !rejected.iter().any(|name| name == beta);
    let (kept, removed): (Vec<_>, Vec<_>) = betas(headers).partition(is_kept);
    if removed.is_empty() {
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
