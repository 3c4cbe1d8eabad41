//! Claude Code. It reads `ANTHROPIC_BASE_URL`, but the `env` table of its settings files overrides the environment.

use std::path::Path;

use serde_json::{Value, json};
use tidegate_engine::config::environment::variable;
use tidegate_engine::config::{Kind, Provider};

use super::{Bypass, Invocation, enclosing_folders, home_folder, is_at_vendor, non_empty_variable, read};

const BASE_URL: &str = "ANTHROPIC_BASE_URL";
const CLOUDS: [&str; 3] = ["CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY"];
/// Where an administrator's settings are kept. They override all others.
const MANAGED_SETTINGS: [&str; 3] = [
    "/etc/claude-code",
    "/Library/Application Support/ClaudeCode",
    "/Library/Managed Preferences/com.anthropic.claudecode.plist",
];

pub(super) fn prepare(invocation: &mut Invocation) -> Result<(), Bypass> {
    let user_file = home_folder("CLAUDE_CONFIG_DIR", ".claude").join("settings.json");
    let user_settings: Value = serde_json::from_str(&read(&user_file)).unwrap_or_default();
    let user_variable = |name: &str| user_settings["env"][name].as_str().map(str::to_owned);
    let is_on = |name: &&str| {
        let value = user_variable(name).or_else(|| variable(name)).unwrap_or_default();
        matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on")
    };
    if let Some(name) = CLOUDS.into_iter().find(is_on) {
        return Err(format!("{name} is set"));
    }
    // Claude Code asks whether to trust a project before it sends anything to the project's server. The gateway cannot.
    let project_files =
        |folder: &_| [".claude/settings.json", ".claude/settings.local.json"].map(|file| Path::join(folder, file));
    let mut files = enclosing_folders().into_iter().flat_map(|folder| project_files(&folder));
    if let Some(file) = files.find(|file| *file != user_file && read(file).contains(BASE_URL)) {
        return Err(format!("{} sets {BASE_URL}", file.display()));
    }
    let chooses_settings = invocation.has_option(&["--settings", "--setting-sources"]);
    match user_variable(BASE_URL).filter(|url| !url.is_empty()) {
        Some(_) if chooses_settings => return Err(format!("{} sets {BASE_URL}", user_file.display())),
        Some(url) => {
            invocation.forward_to(Kind::Anthropic, &url)?;
            let settings = json!({"env": {BASE_URL: invocation.gateway_url}});
            invocation.args.splice(..0, ["--settings".into(), settings.to_string().into()]);
        }
        // Behind the person's own proxy, Claude Code has these features off with or without the gateway.
        None if non_empty_variable(BASE_URL).is_some() => {}
        None => keep_features(invocation, chooses_settings),
    }
    Ok(())
}

/// Turns on what Claude Code turns off when it has a base URL.
fn keep_features(invocation: &mut Invocation, chooses_settings: bool) {
    let mut features = vec![("ENABLE_TOOL_SEARCH", "true"), ("CLAUDE_CODE_ENABLE_FINE_GRAINED_TOOL_STREAMING", "1")];
    let is_unchanged =
        |provider: &Provider| provider.kind != Kind::Anthropic || is_at_vendor(provider) && provider.key.is_none();
    let may_have_other_server = chooses_settings
        || MANAGED_SETTINGS.iter().any(|path| Path::new(path).exists())
        || read(home_folder("CLAUDE_CONFIG_DIR", "").join(".claude.json")).contains(&format!("\"{BASE_URL}\":"));
    // With this one, Claude Code also calls Anthropic directly with its credential, and uses features that only
    // Anthropic has. So it is set only if every call goes there.
    if invocation.settings.routes.is_empty()
        && invocation.settings.providers.iter().all(is_unchanged)
        && !may_have_other_server
    {
        features.push(("_CLAUDE_CODE_ASSUME_FIRST_PARTY_BASE_URL", "1"));
    }
    let unset = features.into_iter().filter(|(name, _)| variable(name).is_none());
    invocation.env.extend(unset.map(|(name, value)| (name, value.to_owned())));
}
