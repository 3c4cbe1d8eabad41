//! Runs calls to LLM providers: routing, rate limits, budgets, retries, fallback and cost accounting.
//!
//! The engine has no server and no global runtime. The gateway or the library passes it a request, and gets a reply
//! that is ready for the caller. Every decision is reported to an [`Observer`].
//!
//! Start with [`Engine::start`]. Then read `call` for the path of one request, `limiter` for admission and replication,
//! and [`config`] for the settings.

mod alerts;
mod background;
mod billing;
mod budgets;
mod cache;
mod call;
mod clock;
pub mod config;
mod credentials;
mod event;
mod guards;
pub mod keys;
mod limiter;
pub mod log;
mod memory;
mod payload;
mod problems;
mod records;
mod reply;
mod route;
mod upstream;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

pub use alerts::WebhookClient;
use alerts::{AlertDispatcher, Alerts};
use background::BackgroundTasks;
use billing::JobTracker;
pub use billing::{CallObserverFactory, SocketMeter};
pub use budgets::BudgetStatus;
use cache::Cache;
pub use cache::{Embed, EmbedderLoader};
pub use call::{CallTracker, Forecast, ForecastRequest, MAX_NAME_BYTES, ServiceRules, ToolCall, ToolError};
use call::{InFlightKeys, Quirks};
pub use clock::{Clock, wall_time};
use config::Settings;
pub use event::{CallInfo, CallObserver, Event, Observer};
pub use limiter::{Activity, Health, PoolListing, PoolStats};
use limiter::{Limiter, Replicator};
pub use memory::{BodyMemory, BodyReservation};
use parking_lot::Mutex;
pub use payload::Payload;
pub use problems::Problem;
use records::Records;
pub use reply::{Receipt, Refusal, Reply};
use tidegate_policy::{Replica, Time};
use tidegate_store::{Redis, Sqlite, Store, StoreError, WallClock};
pub use tidegate_store::{SqlitePause, close_for_fork};
use tokio::sync::Notify;
pub use upstream::{BoxError, Dial, Dialing, Io, Network, fetch};
use upstream::{Origin, Origins};

/// How long closing waits for the store and the webhook.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot use the store")]
    Store(#[from] StoreError),
    #[error("cannot load the embedding model: {0}")]
    Model(String),
}

/// The network, clocks, store and other services that an engine uses. Tests can replace them.
pub struct Dependencies {
    pub dial: Arc<dyn Dial>,
    pub observer: Arc<dyn Observer>,
    pub clock: Clock,
    /// The machine's time of day.
    pub wall: WallClock,
    /// Overrides the store that the settings name.
    pub store: Option<Arc<dyn Store>>,
    pub load_embedder: Option<EmbedderLoader>,
    /// Seeds the jitter and the replica's id, so no two replicas may have the same.
    pub seed: u64,
}

impl Dependencies {
    /// The real network, time and randomness.
    pub fn real(observer: Arc<dyn Observer>) -> Dependencies {
        let (dial, wall) = (Arc::new(Network::from_env()), Arc::new(wall_time));
        Dependencies {
            dial,
            observer,
            clock: Clock::starting_at(wall()),
            wall,
            store: None,
            load_embedder: None,
            // A forked process inherits the state of every random generator, so mix in the process id.
            seed: RandomState::new().hash_one(std::process::id()),
        }
    }
}

/// State that all versions of an engine share, besides the limiter, the records and the cache.
struct Shared {
    connections: Arc<Origins>,
    memory: Arc<BodyMemory>,
    dispatcher: Arc<AlertDispatcher>,
    in_flight_keys: InFlightKeys,
    jobs: JobTracker,
    is_leaving: AtomicBool,
    leaving: Notify,
    tasks: Mutex<BackgroundTasks>,
}

pub struct Engine {
    settings: Settings,
    /// The origin of each provider, in the order of `settings.providers`.
    origins: Vec<Arc<Origin>>,
    shared: Arc<Shared>,
    limiter: Arc<Limiter>,
    records: Arc<Records>,
    cache: Arc<Cache>,
    local_model: Option<Embed>,
    quirks: Quirks,
    observer: Arc<dyn Observer>,
    clock: Clock,
    random: Mutex<fastrand::Rng>,
}

