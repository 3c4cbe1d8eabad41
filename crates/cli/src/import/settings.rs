//! `router_settings`, `litellm_settings` and `general_settings`.

use indexmap::IndexMap;

use super::notes::Heading;
use super::routes::{Routing, is_exact_name};
use super::section::Section;
use super::variables::redact;
use super::yaml::{Map, Value};
use super::{reasons, redis};

const HOUR: f64 = 3600.0;
/// Tidegate's budget periods in seconds, longest first.
const PERIODS: [(&str, f64); 3] = [("month", 720.0 * HOUR), ("day", 24.0 * HOUR), ("hour", HOUR)];

/// Settings that apply to each deployment.
pub struct Defaults {
    pub concurrency: Option<i64>,
    /// Azure is called with an Entra ID token if a deployment has no API key.
    pub entra: bool,
    /// `litellm_params` for Vertex AI's deployments, and for those of OpenAI, Azure and Anthropic.
    pub for_vertex: Map,
    pub for_others: Map,
}

pub struct General {
    pub defaults: Defaults,
    pub routing: Routing,
    pub redis: Option<redis::Setting>,
    pub max_body_mb: Option<i64>,
    /// These four are in seconds.
    pub timeout: Option<f64>,
    pub stream_timeout: Option<f64>,
    pub backoff: Option<f64>,
    pub cooldown: Option<f64>,
    pub retries: Option<i64>,
    pub has_breaker: bool,
    pub breaker_failures: Option<i64>,
    /// A period, and the dollars for it.
    pub budget: Option<(&'static str, f64)>,
    /// The variable that holds the URL for alerts.
    pub webhook: Option<String>,
}

/// `router_settings` and `litellm_settings`, which have many settings in common.
struct Both<'a>([Section<'a>; 2]);

impl<'a> Both<'a> {
    /// The section whose value of `key` counts.
    fn with(&mut self, key: &str) -> &mut Section<'a> {
        let [router, litellm] = &mut self.0;
        if router.has(key) && litellm.take(key).is_some() {
            litellm.note(Heading::LeftOut, key, "`router_settings` overrides it");
        }
        if router.has(key) { router } else { litellm }
    }

    fn small_number(&mut self, key: &str) -> Option<i64> {
        self.with(key).parse(key, "a whole number", |text| text.parse::<u16>().ok()).map(i64::from)
    }
}

pub fn read(root: &mut Section) -> General {
    let mut both = Both([root.section("router_settings"), root.section("litellm_settings")]);
    let mut general = root.section("general_settings");
    if general.take("master_key").is_some() {
        let text = "Tidegate has keys of its own; make one for each client with `tidegate keys create NAME`. Until one \
                    exists, it listens on loopback only and asks for no key";
        general.note(Heading::ToDo, "master_key", text);
    }
    let routing = routing(&mut both);
    let retries = both.small_number("num_retries");
    if retries.is_some() {
        let text = "counts for a whole route, in which each target gets at least one attempt. Without `max_retries`, \
                    calls would also wait out an outage";
        root.note(Heading::Changed, "num_retries", text);
    }
    let breaker_failures = both.small_number("allowed_fails").map(|allowed| allowed + 1);
    let cooldown = both.with("cooldown_time").number("cooldown_time").map(|seconds| seconds.min(24.0 * HOUR));
    let [router, litellm] = &mut both.0;
    let timeout = match router.seconds("timeout") {
        Some(seconds) => {
            if litellm.take("request_timeout").is_some() {
                litellm.note(Heading::LeftOut, "request_timeout", "`router_settings` overrides it");
            }
            Some(seconds)
        }
        None => litellm.seconds("request_timeout"),
    };
    General {
        defaults: Defaults {
            concurrency: router.count("default_max_parallel_requests"),
            entra: litellm.flag("enable_azure_ad_token_refresh"),
            for_vertex: litellm.split_off(&["vertex_project", "vertex_location"]),
            for_others: litellm.split_off(&["api_base", "api_key", "organization"]),
        },
        routing,
        redis: redis::read(router, "redis_").or_else(|| redis_of_cache(litellm)),
        max_body_mb: general.count("max_request_size_mb").map(|megabytes| megabytes.min(1 << 20)),
        timeout,
        stream_timeout: router.seconds("stream_timeout"),
        backoff: router.number("retry_after").filter(|seconds| *seconds > 0.0).map(|seconds| seconds.min(HOUR)),
        cooldown: cooldown.filter(|seconds| *seconds >= 0.001),
        retries,
        has_breaker: !router.flag("disable_cooldowns") && cooldown != Some(0.0),
        breaker_failures,
        budget: budget(litellm),
        webhook: webhook(&mut general),
    }
}

fn routing(both: &mut Both) -> Routing {
    let mut fallbacks = fallback_table(both.with("fallbacks"), "fallbacks");
    let section = both.with("default_fallbacks");
    let defaults = section.list("default_fallbacks");
    if !defaults.is_empty() {
        fallbacks.insert("*".into(), names(section, "default_fallbacks", defaults));
    }
    let key = "context_window_fallbacks";
    let section = both.with(key);
    if section.has(key) {
        section.note(Heading::Changed, key, "these end their routes, so they also take calls during an outage");
    }
    let context_fallbacks = fallback_table(section, key);
    let max_depth = both.small_number("max_fallbacks").map_or(5, |depth| depth as usize);
    let mut aliases = IndexMap::new();
    for (section, key) in both.0.iter_mut().zip(["model_group_alias", "model_alias_map"]) {
        let mut table = section.section(key);
        for alias in table.keys() {
            let model = if table.is_map(&alias) { table.section(&alias).word("model") } else { table.word(&alias) };
            if !is_exact_name(&alias) {
                table.malformed::<()>(&alias, "a model's name");
            } else {
                aliases.extend(model.map(|model| (alias, model)));
            }
        }
    }
    Routing { aliases, fallbacks, context_fallbacks, max_depth }
}

