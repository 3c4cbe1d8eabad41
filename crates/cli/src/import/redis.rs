//! The Redis server through which LiteLLM's replicas share their counters.

use tidegate_engine::config::RedisAddress;

use super::notes::Heading;
use super::section::{Reason, Section};
use super::variables::referenced;

/// `redis` with an address, or `redis_env` with a variable.
pub type Setting = (&'static str, String);

/// `prefix` is what the section's keys start with: `redis_` in `router_settings`, and nothing in `cache_params`.
pub fn read(section: &mut Section, prefix: &str) -> Option<Setting> {
    let key = ["url", "host"].map(|name| format!("{prefix}{name}")).into_iter().find(|key| section.has(key))?;
    let setting = if key.ends_with("url") { from_url(section, &key) } else { from_parts(section, prefix) };
    section.or_note(&key, setting)
}

fn from_url(section: &mut Section, key: &str) -> Result<Option<Setting>, Reason> {
    let Some(url) = section.raw(key)? else { return Ok(None) };
    if referenced(&url).is_some() || url.contains(['@', '?', '$']) {
        return Ok(Some(("redis_env", section.variable_for(key, &url, "REDIS_URL"))));
    }
    address(url)
}

fn from_parts(section: &mut Section, prefix: &str) -> Result<Option<Setting>, Reason> {
    let [host_key, port, db, user, password, ssl] =
        ["host", "port", "db", "username", "password", "ssl"].map(|name| format!("{prefix}{name}"));
    let scheme = if section.flag(&ssl) { "rediss" } else { "redis" };
    let (host, port) = (section.raw(&host_key)?.unwrap_or_default(), section.raw(&port)?.unwrap_or("6379".into()));
    let db = section.raw(&db)?.map(|db| format!("/{db}")).unwrap_or_default();
    let (user, password) = (section.raw(&user)?, section.raw(&password)?);
    let plain = format!("{scheme}://{host}:{port}{db}");
    if user.is_none() && password.is_none() && !plain.contains(['$', '@']) && !plain.contains("os.environ/") {
        return address(plain);
    }
    // Tidegate takes one URL, so the user has to put it together.
    let shown = |raw: &str, hidden: Option<&str>| {
        referenced(raw).map_or(hidden.unwrap_or(raw).into(), |name| format!("${name}"))
    };
    let user = user.map(|user| shown(&user, Some("USER"))).unwrap_or_default();
    let login = password.map(|password| format!("{user}:{}@", shown(&password, Some("PASSWORD")))).unwrap_or_default();
    let host = shown(&host, host.contains('@').then_some("HOST"));
    let db = db.strip_prefix('/').map(|db| format!("/{}", shown(db, None))).unwrap_or_default();
    let url = format!("{scheme}://{login}{host}:{}{db}", shown(&port, None));
    section.note(
        Heading::ToDo,
        &host_key,
        format!("Tidegate takes one URL for Redis; put `{url}` in TIDEGATE_REDIS_URL"),
    );
    Ok(Some(("redis_env", "TIDEGATE_REDIS_URL".into())))
}

fn address(url: String) -> Result<Option<Setting>, Reason> {
    url.parse::<RedisAddress>().map_err(|_| "this is not the address of a Redis server")?;
    Ok(Some(("redis", url)))
}
