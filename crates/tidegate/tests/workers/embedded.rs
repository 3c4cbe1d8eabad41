//! A worker on SQLite or Postgres, for the conformance suite in `tests/tasks`.

mod script;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let builder = match script::setting("postgres") {
        Some(url) => script::builder().await.postgres(url),
        None => script::builder().await.data_dir(script::setting("data_dir").unwrap()),
    };
    script::serve(builder.open().await?).await
}
