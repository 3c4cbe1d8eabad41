//! The engine that backends and tools share, and where its settings come from.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tidegate_engine::config::{Settings, Sources};
use tidegate_engine::{Dependencies, EmbedderLoader, Engine, log};
use tidegate_policy::{Priority, Profile, RetryPolicy};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use crate::Error;
use crate::runtime::{self, Task};

/// Ten years, which stands in for an unlimited wait.
pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 86_400);

const MAX_EXIT_DELAY: Duration = Duration::from_secs(4);

static GLOBAL: Mutex<Option<Hub>> = Mutex::new(None);
/// The process that last called `configure`, or zero.
static CONFIGURED_IN: AtomicU32 = AtomicU32::new(0);

/// Where settings come from, and where state is kept. With nothing set, state stays in memory.
#[derive(Clone, Default)]
pub struct Config {
    /// The gateway's TOML file. If set, state is stored where a gateway with this file would store it.
    pub file: Option<PathBuf>,
    /// The directory that stores state. Processes and gateways on this machine that use it share their state.
    pub data_dir: Option<PathBuf>,
    /// A Redis URL, to share state with processes and gateways on other machines too.
    pub redis: Option<String>,
    /// Loads the local embedding model, if a route's semantic cache needs one.
    pub embedder: Option<EmbedderLoader>,
}

/// Holds the rate-limit pools, breakers, budgets and guards that backends and tools share.
///
/// Most programs need only the [global](Hub::global) hub.
///
/// ```
/// use tidegate::{Config, Effect, Hub, Service};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// let hub = Hub::start(Config::default()).await?;
/// let search = Service::builder("search").hub(hub.clone()).build()?;
/// assert_eq!(search.call(Effect::None, async |_| anyhow::Ok(7)).await?, 7);
/// hub.close().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Hub(Arc<Mutex<Arc<HubState>>>);

/// A hub's state in one process. It is replaced after a fork or a close.
pub struct HubState {
    settings: Settings,
    embedder: Option<EmbedderLoader>,
    /// The engine's runtime, if the engine was passed to [`Hub::around`] rather than started by this hub.
    runtime: Option<Handle>,
    engine: OnceCell<Arc<Engine>>,
    fork_count: u64,
}

/// Replaces the global hub. Backends and tools use the new one from their next call.
///
/// ```
/// use tidegate::{Config, Message, RouteBackend};
///
/// # #[tokio::main] async fn main() -> anyhow::Result<()> {
/// # let url = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/doctest_provider.rs"));
/// # let dir = tempfile::tempdir()?;
/// let file = dir.path().join("tidegate.toml");
/// let provider = format!("[providers.local]\nkind = 'openai'\nbase_url = '{url}'");
/// std::fs::write(&file, format!("{provider}\n[routes.smart]\ntargets = ['local/llama3']"))?;
/// tidegate::configure(Config { file: Some(file), data_dir: Some(dir.path().into()), ..Config::default() }).await?;
///
/// let reply = RouteBackend::new("smart")?.complete([Message::user("Hello")]).await?;
/// assert_eq!(reply.served_by, "local/llama3");
/// tidegate::close().await;
/// # Ok(()) }
/// ```
pub async fn configure(config: Config) -> Result<(), Error> {
    let hub = Hub::start(config).await?;
    *GLOBAL.lock() = Some(hub);
    if CONFIGURED_IN.swap(std::process::id(), Relaxed) == 0 {
        shutdown_hooks::add_shutdown_hook(close_at_exit);
    }
    Ok(())
}

