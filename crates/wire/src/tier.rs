//! Parses the service tier named in a request or a reply.

use tidegate_policy::Tier;

use crate::json::Node;

const NAMES: [(&str, Tier); 7] = [
    ("flex", Tier::Flex),
    ("on_demand_flex", Tier::Flex),
    ("priority", Tier::Priority),
    ("on_demand_priority", Tier::Priority),
    ("fast", Tier::Priority),
    ("ultrafast", Tier::Ultrafast),
    ("batch", Tier::Batch),
];

/// Reads the JSON value of a `service_tier` field, or of Anthropic's `speed`, which is billed in the same way.
pub(crate) fn read_tier(json: &[u8]) -> Tier {
    // Converse names the tier inside an object.
    let inner = json.starts_with(b"{").then(|| Node::parse(json).ok()?.fields().ok()?.get("type")).flatten();
    let json = inner.map_or(json, |name| name.raw().as_bytes());
    let value = json.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or_default();
    NAMES
        .into_iter()
        .find(|(name, _)| value.eq_ignore_ascii_case(name.as_bytes()))
        .map_or(Tier::Standard, |(_, tier)| tier)
}
