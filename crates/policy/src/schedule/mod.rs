//! Orders calls so that prompt caches are written once and read while warm, and so that people do not wait behind
//! batch work at a server that queues.
//!
//! A call passes the [`Scheduler`] before it asks its pool for admission. The scheduler only delays calls, and never
//! rejects one. Its state belongs to one replica and is not stored.

mod cache_behavior;
mod placement;
mod prefix_index;
mod prompt;
mod prompt_caches;
mod server;

use std::sync::Arc;

use hashlink::LruCache;
pub use placement::{Candidate, Warmth};
pub use prefix_index::{CacheScope, PROMPT_CACHE_TTL_SECS, WarmPrefix};
pub use prompt::{Prefix, Prompt};
use prompt_caches::{PromptCaches, PromptState};
use serde::{Deserialize, Serialize};
use server::{Server, Signal};

use crate::{CallId, CircuitId, FastHashMap, Priority, Time, Usage};

const MAX_SERVERS: usize = 1024;

/// One attempt of a call at one target.
#[derive(Clone, Debug)]
pub struct Arrival {
    pub call: CallId,
    /// Identifies the target.
    pub circuit: CircuitId,
    /// Identifies the target's provider, whose models may share their slots.
    pub provider: u64,
    pub scope: CacheScope,
    /// `None` if the call is too short to cache, or does not ask for a cache where it must.
    pub prompt: Option<Arc<Prompt>>,
    pub priority: Priority,
    /// Seconds that the call may still wait.
    pub max_wait: f64,
    /// The caller's timeout in seconds, if it declares one.
    pub timeout: Option<f64>,
    pub is_streamed: bool,
    /// Seconds after which the call would rather go to another target than wait for quota.
    pub fallback_after: Option<f64>,
    /// The target's vendor documents a prompt cache that needs no marks.
    pub has_automatic_cache: bool,
    /// The reply begins as soon as the prompt has been processed.
    pub shows_start: bool,
    /// The target may be a server that queues calls and never refuses one.
    pub may_queue: bool,
    /// Cancelling the call and sending it again costs no money and repeats no side effect.
    pub can_withdraw: bool,
}

impl Arrival {
    fn expects_cache(&self) -> bool {
        self.has_automatic_cache || self.prompt.as_ref().is_some_and(|prompt| prompt.has_marks)
    }
}

/// Why the scheduler holds a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hold {
    /// Another call is writing its prefix, or the server's cache has no room for its conversation.
    Cache,
    /// The server is running all the calls that it can.
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Schedule {
    /// Ask again at `until`, or when the call is woken.
    Held { hold: Hold, until: Time },
    /// The call may go, and is expected to read `cached_share` of its input from the prompt cache.
    Go { cached_share: f64 },
    /// The call is still in the server's own queue. Cancel it, and let it arrive again.
    Withdraw,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    AwaitingWriter,
    AwaitingServer,
    Released {
        cached_share: f64,
    },
    Sent(Time),
    /// The provider has processed the prompt.
    Started,
    Withdrawn,
}

struct Call {
    arrival: Arrival,
    stage: Stage,
    prompt: PromptState,
    conversation: u64,
}

/// Follows each call through [`arrive`](Scheduler::arrive), [`poll`](Scheduler::poll), [`sent`](Scheduler::sent),
/// [`started`](Scheduler::started) and [`finish`](Scheduler::finish). After any of them, the calls from
/// [`take_woken`](Scheduler::take_woken) must poll again.
pub struct Scheduler {
    calls: FastHashMap<CallId, Call>,
    caches: PromptCaches,
    servers: LruCache<CircuitId, Server>,
    /// By provider and priority.
    last_arrivals: LruCache<u64, [Option<Time>; 3]>,
    conversations: u64,
    woken: Vec<CallId>,
}

impl Default for Scheduler {
    fn default() -> Scheduler {
        let (calls, caches, woken) = Default::default();
        let (servers, last_arrivals) = (LruCache::new(MAX_SERVERS), LruCache::new(MAX_SERVERS));
        Scheduler { calls, caches, servers, last_arrivals, conversations: 0, woken }
    }
}

impl Scheduler {
    pub fn arrive(&mut self, arrival: Arrival, now: Time) {
        self.conversations += 1;
        let (prompt, conversation) = (PromptState::new(now), self.conversations);
        self.calls.insert(arrival.call, Call { arrival, stage: Stage::AwaitingWriter, prompt, conversation });
    }

    pub fn longest_warm(&self, scope: CacheScope, prompt: &Prompt, now: Time) -> WarmPrefix {
        self.caches.index.longest_warm(scope, prompt, now)
    }

    /// How many of this replica's calls a server that may queue has been sent, or is about to be.
    pub fn load(&self, circuit: CircuitId) -> Option<usize> {
        self.servers.peek(&circuit).map(Server::load)
    }

    /// If the target queues calls: how many it runs at once, and how many of this replica's it has.
    pub fn slots(&self, circuit: CircuitId) -> Option<(u32, usize)> {
        self.servers.peek(&circuit)?.slots()
    }

    pub fn take_woken(&mut self) -> impl Iterator<Item = CallId> {
        self.woken.drain(..)
    }

