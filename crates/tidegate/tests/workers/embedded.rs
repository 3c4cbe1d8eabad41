//! A worker on SQLite, for the conformance suite in `tests/tasks`.

mod script;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    script::serve(script::builder().await.data_dir(script::setting("data_dir").unwrap()).open().await?).await
}
