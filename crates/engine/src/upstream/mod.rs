//! HTTP to providers. It follows no redirect and retries nothing that was sent.

mod connection;
mod dial;
mod origin;

pub use dial::{BoxError, Dial, Dialing, Io, Network};
pub use origin::fetch;
pub(crate) use origin::{Download, Origin, Origins, SendError, describe};
