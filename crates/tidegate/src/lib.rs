//! Calls LLMs and tools within their rate limits, retries the failures that a retry can fix, and falls back to other
//! models.
//!
//! This is the engine behind the Tidegate gateway, with no server. All backends in a process share rate limits.
//!
//! Start with [`Backend`] to call a model, [`Service`] to rate-limit a tool, [`with_retry`] to retry your own code, and
//! [`tasks`] for work that must survive a crash. [`configure`] loads the gateway's settings file.
//!
//! ```
//! use tidegate::{Event, Message, OpenAIBackend};
//!
//! # #[tokio::main] async fn main() -> anyhow::Result<()> {
//! # let url = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/doctest_provider.rs"));
//! // `OpenAIBackend::new(model)` takes the URL and the API key from the environment instead.
//! let llm = OpenAIBackend::builder("gpt-5.4-mini").base_url(url).api_key("sk-example").build()?;
//! let mut chat = llm.chat([Message::user("Hello")]);
//! while let Some(event) = chat.next().await {
//!     match event? {
//!         Event::Text(text) => print!("{text}"),
//!         Event::ToolCall(call) => println!("{}({})", call.name, call.arguments),
//!         Event::End(reply) => assert_eq!(reply.text, "Hi"),
//!     }
//! }
//! # Ok(()) }
//! ```

#![warn(missing_docs)]

mod backend;
mod chat;
mod error;
mod hub;
mod message;
mod reply;
mod request;
mod reservation;
mod reservation_state;
mod resolved;
mod retry;
mod retry_class;
mod runtime;
mod scope;
mod service;
pub mod tasks;
mod vendors;

pub use backend::{Backend, BackendBuilder};
pub use chat::Chat;
pub use error::{
    BackendRateLimitError, BackendTransportError, BudgetError, CircuitOpenError, Error, GuardError, Interrupt,
    InvalidInput, OtherError, QuotaExhaustedError, RunFailed, StepFailed, StreamBrokenError, TimeoutError,
};
pub use hub::{Config, Hub, close, configure};
pub use message::{Message, ToolCall};
pub use reply::{Event, Reply, Stop, Usage};
pub use request::Request;
pub use reservation::{Need, Reservation};
pub use retry::{with_retry, with_timeout};
pub use scope::Scope;
pub use service::{Attempt, Effect, Service, ServiceBuilder};
pub use tidegate_engine::{Embed, EmbedderLoader};
pub use tidegate_policy::{Class, RetryPolicy};
pub use vendors::{AnthropicBackend, GeminiBackend, OpenAIBackend, RouteBackend};

/// Internals for language bindings, such as the Python package. Not a stable API.
#[doc(hidden)]
pub mod binding {
    pub use crate::chat::Call;
    pub use crate::hub::HubState;
    pub use crate::retry::NodeRetries;
    pub use crate::retry_class::RetryClass;
    pub use crate::runtime::{ForkGuard, Task, before_fork, fork_count, spawn};
    pub use crate::service::ToolRun;
}
