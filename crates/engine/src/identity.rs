//! Derives a caller's identity from an API key or an access token. A refreshed token has the same identity.

use std::borrow::Cow;

use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

use crate::hash::short_hash;

/// The identity claims of a JWT, if it has a subject and an expiry. The signature is left for the provider to verify.
fn jwt_subject(token: &[u8]) -> Option<Vec<u8>> {
    let payload = token.strip_prefix(b"eyJ")?.split(|byte| *byte == b'.').nth(1)?;
    let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    let has_subject = claims["sub"].is_string() || claims["oid"].is_string();
    let subject = ["iss", "aud", "sub", "oid", "tid"].map(|claim| claims[claim].to_string());
    (has_subject && claims["exp"].is_number()).then(|| subject.concat().into())
}

/// For a short-lived token, returns the part that stays the same after a refresh. Returns any other secret unchanged.
pub(crate) fn stable_identity(secret: &[u8]) -> Cow<'_, [u8]> {
    // Anthropic's and Google's tokens are opaque, so only their prefix is stable: all such tokens share an identity.
    let opaque = [&b"sk-ant-oat"[..], b"ya29."].into_iter().find(|prefix| secret.starts_with(prefix));
    opaque.map(Cow::Borrowed).or_else(|| jwt_subject(secret).map(Cow::Owned)).unwrap_or(Cow::Borrowed(secret))
}

pub(crate) fn identity_hash(secret: &[u8]) -> u64 {
    short_hash([&stable_identity(secret)[..]])
}
