//! Reads a provider's stream, event by event, within its deadlines.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, Response};
use http_body::Body;
use tidegate_policy::Time;
use tidegate_wire::cloud::FrameDecoder;
use tidegate_wire::{Carried, Event, Framer, Signal, StreamInspector, StreamTranslator, TranslateError, classify};
use tokio::task::coop::unconstrained;
use tokio::time::{Sleep, sleep_until};

use super::attempt::Attempt;
use super::attempt_error::{AttemptError, Delivery, StreamedError};
use super::upstream_request::AskUsage;
use crate::Clock;
use crate::carried::{ReplyStores, Saving};
use crate::config::Deadlines;
use crate::credentials::Secrets;
use crate::error_chain::describe;
use crate::quirks::FinishReasons;
use crate::upstream::Download;

/// Large, because a generated image arrives as a single event.
const MAX_EVENT_BYTES: usize = 64 << 20;
/// Reading from the provider stops while this much has yet to be sent to the caller.
const MAX_BUFFERED_BYTES: usize = 64 << 10;
/// Seconds to wait for a finished stream to close, which lets its connection be used again.
const CLOSE_TIMEOUT_SECS: f64 = 1.0;

pub(super) enum End {
    Complete,
    /// Also holds the provider's own error event, if there is one that the caller can read.
    Failed(AttemptError, Option<StreamedError>),
}

pub(super) struct Stream {
    download: Download,
    /// Set if the provider sends AWS's binary frames.
    decoder: Option<FrameDecoder>,
    framer: Framer,
    pub inspector: StreamInspector,
    /// Complete events that have not been sent to the caller yet.
    pub ready: BytesMut,
    pub end: Option<End>,
    pub has_content: bool,
    has_last_event: bool,
    /// Only Tidegate needs the usage chunk, so it is not passed on.
    hide_usage: bool,
    /// Set if the caller speaks another dialect.
    translator: Option<StreamTranslator>,
    /// The translator has written its final event, so later provider events are dropped.
    translation_done: bool,
    /// The provider's error events are in the form that the caller expects.
    passes_errors: bool,
    stores: Option<ReplyStores>,
    /// Reasoning that has not been stored yet.
    reasoning: Carried,
    secrets: Secrets,
    deadlines: Deadlines,
    clock: Clock,
    timer: Pin<Box<Sleep>>,
    /// When the timer fires, and the task that it wakes.
    armed: (Time, Waker),
    pub last_byte_at: Time,
    /// When the latest event other than a ping arrived.
    last_progress_at: Time,
    finish_reasons: FinishReasons,
}

impl Stream {
    /// `start` holds the bytes that have already been read from `download`.
    pub fn new(
        &Attempt { call, upstream, sent, .. }: &Attempt,
        download: Download,
        decoder: Option<FrameDecoder>,
        start: Bytes,
    ) -> Box<Stream> {
        let (engine, clock, deadlines) = (call.engine, call.engine.clock, upstream.deadlines);
        let mut stream = Box::new(Stream {
            download,
            decoder,
            framer: Framer::default(),
            inspector: StreamInspector::new(upstream.api),
            ready: BytesMut::new(),
            end: None,
            has_content: false,
            has_last_event: false,
            hide_usage: upstream.ask_usage == AskUsage::Yes
                && upstream.translator.is_none()
                && !call.status.is_in_process,
            translator: upstream.translator.as_ref().map(|translator| translator.stream(engine.limiter.now())),
            translation_done: false,
            passes_errors: upstream.translator.is_none() && !upstream.target.is_adapted_for_cloud,
            stores: upstream.stores.clone(),
            reasoning: Carried::new(),
            secrets: upstream.target.secrets.clone(),
            deadlines,
            clock,
            timer: Box::pin(sleep_until(clock.instant(sent + deadlines.first_content))),
            armed: (sent, Waker::noop().clone()),
            last_byte_at: sent,
            last_progress_at: sent,
            finish_reasons: engine.quirks.finish_reasons(&upstream.target),
        });
        stream.inspector.ends_without_reason = stream.finish_reasons.are_never_given();
        if !start.is_empty() {
            stream.push_bytes(&start, clock.now());
        }
        stream
    }

