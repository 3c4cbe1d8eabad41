//! Identifies who holds an API key or a token, in a way that survives the refresh of a token.

use std::borrow::Cow;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

use crate::hash::short_hash;

/// Identifies the subject of a JWT that expires. The signature is left for the provider to verify.
fn subject_of(token: &[u8]) -> Option<Vec<u8>> {
    let payload = token.strip_prefix(b"eyJ")?.split(|byte| *byte == b'.').nth(1)?;
    let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    let has_subject = claims["sub"].is_string() || claims["oid"].is_string();
    let subject = ["iss", "aud", "sub", "oid", "tid"].map(|claim| claims[claim].to_string());
    (has_subject && claims["exp"].is_number()).then(|| subject.concat().into())
}

/// An identity that survives the refresh of a short-lived token. Any other secret is its own identity.
pub(crate) fn holder_of(secret: &[u8]) -> Cow<'_, [u8]> {
    // Anthropic's and Google's tokens are opaque, so only their prefix is stable.
    let opaque = [&b"sk-ant-oat"[..], b"ya29."].into_iter().find(|prefix| secret.starts_with(prefix));
    opaque.map(Cow::Borrowed).or_else(|| subject_of(secret).map(Cow::Owned)).unwrap_or(Cow::Borrowed(secret))
}

pub(crate) fn identity_of(secret: &[u8]) -> u64 {
    short_hash([&holder_of(secret)[..]])
}
