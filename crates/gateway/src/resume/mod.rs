//! `tidegate run --resume`: stores a program's answers, and serves them again to a later run of it.
//!
//! An answer that is served again never reaches the engine, so no limit, budget, guard or ledger counts it.

mod cost;
mod folder;
mod progress;
mod recording;
mod store;

use std::sync::Arc;

use bytes::Bytes;
use cost::CostObserver;
pub use folder::{Contents, Folder, MAX_AGE_DAYS, Name};
use http::Request;
use recording::Recording;
use store::Lookup;
pub use store::{AnswerStore, Cost, Options, Report};
use tidegate_engine::{Engine, Reply, mark_replayed};
use tidegate_wire::{Api, Endpoint};

/// Serves a stored answer, or else runs the call and stores its answer.
pub(crate) async fn call(
    store: &Arc<AnswerStore>,
    engine: &Arc<Engine>,
    endpoint: &Endpoint,
    api: Api,
    mut request: Request<Bytes>,
) -> Reply {
    let fingerprint = engine.fingerprint(endpoint, api, &request).await;
    store.report.lock().with_side_effects += u64::from(matches!(fingerprint, Ok(None)));
    // The engine reports an invalid request itself.
    let Ok(Some(fingerprint)) = fingerprint else { return engine.call(endpoint, api, request).await };
    match store.take(fingerprint).await {
        Lookup::Found(record) => {
            let mut reply = record.response.into_reply(engine.memory());
            mark_replayed(reply.headers_mut());
            reply
        }
        Lookup::Missing(slot) => {
            let observer = CostObserver::install(request.extensions_mut());
            let reply = engine.call(endpoint, api, request).await;
            Recording { store: store.clone(), slot, api, observer }.record(reply).await
        }
    }
}
