//! A worker on Temporal, for the conformance suite in `tests/tasks`.

#[path = "../../../tidegate/tests/workers/script.rs"]
mod script;

use script::setting;
use tidegate_temporal::Temporal;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let temporal = Temporal::at(setting("temporal").unwrap()).namespace(setting("namespace").unwrap());
    let temporal = setting("api_key").into_iter().fold(temporal, Temporal::api_key);
    script::serve(temporal.open(script::builder().await).await?).await
}
