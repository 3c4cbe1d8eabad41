//! The simulated provider's state and admission logic: rate limits, injected faults and statistics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio::time::Instant;

use crate::allowance::{Allowance, LimitRules};
use crate::api::SimRequest;
use crate::spec::LIMIT_NAMES;
use crate::{Api, Charge, Fault, HeaderStyle, Spec, errors};

const MAX_FAULT_COUNTERS: usize = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Stats {
    pub requests: u64,
    pub served: u64,
    pub throttled: u64,
    pub faults: u64,
    pub in_flight: u64,
    pub most_in_flight: u64,
}

struct ProviderState {
    spec: Spec,
    allowances: [Allowance; 4],
    /// The total admitted so far, for each limit.
    admitted: [f64; 4],
    stats: Stats,
    rng: fastrand::Rng,
    /// How many times each request with an `x-sim-fault` header has been seen, by its hash.
    fault_counters: HashMap<u64, u64>,
}

#[derive(Clone)]
pub struct Provider {
    state: Arc<Mutex<ProviderState>>,
    started: (Instant, SystemTime),
}

pub(crate) type Headers = Vec<(String, String)>;

pub(crate) enum Admission {
    Refused { status: u16, body: Value },
    Admitted { output: u64, latency: f64, fault: Option<Fault>, slot: Slot },
}

/// Counts a call as in flight until it is dropped.
pub(crate) struct Slot(Provider);

impl Slot {
    pub fn mark_served(self) {
        self.0.state.lock().stats.served += 1;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.state.lock().stats.in_flight -= 1;
    }
}

fn limit_rules(spec: &Spec) -> impl Iterator<Item = (usize, LimitRules)> + use<> {
    let Spec { refill, burst, others, .. } = *spec;
    let rules = move |(index, limit): (usize, Option<u64>)| {
        Some((index, LimitRules { limit: limit? as f64, refill, burst: if index == 0 { burst } else { 60.0 }, others }))
    };
    spec.limits().into_iter().enumerate().filter_map(rules)
}

impl Provider {
    pub fn new(spec: Spec) -> Provider {
        let state = ProviderState {
            rng: fastrand::Rng::with_seed(spec.seed),
            spec,
            allowances: Default::default(),
            admitted: [0.0; 4],
            stats: Stats::default(),
            fault_counters: HashMap::new(),
        };
        Provider { state: Arc::new(Mutex::new(state)), started: (Instant::now(), SystemTime::now()) }
    }

    pub fn stats(&self) -> Stats {
        self.state.lock().stats
    }

    /// Changes the limits or the faults of a running provider.
    pub fn change(&self, change: impl FnOnce(&mut Spec)) {
        change(&mut self.state.lock().spec);
    }

    /// A lower bound, in seconds, on the time to serve all the calls admitted so far under the current limits.
    pub fn min_seconds(&self) -> f64 {
        let state = self.state.lock();
        limit_rules(&state.spec).map(|(index, rules)| rules.min_seconds(state.admitted[index])).fold(0.0, f64::max)
            + state.spec.latency
    }

    pub(crate) fn chars_per_token(&self) -> f64 {
        self.state.lock().spec.chars_per_token
    }

    /// Counts one more occurrence of the request with this hash. Returns true for its first `times` occurrences.
    pub(crate) fn is_among_first(&self, request: u64, times: u64) -> bool {
        let counters = &mut self.state.lock().fault_counters;
        if counters.len() >= MAX_FAULT_COUNTERS {
            counters.clear();
        }
        let seen = counters.entry(request).or_default();
        *seen += 1;
        *seen <= times
    }

    pub(crate) fn admit(&self, request: &SimRequest, requested_fault: Option<Fault>) -> (Admission, Headers) {
        let elapsed = self.started.0.elapsed();
        let state = &mut *self.state.lock();
        for (index, rules) in limit_rules(&state.spec) {
            state.allowances[index].advance(&rules, elapsed.as_secs_f64());
        }
        state.stats.requests += 1;
        let mut headers = vec![("date".to_owned(), httpdate::fmt_http_date(self.started.1 + elapsed))];
        let fault = requested_fault.or_else(|| state.draw_fault(elapsed.as_secs_f64()));
        state.stats.faults += u64::from(fault.is_some());
        let error = fault.filter(|fault| !(request.streamed && *fault == Fault::StreamError));
        if let Some((status, body)) = error.and_then(|fault| errors::for_fault(request.api, fault)) {
            return (Admission::Refused { status, body }, headers);
        }
        let output = state.rng.u64(state.spec.reply_tokens.div_ceil(2)..=state.spec.reply_tokens * 3 / 2);
        let output = output.min(request.max_output.unwrap_or(u64::MAX));
        let admission = match state.charge(request, output, &mut headers) {
            Err(body) => {
                state.stats.throttled += 1;
                Admission::Refused { status: 429, body }
            }
            Ok(()) => {
                state.stats.in_flight += 1;
                state.stats.most_in_flight = state.stats.most_in_flight.max(state.stats.in_flight);
                let latency = state.spec.latency * (0.5 + state.rng.f64());
                Admission::Admitted { output, latency, fault, slot: Slot(self.clone()) }
            }
        };
        if state.spec.says == HeaderStyle::Headers {
            state.add_limit_headers(request.api, self.started.1 + elapsed, &mut headers);
        }
        (admission, headers)
    }
}

