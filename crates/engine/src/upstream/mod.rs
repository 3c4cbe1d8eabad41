//! The HTTP client for providers. It does not follow redirects, and never resends a request that was written.

mod connection;
mod dial;
mod origin;

pub use dial::{Dial, Dialing, Io, Network};
pub use origin::fetch;
pub(crate) use origin::{Download, Origin, Origins, SendError};
