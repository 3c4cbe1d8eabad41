//! What each cloud's way of signing in gives.

use std::fmt;
use std::time::{Duration, SystemTime};

use http::HeaderMap;

use crate::error_chain::BoxError;

/// Credentials are replaced this long before they expire, so that they outlast an outage of the sign-in service.
const REFRESH_MARGIN: Duration = Duration::from_secs(600);
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// Credentials with no expiry are read again after this long, in case their file has changed.
const REREAD_INTERVAL: Duration = Duration::from_secs(300);
const YEAR: Duration = Duration::from_secs(365 * 86_400);

/// A secret, which `Debug` does not show.
#[derive(Clone, PartialEq)]
pub(crate) struct Hidden(pub String);

impl fmt::Debug for Hidden {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("[redacted]")
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Credentials {
    /// Headers to add to each request.
    Headers(HeaderMap),
    /// Keys with which to sign each request.
    Aws(aws_credential_types::Credentials),
}

pub(super) struct Fetched {
    pub credentials: Credentials,
    pub expires: SystemTime,
    pub refresh_after: Duration,
}

pub(super) type FetchResult = Result<Fetched, BoxError>;

#[derive(Clone, Debug)]
pub(crate) struct LoginError {
    pub cause: String,
    /// The sign-in service was down or slow, rather than refusing.
    pub is_transient: bool,
}

impl Fetched {
    pub fn new(credentials: Credentials, expires: Option<SystemTime>, now: SystemTime) -> Fetched {
        let refresh_after = expires.map_or(REREAD_INTERVAL, |expires| {
            let left = expires.duration_since(now).unwrap_or_default();
            left.saturating_sub(REFRESH_MARGIN).max(left / 2).max(MIN_REFRESH_INTERVAL)
        });
        Fetched { credentials, expires: expires.unwrap_or(now + YEAR), refresh_after }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_refreshed_well_before_they_expire() {
        let now = SystemTime::UNIX_EPOCH;
        for (life, refresh_after) in [(3600.0, 3000.0), (900.0, 450.0), (4.0, 2.0), (0.0, 0.5)] {
            let expires = Some(now + Duration::from_secs_f64(life));
            let fetched = Fetched::new(Credentials::Headers(HeaderMap::new()), expires, now);
            assert_eq!(fetched.refresh_after.as_secs_f64(), refresh_after);
        }
    }
}
