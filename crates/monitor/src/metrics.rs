//! Prometheus metrics. Label cardinality is bounded: no label names an agent, and the number of models is capped.

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use tidegate_engine::{BudgetStatus, Engine, Event};
use tidegate_policy::{BreakerState, FastHashMap, Scope, Spender, Time};

use crate::pools::{MAX_POOLS, limit_parts};
use crate::timeline::{CallTimeline, State};

const MAX_MODELS: usize = 200;
const MAX_BUDGETS: usize = 200;
const BUCKETS_SECS: [f64; 12] = [0.01, 0.05, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

/// One model's Prometheus time series, cached so that a successful call needs no further lookups.
struct ModelSeries {
    label: String,
    answered: Counter,
    /// Input tokens, the part of them read from the provider's cache, and output tokens.
    tokens: [Counter; 3],
    usd: Counter<f64>,
    /// A model with no known price has no such series.
    cache_saved_usd: OnceLock<Gauge<f64, AtomicU64>>,
    duration: Histogram,
    wait: Histogram,
}

pub(crate) struct Metrics {
    registry: Registry,
    models: Mutex<FastHashMap<Box<str>, Arc<ModelSeries>>>,
    /// The pools that are exported under their own name. The rest share the label `other`.
    pools: Mutex<HashSet<String>>,
    calls: Family<Labels, Counter>,
    failed_attempts: Family<Labels, Counter>,
    skipped_targets: Family<Labels, Counter>,
    tokens: Family<Labels, Counter>,
    estimated: Family<Labels, Counter>,
    usd: Family<Labels, Counter<f64>>,
    /// A gauge, because a write to the cache lowers it.
    cache_saved_usd: Gauges,
    duration: Histograms,
    wait: Histograms,
}

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_owned())).into()
}