    /// Starts to store what later turns need from the events in `ready`. Those should be sent once that is done.
    pub fn save_for_later_turns(&mut self) -> Option<Saving> {
        let is_complete = self.has_last_event || self.translation_done;
        let stores = self.stores.as_ref().filter(|_| is_complete || !self.reasoning.is_empty())?;
        let last_data = self.ready.rsplit(|byte| *byte == b'\n').find(|line| line.starts_with(b"data: {"));
        let json = last_data.filter(|_| is_complete).map(|line| &line[b"data: ".len()..]);
        stores.save(std::mem::take(&mut self.reasoning), json)
    }

    pub fn is_full(&self) -> bool {
        self.ready.len() >= MAX_BUFFERED_BYTES
    }

    /// Reads all available data. Unless the stream has ended or its buffer is full, more data wakes the task.
    pub fn read_available(&mut self, cx: &mut Context, now: Time) {
        while self.end.is_none() && !self.is_full() {
            match Pin::new(&mut self.download).poll_frame(cx) {
                Poll::Ready(Some(Ok(frame))) => self.push_bytes(frame.data_ref().map_or(&[], |data| data), now),
                Poll::Ready(Some(Err(error))) => {
                    self.stop(AttemptError::broken(format!("the provider's stream broke: {}", describe(&error))));
                }
                Poll::Ready(None) => {
                    let mut rest = self.framer.finish();
                    if !rest.is_empty() {
                        // Clients discard an event that does not end with a blank line.
                        if !rest.ends_with(b"\r\n\r") && !rest.ends_with(b"\r\r") {
                            rest.extend_from_slice(b"\n\n");
                        }
                        self.handle_event(rest, now);
                    }
                    self.stop(AttemptError::broken("the provider's stream ended before its answer did".into()));
                }
                Poll::Pending => {
                    let (deadline, description, seconds) = self.next_timeout();
                    if now >= deadline {
                        self.stop(AttemptError::timed_out(description, seconds));
                    }
                    return;
                }
            }
        }
    }

