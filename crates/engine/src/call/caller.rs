//! What a caller's headers ask for.

use http::HeaderMap;
use tidegate_policy::{Allowance, Class, Priority, Profile};
use tidegate_wire::seconds_in;

use crate::Refusal;
use crate::config::Settings;

/// Where the official SDKs declare how long they will wait, in seconds.
const TIMEOUT_HEADERS: [&str; 3] = ["x-stainless-read-timeout", "x-stainless-timeout", "x-server-timeout"];

#[derive(Clone, Copy)]
pub(super) struct Caller {
    pub profile: Profile,
    pub allowance: Allowance,
    pub timeout: Option<f64>,
}

impl Caller {
    pub fn identify(settings: &Settings, headers: &HeaderMap) -> Result<Caller, Refusal> {
        let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default().trim());
        let profile = settings.profiles.get(text("x-tidegate-profile").unwrap_or(Priority::Standard.name()));
        let profile = *profile.ok_or_else(|| {
            let known = settings.profiles.keys().cloned().collect::<Vec<_>>().join(", ");
            Refusal::new(Class::InvalidRequest, format!("x-tidegate-profile names no profile; there are: {known}"))
        })?;
        let not_seconds = || Refusal::new(Class::InvalidRequest, "x-tidegate-max-wait must be a number of seconds");
        let asked = text("x-tidegate-max-wait").map(|text| seconds_in(text).ok_or_else(not_seconds)).transpose()?;
        let declared = TIMEOUT_HEADERS.into_iter().filter_map(text).filter_map(seconds_in);
        let timeout = declared.filter(|seconds| *seconds > 0.0).reduce(f64::min);
        Ok(Caller { profile, allowance: Allowance::new(&profile, asked, timeout), timeout })
    }
}
