//! Starts, reloads and stops an engine, and reports on it. The `call` module handles requests.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use http::request::Parts;
use parking_lot::Mutex;
use tidegate_ledger::Recorder;
use tidegate_policy::{Index, Replica, Stop, Time};
use tidegate_store::{LedgerStore, Redis, RedisLedger, Sqlite, SqliteLedger, Store, StoreError, WallClock};
use tidegate_wire::ScanCache;
use tokio_util::sync::CancellationToken;

use crate::alerts::{AlertDispatcher, Alerts};
use crate::background::BackgroundTasks;
use crate::billing::{Billing, BillingHistory, BudgetRefusal, BudgetStatus, CallObserverFactory, JobTracker};
use crate::cache::{Cache, Embed, EmbedderLoader};
use crate::clock::{Clock, wall_time};
use crate::config::Settings;
use crate::in_flight_keys::InFlightKeys;
use crate::keys::Keyring;
use crate::limiter::{Activity, Health, Limiter, PoolListing, Renewer};
use crate::memory::{BodyMemory, BodyReservation};
use crate::quirks::Quirks;
use crate::records::Records;
use crate::route::Router;
use crate::upstream::{Dial, Network, Origins};
use crate::{Observer, Problem, Refusal};

/// How long `close` waits for pending writes to the store and the webhook.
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
    /// The system's time, which unlike `clock` can jump. The SQLite store uses it.
    pub wall: WallClock,
    /// Overrides the store that the settings name.
    pub store: Option<Arc<dyn Store>>,
    pub load_embedder: Option<EmbedderLoader>,
    /// The random seed for retry jitter and the replica's id. It must differ between replicas.
    pub seed: u64,
}

impl Dependencies {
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

/// The usage ledger of the store that the settings name. Nothing is read or written until it is used.
pub fn open_ledger(settings: &Settings) -> Option<Arc<dyn LedgerStore>> {
    match (&settings.redis, &settings.data_dir) {
        (Some(address), _) => Some(Arc::new(RedisLedger::new(address.clone()))),
        (None, Some(dir)) => Some(Arc::new(SqliteLedger::new(dir))),
        (None, None) => None,
    }
}

/// State that survives a reload: the engines for all versions of the settings share it.
pub(crate) struct Shared {
    pub in_flight_keys: InFlightKeys,
    /// Cancelled when the engine starts draining.
    pub shutdown: CancellationToken,
    /// The same as `shutdown.is_cancelled()`, which takes a lock. The gateway checks this for every request.
    is_shutting_down: AtomicBool,
    pub memory: Arc<BodyMemory>,
    pub records: Arc<Records>,
    pub cache: Arc<Cache>,
    pub scans: Arc<ScanCache>,
    /// The embedding model for the semantic cache, if it runs in this process.
    pub local_model: Option<Embed>,
    connections: Arc<Origins>,
    dispatcher: Arc<AlertDispatcher>,
    jobs: Arc<JobTracker>,
    history: Arc<BillingHistory>,
    tasks: Mutex<BackgroundTasks>,
}

/// Sends calls to providers. An `Engine` holds one version of the settings, and a reload creates a new one.
pub struct Engine {
    pub(crate) settings: Arc<Settings>,
    pub(crate) router: Router,
    pub(crate) billing: Arc<Billing>,
    pub(crate) quirks: Quirks,
    pub(crate) shared: Arc<Shared>,
    pub(crate) limiter: Arc<Limiter>,
    pub(crate) observer: Arc<dyn Observer>,
    pub(crate) clock: Clock,
    pub(crate) random: Mutex<fastrand::Rng>,
}

impl Engine {
    /// Starts an engine and joins the replicas that share its store. With neither Redis nor a data directory, the
    /// engine runs alone and persists nothing. Its background tasks run on the current runtime.
    pub async fn start(settings: Settings, dependencies: Dependencies) -> Result<Arc<Engine>, StartError> {
        let Dependencies { dial, observer: app_observer, clock, wall, store, load_embedder, seed } = dependencies;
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
        let (alerts, alert_queue) = Alerts::new(app_observer.clone(), clock);
        let limiter = Limiter::new(Replica(random.u32(..)), &settings, store.is_some(), clock, alerts.clone());
        if let Some(store) = &store {
            let renewer = Renewer::join(limiter.clone(), store.clone(), wall.clone()).await?;
            tasks.spawn(Renewer::TASK, &limiter.problems, |closing| renewer.run(closing));
            let follow = |closing| limiter.clone().follow_format_1(store.clone(), closing);
            tasks.spawn("imports an earlier release's spending", &limiter.problems, follow);
        }
        if let Some(store) = store.clone().filter(|store| !store.is_local()) {
            tasks.spawn("watches the store", &limiter.problems, |closing| limiter.clone().watch_store(store, closing));
        }
        let history = BillingHistory::new(open_ledger(&settings), fastrand::Rng::with_seed(!seed).u64(..));
        tasks.spawn(BillingHistory::TASK, &limiter.problems, |closing| {
            history.clone().write_ledger(limiter.clone(), closing)
        });
        let records = Records::new(store, wall, limiter.clone(), settings.max_stored_answers_bytes);
        let (cache, answers) = Cache::new(&settings.cache, records.clone(), limiter.clone());
        tasks.spawn("stores cached answers", &limiter.problems, |closing| cache.clone().run(answers, closing));
        let dispatcher = Arc::new(AlertDispatcher {
            records: records.clone(),
            limiter: limiter.clone(),
            observer: app_observer,
            webhook_client: Mutex::default(),
            alerts,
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
            jobs: Arc::default(),
            history,
            shutdown: CancellationToken::new(),
            is_shutting_down: AtomicBool::new(false),
            records,
            cache,
            scans: Arc::default(),
            local_model,
            tasks: Mutex::new(tasks),
        });
        settings.start_logins();
        let engine = Engine::new_version(settings, shared, limiter, clock, random);
        engine.billing.resume_jobs();
        Ok(engine)
    }

