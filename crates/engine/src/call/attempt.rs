//! Sends one attempt to a provider and classifies the result.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderValue, Response};
use http_body_util::{BodyExt, Limited};
use tidegate_policy::{CounterReading, ProviderFeedback, Time, Verdict};
use tidegate_wire::cloud::{FrameDecoder, is_frame_stream};
use tidegate_wire::{
    Carried, Edits, Outcome, ReplySummary, UsageSeen, is_event_stream, looks_like_events, read_limits, read_reply,
};
use tokio::time::timeout_at;

use super::Call;
use super::attempt_error::{AttemptError, StreamedError};
use super::relay::LEASE_SLACK_SECS;
use super::stream::{End, Stream};
use super::upstream_request::{AskUsage, UpstreamRequest};
use crate::Payload;
use crate::error_chain::describe;
use crate::limiter::Lease;
use crate::route::strip_hop_headers;
use crate::upstream::Download;

/// Seconds for which a stream's headers are held back, so that a quick failure still gets its own status.
const HOLD_STREAM_HEADERS_SECS: f64 = 2.0;
/// Seconds for which a non-streamed reply's headers are held back, if the client declares no timeout. It applies to
/// providers that send their headers before the answer is ready.
const HOLD_REPLY_HEADERS_SECS: f64 = 60.0;
/// Seconds for which the events before a stream's first content are buffered. Sending them rules out a retry.
const HOLD_OPENING_SECS: f64 = 10.0;
/// The same, for a call that has a fallback. Some clients give up after 300 s without an event.
const HOLD_OPENING_WITH_FALLBACK_SECS: f64 = 240.0;
/// Minimum time between lease renewals, so that frequent pings do not each take the limiter's lock.
const MIN_RENEWAL_INTERVAL_SECS: f64 = 0.25;
pub(super) const MAX_REPLY_BYTES: usize = 256 << 20;

pub(super) type AttemptResult = Result<(Parts, Success), AttemptError>;

pub(super) enum Success {
    Whole { body: Bytes, usage: Box<UsageSeen>, is_filtered: bool, readings: Vec<CounterReading> },
    Streaming(Box<Stream>),
}

enum ReplyBody {
    Whole(Bytes),
    /// An event stream, and the bytes that have already been read from it.
    Events(Download, Bytes),
}

fn read_error(error: &(dyn std::error::Error + 'static)) -> AttemptError {
    AttemptError::broken(format!("the provider's reply could not be read: {}", describe(error)))
}

pub(super) async fn read_all(download: Download) -> Result<Bytes, AttemptError> {
    let body = Limited::new(download, MAX_REPLY_BYTES).collect().await;
    body.map(|body| body.to_bytes()).map_err(|error| read_error(&*error))
}

/// Whether the body is compressed, although Tidegate did not ask for that.
fn is_compressed(head: &Parts) -> bool {
    head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity")
}

impl Success {
    /// The id under which the provider stores the answer.
    pub fn stored_id(&self) -> Option<String> {
        match self {
            Success::Whole { usage, .. } => usage.id.clone(),
            Success::Streaming(stream) => stream.inspector.seen().id,
        }
    }
}

impl UpstreamRequest<'_> {
    /// Seconds that the provider has to start a stream, or to finish any other reply.
    pub(super) fn reply_timeout(&self) -> f64 {
        if self.scan.demand.streamed { self.deadlines.first_content } else { self.deadlines.reply }
    }
}

/// One attempt of a call at one target.
pub(super) struct Attempt<'s, 'a> {
    pub call: &'s Call<'a>,
    pub upstream: &'s UpstreamRequest<'s>,
    pub lease: &'s Lease,
    pub has_fallback: bool,
    pub sent: Time,
}