impl ProviderState {
    fn draw_fault(&mut self, elapsed: f64) -> Option<Fault> {
        let outage = self.spec.outage_after.unwrap_or(0.0);
        if (outage..outage + self.spec.outage_for.unwrap_or(0.0)).contains(&elapsed) {
            return Some(Fault::Overloaded);
        }
        let is_fault = self.rng.f64() < self.spec.fault_rate;
        is_fault.then(|| self.rng.choice(&self.spec.faults).copied().unwrap_or(Fault::Error))
    }

    /// Charges the call to every limit. If any limit refuses it, charges nothing and returns the body of the 429.
    fn charge(&mut self, request: &SimRequest, output: u64, headers: &mut Headers) -> Result<(), Value> {
        let max_output = request.max_output.unwrap_or(output);
        let tokens = match self.spec.charge {
            Charge::Larger => request.input_tokens.max(max_output),
            Charge::Sum => request.input_tokens + max_output,
            Charge::Used => request.input_tokens + output,
        };
        let costs = [1, tokens, request.input_tokens, output].map(|cost| cost as f64);
        if let Some((index, rules)) = limit_rules(&self.spec).find(|(index, rules)| costs[*index] > rules.limit) {
            return Err(errors::too_large(request.api, LIMIT_NAMES[index], rules.limit as u64, costs[index]));
        }
        if self.spec.concurrency.is_some_and(|limit| self.stats.in_flight >= limit) {
            return Err(errors::error(request.api, 429, "rate_limit_exceeded", "Too many concurrent requests."));
        }
        let waits = limit_rules(&self.spec)
            .map(|(index, rules)| (self.allowances[index].wait(&rules, costs[index]), index, rules));
        let Some((wait, index, rules)) = waits.filter(|(wait, ..)| *wait > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))
        else {
            for (index, rules) in limit_rules(&self.spec) {
                self.allowances[index].take(&rules, costs[index]);
                self.admitted[index] += costs[index];
            }
            return Ok(());
        };
        if self.spec.says != HeaderStyle::Nothing
            && !(request.api == Api::Gemini && self.spec.says == HeaderStyle::Refusals)
        {
            headers.push(("retry-after".into(), wait.ceil().to_string()));
        }
        Err(match self.spec.says {
            HeaderStyle::Headers | HeaderStyle::Refusals => {
                errors::over_limit(request.api, LIMIT_NAMES[index], rules.limit as u64, wait + 0.001)
            }
            HeaderStyle::Wait | HeaderStyle::Nothing => {
                errors::error(request.api, 429, "rate_limit_exceeded", "Too many requests.")
            }
        })
    }

    fn add_limit_headers(&self, api: Api, now: SystemTime, headers: &mut Headers) {
        for (index, rules) in limit_rules(&self.spec) {
            let (allowance, name) = (&self.allowances[index], LIMIT_NAMES[index]);
            let (remaining, reset_secs) =
                (allowance.remaining(&rules).floor(), allowance.wait(&rules, rules.capacity()));
            let (remaining, reset) = if api == Api::Messages {
                let reset_at =
                    jiff::Timestamp::try_from(now + Duration::from_secs_f64(reset_secs.ceil())).unwrap_or_default();
                (if index == 0 { remaining } else { (remaining / 1000.0).round() * 1000.0 }, format!("{reset_at:.0}"))
            } else {
                (remaining, format!("{}ms", (reset_secs * 1000.0).ceil()))
            };
            for (field, value) in
                [("limit", rules.limit.to_string()), ("remaining", remaining.to_string()), ("reset", reset)]
            {
                let header = match api {
                    Api::Messages => format!("anthropic-ratelimit-{name}-{field}"),
                    _ => format!("x-ratelimit-{field}-{name}"),
                };
                headers.push((header, value));
            }
        }
    }
}
