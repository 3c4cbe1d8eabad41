//! Notifies the webhook of each new inbox item.

use std::sync::Arc;
use std::time::Duration;

use tidegate_engine::config::Webhook;
use tidegate_engine::{ClaimedMessage, Network, Outbox, WebhookClient, WebhookMessage, wall_time};
use tidegate_tasks::chain::sha256;
use tidegate_tasks::sql::{PendingNotification, SqlClient, Worker};
use tidegate_tasks::{Error, Item, Name};
use tokio::time::{sleep, timeout};

use super::sql::blocking;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long closing waits for the webhook.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

fn notification(item: &Item) -> WebhookMessage {
    let id = format!("msg_{:.32}", sha256(&[&item.run, &format!("\n{} {}", item.entry, item.opened_at.0)]));
    WebhookMessage::new(id, "needs_person", &item.headline(), Some(item), wall_time())
}

/// Makes one delivery attempt. Temporal does the retrying.
pub(super) async fn send_notification(webhook_client: &WebhookClient, item: &Item) -> Result<(), String> {
    webhook_client.send(notification(item)).await
}

/// The inbox items of `tasks` that the webhook has not accepted yet.
struct ItemOutbox {
    client: Arc<SqlClient>,
    tasks: Vec<Name>,
}

impl Outbox for ItemOutbox {
    type Entry = PendingNotification;
    type Error = Error;

    async fn claim(&mut self, claim_secs: f64) -> Result<Option<ClaimedMessage<Self::Entry>>, Error> {
        let (client, tasks) = (self.client.clone(), self.tasks.clone());
        let Some(entry) = blocking(move || client.claim_notification(&tasks, claim_secs)).await? else {
            return Ok(None);
        };
        Ok(Some(ClaimedMessage { message: notification(&entry.item), earlier_attempts: entry.tries, entry }))
    }

    async fn finish(&mut self, entry: Self::Entry, sent: Result<(), String>, retry_secs: f64) -> Result<(), Error> {
        if let Err(cause) = &sent {
            tracing::warn!("the webhook failed: {cause}");
        }
        let client = self.client.clone();
        blocking(move || client.finish_notification(&entry, sent.is_err().then_some(retry_secs))).await
    }
}

/// Delivers notifications until the worker closes. Undelivered ones stay in the store.
pub(super) async fn run(
    webhook: Webhook,
    client: Arc<SqlClient>,
    worker: Worker,
    tasks: Vec<Name>,
    _dropped_when_done: tokio::sync::watch::Sender<()>,
) {
    let webhook_client = WebhookClient::new(webhook, Arc::new(Network::from_env()));
    let mut outbox = ItemOutbox { client, tasks };
    let deliver_until_closed = async {
        let (mut is_closed, mut last_result) = (false, Ok(()));
        loop {
            let result = webhook_client.deliver(&mut outbox).await;
            if let (Err(error), Ok(())) = (&result, &last_result) {
                tracing::warn!("the webhook is not told of new items, because the store fails: {error}");
            }
            if is_closed {
                return;
            }
            last_result = result;
            is_closed = timeout(POLL_INTERVAL, worker.closed()).await.is_ok();
        }
    };
    let close_deadline = async {
        let _ = worker.closed().await;
        sleep(CLOSE_TIMEOUT).await;
    };
    tokio::select! { () = deliver_until_closed => {}, () = close_deadline => {} }
}
