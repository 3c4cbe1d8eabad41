//! The steps that end a request, whichever path it took.

use http::HeaderName;
use hyper::body::Incoming;
use tidegate_engine::keys::Grant;
use tidegate_engine::{Refusal, Reply};
use tidegate_monitor::CallRecorder;
use tidegate_wire::Dialect;

use crate::body;
use crate::state::GatewayState;

/// The id by which the dashboard and the admin API find the call.
const CALL_ID: HeaderName = HeaderName::from_static("x-tidegate-call-id");

/// Records a refusal that came before the call began, and adds the call's id to its reply.
pub fn finish_call(mut reply: Reply, recorder: Option<&CallRecorder>, grant: Option<&Grant>) -> Reply {
    if let Some(recorder) = recorder {
        reply.extensions().get().inspect(|refusal| recorder.record_refusal(grant, refusal));
        reply.headers_mut().extend(recorder.call_id().map(|id| (CALL_ID, id.into())));
    }
    reply
}

pub fn reject(state: &GatewayState, refusal: &Refusal, dialect: Dialect, body: Incoming) -> Reply {
    body::discard(body);
    state.engine.refuse(refusal, dialect)
}
