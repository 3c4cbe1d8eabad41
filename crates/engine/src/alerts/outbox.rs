//! Keeps each alert in the store until the webhook accepts it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate_policy::Time;
use tidegate_store::{Store, StoreError, Swap};

use super::AlertDispatcher;
use super::webhook::{ClaimedMessage, MAX_BACKOFF_SECS, Outbox, WebhookClient, WebhookMessage};
use crate::Event;
use tidegate_policy::{decode, encode};

/// How long an alert's delivery is retried.
const RETENTION: Duration = Duration::from_secs(86_400);
const MAX_PENDING: usize = 500;
/// How often to check the outbox for alerts that another replica queued but did not deliver.
pub(super) const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(15);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PendingAlert {
    id: String,
    body: String,
    raised: Time,
    attempts: i32,
    due: Time,
}

/// The undelivered alerts for one webhook in one store. They are kept in a single record.
pub(super) struct AlertOutbox<'a> {
    dispatcher: &'a AlertDispatcher,
    store: &'a dyn Store,
    key: String,
    /// How long to wait before calling `claim` again. `claim` sets it if the earliest alert is not due yet.
    pub next_poll: Duration,
}

impl<'a> AlertOutbox<'a> {
    pub fn new(dispatcher: &'a AlertDispatcher, store: &'a dyn Store, client: &WebhookClient) -> AlertOutbox<'a> {
        AlertOutbox { dispatcher, store, key: format!("outbox:{}", client.url_hash), next_poll: IDLE_POLL_INTERVAL }
    }

    /// Changes the stored alerts by compare-and-swap, retrying if another replica changed them first.
    async fn update<T>(&self, change: impl Fn(&mut Vec<PendingAlert>) -> T) -> Result<T, StoreError> {
        let mut old = self.store.get(&self.key).await?;
        loop {
            let mut alerts: Vec<PendingAlert> = old.as_deref().map(decode).transpose()?.unwrap_or_default();
            let result = change(&mut alerts);
            let new = (!alerts.is_empty()).then(|| encode(&alerts));
            if new == old {
                return Ok(result);
            }
            match self.store.swap(&self.key, old.as_deref(), new.as_deref(), RETENTION).await? {
                Swap::Done => return Ok(result),
                Swap::Found(found) => old = found,
            }
        }
    }

    /// Adds a new message. If the outbox is full, its oldest alert is dropped.
    pub async fn push(&self, WebhookMessage { id, body, signed_at: now }: &WebhookMessage) -> Result<(), StoreError> {
        let add = |alerts: &mut Vec<PendingAlert>| {
            alerts.drain(..alerts.len().saturating_sub(MAX_PENDING - 1));
            alerts.push(PendingAlert { id: id.clone(), body: body.clone(), raised: *now, attempts: 0, due: *now });
        };
        self.update(add).await
    }

    pub async fn is_empty(&self) -> Result<bool, StoreError> {
        self.update(|alerts| alerts.is_empty()).await
    }
}

impl Outbox for AlertOutbox<'_> {
    /// The alert's id, and whether this is its last attempt.
    type Entry = (String, bool);
    type Error = StoreError;

    async fn claim(&mut self, claim_secs: f64) -> Result<Option<ClaimedMessage<Self::Entry>>, StoreError> {
        let now = self.dispatcher.limiter.now();
        let claim_earliest = |alerts: &mut Vec<PendingAlert>| {
            let earliest = alerts.iter_mut().min_by_key(|alert| alert.due)?;
            let unclaimed = earliest.clone();
            if earliest.due <= now {
                earliest.due = now + claim_secs;
                earliest.attempts += 1;
            }
            Some(unclaimed)
        };
        let earliest = self.update(claim_earliest).await?;
        let Some(PendingAlert { id, body, raised, attempts, due }) = earliest else { return Ok(None) };
        if due > now {
            self.next_poll = Duration::from_secs_f64((due - now).min(MAX_BACKOFF_SECS));
            return Ok(None);
        }
        let entry = (id.clone(), now - raised > RETENTION.as_secs_f64());
        let message = WebhookMessage { id, body, signed_at: now };
        Ok(Some(ClaimedMessage { message, earlier_attempts: attempts, entry }))
    }

    async fn finish(
        &mut self,
        entry: Self::Entry,
        sent: Result<(), String>,
        retry_secs: f64,
    ) -> Result<(), StoreError> {
        let (id, is_last_attempt) = entry;
        if let Err(cause) = &sent {
            self.dispatcher.observer.observe(&Event::WebhookFailed { cause, given_up: is_last_attempt });
        }
        let due = self.dispatcher.limiter.now() + retry_secs;
        let remove_or_postpone = |alerts: &mut Vec<PendingAlert>| {
            alerts.retain(|alert| alert.id != id || !(sent.is_ok() || is_last_attempt));
            alerts.iter_mut().filter(|alert| alert.id == id).for_each(|alert| alert.due = due);
        };
        self.update(remove_or_postpone).await
    }
}
