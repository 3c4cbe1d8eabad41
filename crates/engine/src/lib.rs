//! One governed call, from admission to settlement.
//!
//! The engine knows no server and no global runtime. A door hands it a request, and gets back a reply that is
//! fit to pass on. Everything that it decides is told to an [`Observer`].

mod call;
mod clock;
pub mod config;
mod event;
mod payload;
mod pools;
mod reply;
mod route;
mod upstream;

use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_store::{Store, StoreError};

pub use clock::Clock;
use config::Settings;
pub use event::{Event, Observer};
pub use payload::Payload;
pub use pools::Activity;
use pools::Pools;
pub use reply::{Refusal, Reply};
use upstream::Origin;
pub use upstream::{BoxError, Dial, Dialing, Io, Network};

/// What an engine takes from the world outside it.
pub struct Surroundings {
    pub dial: Arc<dyn Dial>,
    pub observer: Arc<dyn Observer>,
    pub clock: Clock,
    /// Seeds the jitter.
    pub seed: u64,
}

impl Surroundings {
    /// The real network, time and randomness.
    pub fn real(observer: Arc<dyn Observer>) -> Surroundings {
        Surroundings { dial: Arc::new(Network::from_env()), observer, clock: Clock::system(), seed: fastrand::u64(..) }
    }
}

pub struct Engine {
    settings: Settings,
    /// Where each of the settings' providers is reached, in their order.
    origins: Vec<Arc<Origin>>,
    pools: Pools,
    observer: Arc<dyn Observer>,
    clock: Clock,
    random: Mutex<fastrand::Rng>,
}

impl Engine {
    /// Without a data directory in `settings`, nothing outlives the engine.
    pub fn new(settings: Settings, surroundings: Surroundings) -> Result<Engine, StoreError> {
        let Surroundings { dial, observer, clock, seed } = surroundings;
        let store = settings.data_dir.as_deref().map(Store::open).transpose()?;
        let origin = |provider: &config::Provider| Origin::new(&provider.base, dial.clone(), settings.timeouts.connect);
        Ok(Engine {
            origins: settings.providers.iter().map(origin).collect(),
            pools: Pools::new(store, settings.max_queue_bytes, clock, observer.clone())?,
            random: Mutex::new(fastrand::Rng::with_seed(seed)),
            settings,
            observer,
            clock,
        })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// What is waiting and running right now.
    pub fn activity(&self) -> Activity {
        self.pools.activity()
    }

    /// Writes out what has not been saved yet, and stops saving. Blocks.
    pub fn close(&self) {
        self.pools.close();
    }
}
