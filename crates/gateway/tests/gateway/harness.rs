//! A gateway whose connections are all in memory.

use std::sync::{Arc, Mutex};

use http::Uri;
use tidegate_engine::config::Settings;
use tidegate_engine::{Clock, Dependencies, Dial, Dialing, Embed, Engine, Event, Io, Observer};
use tidegate_gateway::{Gateway, ListenerSecurity};
use tidegate_policy::Time;
use tidegate_sim::Provider;
use tidegate_store::Store;
use tokio::io::{DuplexStream, duplex};

/// 2027-01-15T08:00:00Z.
pub const START: Time = Time(1_800_000_000.0);
pub const KEY: &str = "sk-configured-secret";
/// For tests that send one prompt many times in a row.
pub const NO_LOOP_GUARD: &str = "\n[guards]\noff = ['loop']\n";
const PIPE: usize = 1 << 16;

/// Dials in-memory connections. The function receives the server end of each, and may refuse it.
pub struct Pipes<F>(pub F);

impl<F: Fn(&Uri, DuplexStream) -> Result<(), &'static str> + Send + Sync> Dial for Pipes<F> {
    fn dial<'a>(&'a self, origin: &'a Uri) -> Dialing<'a> {
        let (near, far) = duplex(PIPE);
        let accepted = self.0(origin, far);
        Box::pin(async move { Ok(accepted.map(|()| Box::new(near) as Box<dyn Io>)?) })
    }
}

pub fn to_sim(provider: &Provider) -> Arc<dyn Dial> {
    let provider = provider.clone();
    Arc::new(Pipes(move |_: &Uri, far| {
        provider.accept(far);
        Ok(())
    }))
}

/// Parses `toml`. If it names no provider, every API is sent to `provider.test`.
pub fn settings(toml: &str) -> Settings {
    let mut settings = Settings::from_toml(toml, "".as_ref(), |name| (name == "KEY").then(|| KEY.to_owned())).unwrap();
    if settings.providers.is_empty() {
        settings.send_all_to(&"http://provider.test".parse().unwrap());
    }
    settings
}

/// A fake embedding model. The real one is tested in its own crate and through the `tidegate` command.
fn letter_counts(_: &str) -> Result<Embed, String> {
    Ok(Arc::new(|text| Some(('a'..='z').map(|letter| text.to_lowercase().matches(letter).count() as f32).collect())))
}

#[derive(Clone)]
pub struct Rig {
    pub engine: Arc<Engine>,
    pub gateway: Gateway,
    pub events: Arc<Mutex<Vec<String>>>,
}

impl Rig {
    pub async fn new(settings: Settings, dial: Arc<dyn Dial>) -> Rig {
        Rig::on(Clock::starting_at(START), settings, dial, None).await
    }

    /// `wall` is the true time. Most replicas' own clocks start hours off, to check that nothing relies on them.
    pub async fn on(wall: Clock, settings: Settings, dial: Arc<dyn Dial>, store: Option<(Arc<dyn Store>, u64)>) -> Rig {
        let events = Arc::new(Mutex::new(Vec::new()));
        let seen = events.clone();
        let observer = Arc::new(move |event: &Event| seen.lock().unwrap().push(format!("{event:?}")));
        Rig { events, ..Rig::start(wall, settings, dial, store, observer).await }
    }

    /// Starts a gateway that sends its events to `observer` instead of recording them.
    pub async fn observed(settings: Settings, dial: Arc<dyn Dial>, observer: Arc<dyn Observer>) -> Rig {
        Rig::start(Clock::starting_at(START), settings, dial, None, observer).await
    }

    async fn start(
        wall: Clock,
        settings: Settings,
        dial: Arc<dyn Dial>,
        store: Option<(Arc<dyn Store>, u64)>,
        observer: Arc<dyn Observer>,
    ) -> Rig {
        let (store, seed) = store.map_or((None, 0), |(store, number)| (Some(store), number));
        let clock = Clock::starting_at(wall.now() + 20_000.0 * [0.0, 1.0, -1.0][seed as usize % 3]);
        let dependencies = Dependencies {
            dial,
            observer,
            clock,
            wall: Arc::new(move || wall.now()),
            store,
            load_embedder: Some(letter_counts),
            seed,
        };
        let security = ListenerSecurity::from_settings(&settings).unwrap();
        let engine = Engine::start(settings, dependencies).await.unwrap();
        Rig {
            gateway: Gateway::with(engine.clone(), security, Default::default(), None),
            engine,
            events: Arc::default(),
        }
    }

    /// The events so far that start with `prefix`.
    pub fn events_starting_with(&self, prefix: &str) -> Vec<String> {
        self.events.lock().unwrap().iter().filter(|event| event.starts_with(prefix)).cloned().collect()
    }

    pub fn connect(&self) -> DuplexStream {
        let (near, far) = duplex(PIPE);
        self.gateway.accept(far);
        near
    }
}
