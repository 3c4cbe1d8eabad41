//! Tells people what they need to know, once: in the log, and through a webhook.

mod rules;
mod webhook;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rules::Alert;
use tidegate_policy::Time;
use tidegate_store::Swap;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;
pub use webhook::WebhookClient;

use crate::config::Settings;
use crate::limiter::Limiter;
use crate::records::Records;
use crate::{Clock, Dial, Event, Observer};

/// Alerts beyond this many that are not yet dealt with are dropped, and raised again by the next event.
const BACKLOG: usize = 256;
const MOST_REMEMBERED: usize = 10_000;

/// Listens to the engine's events, and passes them on.
pub(crate) struct Alerts {
    next: Arc<dyn Observer>,
    saturated_after: Mutex<Duration>,
    clock: Clock,
    /// Until when each alert is not raised again from here.
    quiet: Mutex<HashMap<String, Time>>,
    raised: mpsc::Sender<Alert>,
}

impl Alerts {
    pub fn new(next: Arc<dyn Observer>, clock: Clock) -> (Arc<Alerts>, mpsc::Receiver<Alert>) {
        let (raised, inbox) = mpsc::channel(BACKLOG);
        (Arc::new(Alerts { next, saturated_after: Mutex::default(), clock, quiet: Mutex::default(), raised }), inbox)
    }
}

impl Observer for Alerts {
    fn observe(&self, event: &Event) {
        self.next.observe(event);
        let Some(alert) = Alert::of(event, self.saturated_after.lock().as_secs_f64()) else { return };
        let (mut quiet, now) = (self.quiet.lock(), self.clock.now());
        if quiet.get(&alert.key).is_some_and(|until| now < *until) {
            return;
        }
        if quiet.len() >= MOST_REMEMBERED {
            quiet.clear();
        }
        let (key, until) = (alert.key.clone(), now + alert.quiet.as_secs_f64());
        if self.raised.try_send(alert).is_ok() {
            quiet.insert(key, until);
        }
    }
}

pub(crate) struct AlertDispatcher {
    pub records: Arc<Records>,
    pub fleet: Arc<Limiter>,
    pub observer: Arc<dyn Observer>,
    /// A reload replaces it.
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

    pub async fn run(self: Arc<Self>, mut inbox: mpsc::Receiver<Alert>, mut closing: oneshot::Receiver<()>) {
        let posted = Notify::new();
        let announce = async {
            // What was raised before closing is still announced.
            while let Some(alert) = tokio::select! { biased; alert = inbox.recv() => alert, _ = &mut closing => None } {
                self.announce(alert).await;
                posted.notify_one();
            }
        };
        let deliver = async {
            loop {
                match self.webhook_client() {
                    Some(webhook_client) => {
                        drop(timeout(webhook_client.deliver_due(&self).await, posted.notified()).await)
                    }
                    None => posted.notified().await,
                }
            }
        };
        let mut deliver = std::pin::pin!(deliver);
        tokio::select! { () = announce => {}, () = &mut deliver => {} }
        if let Some(webhook_client) = self.webhook_client() {
            // A delivery that is under way goes on. What is left stays in the store for the next start.
            tokio::select! { () = webhook_client.until_delivered(&self) => {}, () = deliver => {} }
        }
    }

    async fn announce(&self, alert: Alert) {
        let webhook_client = self.webhook_client();
        let observers = webhook_client.as_deref().map_or("log", WebhookClient::observers);
        let key = format!("alert:{observers}:{}", blake3::hash(alert.key.as_bytes()));
        for store in self.records.in_order() {
            match store.swap(&key, None, Some(b"told"), alert.quiet).await {
                Ok(Swap::Found(_)) => return,
                Ok(Swap::Done) => break,
                Err(_) => {}
            }
        }
        self.observer.observe(&Event::Alert { kind: alert.kind, text: &alert.text });
        if let Some(webhook_client) = webhook_client {
            webhook_client.post(&alert, self).await;
        }
    }
}
