//! Delivers alerts, signed as Standard Webhooks specifies. Each stays in the store until the receiver accepts it.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Request;
use http::header::{CONTENT_TYPE, HOST};
use serde::{Deserialize, Serialize};
use tidegate_policy::Time;
use tidegate_store::{Store, StoreError, Swap};
use tokio::time::{sleep, timeout};

use super::AlertDispatcher;
use super::rules::Alert;
use crate::codec::{decode, encode};
use crate::config::Webhook;
use crate::upstream::{Origin, SendError};
use crate::{Dial, Event, Payload};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// After a replica starts a delivery, other replicas do not attempt it for this long.
const CLAIM_SECS: f64 = 15.0;
/// The retry delay starts at one second and doubles up to this. Retries end after `RETENTION`.
const MAX_BACKOFF_SECS: f64 = 300.0;
const RETENTION: Duration = Duration::from_secs(86_400);
const MAX_PENDING: usize = 500;
/// How often to check the outbox for alerts that another replica queued but did not deliver.
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(15);

#[derive(Clone, Serialize, Deserialize)]
struct PendingWebhook {
    id: String,
    body: String,
    raised: Time,
    attempts: i32,
    due: Time,
}

pub struct WebhookClient {
    webhook: Webhook,
    origin: Arc<Origin>,
    /// Part of the outbox's key, so that configurations with different webhooks can share a store.
    url_hash: String,
}