impl Engine {
    /// Starts an engine and joins the replicas that share its store. With neither Redis nor a data directory, the
    /// engine runs alone and persists nothing. Its background tasks run on the current runtime.
    pub async fn start(settings: Settings, dependencies: Dependencies) -> Result<Arc<Engine>, StartError> {
        let Dependencies { dial, observer: listener, clock, wall, store, load_embedder, seed } = dependencies;
        let local_model = match (settings.local_model().map(str::to_owned), load_embedder) {
            (None, _) => None,
            (Some(_), None) => return Err(StartError::Model("this program was built without one".into())),
            (Some(name), Some(load)) => {
                let loaded = tokio::task::spawn_blocking(move || load(&name)).await;
                Some(loaded.unwrap_or_else(|error| Err(error.to_string())).map_err(StartError::Model)?)
            }
        };
        let store = match (store, &settings.redis, &settings.data_dir) {
            (Some(store), ..) => Some(store),
            (None, Some(address), _) => Some(Arc::new(Redis::new(address.clone())) as Arc<dyn Store>),
            (None, None, Some(dir)) => Some(Arc::new(Sqlite::open(Some(dir), wall.clone())?) as Arc<dyn Store>),
            (None, None, None) => None,
        };
        let (mut random, mut tasks) = (fastrand::Rng::with_seed(seed), BackgroundTasks::default());
        let (observer, alert_queue) = Alerts::new(listener.clone(), clock);
        let limiter = Limiter::new(Replica(random.u32(..)), &settings, clock, observer.clone());
        if let Some(store) = &store {
            let replicator = Replicator::join(limiter.clone(), store.clone()).await?;
            tasks.spawn(Replicator::TASK, &limiter.problems, |closing| replicator.run(closing));
        }
        let records = Records::new(store, wall, limiter.clone(), settings.max_stored_answers_bytes);
        let (cache, answers) = Cache::new(&settings.cache, records.clone(), limiter.clone());
        tasks.spawn("stores cached answers", &limiter.problems, |closing| cache.clone().run(answers, closing));
        let dispatcher = Arc::new(AlertDispatcher {
            records: records.clone(),
            limiter: limiter.clone(),
            observer: listener,
            webhook_client: Mutex::default(),
            alerts: observer.clone(),
        });
        dispatcher.configure(&settings, &dial);
        tasks.spawn("sends alerts", &limiter.problems, |closing| dispatcher.clone().run(alert_queue, closing));
        let connections = Arc::new(Origins::new(dial));
        tasks.spawn("closes idle connections", &limiter.problems, |closing| connections.clone().reap(closing));
        let shared = Arc::new(Shared {
            connections,
            memory: BodyMemory::new(settings.max_body_memory_bytes),
            dispatcher,
            in_flight_keys: InFlightKeys::default(),
            jobs: JobTracker::default(),
            is_leaving: AtomicBool::new(false),
            leaving: Notify::new(),
            tasks: Mutex::new(tasks),
        });
        let engine = Arc::new(Engine {
            origins: shared.connections.of(&settings),
            shared,
            settings,
            limiter,
            records,
            cache,
            local_model,
            quirks: Quirks::default(),
            observer,
            clock,
            random: Mutex::new(random),
        });
        engine.resume_jobs();
        Ok(engine)
    }

    /// Returns a version of this engine with other providers, routes and profiles. All versions share pools, breakers,
    /// budgets, records and connections. Closing one closes all.
    pub fn with_settings(&self, settings: Settings) -> Arc<Engine> {
        Arc::new(Engine {
            origins: self.shared.connections.of(&settings),
            shared: self.shared.clone(),
            settings,
            limiter: self.limiter.clone(),
            records: self.records.clone(),
            cache: self.cache.clone(),
            local_model: self.local_model.clone(),
            quirks: Quirks::default(),
            observer: self.observer.clone(),
            clock: self.clock,
            random: Mutex::new(self.random.lock().fork()),
        })
    }

    /// Returns the version of the engine that new calls should use after a reload. Its limits, rules and webhook also
    /// apply to calls in progress.
    pub fn reloaded(&self, settings: Settings) -> Result<Arc<Engine>, &'static str> {
        let old = &self.settings;
        if (&settings.data_dir, &settings.redis) != (&old.data_dir, &old.redis) {
            return Err("changing the data directory or Redis needs a restart");
        }
        if settings.cache != old.cache || (settings.local_model().is_some() && self.local_model.is_none()) {
            return Err("changing [cache], or adding the first semantic cache, needs a restart");
        }
        self.limiter.reconfigure(&settings);
        self.shared.memory.set_cap(settings.max_body_memory_bytes);
        self.records.set_max_answer_bytes(settings.max_stored_answers_bytes);
        self.shared.dispatcher.configure(&settings, &self.shared.connections.dial);
        Ok(self.with_settings(settings))
    }

    /// Starts draining. Calls that would wait are refused, so that clients retry on another replica or after the
    /// restart.
    pub fn begin_leaving(&self) {
        self.shared.is_leaving.store(true, SeqCst);
        self.shared.leaving.notify_waiters();
    }

    pub fn is_leaving(&self) -> bool {
        self.shared.is_leaving.load(SeqCst)
    }

    /// The time that all replicas agree on.
    pub fn now(&self) -> Time {
        self.limiter.now()
    }

    /// Lists the busiest pools, up to `max_pools`.
    pub fn list_pools(&self, max_pools: usize) -> PoolListing {
        self.limiter.list_pools(max_pools)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Counts this replica's waiting and running calls.
    pub fn activity(&self) -> Activity {
        self.limiter.activity()
    }

    pub fn health(&self) -> Health {
        self.limiter.health()
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.limiter.problems.list()
    }

    /// Waits for all calls with an idempotency key, which keep running after their callers disconnect.
    pub async fn keyed_calls_done(&self) {
        while !self.shared.in_flight_keys.is_empty() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Fails the waiting calls, flushes pending writes to the store and the webhook, and leaves the fleet. Returns
    /// whether all spending reached the store.
    pub async fn close(&self) -> bool {
        self.begin_leaving();
        self.limiter.close();
        let tasks = std::mem::take(&mut *self.shared.tasks.lock());
        tasks.finish(CLOSE_TIMEOUT).await;
        let is_saved = self.limiter.is_saved();
        if !is_saved {
            tracing::error!("the store did not take the latest spending, so budgets and day counters will be low");
        }
        is_saved
    }
}
