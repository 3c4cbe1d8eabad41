//! Runs calls to LLM providers: routing, rate limits, budgets, retries, fallback and cost accounting.
//!
//! The engine has no server and no global runtime. The gateway or the library passes it a request, and gets a reply
//! that is ready for the caller. Every decision is reported to an [`Observer`].
//!
//! Start with [`Engine::start`]. Then read `call` for the path of one request, `limiter` for admission and sharing,
//! and [`config`] for the settings.

mod alerts;
mod background;
mod billing;
mod broken_streams;
mod budget_text;
mod cache;
mod call;
mod caller;
mod carried;
mod cipher;
mod clock;
mod cloud;
pub mod config;
mod credentials;
mod denial;
mod engine;
mod error_chain;
mod event;
mod guards;
mod hash;
mod identity;
mod in_flight_keys;
pub mod keys;
mod limiter;
pub mod log;
mod login;
mod memory;
mod payload;
mod problems;
mod quirks;
mod records;
mod reply;
mod route;
mod stored_response;
mod tracker;
mod upstream;

pub use alerts::{ClaimedMessage, Outbox, WebhookClient, WebhookMessage};
pub use billing::{BatchBill, BudgetRefusal, BudgetStatus, CallObserverFactory, SocketMeter};
pub use cache::{Embed, EmbedderLoader};
pub use call::{
    BatchAccount, Fingerprint, Forecast, ForecastRequest, ProviderModel, ServiceRules, TargetCheck, ToolCall, ToolError,
};
pub use caller::MAX_NAME_BYTES;
pub use cipher::Cipher;
pub use clock::{Clock, today, wall_time};
pub use engine::{Dependencies, Engine, StartError, open_ledger};
pub use error_chain::BoxError;
pub use event::{AuthFailure, CallInfo, CallObserver, Event, Observer};
pub use limiter::{Activity, Health, PoolListing, PoolStats};
pub use memory::{BodyMemory, BodyReservation};
pub use payload::Payload;
pub use problems::Problem;
pub use reply::{Receipt, Refusal, Reply};
pub use stored_response::{StoredResponse, mark_replayed};
pub use tidegate_store::{SqlitePause, close_for_fork};
pub use tracker::CallTracker;
pub use upstream::{Dial, Dialing, Io, Network, fetch};
