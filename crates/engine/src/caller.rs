//! Identifies the caller of a request, and parses the options in its headers.

use std::sync::Arc;

use bytes::Bytes;
use http::header::USER_AGENT;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use tidegate_policy::{CallAllowance, Class, Need, Priority, Profile};
use tidegate_wire::{Api, seconds_in};

use crate::config::{Deadlines, Provider, Settings};
use crate::credentials::Secrets;
use crate::hash::short_hash;
use crate::keys::{Grant, LocalCaller};
use crate::reply::invalid;
use crate::{CallInfo, CallObserver, Refusal};

/// The headers in which the official SDKs send their client timeout, in seconds.
const TIMEOUT_HEADERS: [&str; 3] = ["x-stainless-read-timeout", "x-stainless-timeout", "x-server-timeout"];
/// boto3's default read timeout. AWS's SDKs do not send theirs.
const AWS_TIMEOUT_SECS: f64 = 60.0;
/// The maximum length of an agent's or a task's name.
pub const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CodingAgent {
    ClaudeCode,
    Codex,
    GeminiCli,
}

impl CodingAgent {
    pub fn of(headers: &HeaderMap) -> Option<CodingAgent> {
        let user_agent = headers.get(USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
        if user_agent.starts_with(b"claude-cli/") {
            Some(CodingAgent::ClaudeCode)
        } else if user_agent.starts_with(b"GeminiCLI") {
            Some(CodingAgent::GeminiCli)
        } else {
            // A program that embeds Codex sets its own user agent.
            let has_codex_ids = || headers.contains_key("thread-id") && headers.contains_key("session-id");
            (user_agent.starts_with(b"codex") || has_codex_ids()).then_some(CodingAgent::Codex)
        }
    }

    fn name(self) -> &'static str {
        match self {
            CodingAgent::ClaudeCode => "claude-code",
            CodingAgent::Codex => "codex",
            CodingAgent::GeminiCli => "gemini-cli",
        }
    }
}

#[derive(Clone)]
pub(crate) struct Caller {
    pub profile: Profile,
    pub profile_name: Arc<str>,
    /// The name and permissions of the caller's Tidegate key.
    pub grant: Option<Arc<Grant>>,
    pub call_observer: Option<Arc<dyn CallObserver>>,
    /// How long the call may wait, and how many attempts it may make.
    pub allowance: CallAllowance,
    /// Seconds for which the call waits for an outage to end.
    pub outage_wait: f64,
    /// The timeout of the caller's SDK, in seconds.
    pub timeout: Option<f64>,
    pub is_sdk_retry: bool,
    /// The caller uses one of Google's SDKs. They ignore retry headers: only the status decides on a retry.
    pub ignores_retry_advice: bool,
    pub coding_agent: Option<CodingAgent>,
    /// A hash of the API key that the caller presented, if any.
    pub credential: u64,
    /// A hash that identifies the caller's Tidegate key if it has one, and otherwise equals `credential`.
    pub tenant: u64,
    /// The name that budgets and guards attribute the call to.
    pub agent: Option<String>,
    /// The agent name that the caller sent, if its Tidegate key's name is used as `agent` instead.
    pub alias: Option<String>,
    pub task: Option<String>,
    /// Calls with the same hash share one turn in a fair queue. It hashes the agent, else the task, else the tenant.
    pub agent_hash: u64,
    /// A hash of the tenant with the task's name (or the agent's, if there is no task). Zero if there is neither name.
    pub task_hash: u64,
    /// The capacity to reserve for the task, from `x-tidegate-reserve`.
    pub need: Option<Need>,
    /// The caller whose budgets pay, if Tidegate makes this call on another caller's behalf.
    pub payer: Option<Box<Caller>>,
}

/// The headers that start with `x-`. Most requests have few or none, so one pass costs less than a look-up for each.
struct ExtensionHeaders<'a>(Vec<(&'a str, &'a HeaderValue)>);

impl<'a> ExtensionHeaders<'a> {
    fn new(headers: &'a HeaderMap) -> ExtensionHeaders<'a> {
        let all = headers.iter().map(|(name, value)| (name.as_str(), value));
        ExtensionHeaders(all.filter(|(name, _)| name.starts_with("x-")).collect())
    }

    fn get(&self, header: &str) -> Option<&'a HeaderValue> {
        self.0.iter().find(|(name, _)| *name == header).map(|(_, value)| *value)
    }
}

