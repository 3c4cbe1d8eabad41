//! Delivers messages to the webhook, signed according to the Standard Webhooks specification.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Request;
use http::header::{CONTENT_TYPE, HOST};
use serde::Serialize;
use tidegate_policy::Time;
use tokio::time::timeout;

use crate::config::Webhook;
use crate::upstream::{Origin, SendError};
use crate::{Dial, Payload};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// After a process claims a message, other processes do not send it for this long.
const CLAIM_SECS: f64 = 15.0;
/// The retry delay starts at one second and doubles up to this.
pub(super) const MAX_BACKOFF_SECS: f64 = 300.0;

pub struct WebhookMessage {
    pub(super) id: String,
    pub(super) body: String,
    /// The time that the signature covers.
    pub(super) signed_at: Time,
}

/// A message that this process has claimed from an [`Outbox`].
pub struct ClaimedMessage<Entry> {
    pub message: WebhookMessage,
    pub earlier_attempts: i32,
    /// The outbox's own record of the message.
    pub entry: Entry,
}

/// Stores messages until the webhook accepts them. Several processes may share one.
pub trait Outbox {
    type Entry;
    type Error;

    /// Claims the next due message, so that other processes skip it for `claim_secs`. Returns `None` if none is due.
    fn claim(
        &mut self,
        claim_secs: f64,
    ) -> impl Future<Output = Result<Option<ClaimedMessage<Self::Entry>>, Self::Error>> + Send;

    /// Records the result of sending a claimed message. If that failed, the message is due again in `retry_secs`.
    fn finish(
        &mut self,
        entry: Self::Entry,
        sent: Result<(), String>,
        retry_secs: f64,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

pub struct WebhookClient {
    webhook: Webhook,
    origin: Arc<Origin>,
    /// Part of the alerts' keys in the store, so that configurations with different webhooks can share a store.
    pub(super) url_hash: String,
}

/// Escapes Slack's markup characters. Otherwise an agent's name could ping a whole channel.
fn escape_slack_markup(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

impl WebhookMessage {
    pub fn new<T: Serialize>(id: String, kind: &str, text: &str, data: Option<T>, now: Time) -> WebhookMessage {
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
        let body = serde_json::to_string(&Body { text, r#type: kind, timestamp, id: &id, data });
        WebhookMessage { body: body.expect("a message always serialises"), id, signed_at: now }
    }
}

impl WebhookClient {
    pub fn new(webhook: Webhook, dial: Arc<dyn Dial>) -> WebhookClient {
        let url_hash = blake3::hash(format!("{}{}", webhook.base, webhook.path()).as_bytes()).to_hex()[..16].to_owned();
        WebhookClient { origin: Origin::new(webhook.base.origin(), dial, REQUEST_TIMEOUT), webhook, url_hash }
    }

    /// Sends the outbox's messages until none is due.
    pub async fn deliver<O: Outbox>(&self, outbox: &mut O) -> Result<(), O::Error> {
        while let Some(ClaimedMessage { message, earlier_attempts, entry }) = outbox.claim(CLAIM_SECS).await? {
            let sent = self.send(message).await;
            outbox.finish(entry, sent, 2_f64.powi(earlier_attempts).min(MAX_BACKOFF_SECS)).await?;
        }
        Ok(())
    }

    /// Makes one delivery attempt.
    pub async fn send(&self, WebhookMessage { id, body, signed_at }: WebhookMessage) -> Result<(), String> {
        let timestamp = signed_at.0 as u64;
        let mut request = Request::post(self.webhook.path())
            .header(HOST, self.webhook.base.authority())
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", &id)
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
