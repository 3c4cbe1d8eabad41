//! One governed call, from admission to settlement.
//!
//! The engine knows no server and no global runtime. A door hands it a request, and gets back a reply that is
//! fit to pass on. Everything that it decides is told to an [`Observer`].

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
pub use call::{CallTracker, Forecast, ForecastRequest, LONGEST_NAME, ServiceRules, ToolCall, ToolError};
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
const CLOSING: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot use the store")]
    Store(#[from] StoreError),
    #[error("cannot load the embedding model: {0}")]
    Model(String),
}

/// What an engine takes from the world outside it.
pub struct Dependencies {
    pub dial: Arc<dyn Dial>,
    pub observer: Arc<dyn Observer>,
    pub clock: Clock,
    /// The machine's time of day.
    pub wall: WallClock,
    /// Takes the place of the store that the settings name.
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
            // Forked processes inherit every generator, but not their id.
            seed: RandomState::new().hash_one(std::process::id()),
        }
    }
}

/// What all faces of an engine have in common, besides its books and records.
struct Shared {
    connections: Arc<Origins>,
    memory: Arc<BodyMemory>,
    dispatcher: Arc<AlertDispatcher>,
    underway: InFlightKeys,
    jobs: JobTracker,
    is_leaving: AtomicBool,
    leaving: Notify,
    tasks: Mutex<BackgroundTasks>,
}

pub struct Engine {
    settings: Settings,
    /// Where each of the settings' providers is reached, in their order.
    origins: Vec<Arc<Origin>>,
    shared: Arc<Shared>,
    fleet: Arc<Limiter>,
    records: Arc<Records>,
    cache: Arc<Cache>,
    local_model: Option<Embed>,
    quirks: Quirks,
    observer: Arc<dyn Observer>,
    clock: Clock,
    random: Mutex<fastrand::Rng>,
}

impl Engine {
    /// Joins the fleet whose store the settings name. With neither Redis nor a data directory, the engine is on its
    /// own, and nothing outlives it. Its tasks run on the current runtime.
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
        let (observer, raised) = Alerts::new(listener.clone(), clock);
        let fleet = Limiter::new(Replica(random.u32(..)), &settings, clock, observer.clone());
        if let Some(store) = &store {
            let link = Replicator::join(fleet.clone(), store.clone()).await?;
            tasks.spawn(Replicator::TASK, &fleet.problems, |closing| link.run(closing));
        }
        let records = Records::new(store, wall, fleet.clone(), settings.max_stored_answers_bytes);
        let (cache, answers) = Cache::new(&settings.cache, records.clone(), fleet.clone());
        tasks.spawn("stores cached answers", &fleet.problems, |closing| cache.clone().run(answers, closing));
        let dispatcher = Arc::new(AlertDispatcher {
            records: records.clone(),
            fleet: fleet.clone(),
            observer: listener,
            webhook_client: Mutex::default(),
            alerts: observer.clone(),
        });
        dispatcher.configure(&settings, &dial);
        tasks.spawn("sends alerts", &fleet.problems, |closing| dispatcher.clone().run(raised, closing));
        let connections = Arc::new(Origins::new(dial));
        tasks.spawn("closes idle connections", &fleet.problems, |closing| connections.clone().reap(closing));
        let shared = Arc::new(Shared {
            connections,
            memory: BodyMemory::new(settings.max_body_memory_bytes),
            dispatcher,
            underway: InFlightKeys::default(),
            jobs: JobTracker::default(),
            is_leaving: AtomicBool::new(false),
            leaving: Notify::new(),
            tasks: Mutex::new(tasks),
        });
        let engine = Arc::new(Engine {
            origins: shared.connections.of(&settings),
            shared,
            settings,
            fleet,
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

    /// Another face of this engine, with other providers, routes and profiles. Pools, breakers, budgets, records and
    /// connections are shared. Closing one closes all.
    pub fn with_settings(&self, settings: Settings) -> Arc<Engine> {
        Arc::new(Engine {
            origins: self.shared.connections.of(&settings),
            shared: self.shared.clone(),
            settings,
            fleet: self.fleet.clone(),
            records: self.records.clone(),
            cache: self.cache.clone(),
            local_model: self.local_model.clone(),
            quirks: Quirks::default(),
            observer: self.observer.clone(),
            clock: self.clock,
            random: Mutex::new(self.random.lock().fork()),
        })
    }

    /// The face for new calls from now on. Its limits, rules and webhook hold for the calls that have begun too.
    pub fn reloaded(&self, settings: Settings) -> Result<Arc<Engine>, &'static str> {
        let old = &self.settings;
        if (&settings.data_dir, &settings.redis) != (&old.data_dir, &old.redis) {
            return Err("changing the data directory or Redis needs a restart");
        }
        if settings.cache != old.cache || (settings.local_model().is_some() && self.local_model.is_none()) {
            return Err("changing [cache], or adding the first semantic cache, needs a restart");
        }
        self.fleet.reconfigure(&settings);
        self.shared.memory.set_cap(settings.max_body_memory_bytes);
        self.records.set_max_answer_bytes(settings.max_stored_answers_bytes);
        self.shared.dispatcher.configure(&settings, &self.shared.connections.dial);
        Ok(self.with_settings(settings))
    }

    /// From now on a call that has to wait is sent away, to be tried on another replica or after the restart.
    pub fn begin_leaving(&self) {
        self.shared.is_leaving.store(true, SeqCst);
        self.shared.leaving.notify_waiters();
    }

    pub fn is_leaving(&self) -> bool {
        self.shared.is_leaving.load(SeqCst)
    }

    /// The time that all replicas agree on.
    pub fn now(&self) -> Time {
        self.fleet.now()
    }

    /// The `most` busiest pools.
    pub fn survey(&self, most: usize) -> PoolListing {
        self.fleet.survey(most)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// What is waiting and running here right now.
    pub fn activity(&self) -> Activity {
        self.fleet.activity()
    }

    pub fn health(&self) -> Health {
        self.fleet.health()
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.fleet.problems.list()
    }

    /// Ends when no call is running on behalf of a caller that has left.
    pub async fn keyed_calls_done(&self) {
        while !self.shared.underway.is_empty() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Fails the calls that wait, and leaves the fleet after writing out what the store and the webhook have not had
    /// yet. Says whether the store has all that was spent.
    pub async fn close(&self) -> bool {
        self.begin_leaving();
        self.fleet.close();
        let tasks = std::mem::take(&mut *self.shared.tasks.lock());
        tasks.finish(CLOSING).await;
        let is_saved = self.fleet.is_saved();
        if !is_saved {
            tracing::error!("the store did not take the latest spending, so budgets and day counters will be low");
        }
        is_saved
    }
}
