//! Codex. It reads no base URL from the environment, so it is given one with `-c`.

use std::process::{Command, Stdio};

use tidegate_engine::config::Kind;
use toml::{Table, Value};

use super::{Bypass, Invocation, home_folder, non_empty_variable, read};

/// Where Codex sends the calls of a person who signed in with ChatGPT.
const CHATGPT_URL: &str = "https://chatgpt.com/backend-api/codex";
const CONFIG_FLAGS: [&str; 2] = ["-c", "--config"];

/// Codex's configuration, as layers of which the last takes precedence.
struct Config(Vec<Value>);

impl Config {
    fn read(invocation: &Invocation) -> Config {
        let home = home_folder("CODEX_HOME", ".codex");
        let mut files = vec!["/etc/codex/config.toml".into()];
        files.extend((!invocation.has_option(&["--ignore-user-config"])).then(|| home.join("config.toml")));
        let profile = values_of(invocation, ["-p", "--profile"]).pop();
        files.extend(profile.map(|(_, name)| home.join(format!("{name}.config.toml"))));
        let overrides = values_of(invocation, CONFIG_FLAGS).into_iter().filter_map(|(_, pair)| {
            // A value that is not TOML is a string.
            let (key, value) = pair.split_once('=')?;
            pair.parse::<Table>().or_else(|_| format!("{key} = {}", Value::from(value.trim())).parse()).ok()
        });
        Config(files.iter().filter_map(|file| read(file).parse().ok()).chain(overrides).map(Value::Table).collect())
    }

    fn get(&self, path: &[&str]) -> Option<&Value> {
        self.0.iter().rev().find_map(|layer| path.iter().try_fold(layer, |table, key| table.get(key)))
    }

    fn text(&self, path: &[&str]) -> Option<&str> {
        self.get(path)?.as_str().filter(|text| !text.is_empty())
    }
}

/// Each value of an option, with the index of the argument that holds it.
fn values_of(invocation: &Invocation, [short, long]: [&str; 2]) -> Vec<(usize, String)> {
    let options: Vec<_> = invocation.options().collect();
    let value_at = |index: usize| {
        let arg = options[index];
        let follows_flag = index > 0 && [short, long].contains(&options[index - 1]);
        let attached = || arg.strip_prefix(long).and_then(|rest| rest.strip_prefix('=')).or(arg.strip_prefix(short));
        let value = if follows_flag { arg } else { attached()?.trim_start_matches('=') };
        (!value.is_empty()).then(|| (index, value.to_owned()))
    };
    (0..options.len()).filter_map(value_at).collect()
}

pub(super) fn prepare(invocation: &mut Invocation) -> Result<(), Bypass> {
    // These are for the programs that Codex runs, whose API key is not meant for Codex's server.
    invocation.untouched = &["OPENAI_BASE_URL", "OPENAI_API_BASE", "AZURE_OPENAI_ENDPOINT"];
    if invocation.has_option(&["--oss", "--remote", "--cloud"]) {
        return Err("--oss, --remote or --cloud chooses its server".into());
    }
    let config = Config::read(invocation);
    let id = config.text(&["model_provider"]).unwrap_or("openai");
    let field = |path: &[&str]| config.get(&[&["model_providers", id], path].concat());
    let key = if id == "openai" { vec!["openai_base_url"] } else { vec!["model_providers", id, "base_url"] };
    let uses_sign_in = id == "openai" || field(&["requires_openai_auth"]) == Some(&Value::Boolean(true));
    let is_azure = [["query_params", "api-version"], ["http_headers", "api-key"], ["env_http_headers", "api-key"]]
        .iter()
        .any(|path| field(path).is_some());
    let unsupported = || format!("the gateway cannot stand in for its provider `{id}`");
    let mut path = "/v1";
    match config.text(&key).map(|url| url.trim_end_matches('/')) {
        _ if field(&["aws"]).is_some() => return Err(unsupported()),
        Some(url) if is_azure => {
            path = ["/openai", "/openai/v1"].into_iter().find(|path| url.ends_with(path)).ok_or_else(unsupported)?;
            invocation.forward_to(Kind::Azure, url)?;
        }
        Some(url) => invocation.forward_to(Kind::Openai, url)?,
        None if uses_sign_in => follow_sign_in(invocation)?,
        None if field(&["env_key"]).is_some() => {}
        None => return Err(unsupported()),
    }
    let key = key.join(".");
    let setting = format!("{key}=\"{}{path}\"", invocation.gateway_url);
    // The last `-c` for a key wins, so the person's own are replaced.
    for (index, pair) in values_of(invocation, CONFIG_FLAGS) {
        if pair.split('=').next().map(str::trim) == Some(&key) {
            let flag = if invocation.args[index] == *pair { "" } else { "--config=" };
            invocation.args[index] = format!("{flag}{setting}").into();
        }
    }
    invocation.args.splice(..0, ["-c".into(), setting.into()]);
    Ok(())
}