    /// Sets the timer to wake the task at `latest`, or at the stream's deadline if that is sooner.
    pub fn wake_by(&mut self, latest: Time, cx: &mut Context, now: Time) {
        let (due, (fires_at, waker)) = (self.deadline().min(latest), &self.armed);
        // Every event extends the deadline. Letting the timer fire early costs less than resetting it each time.
        if now < *fires_at && *fires_at <= due && waker.will_wake(cx.waker()) {
            return;
        }
        self.armed = (due, cx.waker().clone());
        self.timer.as_mut().reset(self.clock.instant(due));
        // If Tokio's cooperative budget deferred this poll, the timer would count as armed but wake nobody.
        if Pin::new(&mut unconstrained(self.timer.as_mut())).poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    pub fn deadline(&self) -> Time {
        self.next_timeout().0
    }

    /// The stream's next deadline, with the description and the seconds for its timeout message.
    fn next_timeout(&self) -> (Time, &'static str, f64) {
        let after = |since: Time, description, seconds: f64| (since + seconds, description, seconds);
        let Deadlines { first_content, silence, no_progress, .. } = self.deadlines;
        // A model that is thinking sends pings, so it must not time out sooner than one that sends nothing.
        let (silence, no_progress) = match self.has_content {
            _ if self.has_last_event => return after(self.last_progress_at, "", CLOSE_TIMEOUT_SECS),
            true => (silence, no_progress),
            false => (first_content, no_progress.max(first_content)),
        };
        let silence = after(self.last_byte_at, "nothing for", silence);
        let only_pings = after(self.last_progress_at, "only pings for", no_progress);
        if silence.0 <= only_pings.0 { silence } else { only_pings }
    }

    /// Ends the stream. It fails with `attempt_error` unless the answer is complete.
    fn stop(&mut self, attempt_error: AttemptError) {
        if self.end.is_some() {
            return;
        }
        if self.inspector.is_complete() || self.inspector.lacks_reason {
            self.finish_reasons.note(!self.inspector.lacks_reason);
        }
        let failure = match self.inspector.is_complete() {
            true => self.finish_translation().err().map(AttemptError::untranslatable),
            false => Some(attempt_error),
        };
        self.end = Some(failure.map_or(End::Complete, |attempt_error| End::Failed(attempt_error, None)));
    }

    fn push_bytes(&mut self, bytes: &[u8], now: Time) {
        self.last_byte_at = now;
        let mut decoded = BytesMut::new();
        let decoding = self.decoder.as_mut().map(|decoder| decoder.push(bytes, &mut decoded));
        self.framer.push(if decoding.is_some() { &decoded } else { bytes });
        while let Some(event) = self.framer.next_event().filter(|_| self.end.is_none()) {
            self.handle_event(event, now);
        }
        if let Some(Err(why)) = decoding {
            self.stop(AttemptError::broken(format!("the provider's stream broke: {why}")));
        }
        if self.framer.pending() > MAX_EVENT_BYTES {
            self.stop(AttemptError::broken(format!("the provider sent an event of over {} MB", MAX_EVENT_BYTES >> 20)));
        }
    }

    fn handle_event(&mut self, bytes: BytesMut, now: Time) {
        let event = Event::parse(&bytes);
        match if self.has_last_event { Signal::Idle } else { self.inspector.inspect(&event) } {
            Signal::Idle if self.translation_done => return,
            Signal::Idle => {}
            Signal::UsageOnly if self.hide_usage => return,
            Signal::Opening | Signal::UsageOnly => self.last_progress_at = now,
            Signal::Content => (self.has_content, self.last_progress_at) = (true, now),
            Signal::End => {
                self.has_last_event = true;
                (self.has_content, self.last_progress_at) = (true, now);
            }
            Signal::Garbled => {
                return self.stop(AttemptError::broken("the provider's stream was cut short or garbled".into()));
            }
            Signal::Error { sdk_raises } => {
                let (head, ()) = Response::new(()).into_parts();
                let provider_error = classify(head.status, &HeaderMap::new(), &event.data, now);
                let raw_error = sdk_raises.then(|| Bytes::copy_from_slice(&event.data));
                let body = raw_error.or(provider_error.unwrapped.clone()).unwrap_or_default();
                let mut attempt_error = AttemptError::refused(provider_error, head, body, &self.secrets);
                if self.has_content {
                    attempt_error.delivery = Delivery::Unknown;
                }
                let redacted = || StreamedError { events: self.secrets.redact(&bytes).into_owned().into(), sdk_raises };
                self.end = Some(End::Failed(attempt_error, self.passes_errors.then(redacted)));
                return;
            }
        }
        let Some(translator) = &mut self.translator else { return self.ready.unsplit(bytes) };
        let translated = translator.event(&event, &mut self.ready);
        self.reasoning.extend(translator.take_carried());
        // If the caller has been sent nothing, an answer that cannot be translated can still go to another target.
        self.has_content &= translated.is_ok() || translator.has_begun();
        // Finish the translation at the last event, so that the caller need not wait for the provider to disconnect.
        if let Err(why) = translated.and_then(|()| if self.has_last_event { self.finish_translation() } else { Ok(()) })
        {
            self.end = Some(End::Failed(AttemptError::untranslatable(why), None));
        }
    }

    fn finish_translation(&mut self) -> Result<(), TranslateError> {
        let Some(mut translator) = self.translator.take() else { return Ok(()) };
        self.translation_done = true;
        translator.finish(&mut self.ready).inspect_err(|_| self.has_content &= translator.has_begun())
    }
}