/// Reads a list such as `[{"gpt-5": ["claude"]}]`.
fn fallback_table(section: &mut Section, key: &str) -> IndexMap<String, Vec<String>> {
    const EXPECTED: &str = "entries such as `{\"model\": [\"fallback\"]}`";
    let mut table = IndexMap::new();
    for item in section.list(key) {
        let Value::Map(map) = item else {
            section.malformed::<()>(key, EXPECTED);
            continue;
        };
        for (model, fallbacks) in map.entries {
            let entry = format!("{key}.{}", redact(&model));
            match fallbacks {
                _ if model.contains('*') && model != "*" => {
                    section.note(Heading::LeftOut, &entry, "LiteLLM does not match patterns here either");
                }
                _ if table.contains_key(&model) => {
                    section.note(Heading::LeftOut, &entry, "as in LiteLLM, only a model's first entry counts");
                }
                Value::List(items) => drop(table.insert(model, names(section, &entry, items))),
                _ => section.malformed(&entry, EXPECTED),
            }
        }
    }
    table
}

fn names(section: &Section, key: &str, items: Vec<Value>) -> Vec<String> {
    let name = |item| match item {
        Value::Scalar(raw) => {
            section.or_note(key, section.context.variables.expand(&raw, &section.context.notes).map(Some))
        }
        Value::Map(map) => section.child(&format!("{}.", section.name_of(key)), map).word("model"),
        _ => section.malformed(key, "a list of models"),
    };
    items.into_iter().filter_map(name).collect()
}

/// LiteLLM's replicas also share their counters through the Redis of its response cache.
fn redis_of_cache(litellm: &mut Section) -> Option<redis::Setting> {
    if !litellm.flag("cache") {
        return None;
    }
    litellm.note(Heading::LeftOut, "cache", reasons::for_setting("", "cache"));
    let mut params = litellm.section("cache_params");
    let is_redis = params.word("type").is_none_or(|kind| kind.starts_with("redis"));
    if is_redis && !params.has("url") && !params.has("host") {
        let text = "no one Redis server is named here; if replicas share one, add `redis_env` under `[server]`";
        litellm.note(Heading::ToDo, "cache_params", text);
    }
    let setting = is_redis.then(|| redis::read(&mut params, "")).flatten()?;
    litellm.note(Heading::Changed, "cache_params", "this Redis now holds the limits and budgets that replicas share");
    Some(setting)
}

fn budget(litellm: &mut Section) -> Option<(&'static str, f64)> {
    // To LiteLLM, a budget of zero is none.
    let dollars = litellm.number("max_budget").filter(|dollars| *dollars > 0.0)?;
    let seconds = litellm.parse("budget_duration", "a duration such as `30d`", duration);
    let fits = |(_, length): &(&str, f64)| seconds.is_none_or(|seconds| *length <= seconds);
    let (period, length) = PERIODS.into_iter().find(fits).unwrap_or(PERIODS[2]);
    let share = seconds.map_or(dollars, |seconds| ((dollars * length / seconds * 1e6).round() / 1e6).clamp(1e-6, 1e11));
    let change = match seconds {
        None => "had no period, and now renews each month".into(),
        Some(seconds) if seconds != length => format!("became ${share} for each {period}, which is the same rate"),
        Some(_) => format!("renews with each {period} of the UTC calendar"),
    };
    let text = format!("{change}. It starts from zero, and counts a model with no known price at a high default price");
    litellm.note(Heading::Changed, "max_budget", text);
    Some((period, share))
}

fn duration(text: &str) -> Option<f64> {
    let text = [("hourly", "1h"), ("daily", "1d"), ("weekly", "1w"), ("monthly", "1mo")]
        .into_iter()
        .find_map(|(word, same)| (word == text).then_some(same))
        .unwrap_or(text);
    let (count, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
    let units = [("s", 1.0), ("m", 60.0), ("h", HOUR), ("d", 24.0 * HOUR), ("w", 168.0 * HOUR), ("mo", 720.0 * HOUR)];
    let (_, seconds) = units.into_iter().find(|(name, _)| *name == unit)?;
    Some(f64::from(count.parse::<std::num::NonZeroU32>().ok()?.get()) * seconds)
}

fn webhook(general: &mut Section) -> Option<String> {
    let mut variable = None;
    for channel in general.list("alerting") {
        let name = match channel.as_str() {
            Some("slack") => Some("SLACK_WEBHOOK_URL"),
            Some("webhook") => Some("WEBHOOK_URL"),
            _ => None,
        };
        let key = format!("alerting.{}", channel.as_str().unwrap_or("?"));
        if name.is_some() && variable.is_none() {
            variable = general.context.variables.first_name(name.as_slice());
            general.note(Heading::Changed, &key, "the webhook gets Tidegate's own alerts, in Tidegate's format");
        } else {
            general.note(Heading::LeftOut, &key, "Tidegate sends alerts to one webhook");
        }
    }
    variable
}
