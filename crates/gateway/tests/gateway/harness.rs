//! A gateway whose every connection stays in memory.

use std::sync::{Arc, Mutex};

use http::Uri;
use tidegate_engine::config::Settings;
use tidegate_engine::{Clock, Dial, Dialing, Engine, Event, Io, Surroundings};
use tidegate_gateway::Gateway;
use tidegate_policy::Time;
use tidegate_sim::Provider;
use tokio::io::{DuplexStream, duplex};

/// 2027-01-15T08:00:00Z.
pub const START: Time = Time(1_800_000_000.0);
pub const KEY: &str = "sk-configured-secret";
const PIPE: usize = 1 << 16;

/// Hands the far end of each connection to a function, which may refuse it.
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

/// The settings of `toml`, with every dialect sent to one server if it names no provider.
pub fn settings(toml: &str) -> Settings {
    let mut settings = Settings::from_toml(toml, |name| (name == "KEY").then(|| KEY.to_owned())).unwrap();
    if settings.providers.is_empty() {
        settings.send_all_to(&"http://provider.test".parse().unwrap());
    }
    settings
}

#[derive(Clone)]
pub struct Rig {
    pub engine: Arc<Engine>,
    pub gateway: Gateway,
    pub events: Arc<Mutex<Vec<String>>>,
}

impl Rig {
    pub fn new(settings: Settings, dial: Arc<dyn Dial>) -> Rig {
        Rig::on(Clock::starting_at(START), settings, dial)
    }

    pub fn on(clock: Clock, settings: Settings, dial: Arc<dyn Dial>) -> Rig {
        let events = Arc::new(Mutex::new(Vec::new()));
        let seen = events.clone();
        let observer = Arc::new(move |event: &Event| seen.lock().unwrap().push(format!("{event:?}")));
        let engine = Arc::new(Engine::new(settings, Surroundings { dial, observer, clock, seed: 1 }).unwrap());
        Rig { gateway: Gateway::new(engine.clone()), engine, events }
    }

    pub fn connect(&self) -> DuplexStream {
        let (near, far) = duplex(PIPE);
        self.gateway.accept(far);
        near
    }
}