fn register<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Metrics {
        let mut registry = Registry::with_prefix("tidegate");
        let histograms = || Histograms::new_with_constructor(|| Histogram::new(BUCKETS_SECS));
        let mut counters = |name, help| register(&mut registry, name, help, Family::default());
        let usd_help = "Total cost of calls in USD, including estimated costs";
        let saved_help = "USD that providers' prompt caches have saved, net of premiums for writes";
        Metrics {
            calls: counters("calls", "Calls that have ended"),
            failed_attempts: counters("failed_attempts", "Attempts that failed"),
            skipped_targets: counters("passed_over", "Times that a route skipped a target or fell back from it"),
            tokens: counters("tokens", "Tokens that calls used"),
            estimated: counters("estimated_calls", "Calls whose tokens and cost are estimates"),
            usd: register(&mut registry, "cost_usd", usd_help, Family::default()),
            cache_saved_usd: register(&mut registry, "prompt_cache_saved_usd", saved_help, Gauges::default()),
            duration: register(&mut registry, "call_seconds", "Time from a call's arrival to its end", histograms()),
            wait: register(&mut registry, "wait_seconds", "Time that a call spent waiting", histograms()),
            registry,
            models: Mutex::default(),
            pools: Mutex::default(),
        }
    }

    /// Returns the model's series. A model gets its own label only once it is known to exist, so that mistyped names do
    /// not use up `MAX_MODELS`. The rest share the label `other`.
    fn series(&self, model: &str, is_known_to_exist: bool) -> Arc<ModelSeries> {
        let mut models = self.models.lock();
        if let Some(series) = models.get(model) {
            return series.clone();
        }
        let has_own_label = model.is_empty() || (is_known_to_exist && models.len() < MAX_MODELS);
        let model = if has_own_label { model } else { "other" };
        let create = || {
            let labels_with = |name, value| labels([("model", model), (name, value)]);
            let base_labels = labels([("model", model)]);
            Arc::new(ModelSeries {
                label: model.to_owned(),
                answered: self.calls.get_or_create_owned(&labels_with("outcome", "answered")),
                tokens: ["input", "cache_read", "output"]
                    .map(|kind| self.tokens.get_or_create_owned(&labels_with("type", kind))),
                usd: self.usd.get_or_create_owned(&base_labels),
                cache_saved_usd: OnceLock::new(),
                duration: self.duration.get_or_create_owned(&base_labels),
                wait: self.wait.get_or_create_owned(&base_labels),
            })
        };
        models.entry(model.into()).or_insert_with(create).clone()
    }

    pub fn count_call(&self, model: &str, outcome: &str) {
        self.calls.get_or_create(&labels([("model", model), ("outcome", outcome)])).inc();
    }

    pub fn record_event(&self, event: &Event) {
        match *event {
            Event::AttemptFailed { target, class, .. } => {
                let series = self.series(target, class.is_retryable());
                self.failed_attempts.get_or_create(&labels([("model", &series.label), ("class", class.name())])).inc();
            }
            Event::Charged { target, charge } => {
                let (series, usage) = (self.series(target, true), charge.usage);
                for (counter, tokens) in series.tokens.iter().zip([usage.input, usage.cache_read, usage.output]) {
                    counter.inc_by(tokens);
                }
                series.usd.inc_by(charge.usd);
                if let Some(usd) = charge.cache_saved_usd {
                    let create = || self.cache_saved_usd.get_or_create_owned(&labels([("model", &series.label)]));
                    series.cache_saved_usd.get_or_init(create).inc_by(usd);
                }
            }
            Event::PassedOver { route, target, class, .. } => {
                let model = &self.series(target, true).label;
                let labels = labels([("route", route), ("model", model), ("class", class.name())]);
                self.skipped_targets.get_or_create(&labels).inc();
            }
            _ => {}
        }
    }

    pub fn record_ended_call(&self, timeline: &CallTimeline, now: Time) {
        let answered = timeline.state == State::Answered;
        let series = self.series(timeline.target.as_deref().unwrap_or_default(), answered);
        if answered {
            series.answered.inc();
        } else {
            self.count_call(&series.label, timeline.outcome());
        }
        if timeline.is_estimated() {
            self.estimated.get_or_create(&labels([("model", &series.label)])).inc();
        }
        series.duration.observe(now.since(timeline.started_at));
        series.wait.observe(timeline.waited(now));
    }

    pub fn encode(&self, engine: &Engine, budgets: impl Iterator<Item = BudgetStatus>) -> String {
        let mut output = String::new();
        text::encode_registry(&mut output, &self.registry)
            .and_then(|()| text::encode(&mut output, &self.current_gauges(engine, budgets)))
            .expect("a string takes all that is written");
        output
    }

    fn current_gauges(&self, engine: &Engine, budgets: impl Iterator<Item = BudgetStatus>) -> Registry {
        let mut registry = Registry::with_prefix("tidegate");
        let mut add_gauge = |name: &str, help: &str| {
            let family = register(&mut registry, name, help, Gauges::default());
            // Pools that differ only in their API key share a name, so the gauge reports the highest value.
            move |labels: &Labels, value: f64| {
                let gauge = family.get_or_create(labels);
                gauge.set(gauge.get().max(value));
            }
        };
        let (activity, health) = (engine.activity(), engine.health());
        let mut add_unlabelled = |name, help, value| add_gauge(name, help)(&Labels::new(), value);
        add_unlabelled("waiting", "Calls queued on this replica", activity.waiting as f64);
        add_unlabelled("in_flight", "Calls in flight from this replica to providers", activity.in_flight as f64);
        let queued_bytes = activity.queued_bytes as f64;
        add_unlabelled("queued_bytes", "Bytes held by queued calls, counted against max_queue", queued_bytes);
        add_unlabelled("replicas", "Replicas that are known to be alive", health.replicas as f64);
        add_unlabelled("store_up", "Whether the shared store is reachable", f64::from(health.store_reachable));
        add_unlabelled("stopped", "Agents and tasks that guards have stopped", engine.stops().len() as f64);

        let waiting = add_gauge("pool_waiting", "Calls queued for a pool, across all replicas");
        let in_flight = add_gauge("pool_in_flight", "Calls in flight in a pool, across all replicas");
        let breaker_open = add_gauge("breaker_open", "Whether one of the pool's circuit breakers is open");
        let stalled = add_gauge("pool_stalled", "Whether a model in the pool accepts calls but answers none");
        let limits = add_gauge("limit", "A limit's size");
        let used_ratios = add_gauge("limit_used_ratio", "Fraction of a limit in use");
        for pool in engine.list_pools(MAX_POOLS).pools {
            let is_known_model = self.models.lock().contains_key(&*pool.name) || !pool.usage.gauges.is_empty();
            let mut pools = self.pools.lock();
            let name = if pools.contains(&pool.name) || (is_known_model && pools.len() < MAX_POOLS) {
                pools.insert(pool.name.clone());
                &pool.name
            } else {
                "other"
            };
            let base_labels = labels([("pool", name)]);
            waiting(&base_labels, pool.waiting as f64);
            in_flight(&base_labels, pool.in_flight as f64);
            breaker_open(&base_labels, f64::from(pool.breaker != BreakerState::Closed));
            stalled(&base_labels, f64::from(pool.stalled));
            for gauge in &pool.usage.gauges {
                let Some((resource, period, amount, source)) = limit_parts(gauge.limit) else { continue };
                let period = period.unwrap_or_default();
                let labels = labels([("pool", name), ("resource", resource), ("period", period), ("source", source)]);
                limits(&labels, amount);
                used_ratios(&labels, gauge.share);
            }
        }

        let spent = add_gauge(
            "budget_used_ratio",
            "Fraction of a budget spent. The name `*` gives the highest among a scope's budgets with no series of their own",
        );
        let mut max_ratios = FastHashMap::<_, f64>::default();
        for status in budgets {
            let (share, Spender { scope, name, period, .. }) = (status.share(), status.budget.spender);
            let has_own_label = scope == Scope::Fleet
                || ((scope == Scope::Team || status.is_of_own_key) && max_ratios.len() < MAX_BUDGETS);
            let highest = max_ratios.entry((scope, has_own_label.then_some(name), period)).or_default();
            *highest = highest.max(share);
        }
        for ((scope, name, period), share) in max_ratios {
            let [scope, period] = [format!("{scope:?}"), format!("{period:?}")].map(|word| word.to_lowercase());
            spent(&labels([("scope", &scope), ("name", name.as_deref().unwrap_or("*")), ("period", &period)]), share);
        }
        registry
    }
}
