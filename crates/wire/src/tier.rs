//! Service tiers, as requests and replies name them.

use tidegate_policy::Tier;

/// Reads the JSON value of a `service_tier` field, or of Anthropic's `speed`, which is billed in the same way.
pub(crate) fn read_tier(json: &[u8]) -> Tier {
    let is = |name: &[u8]| json.eq_ignore_ascii_case(name);
    if is(b"\"flex\"") {
        Tier::Flex
    } else if is(b"\"priority\"") || is(b"\"fast\"") {
        Tier::Priority
    } else {
        Tier::Standard
    }
}
