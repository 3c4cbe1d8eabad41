//! Tracks one call for the guards, from its arrival to its end.

use std::sync::Arc;

use tidegate_policy::{CallEnd, CallStart, Charge, Class, Culprit, GuardAction, RepeatedTurn, Stop, Time};
use tidegate_wire::{Api, History, Scan, answer_digest, prompt_digest, prompt_outline};

use super::Warning;
use super::subjects::Names;
use crate::Event;
use crate::caller::Caller;
use crate::hash::short_hash;
use crate::limiter::Limiter;

/// Dollars per token that the guards assume for a model with no known price.
const UNPRICED_USD_PER_TOKEN: f64 = 5e-6;

pub(crate) struct GuardedCall {
    limiter: Arc<Limiter>,
    call: CallStart,
    user: Option<String>,
    arrived: Time,
    /// Whether the reply is compared with earlier ones to detect a loop. `None` until the guards admit the call.
    compare_reply: Option<bool>,
    pub warning: Option<Warning>,
    /// If set, a failure is not counted against the caller, whatever its class.
    pub blameless: bool,
}

fn hash_together<const N: usize>(parts: [u64; N]) -> u64 {
    short_hash([parts.map(u64::to_le_bytes).as_flattened()])
}

impl GuardedCall {
    pub fn begin(limiter: &Arc<Limiter>, caller: &Caller) -> GuardedCall {
        let names = Names::new(caller, None);
        let call = names.call_start(names.agent_id(), 0);
        let arrived = limiter.with_state(|state, now| {
            state.guards().update_running_count(call.agent, true);
            now
        });
        let limiter = limiter.clone();
        GuardedCall { limiter, call, user: None, arrived, compare_reply: None, warning: None, blameless: false }
    }

    /// Whether the answer has to be kept until the call ends.
    pub fn wants_answer(&self) -> bool {
        self.compare_reply == Some(true)
    }

    /// Extracts what the guards need from the body. The slow hashing is done without holding the limiter's lock.
    pub fn read_body(&mut self, caller: &Caller, api: Api, body: &[u8], scan: &Scan) {
        let (call, now) = (&mut self.call, self.arrived);
        call.length = body.len() as u64;
        if let Some(user) = &scan.user {
            self.user = Some(user.clone());
            *call = Names::new(caller, Some(user)).call_start(call.agent, call.length);
        }
        call.outline = prompt_outline(body, scan, now);
        let (owner, history) = (call.caller, History::of(api, body, scan, now));
        let opening = || history.opening().map(|(digest, _)| digest);
        call.turn = history
            .repeated_turns()
            .filter(|turn| turn.repeats >= RepeatedTurn::MIN_REPEATS)
            .map(|turn| RepeatedTurn { id: hash_together([owner, opening().unwrap_or(0), turn.id]), ..turn });
        let (needs_prompt, needs_conversation) = self.limiter.limiter_state().guards().digests_needed(call, now);
        call.prompt = needs_prompt.then(|| hash_together([owner, prompt_digest(body, now)]));
        if needs_conversation {
            let model = short_hash([scan.model.as_deref().unwrap_or_default().as_bytes()]);
            call.conversation = opening().map(|opening| hash_together([owner, opening, model]));
            if call.spender == call.agent && !call.is_single_agent {
                call.spender = call.conversation.unwrap_or(call.agent);
            }
        }
    }