    /// What a call that has arrived should do now.
    pub fn poll(&mut self, id: CallId, now: Time) -> Schedule {
        let Some(Call { arrival, stage, prompt, conversation }) = self.calls.get_mut(&id) else {
            return Schedule::Go { cached_share: 0.0 };
        };
        match *stage {
            Stage::AwaitingWriter | Stage::AwaitingServer => {}
            Stage::Released { cached_share } => return Schedule::Go { cached_share },
            Stage::Sent(_) | Stage::Started => return Schedule::Go { cached_share: 0.0 },
            Stage::Withdrawn => return Schedule::Withdraw,
        }
        let warm = arrival.prompt.as_ref().map(|prompt| self.caches.index.longest_warm(arrival.scope, prompt, now));
        let (warm, circuit) = (warm.unwrap_or_default(), arrival.circuit);
        if *stage == Stage::AwaitingWriter {
            if let Some(until) = self.caches.wait_until(arrival, prompt, warm.tokens, now) {
                return Schedule::Held { hold: Hold::Cache, until };
            }
            (*stage, *conversation) = (Stage::AwaitingServer, warm.conversation.unwrap_or(*conversation));
            if arrival.may_queue {
                let last_arrival = self.last_arrivals.entry(arrival.provider).or_insert_with(Default::default);
                last_arrival[arrival.priority as usize] = Some(now);
                let server = self.servers.entry(circuit).or_insert_with(Server::default);
                (server.provider, server.last_arrival) = (arrival.provider, *last_arrival);
                server.arrive(arrival, *conversation, warm, now);
            }
        }
        let held = self.with_server(circuit, now, |server| server.release_if_due(id, now));
        if let Some((hold, until)) = held.and_then(|()| self.servers.peek(&circuit)?.hold_of(id)) {
            return Schedule::Held { hold, until };
        }
        let cached_share = self.calls.get_mut(&id).map_or(0.0, |call| {
            let cached_share = self.caches.release(&call.arrival, &mut call.prompt, warm.tokens, now);
            call.stage = Stage::Released { cached_share };
            cached_share
        });
        Schedule::Go { cached_share }
    }

    pub fn sent(&mut self, id: CallId, now: Time) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        call.stage = Stage::Sent(now);
        self.caches.record_sent(&call.arrival, &mut self.woken, now);
        let circuit = call.arrival.circuit;
        self.with_server(circuit, now, |server| server.record_sent(id, now));
    }

    /// Records that a reply has begun, so that the provider has processed the prompt.
    pub fn started(&mut self, id: CallId, usage: Option<&Usage>, now: Time) {
        if let Some(circuit) = self.record_reply(id, usage, now) {
            self.with_server(circuit, now, |server| server.record_started(id, now));
        }
    }

    /// Forgets a call, at whatever stage. `usage` is `None` unless it was answered and its usage is known.
    pub fn finish(&mut self, id: CallId, is_answered: bool, usage: Option<&Usage>, now: Time) {
        if is_answered {
            self.record_reply(id, usage, now);
        }
        let Some(mut call) = self.calls.remove(&id) else { return };
        self.caches.end_write(id, &mut call.prompt, &mut self.woken);
        self.with_server(call.arrival.circuit, now, |server| server.finish(id, is_answered, usage, now));
    }

    /// Forgets what was learned about a target, and releases the calls that were held for it.
    pub fn reset(&mut self, circuit: CircuitId, now: Time) {
        self.caches.forget_behavior(circuit);
        self.with_server(circuit, now, Server::reset);
    }

    /// Returns the call's target if this is the first sign of its reply.
    fn record_reply(&mut self, id: CallId, usage: Option<&Usage>, now: Time) -> Option<CircuitId> {
        let Call { arrival, stage, prompt, conversation } = self.calls.get_mut(&id)?;
        usage.inspect(|usage| self.caches.record_usage(arrival, prompt, usage, now));
        let Stage::Sent(sent) = std::mem::replace(stage, Stage::Started) else { return None };
        if let Some(prompt) = &arrival.prompt {
            let shared = self.caches.index.record(arrival.scope, prompt, *conversation, usage, sent);
            if let Some(server) = self.servers.peek_mut(&arrival.circuit) {
                server.record_size(*conversation, prompt.tokens - shared);
            }
        }
        self.caches.end_write(id, prompt, &mut self.woken);
        Some(arrival.circuit)
    }

    /// Changes a server, and then acts on what it decides.
    fn with_server(&mut self, circuit: CircuitId, now: Time, change: impl FnOnce(&mut Server)) -> Option<()> {
        let server = self.servers.peek_mut(&circuit)?;
        server.last_arrival = self.last_arrivals.peek(&server.provider).copied().unwrap_or_default();
        change(server);
        for signal in server.dispatch(now) {
            let (Signal::Wake(id) | Signal::Withdraw(id)) = signal;
            if let (Signal::Withdraw(_), Some(call)) = (signal, self.calls.get_mut(&id)) {
                call.stage = Stage::Withdrawn;
            }
            self.woken.push(id);
        }
        Some(())
    }
}
