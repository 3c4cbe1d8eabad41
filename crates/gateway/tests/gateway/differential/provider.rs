//! A provider that has a scenario's faults, and a fallback that has none.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::limiter::{Limiter, PROMPT_TOKENS};
use super::scenario::{Failure, Fault, OddReply, Scenario, Stage, WrongHeaders};
use crate::mock::{ReceivedRequest, Script};

/// A complete answer has both of these parts.
pub const ANSWER: [&str; 2] = ["It begins", " and it ends."];
const FOR_EVER: f64 = 100_000.0;
const HEADERS_AFTER: f64 = 0.1;
const PING_INTERVAL: f64 = 5.0;

pub struct Provider {
    scenario: Scenario,
    limiter: Option<Limiter>,
    /// The number of attempts received for each request.
    attempts: HashMap<u64, u64>,
    stalled: HashSet<u64>,
    has_been_odd: bool,
}

/// The parameters from which a reply is built.
struct Answer {
    streamed: bool,
    tokens: f64,
    latency: f64,
    thinking: f64,
    pings: bool,
}

fn chunk(delta: Value, finish_reason: Option<&str>) -> String {
    format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}))
}

fn error(status: u16, code: &str, message: &str) -> Script {
    Script::status(status, &json!({"error": {"code": code, "message": message}}).to_string())
}

fn failure_reply(status: u16) -> Script {
    match status {
        400 => error(400, "invalid_request_error", "The chat template rejects this."),
        401 => error(401, "invalid_api_key", "Incorrect API key provided."),
        402 => error(429, "insufficient_quota", "You exceeded your current quota."),
        429 => error(429, "rate_limit_exceeded", "Too many requests."),
        _ => error(status, "server_error", "The server had an error."),
    }
}

