//! Sends a call once, and finds out what came of it.

use std::future::poll_fn;
use std::task::Poll;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::response::Parts;
use http_body_util::{BodyExt, Limited};
use tidegate_policy::{Answer, Reading, Time, Usage, Verdict};
use tidegate_wire::{Edits, Outcome, is_event_stream, read_limits, read_reply};
use tokio::time::timeout_at;

use super::leg::{AskUsage, Leg};
use super::setback::Setback;
use super::stream::{End, Stream, StreamSetup};
use crate::fleet::Lease;
use crate::route::strip_hop_headers;
use crate::upstream::{Download, describe};
use crate::{Engine, Payload};

/// Seconds after the provider's headers at which a stream is passed on even without content.
const COMMIT_AFTER: f64 = 10.0;
pub(super) const LARGEST_REPLY: usize = 256 << 20;

pub(super) enum Success {
    Whole { body: Bytes, usage: Option<Usage>, blocked: bool, readings: Vec<Reading> },
    Streaming(Box<Stream>),
}

pub(super) async fn read_all(download: Download) -> Result<Bytes, Setback> {
    match Limited::new(download, LARGEST_REPLY).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) => Err(Setback::broken(format!("the provider's reply could not be read: {}", describe(&*error)))),
    }
}

/// Compressed, although that was not asked for.
fn is_encoded(head: &Parts) -> bool {
    head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity")
}

fn is_stream(head: &Parts) -> bool {
    head.status.is_success() && !is_encoded(head) && is_event_stream(&head.headers)
}

impl Success {
    pub fn opening_bytes(&self) -> &[u8] {
        match self {
            Success::Whole { body, .. } => body,
            Success::Streaming(stream) => &stream.ready,
        }
    }
}

impl Leg<'_> {
    /// Seconds that the provider has to start a stream, or to finish any other reply.
    pub(super) fn patience(&self) -> f64 {
        if self.scan.demand.streamed { self.deadlines.first_content } else { self.deadlines.reply }
    }

    pub(super) async fn attempt(&self, engine: &Engine, lease: &mut Lease) -> Result<(Parts, Success), Setback> {
        let (clock, patience) = (engine.clock, self.patience());
        let sent = clock.now();
        let exchange = async {
            let model = self.target.renamed.then_some(self.target.model.as_str());
            let body = Edits { model, include_usage: self.ask_usage == AskUsage::Yes }.apply(&self.body, &self.scan);
            let request = self.target.request(Payload::Whole(body));
            let (head, download) = self.target.origin.send(request, || lease.mark_sent()).await?.into_parts();
            let now = clock.now();
            let readings = read_limits(&head.headers, now - sent, now);
            let body = if is_stream(&head) { Err(download) } else { Ok(read_all(download).await?) };
            Ok::<_, Setback>((head, readings, body))
        };
        let exchanged = timeout_at(clock.instant(sent + patience), exchange).await;
        let (mut head, readings, body) = exchanged.map_err(|_| Setback::timed_out("no reply within", patience))??;
        strip_hop_headers(&mut head.headers);
        self.target.secrets.redact_headers(&mut head.headers);
        let body = match body {
            Ok(body) => body,
            Err(download) => return self.open_stream(engine, head, download, readings, sent, lease).await,
        };
        let setback = match read_reply(self.api, head.status, &head.headers, &body, clock.now()) {
            Outcome::Answer { usage, blocked } => {
                match self.back.as_ref().map(|back| back.reply(&body, engine.fleet.now())) {
                    None => return Ok((head, Success::Whole { body, usage, blocked, readings })),
                    Some(Ok(_)) if self.scan.demand.streamed => {
                        Setback::broken("the provider did not stream its answer".into())
                    }
                    Some(Ok(body)) => {
                        head.headers.remove(CONTENT_LENGTH);
                        return Ok((head, Success::Whole { body, usage, blocked, readings }));
                    }
                    Some(Err(why)) => Setback::untranslatable(why),
                }
            }
            Outcome::Fault(fault) => Setback::refused(fault, head, body, &self.target.secrets),
            // It has been paid for, and the caller can read it even if we cannot.
            Outcome::Empty if is_encoded(&head) && self.back.is_none() => {
                return Ok((head, Success::Whole { body, usage: None, blocked: false, readings }));
            }
            Outcome::Empty => {
                Setback::broken(format!("the provider replied {} with no answer and no error", head.status))
            }
        };
        Err(setback.with_readings(readings))
    }

    /// Holds a stream back until it has content. Until then a failure can be retried unseen.
    async fn open_stream(
        &self,
        engine: &Engine,
        mut head: Parts,
        download: Download,
        readings: Vec<Reading>,
        sent: Time,
        lease: &Lease,
    ) -> Result<(Parts, Success), Setback> {
        let clock = engine.clock;
        lease.answer(Answer { readings: readings.clone(), verdict: Verdict::Pending });
        let setup = StreamSetup {
            api: self.api,
            restream: self.back.as_ref().map(|back| back.stream(engine.fleet.now())),
            hide_usage: self.ask_usage == AskUsage::Yes && !self.shows_usage,
            secrets: self.target.secrets.clone(),
            timeouts: self.deadlines,
            clock,
            sent,
        };
        let (mut stream, commit_at) = (Stream::new(download, setup), clock.now() + COMMIT_AFTER);
        poll_fn(|cx| {
            let now = clock.now();
            stream.pump(cx, now);
            if stream.has_content || stream.end.is_some() || stream.is_full() || now >= commit_at {
                return Poll::Ready(());
            }
            stream.wake_by(commit_at, cx, now);
            Poll::Pending
        })
        .await;
        head.headers.remove(CONTENT_LENGTH);
        if let Some(End::Failed { setback, .. }) = stream.end.take_if(|_| !stream.has_content) {
            return Err(setback.with_headers(head.headers).with_readings(readings));
        }
        lease.answer(Answer { readings, verdict: Verdict::Accepted });
        Ok((head, Success::Streaming(stream)))
    }
}