fn parse_name(header: &str, value: Option<&HeaderValue>) -> Result<Option<String>, Refusal> {
    match value.map(|value| value.as_bytes().trim_ascii()) {
        None | Some(b"") => Ok(None),
        Some(name) if name.len() > MAX_NAME_BYTES => Err(invalid(format!("{header} is over {MAX_NAME_BYTES} bytes"))),
        Some(name) => Ok(Some(String::from_utf8_lossy(name).into_owned())),
    }
}

/// Parses `calls=6, tokens=20000`. Either part may be left out.
fn parse_reserve_header(text: &str, idle_secs: f64) -> Option<Need> {
    let mut need = Need { calls: None, tokens: None, idle: idle_secs };
    for part in text.split([',', ';']).filter(|part| !part.trim().is_empty()) {
        let (name, count) = part.split_once('=')?;
        let slot = match name.trim() {
            "calls" => &mut need.calls,
            "tokens" => &mut need.tokens,
            _ => return None,
        };
        let count = count.trim().replace('_', "").parse::<u64>().ok().filter(|count| *count > 0)?;
        if slot.replace(count as f64).is_some() {
            return None;
        }
    }
    need.calls.or(need.tokens).map(|_| need)
}

pub(crate) fn task_hash(tenant: u64, task: &str) -> u64 {
    short_hash([&tenant.to_le_bytes()[..], task.as_bytes()])
}

/// Resolves the caller's profile. If the request names none, uses the default profile, capped at the Tidegate key's
/// `max_profile`.
fn profile_for(
    settings: &Settings,
    requested: Option<&str>,
    grant: Option<&Grant>,
) -> Result<(Arc<str>, Profile), Refusal> {
    let Some((name, profile)) = settings.profiles.get_key_value(requested.unwrap_or(&settings.default_profile)) else {
        return Err(invalid(format!("x-tidegate-profile names no profile; there are: {}", settings.profile_names())));
    };
    // A smaller `Priority` is a more urgent one.
    match grant.filter(|grant| profile.priority < grant.max_profile) {
        None => Ok((name.clone(), *profile)),
        Some(grant) if requested.is_none() => profile_for(settings, Some(grant.max_profile.name()), Some(grant)),
        Some(grant) => Err(grant.forbid(&format!("use a profile above `{}`", grant.max_profile.name()))),
    }
}

impl Caller {
    /// Replaces the 429 status of a non-retryable refusal if the client would retry it regardless of the headers. Uses
    /// 400 for a guard, and otherwise 402, which Google's API sends when credit runs out.
    pub(crate) fn with_non_retryable_status(&self, refusal: &Refusal) -> Option<Refusal> {
        let status = if refusal.class == Class::Guard { StatusCode::BAD_REQUEST } else { StatusCode::PAYMENT_REQUIRED };
        (self.ignores_retry_advice && refusal.is_final && refusal.status == StatusCode::TOO_MANY_REQUESTS)
            .then(|| refusal.clone().with_status(status))
    }