    fn new_version(
        settings: Settings,
        shared: Arc<Shared>,
        limiter: Arc<Limiter>,
        clock: Clock,
        random: fastrand::Rng,
    ) -> Arc<Engine> {
        let router =
            Router { origins: shared.connections.for_providers(&settings).into(), settings: Arc::new(settings) };
        let (settings, observer) = (router.settings.clone(), limiter.observer.clone());
        let billing = Arc::new(Billing {
            settings: settings.clone(),
            origins: router.origins.clone(),
            limiter: limiter.clone(),
            jobs: shared.jobs.clone(),
            history: shared.history.clone(),
            shutdown: shared.shutdown.clone(),
            observer: observer.clone(),
            clock,
        });
        let (quirks, random) = (Quirks::default(), Mutex::new(random));
        Arc::new(Engine { settings, router, billing, quirks, shared, limiter, observer, clock, random })
    }

    /// Returns a version of this engine with other providers, routes and profiles. All versions share pools, breakers,
    /// budgets, records and connections. Closing one closes all.
    pub fn with_settings(&self, settings: Settings) -> Arc<Engine> {
        let random = self.random.lock().fork();
        Engine::new_version(settings, self.shared.clone(), self.limiter.clone(), self.clock, random)
    }

    /// Returns the version of the engine that new calls should use after a reload. The new limits, breaker and guard
    /// rules, and webhook also apply to calls in progress.
    pub fn reloaded(&self, mut settings: Settings) -> Result<Arc<Engine>, &'static str> {
        let old = &self.settings;
        if (&settings.data_dir, &settings.redis) != (&old.data_dir, &old.redis) {
            return Err("changing the data directory or Redis needs a restart");
        }
        if settings.cache != old.cache || (settings.local_model().is_some() && self.shared.local_model.is_none()) {
            return Err("changing [cache], or adding the first semantic cache, needs a restart");
        }
        settings.keep_logins_of(old);
        settings.start_logins();
        self.limiter.reconfigure(&settings);
        self.shared.memory.set_cap(settings.max_body_memory_bytes);
        self.shared.records.set_max_answer_bytes(settings.max_stored_answers_bytes);
        self.shared.dispatcher.configure(&settings, &self.shared.connections.dial);
        Ok(self.with_settings(settings))
    }

    /// Starts draining. Calls that would wait are refused, so that clients retry on another replica or after the
    /// restart.
    pub fn begin_shutdown(&self) {
        self.shared.is_shutting_down.store(true, SeqCst);
        self.shared.shutdown.cancel();
    }

    pub fn is_shutting_down(&self) -> bool {
        self.shared.is_shutting_down.load(SeqCst)
    }