/// Saves the last calls' spending, which a short program would otherwise never count against its budgets.
extern "C" fn close_at_exit() {
    // A forked child has the hook, but not the engine's thread.
    if CONFIGURED_IN.load(Relaxed) != std::process::id() {
        return;
    }
    // This thread's thread-locals are gone, and it may hold a lock that closing needs.
    let Ok(closing) = std::thread::Builder::new().spawn(|| pollster::block_on(close())) else { return };
    let deadline = Instant::now() + MAX_EXIT_DELAY;
    while !closing.is_finished() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Flushes pending writes to the store and the webhook, and fails the calls that are waiting. After [`configure`],
/// this also happens when the program exits.
pub async fn close() {
    Hub::global().close().await;
}

impl Hub {
    /// The global hub, which backends and tools use by default.
    pub fn global() -> Hub {
        GLOBAL.lock().get_or_insert_with(|| Hub::from_state(HubState::new(Settings::default(), None))).clone()
    }

    /// Starts a separate hub. It shares state with the global hub only if both use the same store.
    pub async fn start(config: Config) -> Result<Hub, Error> {
        let sources = Sources { file: config.file, data_dir: config.data_dir, redis: config.redis };
        let settings = match sources == Sources::default() {
            true => Settings::default(),
            false => sources.read().map_err(|error| Error::invalid(error.field, error.message))?,
        };
        let hub = Hub::from_state(HubState::new(settings, config.embedder));
        // Start the engine here, so that the caller sees any error in starting it.
        hub.state().spawn(async |_| Ok(()))?.await?;
        Ok(hub)
    }

    /// Wraps an engine that runs on the current runtime, such as a gateway's.
    pub fn around(engine: Arc<Engine>) -> Hub {
        let mut hub_state = HubState::new(engine.settings().clone(), None);
        hub_state.runtime = Some(Handle::current());
        hub_state.engine = engine.into();
        Hub::from_state(hub_state)
    }

    fn from_state(hub_state: HubState) -> Hub {
        Hub(Arc::new(Mutex::new(Arc::new(hub_state))))
    }

    /// The hub's state in this process. In a forked child, the first call replaces the parent's state.
    #[doc(hidden)]
    pub fn state(&self) -> Arc<HubState> {
        let mut hub_state = self.0.lock();
        if hub_state.fork_count != runtime::fork_count() {
            *hub_state = hub_state.unstarted_copy();
        }
        hub_state.clone()
    }

    /// Flushes pending writes, disconnects from the store and fails the waiting calls. A later call restarts the hub.
    pub async fn close(&self) {
        let hub_state = self.state();
        if !hub_state.engine.initialized() {
            return;
        }
        *self.0.lock() = hub_state.unstarted_copy();
        let closing = hub_state.spawn(async |engine| {
            engine.close().await;
            Ok(())
        });
        if let Ok(closing) = closing {
            let _ = closing.await;
        }
    }
}

impl HubState {
    fn new(settings: Settings, embedder: Option<EmbedderLoader>) -> HubState {
        HubState { settings, embedder, runtime: None, engine: OnceCell::new(), fork_count: runtime::fork_count() }
    }

    fn unstarted_copy(&self) -> Arc<HubState> {
        Arc::new(HubState::new(self.settings.clone(), self.embedder))
    }

    /// The settings as configured, without the library's defaults that `profile` applies.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Looks up a profile. Applies the library's defaults where the file sets nothing, and then the caller's overrides.
    pub(crate) fn profile(
        &self,
        name: &str,
        retry: Option<RetryPolicy>,
        max_wait: Option<Duration>,
    ) -> Result<Profile, Error> {
        let Some(mut profile) = self.settings.profiles.get(name).copied() else {
            let names = self.settings.profile_names();
            return Err(Error::invalid("profile", format!("no profile has this name; there are: {names}")));
        };
        let built_in = Profile::of(profile.priority);
        match profile.priority {
            Priority::Standard if name == "standard" && profile.retry == built_in.retry => {
                profile.retry = RetryPolicy::default()
            }
            // The gateway caps this wait to stay under its clients' timeouts. The library has no HTTP client waiting.
            Priority::Batch if name == "batch" && profile.max_wait == built_in.max_wait => profile.max_wait = FOREVER,
            _ => {}
        }
        let max_wait = max_wait.unwrap_or(profile.max_wait).min(FOREVER);
        // With `attempts_configured`, the engine never retries more often than the retry policy says.
        Ok(Profile { retry: retry.unwrap_or(profile.retry), max_wait, attempts_configured: true, ..profile })
    }

    fn runtime(&self) -> Result<Handle, Error> {
        self.runtime.clone().map_or_else(runtime::handle, Ok)
    }

    async fn engine(&self) -> Result<Arc<Engine>, Error> {
        let dependencies = || Dependencies { load_embedder: self.embedder, ..Dependencies::real(Arc::new(log::write)) };
        let start = || Box::pin(Engine::start(self.settings.clone(), dependencies()));
        let started = self.engine.get_or_try_init(start).await;
        started.cloned().map_err(|error| Error::Engine(format!("{:#}", anyhow::Error::new(error))))
    }

    /// Runs `work` on the engine's thread, starting the engine if needed.
    pub fn spawn<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Engine>) -> F + Send + 'static,
    ) -> Result<Task<T>, Error> {
        let hub_state = self.clone();
        Ok(Task::spawn(&self.runtime()?, async move { work(hub_state.engine().await?).await }))
    }

    /// Like `spawn`, but polls `work` once on the calling thread first, since it usually finishes without waiting.
    pub(crate) async fn run<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Engine>) -> F + Send + 'static,
    ) -> Result<T, Error> {
        let Some(engine) = self.engine.get() else { return self.spawn(work)?.await };
        let (runtime, mut work) = (self.runtime()?, Box::pin(work(engine.clone())));
        let polled = {
            let _runtime_guard = runtime.enter();
            work.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        };
        match polled {
            Poll::Ready(result) => result,
            Poll::Pending => Task::spawn(&runtime, work).await,
        }
    }
}

impl Drop for HubState {
    fn drop(&mut self) {
        let Some(engine) = self.engine.take() else { return };
        if self.fork_count != runtime::fork_count() {
            std::mem::forget(engine);
        } else if let (None, Ok(runtime)) = (&self.runtime, runtime::handle()) {
            runtime.spawn(async move { engine.close().await });
        }
    }
}