/// Escapes Slack's markup characters. Otherwise an agent's name could ping a whole channel.
fn escape_slack_markup(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn body<T: Serialize>(id: &str, kind: &str, text: &str, now: Time, data: Option<T>) -> String {
    #[derive(Serialize)]
    struct Body<'a, T> {
        text: String,
        r#type: &'a str,
        timestamp: String,
        id: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        data: Option<T>,
    }
    let timestamp = jiff::Timestamp::from_second(now.0 as i64).unwrap_or_default().to_string();
    let text = format!("Tidegate: {}", escape_slack_markup(text));
    serde_json::to_string(&Body { text, r#type: kind, timestamp, id, data }).expect("a message always serialises")
}

impl WebhookClient {
    pub fn new(webhook: Webhook, dial: Arc<dyn Dial>) -> WebhookClient {
        let url_hash = blake3::hash(format!("{}{}", webhook.base, webhook.path()).as_bytes()).to_hex()[..16].to_owned();
        WebhookClient { origin: Origin::new(webhook.base.origin(), dial, REQUEST_TIMEOUT), webhook, url_hash }
    }

    pub(super) fn url_hash(&self) -> &str {
        &self.url_hash
    }

    /// Changes the stored outbox by compare-and-swap, retrying if another replica changed it first.
    async fn update_outbox<T>(
        &self,
        store: &dyn Store,
        change: impl Fn(&mut Vec<PendingWebhook>) -> T,
    ) -> Result<T, StoreError> {
        let key = format!("outbox:{}", self.url_hash);
        let mut old = store.get(&key).await?;
        loop {
            let mut outbox: Vec<PendingWebhook> = old.as_deref().map(decode).transpose()?.unwrap_or_default();
            let result = change(&mut outbox);
            let new = (!outbox.is_empty()).then(|| encode(&outbox));
            if new == old {
                return Ok(result);
            }
            match store.swap(&key, old.as_deref(), new.as_deref(), RETENTION).await? {
                Swap::Done => return Ok(result),
                Swap::Found(found) => old = found,
            }
        }
    }

    pub(super) async fn enqueue(&self, alert: &Alert, dispatcher: &AlertDispatcher) {
        let (now, id) = (dispatcher.limiter.now(), format!("msg_{:032x}", fastrand::u128(..)));
        let body = body(&id, alert.kind, &alert.text, now, None::<()>);
        let pending = PendingWebhook { id, body, raised: now, attempts: 0, due: now };
        let add = |outbox: &mut Vec<PendingWebhook>| {
            outbox.drain(..outbox.len().saturating_sub(MAX_PENDING - 1));
            outbox.push(pending.clone());
        };
        for store in dispatcher.records.stores_for_writing() {
            if self.update_outbox(store, add).await.is_ok() {
                return;
            }
        }
    }

    fn stores<'a>(&self, dispatcher: &'a AlertDispatcher) -> impl Iterator<Item = &'a dyn Store> + use<'a> {
        dispatcher.records.fallback_if_open().into_iter().chain(dispatcher.records.shared())
    }

    /// Delivers the alerts that are due, and returns how long to wait before the next check.
    pub(super) async fn deliver_due(&self, dispatcher: &AlertDispatcher) -> Duration {
        let mut next_poll = IDLE_POLL_INTERVAL;
        for store in self.stores(dispatcher) {
            next_poll = next_poll.min(self.deliver_from(store, dispatcher).await.unwrap_or(IDLE_POLL_INTERVAL));
        }
        next_poll
    }

    /// Waits until the outbox is empty.
    pub(super) async fn until_delivered(&self, dispatcher: &AlertDispatcher) {
        for store in self.stores(dispatcher) {
            while self.update_outbox(store, |outbox| outbox.is_empty()).await.is_ok_and(|empty| !empty) {
                sleep(Duration::from_millis(20)).await;
            }
        }
    }

    async fn deliver_from(&self, store: &dyn Store, dispatcher: &AlertDispatcher) -> Result<Duration, StoreError> {
        loop {
            let now = dispatcher.limiter.now();
            let claim = |outbox: &mut Vec<PendingWebhook>| match outbox.iter_mut().min_by_key(|pending| pending.due) {
                Some(pending) if pending.due <= now => {
                    (pending.due, pending.attempts) = (now + CLAIM_SECS, pending.attempts + 1);
                    Ok(pending.clone())
                }
                next => Err(next.map_or(IDLE_POLL_INTERVAL, |pending| {
                    Duration::from_secs_f64((pending.due - now).min(MAX_BACKOFF_SECS))
                })),
            };
            let pending = match self.update_outbox(store, claim).await? {
                Ok(pending) => pending,
                Err(next_poll) => return Ok(next_poll),
            };
            let sent = self.send(&pending.id, pending.body.clone(), now).await;
            let given_up = now - pending.raised > RETENTION.as_secs_f64();
            if let Err(cause) = &sent {
                dispatcher.observer.observe(&Event::WebhookFailed { cause, given_up });
            }
            let due = dispatcher.limiter.now() + 2_f64.powi(pending.attempts - 1).min(MAX_BACKOFF_SECS);
            let record_attempt = |outbox: &mut Vec<PendingWebhook>| {
                outbox.retain(|other| other.id != pending.id || !(sent.is_ok() || given_up));
                outbox.iter_mut().filter(|other| other.id == pending.id).for_each(|other| other.due = due);
            };
            self.update_outbox(store, record_attempt).await?;
        }
    }

    /// Makes one delivery attempt. The caller must store the message and retry.
    pub async fn send_once(&self, id: &str, kind: &str, text: &str, data: impl Serialize) -> Result<(), String> {
        let now = crate::wall_time();
        self.send(id, body(id, kind, text, now, Some(data)), now).await
    }

    async fn send(&self, id: &str, body: String, now: Time) -> Result<(), String> {
        let timestamp = now.0 as u64;
        let mut request = Request::post(self.webhook.path())
            .header(HOST, self.webhook.base.authority())
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp);
        if let Some(secret) = self.webhook.secret() {
            let signed = format!("{id}.{timestamp}.{body}");
            let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), signed.as_bytes());
            request = request.header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)));
        }
        let request = request.body(Payload::Whole(body.into())).map_err(|error| error.to_string())?;
        match timeout(REQUEST_TIMEOUT, self.origin.send(request, || ())).await.map_err(|_| "no answer in time")? {
            Ok(reply) if reply.status().is_success() => Ok(()),
            Ok(reply) => Err(format!("{} answered {}", self.webhook.base, reply.status())),
            Err(SendError::NotSent { cause, .. } | SendError::Broken { cause }) => Err(cause),
        }
    }
}
