//! Decides whom a call is attributed to, and what a guard stops. A guard never stops a whole Tidegate key, since many
//! callers may share it.

use tidegate_policy::{CallStart, Culprit, Reason, Subject};

use crate::caller::Caller;
use crate::hash::short_hash;

/// How much of a user's id is shown.
const MAX_USER_CHARS: usize = 64;

pub(crate) fn subject_text(subject: &Subject) -> String {
    match (&subject.name, &subject.under) {
        (Some((kind, name)), None) => format!("{kind} {name:?}"),
        (Some((kind, name)), Some(under)) => format!("{kind} {name:?} of {under:?}"),
        (None, Some(under)) => format!("a caller of {under:?}"),
        (None, None) => "a caller with no name".into(),
    }
}

/// A kind, such as "agent", "task" or "user", and a name.
type Name<'a> = (&'static str, &'a str);

/// The names that a call can be attributed to: agent, task and user.
pub(super) struct Names<'a> {
    caller: &'a Caller,
    user: Option<&'a str>,
}

impl<'a> Names<'a> {
    pub fn new(caller: &'a Caller, user: Option<&'a str>) -> Names<'a> {
        Names { caller, user }
    }

    fn id(&self, (kind, name): Name) -> u64 {
        // The same user name under two agents means two different people.
        let agent = self.caller.agent.as_deref().filter(|_| kind == "user").map(str::as_bytes);
        let tenant = agent.map_or(self.caller.tenant, |agent| short_hash([&self.caller.tenant.to_le_bytes(), agent]));
        short_hash([&tenant.to_le_bytes(), kind.as_bytes(), name.as_bytes()])
    }

    fn task(&self) -> Option<Name<'a>> {
        Some(("task", self.caller.task.as_deref()?))
    }

    fn user(&self) -> Option<Name<'a>> {
        Some(("user", self.user?))
    }

    fn agent(&self) -> Option<Name<'a>> {
        self.caller.agent.as_deref().map(|name| ("agent", name)).or(self.task())
    }

    /// The task or user, if one identifies the caller more narrowly than its agent. The task name is ignored if the
    /// caller uses a Tidegate key that is not `--shared`, so that it cannot evade loop detection by changing the name.
    fn narrowest_name(&self) -> Option<Name<'a>> {
        self.task().filter(|_| !self.caller.is_pinned()).or(self.user())
    }

    /// The narrowest name for the call's cost. An alias is an agent name that the Tidegate key has overridden.
    fn spender(&self) -> Option<Name<'a>> {
        self.task().or(self.user()).or(self.caller.alias.as_deref().map(|alias| ("user", alias)))
    }

    /// Whether the agent is one program, rather than a whole Tidegate key or a service with many users.
    fn is_single_agent(&self) -> bool {
        let is_named_after_key =
            self.caller.grant.as_ref().is_some_and(|grant| self.caller.agent.as_ref() == Some(&grant.name));
        self.agent().is_some() && !is_named_after_key && self.narrowest_name().is_none_or(|(kind, _)| kind != "user")
    }

    pub fn agent_id(&self) -> u64 {
        self.agent().map_or(self.caller.tenant, |name| self.id(name))
    }

    pub fn call_start(&self, agent: u64, length: u64) -> CallStart {
        let id = |name: Option<Name>| name.map_or(agent, |name| self.id(name));
        let (caller, spender) = (id(self.narrowest_name()), id(self.spender()));
        CallStart { agent, caller, spender, is_single_agent: self.is_single_agent(), length, ..CallStart::default() }
    }

    fn subject(&self, id: u64, name: Option<Name>) -> Subject {
        let display_name = |(kind, name): Name| {
            (kind.to_owned(), if kind == "user" { name.chars().take(MAX_USER_CHARS).collect() } else { name.into() })
        };
        let is_top_level = matches!(name, Some(("agent" | "task", _)));
        let grant = self.caller.grant.as_deref();
        Subject {
            id,
            name: name.map(display_name),
            under: self.caller.agent.clone().filter(|_| !is_top_level),
            key: grant.map(|grant| grant.name.clone()),
            team: grant.and_then(|grant| grant.team.clone()),
        }
    }

    /// Returns the subject to stop, and the id whose guard state holds the evidence.
    pub fn blame(&self, call: &CallStart, culprit: Culprit, reason: Reason) -> (Subject, u64) {
        let agent = self.agent().filter(|_| call.is_single_agent);
        let caller = self.narrowest_name().or(agent);
        let hash_subject = |kind, id: u64| self.subject(id, Some((kind, &format!("{id:016x}"))));
        // A looping agent or task is stopped entirely. If its request keeps being rejected, only that prompt or
        // conversation is stopped, so that it can send a corrected one.
        let is_rejected = matches!(reason, Reason::SameRejection { .. } | Reason::Overflow { .. });
        let agent_or_task_to_stop = caller.filter(|(kind, _)| *kind != "user" && !is_rejected);
        match (culprit, agent_or_task_to_stop) {
            (Culprit::Prompt(id), None) => (hash_subject("prompt", id), call.caller),
            (Culprit::Conversation(id), None) => (hash_subject("conversation", id), call.caller),
            (Culprit::Spender, _) => match self.spender() {
                None => (hash_subject("conversation", call.spender), call.agent),
                name => (self.subject(call.spender, name), call.agent),
            },
            (Culprit::Agent, _) => (self.subject(call.agent, agent), call.agent),
            _ => (self.subject(call.caller, caller), call.caller),
        }
    }
}