    /// The time that all replicas agree on.
    pub fn now(&self) -> Time {
        self.limiter.now()
    }

    /// Reads what other replicas have changed in pools, stops and the budgets of the fleet and of Tidegate keys. A
    /// replica follows only what its own calls use, so call this before listing, resetting or forecasting.
    pub async fn refresh(&self) {
        self.limiter.refresh(&[Index::Pools, Index::Accounts, Index::Budgets, Index::Notices]).await;
    }

    /// Like [`refresh`](Engine::refresh), and also reads the budgets of all agents and tasks.
    pub async fn refresh_all(&self) {
        self.limiter.refresh(&Index::ALL).await;
    }

    pub fn list_pools(&self, max_pools: usize) -> PoolListing {
        self.limiter.list_pools(max_pools)
    }

    /// Clears learned limits, pauses, breakers and stalls on every replica. Spending is kept. `name` selects a pool or
    /// a provider, and `None` selects all. Returns the names of the pools that were reset.
    pub fn reset_pools(&self, name: Option<&str>) -> Vec<String> {
        self.limiter.reset_pools(name)
    }

    /// The callers that guards have stopped, each with the seconds until its stop ends.
    pub fn stops(&self) -> Vec<(Stop, f64)> {
        self.limiter.stops()
    }

    /// Lifts the guards' stops on any agent, task or user called `name`, and on all that belongs to an agent or
    /// Tidegate key called `name`. `only` narrows that to the subject with this id. Returns whether any stop was
    /// lifted.
    pub fn reset_guards(&self, name: &str, only: Option<u64>) -> bool {
        self.limiter.reset_guards(name, only)
    }

    /// Lists every budget that has been used in its current period.
    pub fn budget_statuses<'a>(&'a self, keys: Option<&'a Keyring>) -> impl Iterator<Item = BudgetStatus> + 'a {
        self.billing.budget_statuses(keys)
    }

    /// The last call that each budget refused on this replica.
    pub fn budget_refusals(&self) -> Vec<BudgetRefusal> {
        self.shared.history.budget_refusals.lock().iter().map(|(_, refusal)| refusal.clone()).collect()
    }

    /// The usage ledger. `None` if the engine has no store.
    pub fn ledger(&self) -> Option<&Recorder> {
        self.shared.history.ledger.as_ref()
    }

    /// The store that the replicas share, unless it is known to be unreachable.
    pub fn store(&self) -> Option<&dyn Store> {
        self.shared.records.shared()
    }

    /// Sets the factory of observers for jobs (such as provider batches) that were started before a restart or on
    /// another replica.
    pub fn follow_jobs_with(&self, observer_factory: CallObserverFactory) {
        *self.shared.jobs.observer_factory.lock() = Some(observer_factory);
    }

    pub fn memory(&self) -> &Arc<BodyMemory> {
        &self.shared.memory
    }

    /// Grows `reservation` to `bytes`. Returns the time spent waiting for memory, and subtracts that time from the
    /// request's maximum wait by setting `x-tidegate-max-wait` in `head`.
    pub async fn reserve_body(
        &self,
        reservation: &mut BodyReservation,
        bytes: usize,
        head: &mut Parts,
    ) -> Result<Duration, Refusal> {
        self.memory().grow_for_request(reservation, bytes, head, &self.settings, &self.shared.shutdown).await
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

    /// Calls with an idempotency key keep running after their callers disconnect, so a shutdown must wait for them.
    pub async fn wait_for_idempotency_key_calls(&self) {
        while !self.shared.in_flight_keys.is_empty() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Fails the waiting calls, flushes pending writes to the store and the webhook, and leaves the fleet. Returns
    /// whether all spending reached the store.
    pub async fn close(&self) -> bool {
        self.begin_shutdown();
        self.limiter.close();
        let tasks = std::mem::take(&mut *self.shared.tasks.lock());
        tasks.finish(CLOSE_TIMEOUT).await;
        let is_saved = self.limiter.limiter_state().is_saved();
        if !is_saved {
            tracing::error!("the store did not take the latest spending, so budgets and day counters will be low");
        }
        let is_usage_saved = self.ledger().is_none_or(Recorder::is_saved);
        if !is_usage_saved {
            tracing::error!("the store did not take the latest usage, so the usage ledger will be low");
        }
        is_saved && is_usage_saved
    }
}
