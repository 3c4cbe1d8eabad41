//! `tidegate keys`: creates, lists and revokes Tidegate keys.

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use serde::de::DeserializeOwned;
use serde_json::json;
use tidegate_engine::config::Sources;
use tidegate_engine::keys::{KeyEntry, KeyFile, Role};
use tidegate_policy::{BudgetPeriod, Priority};

use crate::text::{join_present, print, table, variant_name};

#[derive(Args)]
pub struct Keys {
    #[command(subcommand)]
    action: Action,
    /// The file of Tidegate keys [default: the configured one, or `keys.toml` in the data directory]
    #[arg(long, value_name = "FILE", global = true)]
    keys: Option<PathBuf>,
    /// A TOML file that names the file of Tidegate keys
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    #[arg(long, value_name = "DIR", global = true)]
    data_dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Create a Tidegate key and print it. The key cannot be shown again
    Create(CreateArgs),
    /// List the keys and what each may do
    List,
    /// Remove a key. Running gateways refuse it within a second
    Revoke { name: String },
}

#[derive(Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("budget").args(["usd", "tokens"]).multiple(true))]
struct CreateArgs {
    name: String,
    /// `agent` calls models, `viewer` reads the dashboard and metrics, and `admin` reads and makes changes
    #[arg(long, default_value = "agent", value_parser = parse_variant::<Role>)]
    role: Role,
    /// A route or model that the key may use; * and ? are wildcards. Can be repeated [default: all]
    #[arg(long = "route", value_name = "PATTERN")]
    routes: Vec<String>,
    /// A provider/model that the key may never use, even as a fallback
    #[arg(long, value_name = "PATTERN")]
    except: Vec<String>,
    /// The highest profile that the key may use: interactive, standard or batch [default: interactive]
    #[arg(long, value_name = "PROFILE", value_parser = parse_variant::<Priority>)]
    max_profile: Option<Priority>,
    /// A budget in US dollars
    #[arg(long)]
    usd: Option<f64>,
    /// A budget in tokens
    #[arg(long)]
    tokens: Option<u64>,
    /// The budget's period: hour, day or month [default: day]
    #[arg(long, requires = "budget", value_parser = parse_variant::<BudgetPeriod>)]
    period: Option<BudgetPeriod>,
    /// Apply budgets and guards to each agent name that callers send. Otherwise the key counts as one agent
    #[arg(long)]
    shared: bool,
    /// Also allow files, batches, images, audio and relayed WebSockets. Routes and guards do not apply to these
    #[arg(long)]
    passthrough: bool,
}

impl CreateArgs {
    fn into_entry(self) -> KeyEntry {
        let has_budget = self.usd.is_some() || self.tokens.is_some();
        KeyEntry {
            name: self.name,
            role: self.role,
            routes: self.routes,
            except: self.except,
            max_profile: self.max_profile,
            usd: self.usd,
            tokens: self.tokens,
            period: self.period.or(has_budget.then_some(BudgetPeriod::Day)),
            shared: self.shared,
            passthrough: self.passthrough,
            ..KeyEntry::default()
        }
    }
}

fn parse_variant<T: DeserializeOwned>(name: &str) -> serde_json::Result<T> {
    serde_json::from_value(name.into())
}

fn key_row(key: &KeyEntry) -> [String; 7] {
    let routes = if key.routes.is_empty() { "*".into() } else { key.routes.join(", ") };
    let except = key.except.iter().map(|target| format!(", not {target}")).collect::<String>();
    let amounts = [key.usd.map(|usd| format!("${usd}")), key.tokens.map(|count| format!("{count} tokens"))];
    let budget = key.period.map(|period| format!("{} / {}", join_present(amounts, ", "), variant_name(period)));
    let flags = [key.shared.then_some("shared"), key.passthrough.then_some("passthrough")];
    let for_agent = |text: String| if key.role == Role::Agent { text } else { String::new() };
    [
        key.name.clone(),
        variant_name(key.role),
        for_agent(routes + &except),
        for_agent(variant_name(key.max_profile.unwrap_or(Priority::Interactive))),
        budget.unwrap_or_default(),
        key.created.clone().unwrap_or_default(),
        join_present(flags, ", "),
    ]
}

impl Keys {
    pub fn run(self) -> anyhow::Result<()> {
        let sources = Sources { file: self.config, data_dir: self.data_dir, redis: None };
        let path = match self.keys {
            Some(path) => path,
            None => sources.read_paths()?.keys_file().context("name the file with --keys")?,
        };
        match self.action {
            Action::Create(arguments) => {
                let entry = arguments.into_entry();
                let name = entry.name.clone();
                let key = KeyFile::edit(&path, |file| file.create(entry)).map_err(anyhow::Error::msg)?;
                eprintln!("Only its hash is kept, in {}. A gateway with that file now wants a key.", path.display());
                print(self.json, &json!({"name": name, "key": key}), |_| key.clone())
            }
            Action::List => {
                let file = path.exists().then(|| KeyFile::read(&path)).transpose().map_err(anyhow::Error::msg)?;
                let headings = ["NAME", "ROLE", "ROUTES", "PROFILE", "BUDGET", "CREATED", ""];
                print(self.json, &file.unwrap_or_default().keys, |keys| match &keys[..] {
                    [] => format!("There are no keys in {}. `tidegate keys create NAME` makes one.", path.display()),
                    keys => table(headings, keys.iter().map(key_row)),
                })
            }
            Action::Revoke { name } => {
                let revoke = |file: &mut KeyFile| {
                    let index = file.keys.iter().position(|key| key.name == name);
                    let index = index.ok_or(format!("{} has no key of this name", path.display()))?;
                    Ok(file.keys.remove(index))
                };
                KeyFile::edit(&path, revoke).map_err(anyhow::Error::msg)?;
                print(self.json, &json!({"revoked": name}), |_| format!("Revoked {name}."))
            }
        }
    }
}
