//! Loads imported settings as `serve` would, on a machine that may lack their variables and files.

use std::collections::HashMap;
use std::path::Path;

use tidegate_engine::config::Settings;
use toml_edit::DocumentMut;

use super::connection::Connection;
use super::providers::Provider;
use super::render;
use super::section::Reason;

/// Checks one connection, so that an invalid region or header costs only the models that have it.
pub fn validate_connection(connection: &Connection) -> Result<(), Reason> {
    let provider = Provider::new("provider".into(), connection.clone(), connection.key.iter().cloned().collect());
    let mut document = DocumentMut::new();
    document["providers"] = render::providers(&[provider]);
    validate(&document).map(drop).map_err(|error| format!("its provider's settings would not load: {error}"))
}

pub fn validate(document: &DocumentMut) -> Result<Settings, Reason> {
    let mut document = document.clone();
    // Whatever is not named here, such as an API key or AWS_REGION, gets a word that is valid as any of them.
    let mut stand_ins = HashMap::new();
    for (table, setting, value) in
        [("server", "redis_env", "redis://localhost"), ("alerts", "webhook_env", "http://localhost")]
    {
        let name = document.get(table).and_then(|table| table.get(setting)?.as_str());
        stand_ins.extend(name.map(|name| (name.to_owned(), value)));
    }
    let providers = document["providers"].as_table_mut().into_iter().flat_map(|providers| providers.iter_mut());
    for provider in providers.filter_map(|(_, provider)| provider.as_table_mut()) {
        // Google's credentials are read as the settings load.
        provider.remove("credentials_file");
        provider.remove("credentials_env");
    }
    let variable = |name: &str| Some(stand_ins.get(name).copied().unwrap_or("stand-in").into());
    Settings::from_toml(&document.to_string(), Path::new("."), variable).map_err(|error| error.message)
}
