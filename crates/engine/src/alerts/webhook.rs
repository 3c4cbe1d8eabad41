//! Delivers alerts, signed as Standard Webhooks specifies. They wait in the store until the receiver has taken them.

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
use crate::config::Webhook;
use crate::limiter::{decode, encode};
use crate::upstream::{Origin, SendError};
use crate::{Dial, Event, Payload};

const PATIENCE: Duration = Duration::from_secs(10);
/// Seconds for which a delivery is left to the replica that has begun it.
const CLAIM: f64 = 15.0;
/// Retries start after a second and double up to this many seconds, for `KEPT`.
const LONGEST_BACKOFF: f64 = 300.0;
const KEPT: Duration = Duration::from_secs(86_400);
const MOST_WAITING: usize = 500;
/// How often to look for alerts that another replica has left behind.
const IDLE: Duration = Duration::from_secs(15);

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
    /// A hash of the URL. Configurations that share a store each have their own alerts.
    observers: String,
}

/// Slack reads these three as markup, with which an agent's name could ping a whole channel.
fn as_plain_text(text: &str) -> String {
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
    let text = format!("Tidegate: {}", as_plain_text(text));
    serde_json::to_string(&Body { text, r#type: kind, timestamp, id, data }).expect("a message always serialises")
}

impl WebhookClient {
    pub fn new(webhook: Webhook, dial: Arc<dyn Dial>) -> WebhookClient {
        let observers =
            blake3::hash(format!("{}{}", webhook.base, webhook.path()).as_bytes()).to_hex()[..16].to_owned();
        WebhookClient { origin: Origin::new(webhook.base.origin(), dial, PATIENCE), webhook, observers }
    }

    pub(super) fn observers(&self) -> &str {
        &self.observers
    }

    /// Changes the list of waiting alerts, whatever other replicas do meanwhile.
    async fn edit<T>(
        &self,
        store: &dyn Store,
        change: impl Fn(&mut Vec<PendingWebhook>) -> T,
    ) -> Result<T, StoreError> {
        let key = format!("outbox:{}", self.observers);
        let mut old = store.get(&key).await?;
        loop {
            let mut parcels: Vec<PendingWebhook> = old.as_deref().map(decode).transpose()?.unwrap_or_default();
            let result = change(&mut parcels);
            let new = (!parcels.is_empty()).then(|| encode(&parcels));
            if new == old {
                return Ok(result);
            }
            match store.swap(&key, old.as_deref(), new.as_deref(), KEPT).await? {
                Swap::Done => return Ok(result),
                Swap::Found(found) => old = found,
            }
        }
    }

    pub(super) async fn post(&self, alert: &Alert, dispatcher: &AlertDispatcher) {
        let (now, id) = (dispatcher.fleet.now(), format!("msg_{:032x}", fastrand::u128(..)));
        let body = body(&id, alert.kind, &alert.text, now, None::<()>);
        let parcel = PendingWebhook { id, body, raised: now, attempts: 0, due: now };
        let add = |parcels: &mut Vec<PendingWebhook>| {
            parcels.drain(..parcels.len().saturating_sub(MOST_WAITING - 1));
            parcels.push(parcel.clone());
        };
        for store in dispatcher.records.in_order() {
            if self.edit(store, add).await.is_ok() {
                return;
            }
        }
    }

    fn stores<'a>(&self, dispatcher: &'a AlertDispatcher) -> impl Iterator<Item = &'a dyn Store> + use<'a> {
        dispatcher.records.spare_if_used().into_iter().chain(dispatcher.records.shared())
    }

    /// Says how long until there may be more to do.
    pub(super) async fn deliver_due(&self, dispatcher: &AlertDispatcher) -> Duration {
        let mut again = IDLE;
        for store in self.stores(dispatcher) {
            again = again.min(self.deliver_from(store, dispatcher).await.unwrap_or(IDLE));
        }
        again
    }

    /// Ends when no alert is waiting.
    pub(super) async fn until_delivered(&self, dispatcher: &AlertDispatcher) {
        for store in self.stores(dispatcher) {
            while self.edit(store, |parcels| parcels.is_empty()).await.is_ok_and(|empty| !empty) {
                sleep(Duration::from_millis(20)).await;
            }
        }
    }

    async fn deliver_from(&self, store: &dyn Store, dispatcher: &AlertDispatcher) -> Result<Duration, StoreError> {
        loop {
            let now = dispatcher.fleet.now();
            let claim = |parcels: &mut Vec<PendingWebhook>| match parcels.iter_mut().min_by_key(|parcel| parcel.due) {
                Some(parcel) if parcel.due <= now => {
                    (parcel.due, parcel.attempts) = (now + CLAIM, parcel.attempts + 1);
                    Ok(parcel.clone())
                }
                next => {
                    Err(next.map_or(IDLE, |parcel| Duration::from_secs_f64((parcel.due - now).min(LONGEST_BACKOFF))))
                }
            };
            let parcel = match self.edit(store, claim).await? {
                Ok(parcel) => parcel,
                Err(again) => return Ok(again),
            };
            let sent = self.send(&parcel.id, parcel.body.clone(), now).await;
            let given_up = now - parcel.raised > KEPT.as_secs_f64();
            if let Err(cause) = &sent {
                dispatcher.observer.observe(&Event::WebhookFailed { cause, given_up });
            }
            let due = dispatcher.fleet.now() + 2_f64.powi(parcel.attempts - 1).min(LONGEST_BACKOFF);
            let settle = |parcels: &mut Vec<PendingWebhook>| {
                parcels.retain(|other| other.id != parcel.id || !(sent.is_ok() || given_up));
                parcels.iter_mut().filter(|other| other.id == parcel.id).for_each(|other| other.due = due);
            };
            self.edit(store, settle).await?;
        }
    }

    /// Makes one attempt, for a caller that keeps the message itself until it has been taken.
    pub async fn tell(&self, id: &str, kind: &str, text: &str, data: impl Serialize) -> Result<(), String> {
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
        match timeout(PATIENCE, self.origin.send(request, || ())).await.map_err(|_| "no answer in time")? {
            Ok(reply) if reply.status().is_success() => Ok(()),
            Ok(reply) => Err(format!("{} answered {}", self.webhook.base, reply.status())),
            Err(SendError::NotSent { cause, .. } | SendError::Broken { cause }) => Err(cause),
        }
    }
}