    /// Whether the caller is identified by its Tidegate key alone, whatever names its headers give.
    pub fn is_pinned(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| !grant.shared)
    }

    pub fn deadlines(&self, settings: &Settings, provider: &Provider) -> Deadlines {
        settings.timeouts_for(provider, &self.profile_name).deadlines(self.timeout)
    }

    pub fn team(&self) -> Option<&str> {
        self.grant.as_ref()?.team.as_deref()
    }

    /// A coding agent's own name is only shown. All its sessions share it, so a guard must not stop it.
    pub fn shown_agent(&self) -> Option<&str> {
        self.alias.as_deref().or(self.agent.as_deref()).or(self.coding_agent.map(CodingAgent::name))
    }

    /// The caller that this one's calls are charged to.
    pub fn paying_caller(&self) -> &Caller {
        self.payer.as_deref().unwrap_or(self)
    }

    pub fn report_start(&self, api: Option<Api>, model: &str, output_cap: Option<f64>, body: &Bytes) {
        let Some(call_observer) = &self.call_observer else { return };
        call_observer.begin(&CallInfo {
            key: self.grant.as_ref().map(|grant| &*grant.name),
            team: self.team(),
            agent: self.shown_agent(),
            task: self.task.as_deref(),
            profile: &self.profile_name,
            api,
            model,
            output_cap,
            body,
        });
    }

    /// Tells the call's observer of a refusal that came before the body was read.
    pub fn report_refusal(&self, api: Api, Refusal { class, message, .. }: &Refusal) {
        let Some(call_observer) = &self.call_observer else { return };
        self.report_start(Some(api), "", None, &Bytes::new());
        call_observer.end_with_refusal(*class, message);
    }

    /// Applies `rule` to the Tidegate key's permissions. A caller without a Tidegate key always passes.
    pub fn check(&self, rule: impl FnOnce(&Grant) -> Result<(), Refusal>) -> Result<(), Refusal> {
        self.grant.as_deref().map_or(Ok(()), rule)
    }

    pub fn identify(settings: &Settings, head: &Parts) -> Result<Caller, Refusal> {
        let headers = &ExtensionHeaders::new(&head.headers);
        let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default().trim());
        let grant = head.extensions.get::<Arc<Grant>>().cloned();
        if grant.is_none() && head.extensions.get::<LocalCaller>().is_none() {
            return Err(Refusal::new(Class::Auth, "this request has no Tidegate key and is not from a local caller"));
        }
        let (profile_name, profile) = profile_for(settings, text("x-tidegate-profile"), grant.as_deref())?;
        let bad_max_wait = || invalid("x-tidegate-max-wait must be a number of seconds");
        let requested_wait =
            text("x-tidegate-max-wait").map(|text| seconds_in(text).ok_or_else(bad_max_wait)).transpose()?;
        let timeouts = TIMEOUT_HEADERS.into_iter().filter_map(text).filter_map(seconds_in);
        let aws_attempt = head.headers.get("amz-sdk-request").map(HeaderValue::as_bytes);
        let assumed = aws_attempt.filter(|_| requested_wait.is_none()).map(|_| AWS_TIMEOUT_SECS);
        let timeout = timeouts.filter(|seconds| *seconds > 0.0).reduce(f64::min).or(assumed);
        let is_sdk_retry = text("x-stainless-retry-count").is_some_and(|count| count != "0")
            || aws_attempt
                .is_some_and(|parts| !parts.split(|byte| *byte == b';').any(|part| part.trim_ascii() == b"attempt=1"));
        let ignores_retry_advice = text("x-goog-api-client").is_some_and(|client| client.contains("google-genai-sdk"));
        let mut allowance = CallAllowance::new(&profile, requested_wait, timeout);
        let outage_wait = allowance.max_wait();
        if ignores_retry_advice && requested_wait.is_none() {
            allowance.wait_in_place_of_retries(timeout);
        }
        // The SDK's first request has already used the profile's attempts, and its retries must not multiply them.
        if is_sdk_retry && profile.priority == Priority::Interactive && !profile.attempts_configured {
            allowance.limit_attempts(1);
        }

        let name = |header| parse_name(header, headers.get(header));
        let coding_agent = CodingAgent::of(&head.headers);
        // A session is a task, and each of its subagents is an agent.
        let (session, subagent) = if coding_agent == Some(CodingAgent::Codex) {
            let id = |header| parse_name(header, head.headers.get(header)).unwrap_or_default();
            (id("session-id"), id("thread-id"))
        } else {
            (name("x-claude-code-session-id")?, name("x-claude-code-agent-id")?)
        };
        let agent_header = name("x-tidegate-agent")?.or_else(|| settings.default_agent.clone());
        let agent = agent_header.or(subagent).or_else(|| session.clone());
        let task = name("x-tidegate-task")?.or(session);
        let (agent, alias) = match &grant {
            Some(grant) if !grant.shared || agent.is_none() => (Some(grant.name.clone()), agent),
            _ => (agent, None),
        };
        let credential = Secrets::of(&head.headers, &head.uri).hash();
        let tenant = grant.as_ref().map_or(credential, |grant| grant.tenant);
        let task_hash = task.as_ref().or(agent.as_ref()).map_or(0, |name| task_hash(tenant, name));

        let malformed =
            || invalid("x-tidegate-reserve must look like `calls=6, tokens=20000`, with whole numbers above zero");
        let idle = settings.reservation_idle.as_secs_f64();
        let parse_need = |text| parse_reserve_header(text, idle).ok_or_else(malformed);
        let need = text("x-tidegate-reserve").map(parse_need).transpose()?;
        if need.is_some() && task_hash == 0 {
            return Err(invalid("x-tidegate-reserve needs x-tidegate-task, by which the task's later calls are known"));
        }
        if let Some(grant) = grant.as_ref().filter(|grant| need.is_some() && grant.max_profile != Priority::Interactive)
        {
            return Err(grant.forbid("reserve, since that would keep room from calls above its highest profile"));
        }
        Ok(Caller {
            profile,
            profile_name,
            grant,
            call_observer: head.extensions.get().cloned(),
            credential,
            alias,
            allowance,
            outage_wait,
            is_sdk_retry,
            ignores_retry_advice,
            coding_agent,
            timeout,
            tenant,
            agent_hash: agent.as_ref().or(task.as_ref()).map_or(tenant, |name| short_hash([name.as_bytes()])),
            agent,
            task,
            task_hash,
            need,
            payer: None,
        })
    }
}
