//! Points a coding agent at the gateway, without changing the agent's files.
//!
//! An agent's own settings may name the server that its credential is for. The gateway then forwards to that server. If
//! it cannot tell which server that is, the agent's calls go direct.

mod claude_code;
mod codex;
mod gemini_cli;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use tidegate_engine::config::environment::variable;
use tidegate_engine::config::{BaseUrl, Kind, Provider, Settings};

/// A coding agent's command line, and the gateway that it is to use.
pub struct Invocation<'a> {
    /// The command, up to the first of the agent's own arguments.
    pub program: &'a [OsString],
    pub args: Vec<OsString>,
    pub gateway_url: &'a str,
    pub settings: &'a mut Settings,
    /// Variables to set, beyond those that every command gets.
    pub env: Vec<(&'static str, String)>,
    /// Base URL variables that the gateway must neither read nor replace.
    pub untouched: &'static [&'static str],
}

/// Why an agent's calls cannot go through the gateway.
type Bypass = String;
type Prepare = fn(&mut Invocation) -> Result<(), Bypass>;

/// If `command` runs a coding agent, returns the length of its `Invocation::program` and the function that prepares it.
pub fn recognize(command: &[OsString]) -> Option<(usize, Prepare)> {
    let runs_package = matches!(Path::new(&command[0]).file_name()?.to_str()?, "npx" | "bunx" | "pnpx");
    let is_name = |word: &OsString| !word.as_encoded_bytes().starts_with(b"-");
    let index = if runs_package { 1 + command[1..].iter().position(is_name)? } else { 0 };
    let name = Path::new(&command[index]).file_name()?.to_str()?.split('@').next()?;
    let prepare = match name {
        "claude" | "claude-code" => claude_code::prepare,
        "codex" => codex::prepare,
        "gemini" | "gemini-cli" => gemini_cli::prepare,
        _ => return None,
    };
    Some((index + 1, prepare))
}

impl Invocation<'_> {
    /// The arguments before any `--`. One that is not Unicode is empty.
    fn options(&self) -> impl Iterator<Item = &str> {
        self.args.iter().map(|arg| arg.to_str().unwrap_or_default()).take_while(|arg| *arg != "--")
    }

    fn has_option(&self, names: &[&str]) -> bool {
        self.options().any(|arg| names.contains(&arg.split_once('=').map_or(arg, |(name, _)| name)))
    }

    /// Sends calls that carry the agent's own credential to `url`. A configured API key stays with its vendor.
    fn forward_to(&mut self, vendor: Kind, url: &str) -> Result<(), Bypass> {
        let base: BaseUrl = url.parse().map_err(|error| format!("its base URL cannot be used: {error}"))?;
        let base = if vendor == Kind::Openai { base.as_openai_base() } else { base };
        let providers = self.settings.providers.iter_mut();
        let at_vendor: Vec<_> =
            providers.filter(|provider| provider.kind == vendor && is_at_vendor(provider)).collect();
        if at_vendor.is_empty() {
            self.settings.send_dialect_to(vendor, base);
        } else {
            at_vendor
                .into_iter()
                .filter(|provider| provider.key.is_none())
                .for_each(|provider| provider.base = base.clone());
        }
        Ok(())
    }
}

/// Whether the provider has its vendor's default address.
fn is_at_vendor(provider: &Provider) -> bool {
    let mut defaults = Settings::default();
    defaults.add_vendors();
    defaults.providers.iter().any(|vendor| vendor.base == provider.base)
}

fn non_empty_variable(name: &str) -> Option<String> {
    variable(name).filter(|value| !value.is_empty())
}

/// The folder that the variable `name` gives, or else `default` in the home directory.
fn home_folder(name: &str, default: &str) -> PathBuf {
    non_empty_variable(name).map_or_else(|| std::env::home_dir().unwrap_or_default().join(default), PathBuf::from)
}

/// The working directory and those above it.
fn enclosing_folders() -> Vec<PathBuf> {
    std::env::current_dir().unwrap_or_default().ancestors().map(Path::to_owned).collect()
}

/// A file's text, which is empty if the file cannot be read.
fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim_start_matches('\u{feff}').to_owned()
}
