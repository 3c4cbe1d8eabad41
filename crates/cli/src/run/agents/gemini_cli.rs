//! Gemini CLI. It reads `GOOGLE_GEMINI_BASE_URL` when it uses a Gemini API key, and sends no session id.

use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use regex_lite::Regex;
use serde_json::Value;
use tidegate_engine::config::environment::variable;

use super::{Bypass, Invocation, enclosing_folders, home_folder, non_empty_variable, read};
use crate::text::join_present;

const BASE_URL: &str = "GOOGLE_GEMINI_BASE_URL";
const HEADERS: &str = "GEMINI_CLI_CUSTOM_HEADERS";
const API_KEY_AUTH: &str = "gemini-api-key";

/// The `.env` files that Gemini CLI may load. They supply the variables that the environment lacks.
struct EnvFiles(Vec<(PathBuf, String)>);

impl EnvFiles {
    fn read() -> EnvFiles {
        let folders = enclosing_folders().into_iter().chain([home_folder("GEMINI_CLI_HOME", "")]);
        let paths = folders.flat_map(|folder| [folder.join(".gemini/.env"), folder.join(".env")]);
        EnvFiles(paths.map(|path| (path.clone(), read(path))).collect())
    }

    /// The first file that sets `name`, and the value there. `None` if the environment sets it.
    fn find(&self, name: &str) -> Option<(&PathBuf, &str)> {
        self.0.iter().filter(|_| variable(name).is_none()).find_map(|(path, text)| {
            let mut pairs = text.lines().filter_map(|line| line.trim().trim_start_matches("export ").split_once('='));
            Some((path, pairs.find(|(key, _)| key.trim() == name)?.1.trim().trim_matches(['"', '\''])))
        })
    }

    fn get(&self, name: &str) -> Option<String> {
        self.find(name).map(|(_, value)| value.to_owned()).or_else(|| non_empty_variable(name))
    }
}

/// The value at `pointer` in the project's settings or the person's.
fn setting(pointer: &str) -> Option<Value> {
    [PathBuf::new(), home_folder("GEMINI_CLI_HOME", "")].into_iter().find_map(|folder| {
        let text = without_comments(&read(folder.join(".gemini/settings.json")));
        serde_json::from_str::<Value>(&text).ok()?.pointer(pointer).cloned()
    })
}

fn without_comments(json: &str) -> String {
    let string_or_comment = Regex::new(r#"("(?:\\.|[^"\\])*")|//.*|(?s:/\*.*?\*/)"#).expect("a valid pattern");
    string_or_comment.replace_all(json, "$1").into()
}

fn runs_in_container(invocation: &Invocation, files: &EnvFiles) -> bool {
    let flag = invocation.has_option(&["-s", "--sandbox"]).then(|| "true".to_owned());
    let configured = || setting("/tools/sandbox").map(|value| value.get("enabled").unwrap_or(&value).to_string());
    match files.get("GEMINI_SANDBOX").or(flag).or_else(configured).as_deref().map(|text| text.trim_matches('"')) {
        None | Some("0" | "false" | "null" | "sandbox-exec") => false,
        // macOS has a sandbox of its own, which can reach loopback.
        Some("1" | "true") => !cfg!(target_os = "macos"),
        Some(_) => true,
    }
}

pub(super) fn prepare(invocation: &mut Invocation) -> Result<(), Bypass> {
    let files = EnvFiles::read();
    let selected = setting("/security/auth/selectedType").and_then(|value| value.as_str().map(str::to_owned));
    let is_true = |name: &&str| files.get(name).as_deref() == Some("true");
    let other_auth = match selected.as_deref() {
        Some(API_KEY_AUTH | "gateway") => None,
        None => ["GOOGLE_GENAI_USE_GCA", "GOOGLE_GENAI_USE_VERTEXAI"].into_iter().find(is_true),
        other => other,
    };
    invocation.untouched = &[BASE_URL];
    if let Some(auth) = other_auth {
        return Err(format!("it signs in with {auth}, and the gateway serves only the Gemini API, with an API key"));
    } else if let Some((file, _)) = files.find(BASE_URL) {
        // Whether the file applies depends on whether the person trusts the folder, which only Gemini CLI knows.
        return Err(format!("{} sets {BASE_URL}; export it, and the gateway forwards there", file.display()));
    } else if runs_in_container(invocation, &files) {
        return Err("its sandbox cannot reach this machine's loopback address".into());
    }
    invocation.untouched = &[];
    // With a base URL and no chosen way to sign in, Gemini CLI picks one that it then rejects.
    if selected.is_none() && files.get("GEMINI_API_KEY").is_some() {
        invocation.env.push(("GEMINI_CLI_AUTH_OVERRIDE", API_KEY_AUTH.into()));
    }
    if files.find(HEADERS).is_none() {
        let session = format!("gemini-{:x}", UNIX_EPOCH.elapsed().unwrap_or_default().as_micros());
        let agent = invocation.settings.default_agent.is_none().then(|| format!("x-tidegate-agent: {session}"));
        // The person's own headers come last, so that they win.
        let headers = [Some(format!("x-tidegate-task: {session}")), agent, non_empty_variable(HEADERS)];
        invocation.env.push((HEADERS, join_present(headers, ", ")));
    }
    Ok(())
}