impl Attempt<'_, '_> {
    pub async fn run(&self) -> AttemptResult {
        let (upstream, clock, reply_timeout) = (self.upstream, self.call.engine.clock, self.upstream.reply_timeout());
        let exchange = async {
            let model = upstream.target.renamed.then_some(upstream.target.model.as_str());
            let body = Edits { model, include_usage: upstream.ask_usage == AskUsage::Yes, flex: upstream.flex }
                .apply(&upstream.body, &upstream.scan);
            let (mut head, mut download) =
                upstream.target.send(Payload::Whole(body), || self.lease.mark_sent()).await?.into_parts();
            let now = clock.now();
            let readings = read_limits(&head.headers, now - self.sent, now);
            strip_hop_headers(&mut head.headers);
            upstream.target.secrets.redact_headers(&mut head.headers);
            let is_readable = head.status.is_success() && !is_compressed(&head);
            let mut start = Bytes::new();
            let has_events = |head: &Parts| is_event_stream(&head.headers) || is_frame_stream(&head.headers);
            if is_readable && upstream.scan.demand.streamed && !has_events(&head) {
                let frame = download.frame().await.transpose().map_err(|error| read_error(&error))?;
                start = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
                // The SDKs ignore a stream's `Content-Type`, so a mislabelled stream has to work here too.
                if looks_like_events(&start) {
                    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
                }
            }
            let body = match is_readable {
                true if has_events(&head) => ReplyBody::Events(download, start),
                true if !head.headers.contains_key(CONTENT_LENGTH) || !start.is_empty() => {
                    ReplyBody::Whole(Box::pin(self.read_with_keep_alives(&head, download, start)).await?)
                }
                _ => ReplyBody::Whole(read_all(download).await?),
            };
            Ok::<_, AttemptError>((head, readings, body))
        };
        let exchanged = timeout_at(clock.instant(self.sent + reply_timeout), exchange).await;
        let (head, readings, body) =
            exchanged.map_err(|_| AttemptError::timed_out("no reply within", reply_timeout))??;
        match body {
            ReplyBody::Whole(body) => self.classify_reply(head, body, readings).await,
            ReplyBody::Events(download, start) => self.open_stream(head, download, start, readings).await,
        }
    }

    /// Stores what later turns need from the caller's `reply`, before the caller can send one.
    async fn save_for_later_turns(&self, reasoning: Carried, reply: &[u8]) {
        if let Some(saving) = self.upstream.stores.as_ref().and_then(|stores| stores.save(reasoning, Some(reply))) {
            saving.await;
        }
    }

    async fn classify_reply(&self, mut head: Parts, body: Bytes, readings: Vec<CounterReading>) -> AttemptResult {
        let (upstream, engine) = (self.upstream, self.call.engine);
        let (raw_body, has_ok_status) = (body.clone(), head.status.is_success());
        let attempt_error = match read_reply(upstream.api, head.status, &head.headers, &body, engine.clock.now()) {
            Outcome::Answer { seen: usage, blocked: is_filtered } => {
                match upstream.translator.as_ref().map(|translator| translator.reply(&body, engine.limiter.now())) {
                    None => {
                        self.save_for_later_turns(Carried::new(), &body).await;
                        return Ok((head, Success::Whole { body, usage: usage.into(), is_filtered, readings }));
                    }
                    Some(Ok(_)) if upstream.scan.demand.streamed => {
                        AttemptError::broken("the provider did not stream its answer".into())
                    }
                    Some(Ok((body, reasoning))) => {
                        self.save_for_later_turns(reasoning, &body).await;
                        head.headers.remove(CONTENT_LENGTH);
                        return Ok((head, Success::Whole { body, usage: usage.into(), is_filtered, readings }));
                    }
                    Some(Err(why)) => AttemptError::untranslatable(why),
                }
            }
            Outcome::Error(provider_error) => {
                AttemptError::refused(provider_error, head, body, &upstream.target.secrets)
            }
            // We cannot read a compressed answer, but the caller can, and it has been paid for.
            Outcome::Empty if is_compressed(&head) && upstream.translator.is_none() => {
                let usage =
                    UsageSeen { is_final: true, streamed_output_tokens: body.len() as u64, ..UsageSeen::default() };
                return Ok((head, Success::Whole { body, usage: usage.into(), is_filtered: false, readings }));
            }
            Outcome::Empty => {
                AttemptError::broken(format!("the provider replied {} with no answer and no error", head.status))
            }
        };
        let report = ReplySummary::of(&raw_body).report;
        let usage = UsageSeen { is_final: has_ok_status || report.is_some(), report, ..UsageSeen::default() };
        Err(attempt_error.with_readings_and_usage(readings, usage))
    }

    /// When to send headers that are held for `hold` seconds. `None` if they were sent, or no early reply is needed.
    fn headers_due(&self, hold: f64) -> Option<Time> {
        let status = self.call.status;
        (!status.is_in_process && !status.has_replied()).then_some(self.sent + hold)
    }

    fn reply_early(&self, head: &Parts) {
        let mut early = Response::new(()).into_parts().0;
        early.headers = head.headers.clone();
        early.headers.remove(CONTENT_LENGTH);
        self.call.add_headers(&mut early.headers, Some(self.upstream), &self.upstream.target.label);
        self.call.status.reply_early(early);
    }

    /// Records activity from the provider and renews the lease. `renewed_at` is the time of the last renewal.
    fn note_alive(&self, renewed_at: &mut Time, lease_seconds: f64, now: Time) {
        self.call.status.note_alive();
        if now - *renewed_at >= MIN_RENEWAL_INTERVAL_SECS {
            *renewed_at = now;
            self.lease.renew(lease_seconds + LEASE_SLACK_SECS);
        }
    }