/// Sends calls to the server that issued Codex's credential.
fn follow_sign_in(invocation: &mut Invocation) -> Result<(), Bypass> {
    // Only the commands that are not interactive read `CODEX_API_KEY`.
    let reads_key = invocation.options().any(|arg| matches!(arg, "exec" | "e" | "review"));
    let mut key = non_empty_variable("CODEX_API_KEY").filter(|_| reads_key);
    let sdk_key = non_empty_variable("OPENAI_API_KEY").filter(|_| reads_key);
    if key.is_none() {
        let status = login_status(invocation);
        if status.contains("using ChatGPT") || status.contains("access token") {
            return invocation.forward_to(Kind::Openai, CHATGPT_URL);
        } else if status.contains("Not logged in") && !reads_key {
            eprintln!("tidegate: Codex is not signed in; if you sign in with ChatGPT, start this command again");
        } else if status.contains("Not logged in") {
            key = sdk_key.clone();
            invocation.env.extend(key.clone().map(|key| ("CODEX_API_KEY", key)));
        }
    }
    // `OPENAI_API_KEY` is meant for `OPENAI_BASE_URL`.
    match non_empty_variable("OPENAI_BASE_URL").filter(|_| key.is_some() && key == sdk_key) {
        Some(url) => invocation.forward_to(Kind::Openai, &url),
        None => Ok(()),
    }
}

/// Asks Codex, since its credential may be in a file, a keyring or a variable.
fn login_status(invocation: &Invocation) -> String {
    let mut command = Command::new(&invocation.program[0]);
    let output = command.args(&invocation.program[1..]).args(["login", "status"]).stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use tidegate_engine::config::Settings;

    use super::*;

    #[test]
    fn only_a_chatgpt_sign_in_goes_to_chatgpt_and_a_configured_key_never_does() {
        const API: &str = "https://api.openai.com/v1";
        let two = "[providers.paid]\nkind = 'openai'\napi_key_env = 'KEY'\n[providers.own]\nkind = 'openai'";
        for (status, toml, expected) in [
            ("Logged in using ChatGPT", "", &[CHATGPT_URL][..]),
            ("Logged in using an API key", "", &[API]),
            ("Logged in using ChatGPT", two, &[API, CHATGPT_URL]),
        ] {
            let settings = &mut Settings::from_toml(toml, "".as_ref(), |_| Some("sk-configured".into())).unwrap();
            let program = &["echo".into(), status.into()];
            let (args, env) = (Vec::new(), Vec::new());
            follow_sign_in(&mut Invocation { program, args, gateway_url: "", settings, env, untouched: &[] }).unwrap();
            settings.add_vendors();
            let urls: Vec<_> = settings.providers.iter().map(|provider| provider.base.to_string()).collect();
            assert_eq!(urls[..urls.len() - 2], *expected, "{status}");
        }
    }
}
