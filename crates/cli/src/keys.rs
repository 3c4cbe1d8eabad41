//! `tidegate keys`: creates, lists, changes and revokes Tidegate keys.

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand, ValueEnum};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tidegate_engine::config::Sources;
use tidegate_engine::keys::{Expiry, KeyChange, KeyEntry, KeyFile, Role};
use tidegate_engine::wall_time;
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
    Create {
        name: String,
        #[command(flatten)]
        settings: KeySettings,
    },
    /// Change a key's settings. Its secret stays the same, and so do the settings that are not given
    Update {
        name: String,
        #[command(flatten)]
        settings: KeySettings,
        /// Remove these settings, separated by commas
        #[arg(long, value_enum, value_name = "SETTINGS", value_delimiter = ',')]
        unset: Vec<Setting>,
    },
    /// Give a key a new secret and print it. Its settings and its spending carry on
    Rotate {
        name: String,
        /// How long the old secret goes on working, such as 1h [default: it stops at once]
        #[arg(long, value_name = "WHEN")]
        grace: Option<Expiry>,
        /// When the key expires from now on [default: as before]
        #[arg(long, value_name = "WHEN")]
        expires: Option<Expiry>,
    },
    /// List the keys and what each may do
    List,
    /// Remove a key. Running gateways refuse it within a second
    Revoke { name: String },
    /// List the changes that these commands have made, to all keys or to one
    History { name: Option<String> },
}

#[derive(Clone, Copy, ValueEnum)]
enum Setting {
    Team,
    Route,
    Except,
    MaxProfile,
    Usd,
    Tokens,
    Rpm,
    Tpm,
    Expires,
    Shared,
    Passthrough,
}

#[derive(Args)]
struct KeySettings {
    /// `agent` calls models, `viewer` reads the dashboard and metrics, and `admin` reads and makes changes [default:
    /// agent]
    #[arg(long, value_parser = parse_variant::<Role>)]
    role: Option<Role>,
    /// The team that the key's spending belongs to. A viewer with a team sees only that team's figures
    #[arg(long)]
    team: Option<String>,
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
    #[arg(long, value_parser = parse_variant::<BudgetPeriod>)]
    period: Option<BudgetPeriod>,
    /// The most requests in a minute. Further calls wait
    #[arg(long, value_name = "N")]
    rpm: Option<u64>,
    /// The most tokens in a minute, input and output together
    #[arg(long, value_name = "N")]
    tpm: Option<u64>,
    /// When the key stops working: a duration such as 90d, or a date or time in UTC
    #[arg(long, value_name = "WHEN")]
    expires: Option<Expiry>,
    /// Apply budgets and guards to each agent name that callers send. Otherwise the key counts as one agent
    #[arg(long)]
    shared: bool,
    /// Also allow files, batches, images, audio and relayed WebSockets. Routes and guards do not apply to these
    #[arg(long)]
    passthrough: bool,
}

impl Setting {
    fn clear(self, key: &mut KeyEntry) {
        match self {
            Setting::Team => key.team = None,
            Setting::Route => key.routes.clear(),
            Setting::Except => key.except.clear(),
            Setting::MaxProfile => key.max_profile = None,
            Setting::Usd => key.usd = None,
            Setting::Tokens => key.tokens = None,
            Setting::Rpm => key.rpm = None,
            Setting::Tpm => key.tpm = None,
            Setting::Expires => key.expires = None,
            Setting::Shared => key.shared = false,
            Setting::Passthrough => key.passthrough = false,
        }
    }
}

impl KeySettings {
    /// Returns `old` with the settings that were given.
    fn applied_to(self, old: KeyEntry) -> KeyEntry {
        let (usd, tokens) = (self.usd.or(old.usd), self.tokens.or(old.tokens));
        let old_period = (usd.is_some() || tokens.is_some()).then_some(old.period.unwrap_or(BudgetPeriod::Day));
        KeyEntry {
            role: self.role.unwrap_or(old.role),
            team: self.team.or(old.team),
            routes: if self.routes.is_empty() { old.routes } else { self.routes },
            except: if self.except.is_empty() { old.except } else { self.except },
            max_profile: self.max_profile.or(old.max_profile),
            usd,
            tokens,
            period: self.period.or(old_period),
            rpm: self.rpm.or(old.rpm),
            tpm: self.tpm.or(old.tpm),
            expires: self.expires.or(old.expires),
            shared: self.shared || old.shared,
            passthrough: self.passthrough || old.passthrough,
            ..old
        }
    }
}

fn parse_variant<T: DeserializeOwned>(name: &str) -> serde_json::Result<T> {
    serde_json::from_value(name.into())
}

const KEY_HEADINGS: [&str; 10] =
    ["NAME", "ROLE", "TEAM", "ROUTES", "PROFILE", "BUDGET", "LIMITS", "CREATED", "EXPIRES", ""];

