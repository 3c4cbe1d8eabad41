//! Headers, errors and paths.

use http::{Method, StatusCode, Uri};

use super::*;

/// Reads `rest` as the body of an error, and as a path.
pub fn check(headers: &HeaderMap, rest: &[u8]) {
    for reading in read_limits(headers, 0.5, NOW) {
        for range in [reading.remaining].into_iter().chain(reading.reset) {
            assert!(range.low.is_finite() && range.high.is_finite() && range.low <= range.high, "{reading:?}");
        }
    }
    for status in [StatusCode::BAD_REQUEST, StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE] {
        assert_sane(&classify(status, headers, rest, NOW));
    }
    if let Ok(uri) = Uri::try_from(rest.trim_ascii())
        && let Some(endpoint) = Endpoint::of(&Method::POST, &uri, headers)
    {
        assert!(endpoint.model_in(&uri).is_none_or(|model| !model.contains("/../")));
    }
}
