//! Connects to Temporal, or returns an error if the command was built without the `temporal` feature.

use std::pin::Pin;
use std::sync::Arc;

use tidegate_tasks::Error;
use tidegate_tasks::temporal::TemporalApi;

pub type Connecting = Pin<Box<dyn Future<Output = Result<Arc<dyn TemporalApi>, Error>>>>;
/// Connects to Temporal at an address, in a namespace.
pub type Connect<'a> = &'a dyn Fn(String, Option<String>) -> Connecting;

#[cfg(feature = "temporal")]
pub fn connect(address: String, namespace: Option<String>) -> Connecting {
    let temporal = tidegate_temporal::Temporal::at(&address);
    let temporal = if let Some(name) = &namespace { temporal.namespace(name) } else { temporal };
    Box::pin(async move { temporal.port().await })
}

#[cfg(not(feature = "temporal"))]
pub fn connect(_: String, _: Option<String>) -> Connecting {
    let hint = "this command was built without Temporal; install it with `--features temporal`, or the Python package's extra `temporal`";
    Box::pin(async { Err(Error::Closed(hint)) })
}