    /// Reads a non-streamed reply from a provider that may send blank lines as keep-alives.
    async fn read_with_keep_alives(
        &self,
        head: &Parts,
        download: Download,
        start: Bytes,
    ) -> Result<Bytes, AttemptError> {
        let (call, clock) = (self.call, self.call.engine.clock);
        let hold = call.caller.timeout.map_or(HOLD_REPLY_HEADERS_SECS, |timeout| timeout / 2.0);
        let mut download = Limited::new(download, MAX_REPLY_BYTES);
        let (mut body, mut renewed_at) = (start.to_vec(), clock.now());
        loop {
            // Early headers restart the caller's timeout, so they are sent only if the provider keeps sending data.
            let is_alive = renewed_at - self.sent >= hold / 5.0;
            let due = self.headers_due(hold).filter(|_| is_alive && call.scan.replayable && !call.scan.demand.streamed);
            let frame = match due {
                Some(due) => timeout_at(clock.instant(due), download.frame()).await,
                None => Ok(download.frame().await),
            };
            match frame {
                Err(_) => self.reply_early(head),
                Ok(None) => return Ok(body.into()),
                Ok(Some(frame)) => {
                    let frame = frame.map_err(|error| read_error(&*error))?;
                    body.extend_from_slice(&frame.into_data().unwrap_or_default());
                    self.note_alive(&mut renewed_at, self.upstream.reply_timeout(), clock.now());
                }
            }
        }
    }

    /// Tells the scheduler if the provider has processed the prompt, and returns whether it has. Anthropic's usage
    /// shows that at once, which may be long before any content.
    fn note_start(&self, stream: &Stream) -> bool {
        let usage = stream.inspector.seen().report.map(|report| report.usage);
        let has_started =
            stream.has_content || usage.is_some_and(|usage| usage.cache_read > 0 || usage.cache_write > 0);
        if has_started {
            self.lease.mark_started(usage.as_ref());
        }
        has_started
    }

    /// Buffers a stream until it has content. Until then a failure can be retried without the caller noticing.
    async fn open_stream(
        &self,
        mut head: Parts,
        download: Download,
        start: Bytes,
        readings: Vec<CounterReading>,
    ) -> AttemptResult {
        let (call, clock) = (self.call, self.call.engine.clock);
        self.lease.answer(ProviderFeedback { readings: readings.clone(), verdict: Verdict::Pending });
        let hold =
            call.caller.timeout.map_or(HOLD_STREAM_HEADERS_SECS, |timeout| HOLD_STREAM_HEADERS_SECS.min(timeout / 4.0));
        let decoder = is_frame_stream(&head.headers).then(FrameDecoder::default);
        if decoder.is_some() {
            head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        }
        let (mut stream, mut renewed_at) = (Stream::new(self, download, decoder, start), clock.now());
        let release_at = match (call.scan.replayable, self.has_fallback) {
            (false, _) => self.sent,
            (true, false) => renewed_at + HOLD_OPENING_SECS,
            (true, true) => renewed_at + HOLD_OPENING_WITH_FALLBACK_SECS,
        };
        call.status.note_alive();
        let mut has_started = self.lease.ticket.is_none();
        poll_fn(|cx| {
            let (now, previous_byte_at) = (clock.now(), stream.last_byte_at);
            stream.read_available(cx, now);
            has_started = has_started || self.note_start(&stream);
            // Release buffered events only when the provider sends more. Otherwise they would restart the caller's
            // timeout while the provider is silent.
            let is_release_due =
                stream.last_byte_at >= release_at && now >= self.sent + hold && !self.lease.is_hedged.load(Relaxed);
            if stream.has_content || stream.end.is_some() || stream.is_full() || is_release_due {
                return Poll::Ready(());
            }
            if stream.last_byte_at > previous_byte_at {
                self.note_alive(&mut renewed_at, stream.deadline().since(now), now);
            }
            if self.headers_due(hold).is_some_and(|due| now >= due) {
                self.reply_early(&head);
            }
            let due = Some(self.sent + hold).filter(|due| now < *due);
            stream.wake_by(due.unwrap_or(stream.deadline()), cx, now);
            Poll::Pending
        })
        .await;
        head.headers.remove(CONTENT_LENGTH);
        if let Some(End::Failed(attempt_error, streamed)) = stream.end.take_if(|_| !stream.has_content) {
            let streamed = streamed
                .map(|error| StreamedError { events: [&stream.ready[..], &error.events].concat().into(), ..error });
            let attempt_error = attempt_error.in_stream(head.headers, streamed);
            return Err(attempt_error.with_readings_and_usage(readings, stream.inspector.seen()));
        }
        self.lease.answer(ProviderFeedback { readings, verdict: Verdict::Accepted });
        Ok((head, Success::Streaming(stream)))
    }
}