impl Answer {
    fn script(&self, failure: Option<Failure>, finish_reason: &str) -> Script {
        let usage = json!({"prompt_tokens": self.tokens as u64, "completion_tokens": 5});
        let text = if finish_reason == "error" { [None, None] } else { ANSWER.map(Some) };
        let (mut script, first_half, second_half) = if self.streamed {
            let last = format!("data: {}\n\ndata: [DONE]\n\n", json!({"choices": [], "usage": usage}));
            let [first, second] = text.map(|text| json!({"content": text}));
            (Script::stream().after(HEADERS_AFTER), chunk(first, None), chunk(second, Some(finish_reason)) + &last)
        } else {
            let message = json!({"role": "assistant", "content": text[0].map(|_| ANSWER.concat())});
            let mut body =
                json!({"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}).to_string();
            let rest = body.split_off(body.len() / 2);
            (Script::status(200, "").after(self.latency + self.thinking), body, rest)
        };
        match failure {
            Some(Failure::Status(status)) => return failure_reply(status).after(0.05),
            Some(Failure::HangUp) => return Script::hang_up().after(0.05),
            Some(Failure::Stall(Stage::BeforeHeaders)) => return script.after(FOR_EVER),
            Some(Failure::Stall(Stage::AfterHeaders)) => return script.wait(FOR_EVER),
            _ => {}
        }
        if self.streamed {
            script = script.send(chunk(json!({"role": "assistant", "content": ""}), None));
            if failure == Some(Failure::Stall(Stage::AfterOpening)) {
                return script.wait(FOR_EVER);
            }
            let pings = if self.pings { (self.thinking / PING_INTERVAL).ceil() } else { 0.0 };
            for _ in 0..pings as u32 {
                script = script.wait(self.thinking / pings).send(": thinking\n\n");
            }
            script = script.wait(self.latency / 2.0 + if self.pings { 0.0 } else { self.thinking });
        }
        script = script.send(first_half);
        match failure {
            Some(Failure::Stall(_)) => script.wait(FOR_EVER),
            Some(_) => script,
            None if self.streamed => script.wait(self.latency / 2.0).send(second_half),
            None => script.send(second_half),
        }
    }

    fn odd(self, reply: OddReply) -> Script {
        let throttle = |message: &str| error(429, "rate_limit_exceeded", message);
        match reply {
            OddReply::RetryAfterADay => Script::throttle("86400"),
            OddReply::RetryAfterAYear => Script::throttle("31536000"),
            OddReply::NothingLeftForADay => self.script(None, "stop").requests_left((1000.0, 0.0, 86_400.0)),
            OddReply::NamesThreeAMinute => throttle(
                "Rate limit reached on requests per min (RPM): Limit 3, Used 3, Requested 1. Please try again in 20s.",
            ),
            OddReply::TinyTokenLimit => self.script(None, "stop").tokens_left((100.0, 50.0, 30.0)),
            OddReply::DailyLimit => throttle(
                "Rate limit reached on tokens per day (TPD): Limit 100000, Used 99990, Requested 200. \
                 Please try again in 2h.",
            ),
            OddReply::NoCredit => failure_reply(402),
            OddReply::BadKey => failure_reply(401),
            OddReply::TooManyAtOnce => throttle("Too many concurrent requests."),
            OddReply::HugeUsage => Answer { tokens: 1e9, ..self }.script(None, "stop"),
            OddReply::FinishesInError => self.script(None, "error"),
            OddReply::Html => Script::status(200, "<html>Please wait</html>"),
        }
    }
}

impl Provider {
    pub fn new(scenario: &Scenario) -> Provider {
        let limiter = scenario.faults.iter().find_map(|fault| match *fault {
            Fault::Limit { kind, reporting, room, changes_at } => {
                Some(Limiter::new(scenario, kind, reporting, room, changes_at))
            }
            _ => None,
        });
        Provider {
            scenario: scenario.clone(),
            limiter,
            attempts: HashMap::new(),
            stalled: HashSet::new(),
            has_been_odd: false,
        }
    }

    pub fn reply(&mut self, seen: &ReceivedRequest) -> Script {
        let (scenario, now) = (&self.scenario, seen.at);
        let request: u64 = seen.body.split('#').nth(1).unwrap().parse().unwrap();
        let attempt = *self.attempts.entry(request).and_modify(|count| *count += 1).or_insert(1);
        let mut answer = Answer {
            streamed: scenario.streamed,
            tokens: PROMPT_TOKENS,
            latency: scenario.latency * (0.5 + scenario.random_for([100, request, 0])),
            thinking: 0.0,
            pings: false,
        };
        let (mut failure, mut refusal, mut odd, mut headers) = (None, None, None, None);
        for (number, fault) in (0..).zip(&scenario.faults) {
            let (of_request, of_attempt) =
                (scenario.random_for([number, request, 0]), scenario.random_for([number, request, attempt]));
            match *fault {
                // A request's thinking time is the same on the primary and the fallback.
                Fault::Thinking { share, seconds, pings } if of_request < share => {
                    (answer.thinking, answer.pings) = (seconds * (0.5 + of_request / share), pings);
                }
                _ if seen.host == "fallback.test" => {}
                Fault::Noise { share, retry_after } if of_attempt < share => {
                    refusal = Some(retry_after.map_or(failure_reply(429), |wait| Script::throttle(&wait.to_string())));
                }
                Fault::Headers(wrong) => headers = Some(wrong),
                Fault::Odd { reply, at } if now >= at && !self.has_been_odd => odd = Some(reply),
                Fault::Poison { .. } => failure = scenario.poison(request).map(Failure::Status).or(failure),
                // A stall is costly, so it is drawn per request and does not depend on the number of earlier attempts.
                Fault::Flaky { share, failure: stall @ Failure::Stall(_) } => {
                    failure = failure.or((of_request < share && !self.stalled.contains(&request)).then_some(stall));
                }
                Fault::Flaky { share, failure: drawn } if of_attempt < share => failure = Some(drawn),
                Fault::Outage { ref during, failure: drawn } if during.contains(&now) => failure = Some(drawn),
                _ => {}
            }
        }
        if let Some(reply) = odd {
            self.has_been_odd = true;
            return answer.odd(reply);
        }
        let mut limiter = self.limiter.as_mut().filter(|_| seen.host != "fallback.test");
        if !matches!(failure, Some(Failure::Status(_) | Failure::HangUp)) {
            let seconds = answer.latency + answer.thinking + if answer.streamed { HEADERS_AFTER } else { 0.0 };
            refusal = refusal.or_else(|| limiter.as_mut()?.refusal(answer.tokens, seconds, now));
        }
        if refusal.is_none() && matches!(failure, Some(Failure::Stall(_))) {
            self.stalled.insert(request);
        }
        let reply = refusal.map_or_else(|| answer.script(failure, "stop"), |refusal| refusal.after(0.05));
        match (headers, limiter) {
            (Some(WrongHeaders::Roomy), _) => reply.requests_left((10_000.0, 9999.0, 0.006)),
            (Some(WrongHeaders::TooLow), _) => reply.requests_left((5.0, 4.0, 12.0)),
            (Some(WrongHeaders::AlwaysEmpty), _) => reply.requests_left((1000.0, 0.0, 60.0)),
            (None, Some(limiter)) => limiter.with_headers(reply, now),
            (None, None) => reply,
        }
    }
}
