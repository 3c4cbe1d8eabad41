//! The simulated provider's state and admission logic: rate limits, injected faults and statistics.

pub(crate) mod call;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::Instant;

use self::call::AdmittedCall;
use crate::allowance::{Allowance, LimitRules};
use crate::api::SimRequest;
use crate::cache::{Cache, CacheUse};
use crate::compute::Compute;
use crate::{Api, Charge, Fault, HeaderStyle, PromptCache, Spec, errors};

/// The per-minute limits. Every array with one element per limit is in this order.
const LIMIT_NAMES: [&str; 4] = ["requests", "tokens", "input-tokens", "output-tokens"];
const MAX_FAULT_COUNTERS: usize = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Stats {
    pub requests: u64,
    pub served: u64,
    pub throttled: u64,
    pub faults: u64,
    pub in_flight: u64,
    pub most_in_flight: u64,
    /// Calls whose client left before the reply ended.
    pub disconnected: u64,
    /// All the input of the calls that have started to run, cached or not.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub written_tokens: u64,
    /// The output of the calls that were served.
    pub output_tokens: u64,
    /// The time for which calls that have ended held a slot.
    pub busy_seconds: f64,
}

pub(crate) struct ProviderState {
    spec: Spec,
    allowances: [Allowance; 4],
    /// The total admitted so far, for each limit.
    admitted: [f64; 4],
    pub stats: Stats,
    pub cache: Cache,
    rng: fastrand::Rng,
    /// How many times each request with an `x-sim-fault` header has been seen, by its hash.
    fault_counters: HashMap<u64, u64>,
}

#[derive(Clone)]
pub struct Provider {
    pub(crate) state: Arc<Mutex<ProviderState>>,
    pub(crate) compute: Arc<Compute>,
    started: Instant,
    started_wall_time: SystemTime,
}

pub(crate) type Headers = Vec<(String, String)>;

pub(crate) enum Admission {
    Refused { status: u16, body: Value },
    Admitted(Box<AdmittedCall>),
}

/// The limits that `spec` sets, each with its index in `LIMIT_NAMES`.
fn limit_rules(spec: &Spec) -> impl Iterator<Item = (usize, LimitRules)> + use<> {
    let Spec { rpm, tpm, input_tpm, output_tpm, refill, burst, others, .. } = *spec;
    let limits = [(rpm, burst), (tpm, 60.0), (input_tpm, 60.0), (output_tpm, 60.0)];
    limits.into_iter().enumerate().filter_map(move |(index, (limit, burst_secs))| {
        Some((index, LimitRules { limit: limit? as f64, refill, burst_secs, other_clients_share: others }))
    })
}

impl Provider {
    pub fn new(spec: Spec) -> Provider {
        let compute = Arc::new(Compute::default());
        compute.set_slots(spec.slots);
        let state = ProviderState {
            rng: fastrand::Rng::with_seed(spec.seed),
            spec,
            allowances: Default::default(),
            admitted: [0.0; 4],
            stats: Stats::default(),
            cache: Cache::default(),
            fault_counters: HashMap::new(),
        };
        Provider {
            state: Arc::new(Mutex::new(state)),
            compute,
            started: Instant::now(),
            started_wall_time: SystemTime::now(),
        }
    }

    pub fn stats(&self) -> Stats {
        self.state.lock().stats
    }

    /// Changes the limits or the faults of a running provider.
    pub fn change(&self, change: impl FnOnce(&mut Spec)) {
        let spec = &mut self.state.lock().spec;
        change(spec);
        self.compute.set_slots(spec.slots);
    }

    /// A lower bound, in seconds, on the time to serve all the calls admitted so far under the current limits.
    pub fn min_seconds(&self) -> f64 {
        let state = self.state.lock();
        limit_rules(&state.spec).map(|(index, rules)| rules.min_seconds(state.admitted[index])).fold(0.0, f64::max)
            + state.spec.latency
    }

    pub(crate) fn spec(&self) -> Spec {
        self.state.lock().spec.clone()
    }

    /// Returns how many times the request with this hash has been seen, including this time.
    pub(crate) fn count_occurrence(&self, request_hash: u64) -> u64 {
        let counters = &mut self.state.lock().fault_counters;
        if counters.len() >= MAX_FAULT_COUNTERS {
            counters.clear();
        }
        let count = counters.entry(request_hash).or_default();
        *count += 1;
        *count
    }

