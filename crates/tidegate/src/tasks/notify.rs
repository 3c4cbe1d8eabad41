//! Notifies the webhook of each new inbox item.

use std::sync::Arc;
use std::time::Duration;

use tidegate_engine::config::Webhook;
use tidegate_engine::{Network, WebhookClient};
use tidegate_tasks::sqlite::{SqliteClient, Worker};
use tidegate_tasks::{Error, Item, Name};
use tokio::time::{sleep, timeout};

use super::sqlite::blocking;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long closing waits for the webhook.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) async fn send_notification(webhook_client: &WebhookClient, item: &Item) -> Result<(), String> {
    let id = format!(
        "msg_{:.32}",
        tidegate_tasks::chain::sha256(&[&item.run, &format!("\n{} {}", item.entry, item.opened_at.0)])
    );
    webhook_client.send_once(&id, "needs_person", &item.headline(), item).await
}

async fn notify_next(
    webhook_client: &WebhookClient,
    client: &Arc<SqliteClient>,
    tasks: &[Name],
) -> Result<bool, Error> {
    let (reader, writer, tasks) = (client.clone(), client.clone(), tasks.to_vec());
    let Some(next) = blocking(move || reader.claim_next_notification(&tasks)).await? else { return Ok(false) };
    let sent = send_notification(webhook_client, &next.item)
        .await
        .inspect_err(|cause| tracing::warn!("the webhook failed: {cause}"));
    blocking(move || writer.record_delivery_attempt(&next, sent.is_ok())).await.map(|()| true)
}

/// Delivers notifications until the worker closes. Undelivered ones stay in the store.
pub(super) async fn run(
    webhook: Webhook,
    client: Arc<SqliteClient>,
    worker: Worker,
    tasks: Vec<Name>,
    _done: tokio::sync::watch::Sender<()>,
) {
    let webhook_client = WebhookClient::new(webhook, Arc::new(Network::from_env()));
    let notify_all = async || -> Result<(), Error> {
        while notify_next(&webhook_client, &client, &tasks).await? {}
        Ok(())
    };
    let watch = async {
        let (mut is_closed, mut previous) = (false, Ok(()));
        loop {
            let result = notify_all().await;
            if let (Err(error), Ok(())) = (&result, &previous) {
                tracing::warn!("the webhook is not told of new items, because the store fails: {error}");
            }
            if is_closed {
                return;
            }
            (previous, is_closed) = (result, timeout(POLL_INTERVAL, worker.closed()).await.is_ok());
        }
    };
    let close_deadline = async {
        let _ = worker.closed().await;
        sleep(CLOSE_TIMEOUT).await;
    };
    tokio::select! { () = watch => {}, () = close_deadline => {} }
}