    /// Admits the call, perhaps with a warning, or returns the stop that blocks it.
    pub fn admit(&mut self, caller: &Caller) -> Result<(), Box<Stop>> {
        let (call, mut tripped) = (&self.call, None);
        let result = self.limiter.with_state(|state, now| {
            state.follow_subjects(call, now);
            if let Some(stop) = state.guards().stop_blocking_call(call, now) {
                return Err(Box::new(stop.clone()));
            }
            let replicas = state.replicas();
            let warning = match state.guards().advise(call, replicas, now) {
                None => None,
                Some(GuardAction::Pace(reason, delay)) => Some(Warning { reason, delay }),
                Some(GuardAction::Stop(reason, culprit)) => {
                    let (subject, evidence_from) =
                        Names::new(caller, self.user.as_deref()).blame(call, culprit, reason);
                    if let Some(turn) = call.turn.filter(|turn| culprit == Culprit::Conversation(turn.id)) {
                        state.reset_repeat_count(call.caller, turn, now);
                    }
                    if subject.name.is_some() {
                        return Err(Box::new(tripped.insert(state.stop(subject, evidence_from, reason, now)).clone()));
                    }
                    // Anonymous callers cannot be told apart, so they raise the alert but are only slowed.
                    if state.guards().stop_by_subject(subject.id, now).is_none() {
                        tripped = Some(state.stop(subject, evidence_from, reason, now));
                    }
                    Some(Warning { reason, delay: GuardAction::MAX_DELAY })
                }
            };
            Ok((warning, state.guards().note_sent(call)))
        });
        if let Some(stop) = &tripped {
            self.limiter.observer.observe(&Event::GuardTripped { stop });
        }
        result.map(|(warning, compare_reply)| (self.warning, self.compare_reply) = (warning, Some(compare_reply)))
    }

    fn call_end(&self, Charge { usage, usd, lacks_price, .. }: Charge) -> CallEnd {
        // For a model with no known price, `usd` is a high guess that would make a local model look like overspending.
        let tokens = usage.input.saturating_sub(usage.cache_read) as f64 + usage.output as f64;
        let cost = if lacks_price { tokens * UNPRICED_USD_PER_TOKEN } else { usd };
        let CallStart { agent, caller, spender, outline, prompt, conversation, .. } = self.call;
        CallEnd {
            agent,
            caller,
            spender,
            outline,
            prompt,
            conversation,
            arrived: self.arrived,
            cost,
            ..CallEnd::default()
        }
    }

    /// Tells the guards how the call ended, unless it failed through no fault of its caller.
    pub fn end(&self, failure: Option<Class>, charge: Option<Charge>, answer: Option<&[u8]>) {
        let is_caller_error =
            matches!(failure, Some(Class::InvalidRequest | Class::Auth | Class::NotFound | Class::TooLarge));
        let overflowed = matches!(failure, Some(Class::ContextLength | Class::TooLarge));
        // Any other failure is the provider's or our own.
        if self.blameless || !(is_caller_error || overflowed || matches!(failure, None | Some(Class::ContentFilter))) {
            return;
        }
        let reply_digest = || match failure {
            Some(class) => Some(short_hash([class.name().as_bytes()])),
            None => answer.map(|answer| answer_digest(answer, self.arrived)),
        };
        let unauthorized = failure == Some(Class::Auth);
        let loop_fingerprint = self.loop_fingerprint(reply_digest).filter(|_| !unauthorized);
        let call_end = CallEnd {
            is_caller_error,
            overflowed,
            unauthorized,
            loop_fingerprint,
            turn: self.call.turn,
            ..self.call_end(charge.unwrap_or_default())
        };
        self.limiter.with_state(|state, now| state.observe(call_end, now));
    }

    /// The request's length and, if replies are compared, the digests of its prompt and reply.
    fn loop_fingerprint(&self, reply_digest: impl FnOnce() -> Option<u64>) -> Option<(u64, Option<(u64, u64)>)> {
        Some((self.call.length, if self.compare_reply? { Some((self.call.prompt?, reply_digest()?)) } else { None }))
    }

    /// Reports that the caller disconnected, and records the cost. If no answer had begun, the call is left out of loop
    /// detection, so that retrying it does not count as a repeat.
    pub fn abandon(&self, charge: Charge, answer: Option<&[u8]>) {
        let loop_fingerprint =
            answer.and_then(|answer| self.loop_fingerprint(|| Some(answer_digest(answer, self.arrived))));
        let call_end = CallEnd { loop_fingerprint, ..self.call_end(charge) };
        self.limiter.with_state(|state, now| state.observe(call_end, now));
    }
}

impl Drop for GuardedCall {
    fn drop(&mut self) {
        self.limiter.limiter_state().guards().update_running_count(self.call.agent, false);
    }
}