    pub(crate) fn admit(
        &self,
        request: &SimRequest,
        requested_fault: Option<Fault>,
        client: oneshot::Sender<()>,
    ) -> (Admission, Headers) {
        let elapsed = self.started.elapsed();
        let state = &mut *self.state.lock();
        for (index, rules) in limit_rules(&state.spec) {
            state.allowances[index].advance(&rules, elapsed.as_secs_f64());
        }
        state.stats.requests += 1;
        let mut headers = vec![("date".to_owned(), httpdate::fmt_http_date(self.started_wall_time + elapsed))];
        let fault = requested_fault.or_else(|| state.draw_fault(elapsed.as_secs_f64()));
        state.stats.faults += u64::from(fault.is_some());
        let upfront_fault = fault.filter(|fault| !(request.streamed && *fault == Fault::StreamError));
        if let Some((status, body)) = upfront_fault.and_then(|fault| errors::for_fault(request.api, fault)) {
            return (Admission::Refused { status, body }, headers);
        }
        let output = state.rng.u64(state.spec.reply_tokens.div_ceil(2)..=state.spec.reply_tokens * 3 / 2);
        let output = output.min(request.max_output_tokens.unwrap_or(u64::MAX));
        // A vendor looks in its cache on arrival, and a server when it processes the prompt.
        let cache_use = match state.spec.prompt_cache {
            PromptCache::Hosted => state.cache.look_up(&state.spec, request),
            PromptCache::Off | PromptCache::Server => CacheUse::default(),
        };
        let admission = match state.charge(request, cache_use.read, output, &mut headers) {
            Err(body) => {
                state.stats.throttled += 1;
                Admission::Refused { status: 429, body }
            }
            Ok(()) => {
                state.stats.in_flight += 1;
                state.stats.most_in_flight = state.stats.most_in_flight.max(state.stats.in_flight);
                state.cache.renew(request, cache_use.read);
                let Spec { latency, spread, .. } = state.spec;
                let latency = Duration::from_secs_f64(latency * (1.0 - spread + 2.0 * spread * state.rng.f64()));
                Admission::Admitted(Box::new(AdmittedCall {
                    provider: self.clone(),
                    spec: state.spec.clone(),
                    output_tokens: output,
                    latency,
                    fault,
                    cache_use,
                    client,
                    slot_taken_at: None,
                    is_finished: false,
                }))
            }
        };
        if state.spec.says == HeaderStyle::Headers {
            state.add_limit_headers(request.api, self.started_wall_time + elapsed, &mut headers);
        }
        (admission, headers)
    }
}

impl ProviderState {
    fn draw_fault(&mut self, elapsed: f64) -> Option<Fault> {
        let outage_start = self.spec.outage_after.unwrap_or(0.0);
        if (outage_start..outage_start + self.spec.outage_for.unwrap_or(0.0)).contains(&elapsed) {
            return Some(Fault::Overloaded);
        }
        let is_fault = self.rng.f64() < self.spec.fault_rate;
        is_fault.then(|| self.rng.choice(&self.spec.faults).copied().unwrap_or(Fault::Error))
    }

    /// Charges the call to every limit. If any limit refuses it, charges nothing and returns the body of the 429.
    fn charge(&mut self, request: &SimRequest, cached: u64, output: u64, headers: &mut Headers) -> Result<(), Value> {
        let input = request.prompt.tokens;
        let max_output = request.max_output_tokens.unwrap_or(output);
        let tokens = match self.spec.charge {
            Charge::Larger => input.max(max_output),
            Charge::Sum => input + max_output,
            Charge::Used => input + output,
        };
        let amounts = [1, tokens, input - cached, output].map(|cost| cost as f64);
        if let Some((index, rules)) = limit_rules(&self.spec).find(|(index, rules)| amounts[*index] > rules.limit) {
            let (name, limit, cost) = (LIMIT_NAMES[index], rules.limit as u64, amounts[index]);
            let message = format!("Request too large on {name} per min: Limit {limit}, Requested {cost}.");
            return Err(errors::rate_limited(request.api, &message));
        }
        if self.spec.concurrency.is_some_and(|limit| self.stats.in_flight >= limit) {
            return Err(errors::rate_limited(request.api, "Too many concurrent requests."));
        }
        let waits = limit_rules(&self.spec)
            .map(|(index, rules)| (self.allowances[index].wait(&rules, amounts[index]), index, rules));
        let Some((wait, index, rules)) = waits.filter(|(wait, ..)| *wait > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))
        else {
            for (index, rules) in limit_rules(&self.spec) {
                self.allowances[index].take(&rules, amounts[index]);
                self.admitted[index] += amounts[index];
            }
            return Ok(());
        };
        let is_wait_only_in_body = request.api == Api::Gemini && self.spec.says == HeaderStyle::Refusals;
        if self.spec.says != HeaderStyle::Nothing && !is_wait_only_in_body {
            headers.push(("retry-after".into(), wait.ceil().to_string()));
        }
        Err(match self.spec.says {
            HeaderStyle::Headers | HeaderStyle::Refusals => {
                errors::over_limit(request.api, LIMIT_NAMES[index], rules.limit as u64, wait + 0.001)
            }
            HeaderStyle::Wait | HeaderStyle::Nothing => errors::rate_limited(request.api, "Too many requests."),
        })
    }

    fn add_limit_headers(&self, api: Api, now: SystemTime, headers: &mut Headers) {
        for (index, rules) in limit_rules(&self.spec) {
            let (allowance, name) = (&self.allowances[index], LIMIT_NAMES[index]);
            let mut remaining = allowance.remaining(&rules).floor();
            let reset_secs = allowance.wait(&rules, rules.capacity());
            let mut reset = format!("{}ms", (reset_secs * 1000.0).ceil());
            if api == Api::Messages {
                let reset_at = now + Duration::from_secs_f64(reset_secs.ceil());
                reset = format!("{:.0}", jiff::Timestamp::try_from(reset_at).unwrap_or_default());
                if name != "requests" {
                    remaining = (remaining / 1000.0).round() * 1000.0;
                }
            }
            let fields = [("limit", rules.limit.to_string()), ("remaining", remaining.to_string()), ("reset", reset)];
            headers.extend(fields.map(|(field, value)| match api {
                Api::Messages => (format!("anthropic-ratelimit-{name}-{field}"), value),
                _ => (format!("x-ratelimit-{field}-{name}"), value),
            }));
        }
    }
}