fn key_row(key: &KeyEntry) -> [String; 10] {
    let routes = if key.routes.is_empty() { "*".into() } else { key.routes.join(", ") };
    let except = key.except.iter().map(|target| format!(", not {target}")).collect::<String>();
    let amounts = [key.usd.map(|usd| format!("${usd}")), key.tokens.map(|count| format!("{count} tokens"))];
    let budget = key.period.map(|period| format!("{} / {}", join_present(amounts, ", "), variant_name(period)));
    let limits = [key.rpm.map(|count| format!("{count} rpm")), key.tpm.map(|count| format!("{count} tpm"))];
    let grace = key.replaced_expires.filter(|ends| wall_time() < ends.time());
    let flags = [
        key.expires.filter(|expiry| expiry.time() <= wall_time()).map(|_| "expired".to_owned()),
        key.shared.then(|| "shared".into()),
        key.passthrough.then(|| "passthrough".into()),
        grace.map(|ends| format!("old secret works until {ends}")),
    ];
    let for_agent = |text: String| if key.role == Role::Agent { text } else { String::new() };
    [
        key.name.clone(),
        variant_name(key.role),
        key.team.clone().unwrap_or_default(),
        for_agent(routes + &except),
        for_agent(variant_name(key.max_profile.unwrap_or(Priority::Interactive))),
        budget.unwrap_or_default(),
        join_present(limits, ", "),
        key.created.clone().unwrap_or_default(),
        key.expires.map_or_default(|expiry| expiry.to_string()),
        join_present(flags, ", "),
    ]
}

fn change_row(KeyChange { at, by, action, key, settings }: &KeyChange) -> [String; 5] {
    let text = |value: &Value| {
        if value.is_null() { "none".into() } else { value.as_str().map_or(value.to_string(), Into::into) }
    };
    let describe = |(name, (old, new)): (&String, &(Value, Value))| match action.as_str() {
        "revoke" => None,
        "create" => Some(format!("{name} {}", text(new))),
        _ => Some(format!("{name} {} -> {}", text(old), text(new))),
    };
    [at.clone(), by.clone(), action.clone(), key.clone(), join_present(settings.iter().map(describe), ", ")]
}

impl Keys {
    pub fn run(self) -> anyhow::Result<()> {
        let sources = Sources { file: self.config, data_dir: self.data_dir, redis: None };
        let path = match self.keys {
            Some(path) => path,
            None => sources.read_paths()?.keys_file().context("name the file with --keys")?,
        };
        match self.action {
            Action::Create { name, settings } => {
                let entry = settings.applied_to(KeyEntry { name: name.clone(), ..KeyEntry::default() });
                let key = KeyFile::edit(&path, |file| file.create(entry)).map_err(anyhow::Error::msg)?;
                eprintln!("Only its hash is kept, in {}. A gateway with that file now wants a key.", path.display());
                print(self.json, &json!({"name": name, "key": key}), |_| key.clone())
            }
            Action::Update { name, settings, unset } => {
                let update = |file: &mut KeyFile| {
                    let key = file.entry(&name)?;
                    let mut cleared = key.clone();
                    unset.iter().for_each(|setting| setting.clear(&mut cleared));
                    *key = settings.applied_to(cleared);
                    let mut cleared_again = key.clone();
                    unset.iter().for_each(|setting| setting.clear(&mut cleared_again));
                    if cleared_again != *key {
                        return Err("a setting is both given and named in --unset".into());
                    }
                    Ok(key.clone())
                };
                let key = KeyFile::edit(&path, update).map_err(anyhow::Error::msg)?;
                print(self.json, &key, |key| table(KEY_HEADINGS, [key_row(key)]))
            }
            Action::Rotate { name, grace, expires } => {
                let rotate = |file: &mut KeyFile| {
                    let key = file.entry(&name)?;
                    key.expires = expires.or(key.expires);
                    if key.expires.is_some_and(|expiry| expiry.time() <= wall_time()) {
                        return Err("this key has expired, so its new secret would not work; give --expires too".into());
                    }
                    file.rotate(&name, grace)
                };
                let key = KeyFile::edit(&path, rotate).map_err(anyhow::Error::msg)?;
                eprintln!("The old secret works {}.", grace.map_or("no more".into(), |ends| format!("until {ends}")));
                print(self.json, &json!({"name": name, "key": key}), |_| key.clone())
            }
            Action::History { name } => {
                let mut changes = KeyChange::read_all(&path).map_err(anyhow::Error::msg)?;
                changes.retain(|change| name.as_ref().is_none_or(|name| *name == change.key));
                print(self.json, &changes, |changes| match &changes[..] {
                    [] => format!("No such change to {} has been recorded.", path.display()),
                    changes => table(["TIME", "BY", "CHANGE", "KEY", "SETTINGS"], changes.iter().map(change_row)),
                })
            }
            Action::List => {
                let file = path.exists().then(|| KeyFile::read(&path)).transpose().map_err(anyhow::Error::msg)?;
                print(self.json, &file.unwrap_or_default().keys, |keys| match &keys[..] {
                    [] => format!("There are no keys in {}. `tidegate keys create NAME` makes one.", path.display()),
                    keys => table(KEY_HEADINGS, keys.iter().map(key_row)),
                })
            }
            Action::Revoke { name } => {
                let revoke = |file: &mut KeyFile| {
                    file.entry(&name)?;
                    file.keys.retain(|key| key.name != name);
                    Ok(())
                };
                KeyFile::edit(&path, revoke).map_err(anyhow::Error::msg)?;
                print(self.json, &json!({"revoked": name}), |_| format!("Revoked {name}."))
            }
        }
    }
}
