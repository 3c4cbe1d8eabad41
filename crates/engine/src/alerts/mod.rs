//! Turns events into deduplicated alerts, and sends them to the log and a webhook.

mod outbox;
mod rules;
mod webhook;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use outbox::{AlertOutbox, IDLE_POLL_INTERVAL};
use parking_lot::Mutex;
use rules::Alert;
use tidegate_policy::Time;
use tidegate_store::Swap;
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
pub use webhook::{ClaimedMessage, Outbox, WebhookClient, WebhookMessage};

use crate::config::Settings;
use crate::limiter::Limiter;
use crate::records::Records;
use crate::{Clock, Dial, Event, Observer};

/// Alerts that do not fit in the queue are dropped. The next matching event raises them again.
const MAX_QUEUED_ALERTS: usize = 256;
const MAX_MUTED_ALERTS: usize = 10_000;

/// Forwards the engine's events to `next`, and queues an alert for those that need one.
pub(crate) struct Alerts {
    next: Arc<dyn Observer>,
    saturated_after: Mutex<Duration>,
    clock: Clock,
    /// Maps an alert's key to the time at which this replica may raise that alert again.
    muted_until: Mutex<HashMap<String, Time>>,
    sender: mpsc::Sender<Alert>,
}

impl Alerts {
    pub fn new(next: Arc<dyn Observer>, clock: Clock) -> (Arc<Alerts>, mpsc::Receiver<Alert>) {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_ALERTS);
        let alerts = Alerts { next, saturated_after: Mutex::default(), clock, muted_until: Mutex::default(), sender };
        (Arc::new(alerts), receiver)
    }
}

impl Observer for Alerts {
    fn observe(&self, event: &Event) {
        self.next.observe(event);
        let Some(alert) = Alert::from_event(event, self.saturated_after.lock().as_secs_f64()) else { return };
        let (mut muted_until, now) = (self.muted_until.lock(), self.clock.now());
        if muted_until.get(&alert.key).is_some_and(|until| now < *until) {
            return;
        }
        if muted_until.len() >= MAX_MUTED_ALERTS {
            muted_until.clear();
        }
        let (key, until) = (alert.key.clone(), now + alert.cooldown.as_secs_f64());
        if self.sender.try_send(alert).is_ok() {
            muted_until.insert(key, until);
        }
    }
}

/// Publishes the queued alerts, as a background task.
pub(crate) struct AlertDispatcher {
    pub records: Arc<Records>,
    pub limiter: Arc<Limiter>,
    pub observer: Arc<dyn Observer>,
    /// Replaced when the settings are reloaded.
    pub webhook_client: Mutex<Option<Arc<WebhookClient>>>,
    pub alerts: Arc<Alerts>,
}

impl AlertDispatcher {
    fn webhook_client(&self) -> Option<Arc<WebhookClient>> {
        self.webhook_client.lock().clone()
    }

    pub fn configure(&self, settings: &Settings, dial: &Arc<dyn Dial>) {
        *self.alerts.saturated_after.lock() = settings.saturated_after;
        *self.webhook_client.lock() =
            settings.webhook.clone().map(|webhook| Arc::new(WebhookClient::new(webhook, dial.clone())));
    }

    pub async fn run(self: Arc<Self>, mut receiver: mpsc::Receiver<Alert>, closing: CancellationToken) {
        let enqueued = Notify::new();
        let publish = async {
            // Alerts that were queued before shutdown are still published.
            while let Some(alert) =
                tokio::select! { biased; alert = receiver.recv() => alert, () = closing.cancelled() => None }
            {
                self.publish(alert).await;
                enqueued.notify_one();
            }
        };
        let deliver = async {
            loop {
                match self.webhook_client() {
                    Some(client) => drop(timeout(self.deliver_due(&client).await, enqueued.notified()).await),
                    None => enqueued.notified().await,
                }
            }
        };
        let mut deliver = std::pin::pin!(deliver);
        tokio::select! { () = publish => {}, () = &mut deliver => {} }
        if let Some(webhook_client) = self.webhook_client() {
            // Keep delivering during shutdown. Undelivered alerts stay in the store for the next start.
            tokio::select! { () = self.until_delivered(&webhook_client) => {}, () = deliver => {} }
        }
    }

    /// Logs the alert and queues it for the webhook, unless any replica has done so within the alert's cooldown.
    async fn publish(&self, alert: Alert) {
        let webhook_client = self.webhook_client();
        let destination = webhook_client.as_deref().map_or("log", |client| &client.url_hash);
        let key = format!("alert:{destination}:{}", blake3::hash(alert.key.as_bytes()));
        for store in self.records.stores_for_writing() {
            match store.swap(&key, None, Some(b"told"), alert.cooldown).await {
                Ok(Swap::Found(_)) => return,
                Ok(Swap::Done) => break,
                Err(_) => {}
            }
        }
        self.observer.observe(&Event::Alert { kind: alert.kind, text: &alert.text });
        let Some(client) = webhook_client else { return };
        let id = format!("msg_{:032x}", fastrand::u128(..));
        let message = WebhookMessage::new(id, alert.kind, &alert.text, None::<()>, self.limiter.now());
        for store in self.records.stores_for_writing() {
            if AlertOutbox::new(self, store, &client).push(&message).await.is_ok() {
                return;
            }
        }
    }

    fn outboxes(&self, client: &WebhookClient) -> Vec<AlertOutbox<'_>> {
        let stores = self.records.fallback_if_open().into_iter().chain(self.records.shared());
        stores.map(|store| AlertOutbox::new(self, store, client)).collect()
    }

    /// Delivers the alerts that are due, and returns how long to wait before the next check.
    async fn deliver_due(&self, client: &WebhookClient) -> Duration {
        let mut next_poll = IDLE_POLL_INTERVAL;
        for mut outbox in self.outboxes(client) {
            if client.deliver(&mut outbox).await.is_ok() {
                next_poll = next_poll.min(outbox.next_poll);
            }
        }
        next_poll
    }

    /// Waits until each outbox is empty or cannot be read.
    async fn until_delivered(&self, client: &WebhookClient) {
        for outbox in self.outboxes(client) {
            while let Ok(false) = outbox.is_empty().await {
                sleep(Duration::from_millis(20)).await;
            }
        }
    }
}
