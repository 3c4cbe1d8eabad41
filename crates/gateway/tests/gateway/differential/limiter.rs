//! The simulated provider's rate limit, and the headers and errors that report it.

use serde_json::json;

use super::scenario::{LimitKind, LimitReporting, Scenario};
use crate::mock::Script;

/// All prompts have this length. Otherwise a client could get more answers under a token limit by failing long ones.
pub const PROMPT_TOKENS: f64 = 150.0;

pub struct Limiter {
    kind: LimitKind,
    reporting: LimitReporting,
    amounts: (f64, f64),
    changes_at: f64,
    used: f64,
    /// When a bucket was last refilled, or a window opened.
    since: f64,
    running_until: Vec<f64>,
}

impl Limiter {
    pub fn new(
        scenario: &Scenario,
        kind: LimitKind,
        reporting: LimitReporting,
        room: (f64, f64),
        changes_at: f64,
    ) -> Limiter {
        let (demand, least) = match kind {
            LimitKind::RequestBucket | LimitKind::RequestWindow => (60.0 * scenario.demand(), 3.0),
            LimitKind::TokenBucket => (60.0 * scenario.demand() * PROMPT_TOKENS, 4.0 * PROMPT_TOKENS),
            LimitKind::Concurrency => (scenario.latency * scenario.demand(), 1.0),
        };
        let amount = |room: f64| (room * demand).ceil().max(least);
        let amounts = (amount(room.0), amount(room.1));
        Limiter { kind, reporting, amounts, changes_at, used: 0.0, since: -60.0, running_until: Vec::new() }
    }

    fn amount(&self, now: f64) -> f64 {
        if now < self.changes_at { self.amounts.0 } else { self.amounts.1 }
    }

    /// Seconds until the limit has `short` more units available.
    fn wait(&self, short: f64, now: f64) -> f64 {
        match self.kind {
            LimitKind::RequestWindow => self.since + 60.0 - now,
            LimitKind::Concurrency => 1.0,
            _ => short * 60.0 / self.amount(now),
        }
    }

    /// Charges a call that will run for `seconds` against the limit, or returns a 429 if the call does not fit.
    pub fn refusal(&mut self, tokens: f64, seconds: f64, now: f64) -> Option<Script> {
        let amount = self.amount(now);
        match self.kind {
            LimitKind::RequestWindow if now < self.since + 60.0 => {}
            LimitKind::RequestWindow => (self.used, self.since) = (0.0, now),
            LimitKind::Concurrency => {
                self.running_until.retain(|end| *end > now);
                self.used = self.running_until.len() as f64;
            }
            _ => (self.used, self.since) = ((self.used - (now - self.since) * amount / 60.0).clamp(0.0, amount), now),
        }
        let cost = if self.kind == LimitKind::TokenBucket { tokens } else { 1.0 };
        if self.used + cost <= amount {
            self.used += cost;
            self.running_until.extend((self.kind == LimitKind::Concurrency).then_some(now + seconds));
            return None;
        }
        let wait = self.wait(self.used + cost - amount, now);
        let named = |what: &str| {
            let used = self.used.floor();
            format!(
                "Rate limit reached on {what}: Limit {amount}, Used {used}, Requested {cost}. \
                 Please try again in {:.3}s.",
                wait + 0.001
            )
        };
        let message = match (self.reporting, self.kind) {
            (LimitReporting::RetryAfter | LimitReporting::Nothing, _) => "Too many requests.".into(),
            (_, LimitKind::Concurrency) => "Too many concurrent requests.".into(),
            (_, LimitKind::TokenBucket) => named("tokens per min (TPM)"),
            _ => named("requests per min (RPM)"),
        };
        let body = json!({"error": {"code": "rate_limit_exceeded", "message": message}});
        let refusal = Script::status(429, &body.to_string());
        Some(if self.reporting == LimitReporting::Nothing {
            refusal
        } else {
            refusal.header("retry-after", &wait.ceil().to_string())
        })
    }

    pub fn with_headers(&self, reply: Script, now: f64) -> Script {
        if self.reporting != LimitReporting::Headers || self.kind == LimitKind::Concurrency {
            return reply;
        }
        let amount = self.amount(now);
        let reading = (amount, (amount - self.used).max(0.0).floor(), self.wait(self.used, now));
        if self.kind == LimitKind::TokenBucket { reply.tokens_left(reading) } else { reply.requests_left(reading) }
    }
}
