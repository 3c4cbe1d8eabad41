//! The shape of the TOML configuration file. `docs/configuration.md` describes its settings.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::Deserialize;
use tidegate_policy::{BudgetPeriod, InputBasis, Priority, ResetTimeZone, Scope, TokenRule};
use toml::Spanned;

use super::Kind;
use super::units::{ByteSize, Count, Dollars, Seconds};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct File {
    pub server: Server,
    pub timeouts: Timeouts,
    pub providers: BTreeMap<Spanned<String>, Provider>,
    pub profiles: BTreeMap<Spanned<String>, Profile>,
    pub budgets: Vec<Spanned<Budget>>,
    pub prices: BTreeMap<Spanned<String>, Price>,
    pub unknown_models: UnknownModels,
    pub alerts: Alerts,
    pub routes: BTreeMap<Spanned<String>, Route>,
    pub cache: Cache,
    pub breaker: Breaker,
    pub guards: Guards,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Server {
    pub listen: Option<SocketAddr>,
    pub keys: Option<PathBuf>,
    pub tls_cert: Option<Spanned<PathBuf>>,
    pub tls_key: Option<Spanned<PathBuf>>,
    pub data_dir: Option<PathBuf>,
    pub redis: Option<Spanned<String>>,
    pub redis_env: Option<Spanned<String>>,
    pub max_body: Option<ByteSize>,
    pub max_queue: Option<ByteSize>,
    pub max_body_memory: Option<ByteSize>,
    pub max_stored_answers: Option<ByteSize>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Timeouts {
    pub connect: Option<Spanned<Seconds>>,
    pub reply: Option<Spanned<Seconds>>,
    pub first_content: Option<Spanned<Seconds>>,
    pub silence: Option<Spanned<Seconds>>,
    pub no_progress: Option<Spanned<Seconds>>,
    pub unread: Option<Spanned<Seconds>>,
    pub reservation: Option<Spanned<Seconds>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Provider {
    pub kind: Kind,
    pub base_url: Option<Spanned<String>>,
    /// One name, or a list of them.
    pub api_key_env: Option<Spanned<toml::Value>>,
    pub api_key_file: Option<Spanned<toml::Value>>,
    pub auth: Option<Spanned<Auth>>,
    pub region: Option<Spanned<String>>,
    pub project: Option<Spanned<String>>,
    pub aws_profile: Option<Spanned<String>>,
    pub role_arn: Option<Spanned<String>>,
    pub access_key_id_env: Option<Spanned<String>>,
    pub secret_access_key_env: Option<Spanned<String>>,
    pub session_token_env: Option<Spanned<String>>,
    pub credentials_file: Option<Spanned<String>>,
    pub credentials_env: Option<Spanned<String>>,
    #[serde(default)]
    pub headers: BTreeMap<Spanned<String>, Spanned<String>>,
    #[serde(default)]
    pub headers_env: BTreeMap<Spanned<String>, Spanned<String>>,
    pub charges: Option<TokenRule>,
    pub counts_input_as: Option<InputBasis>,
    pub output_weight: Option<std::num::NonZeroU8>,
    pub exact_tokens: Option<Spanned<bool>>,
    #[serde(default)]
    pub limits: Vec<Spanned<Limits>>,
    #[serde(default)]
    pub timeouts: Timeouts,
    #[serde(default)]
    pub deployments: BTreeMap<String, String>,
}

impl Provider {
    /// Takes out the settings that name secrets. If one is an API key, `variable` stands in for it, because only a
    /// provider with its own key is sent another dialect's calls.
    pub fn replace_secrets(&mut self, variable: &str) {
        let api_key = self.api_key_env.take().or(self.api_key_file.take());
        self.api_key_env = api_key.map(|setting| Spanned::new(setting.span(), variable.into()));
        (self.access_key_id_env, self.secret_access_key_env, self.session_token_env) = Default::default();
        (self.credentials_env, self.headers_env) = Default::default();
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Auth {
    Entra,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Tier {
    Standard,
    Flex,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Refill {
    Continuous,
    Window,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Limits {
    pub models: Option<Spanned<Vec<String>>>,
    pub rpm: Option<Count>,
    pub tpm: Option<Count>,
    pub input_tpm: Option<Count>,
    pub output_tpm: Option<Count>,
    pub rpd: Option<Count>,
    pub tpd: Option<Count>,
    pub input_tpd: Option<Count>,
    pub output_tpd: Option<Count>,
    pub concurrency: Option<Count>,
    pub refill: Option<Refill>,
    pub burst: Option<Spanned<Seconds>>,
    pub midnight: Option<ResetTimeZone>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Profile {
    pub queue: Option<Priority>,
    pub tier: Option<Tier>,
    pub fallback_after: Option<Spanned<Seconds>>,
    pub max_wait: Option<Seconds>,
    pub max_retries: Option<u32>,
    pub backoff: Option<Seconds>,
    pub factor: Option<Spanned<f64>>,
    pub max_backoff: Option<Seconds>,
    pub jitter: Option<Seconds>,
    pub respect_retry_after: Option<bool>,
    #[serde(default)]
    pub timeouts: Timeouts,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Budget {
    pub scope: Scope,
    pub names: Option<Vec<String>>,
    pub key_env: Option<Spanned<String>>,
    pub period: BudgetPeriod,
    pub usd: Option<Spanned<Dollars>>,
    pub tokens: Option<Count>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Price {
    pub input: Dollars,
    pub output: Dollars,
    pub cache_read: Option<Dollars>,
    pub cache_write: Option<Dollars>,
    pub max_output: Option<Count>,
    pub max_input: Option<Count>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct UnknownModels {
    pub input: Option<Dollars>,
    pub output: Option<Dollars>,
    #[serde(default)]
    pub refuse: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Alerts {
    pub webhook: Option<Spanned<String>>,
    pub webhook_env: Option<Spanned<String>>,
    pub secret_env: Option<Spanned<String>>,
    pub saturated_after: Option<Spanned<Seconds>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Route {
    /// Each entry is one target, or a list of targets with equal priority.
    pub targets: Spanned<Vec<Spanned<toml::Value>>>,
    #[serde(default)]
    pub weights: BTreeMap<Spanned<String>, Count>,
    pub fallback_after: Option<Seconds>,
    #[serde(default)]
    pub strict: bool,
    pub drop_reasoning: Option<bool>,
    pub cache: Option<super::CacheMode>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Cache {
    pub max_entries: Option<Count>,
    pub ttl: Option<Spanned<Seconds>>,
    pub similarity: Option<Spanned<f64>>,
    pub embedding_model: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Breaker {
    pub enabled: Option<bool>,
    pub failures: Option<Count>,
    pub failure_rate: Option<Spanned<f64>>,
    pub min_calls: Option<Count>,
    pub window: Option<Spanned<Seconds>>,
    pub cooldown: Option<Spanned<Seconds>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Guard {
    Loop,
    ErrorRate,
    CostVelocity,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Guards {
    #[serde(default)]
    pub off: Vec<Guard>,
    pub cooldown: Option<Spanned<Seconds>>,
    pub window: Option<Spanned<Seconds>>,
    pub loop_calls: Option<Count>,
    pub polling_gap: Option<Spanned<Seconds>>,
    pub error_rate: Option<Spanned<f64>>,
    pub min_calls: Option<Count>,
    pub cost_factor: Option<Spanned<f64>>,
    pub warm_up: Option<Spanned<Seconds>>,
    pub min_usd: Option<Dollars>,
    pub waste_usd: Option<Dollars>,
}
