//! Reads a provider's stream, event by event, within its deadlines.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use http::response::Parts;
use http::{HeaderMap, Response};
use http_body::Body;
use tidegate_policy::Time;
use tidegate_wire::{Api, Event, Framer, Signal, StreamInspector, StreamTranslator, TranslateError, classify};
use tokio::task::coop::unconstrained;
use tokio::time::{Sleep, sleep_until};

use super::attempt_error::{AttemptError, Delivery};
use super::quirks::FinishReasons;
use crate::Clock;
use crate::config::Deadlines;
use crate::credentials::Secrets;
use crate::upstream::{Download, describe};

/// Generated images arrive as single events.
const LARGEST_EVENT: usize = 64 << 20;
/// Reading stops while this much is waiting for the caller.
const BATCH: usize = 64 << 10;
/// Seconds to wait for a finished stream to close, which lets its connection be used again.
const CLOSING: f64 = 1.0;

pub(super) enum End {
    Complete,
    /// `event` is the provider's own error event, and whether the caller's SDK raises on it.
    Failed {
        attempt_error: AttemptError,
        event: Option<(Bytes, bool)>,
    },
}

pub(super) struct Stream {
    download: Download,
    framer: Framer,
    pub watch: StreamInspector,
    /// Whole events that have not been handed on.
    pub ready: BytesMut,
    pub end: Option<End>,
    pub has_content: bool,
    /// The last event has been seen.
    closing: bool,
    /// The usage chunk was asked for by us, not by the caller.
    hide_usage: bool,
    /// Set if the caller speaks another dialect.
    restream: Option<StreamTranslator>,
    /// The translation has written its ending, and nothing of the provider's may follow it.
    translated: bool,
    secrets: Secrets,
    deadlines: Deadlines,
    clock: Clock,
    timer: Pin<Box<Sleep>>,
    /// When the timer goes off, and whom it wakes.
    armed: (Time, Waker),
    pub last_byte: Time,
    last_progress: Time,
    finish_reasons: FinishReasons,
}

pub(super) struct StreamSetup {
    pub api: Api,
    pub hide_usage: bool,
    pub restream: Option<StreamTranslator>,
    pub secrets: Secrets,
    pub deadlines: Deadlines,
    pub clock: Clock,
    pub sent: Time,
    pub finish_reasons: FinishReasons,
    /// What has been read of it already.
    pub start: Bytes,
}

impl Stream {
    pub fn new(download: Download, setup: StreamSetup) -> Box<Stream> {
        let StreamSetup { api, hide_usage, restream, secrets, deadlines, clock, sent, finish_reasons, start } = setup;
        let mut stream = Box::new(Stream {
            download,
            framer: Framer::default(),
            watch: StreamInspector::new(api),
            ready: BytesMut::new(),
            end: None,
            has_content: false,
            closing: false,
            hide_usage,
            restream,
            translated: false,
            secrets,
            deadlines,
            clock,
            timer: Box::pin(sleep_until(clock.instant(sent + deadlines.first_content))),
            armed: (sent, Waker::noop().clone()),
            last_byte: sent,
            last_progress: sent,
            finish_reasons,
        });
        stream.watch.ends_without_reason = stream.finish_reasons.are_never_given();
        if !start.is_empty() {
            stream.take_in(&start, clock.now());
        }
        stream
    }

    pub fn is_full(&self) -> bool {
        self.ready.len() >= BATCH
    }

    /// Takes in all that has arrived. It will wake the task for more, unless it has ended or is full.
    pub fn pump(&mut self, cx: &mut Context, now: Time) {
        while self.end.is_none() && !self.is_full() {
            match Pin::new(&mut self.download).poll_frame(cx) {
                Poll::Ready(Some(Ok(frame))) => self.take_in(frame.data_ref().map_or(&[], |data| data), now),
                Poll::Ready(Some(Err(error))) => {
                    self.stop(AttemptError::broken(format!("the provider's stream broke: {}", describe(&error))));
                }
                Poll::Ready(None) => {
                    let mut rest = self.framer.finish();
                    if !rest.is_empty() {
                        // Clients drop an event that no blank line ends.
                        rest.extend_from_slice(if rest.ends_with(b"\r\n\r") || rest.ends_with(b"\r\r") {
                            b""
                        } else {
                            b"\n\n"
                        });
                        self.see(rest, now);
                    }
                    self.stop(AttemptError::broken("the provider's stream ended before its answer did".into()));
                }
                Poll::Pending => {
                    let (deadline, what, seconds) = self.deadline();
                    if now >= deadline {
                        self.stop(AttemptError::timed_out(what, seconds));
                    }
                    return;
                }
            }
        }
    }

    /// Has the task woken at `latest`, or at the stream's deadline if that is sooner.
    pub fn wake_by(&mut self, latest: Time, cx: &mut Context, now: Time) {
        let (due, (at, task)) = (self.deadline().0.min(latest), &self.armed);
        // Deadlines move on with every event. A timer that fires early costs less than resetting it each time.
        if now < *at && *at <= due && task.will_wake(cx.waker()) {
            return;
        }
        self.armed = (due, cx.waker().clone());
        self.timer.as_mut().reset(self.clock.instant(due));
        // Were the poll put off, the timer would count as armed and wake nobody.
        if Pin::new(&mut unconstrained(self.timer.as_mut())).poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    /// When the stream is given up, and for what.
    pub fn deadline(&self) -> (Time, &'static str, f64) {
        let after = |since: Time, what, seconds: f64| (since + seconds, what, seconds);
        let Deadlines { first_content, silence, no_progress, .. } = self.deadlines;
        // A model that is thinking says so with pings, and is cut no sooner than one that says nothing.
        let (silence, no_progress) = match self.has_content {
            _ if self.closing => return after(self.last_progress, "", CLOSING),
            true => (silence, no_progress),
            false => (first_content, no_progress.max(first_content)),
        };
        let silence = after(self.last_byte, "nothing for", silence);
        let stall = after(self.last_progress, "only pings for", no_progress);
        if silence.0 <= stall.0 { silence } else { stall }
    }

    /// Ends the stream: with `setback`, unless the answer is whole.
    fn stop(&mut self, attempt_error: AttemptError) {
        if self.end.is_none() {
            if self.watch.is_complete() || self.watch.lacks_reason {
                self.finish_reasons.note(!self.watch.lacks_reason);
            }
            let ending = if self.watch.is_complete() {
                self.finish_translation().err().map(AttemptError::untranslatable)
            } else {
                Some(attempt_error)
            };
            self.end = Some(ending.map_or(End::Complete, |attempt_error| End::Failed { attempt_error, event: None }));
        }
    }

    fn take_in(&mut self, bytes: &[u8], now: Time) {
        self.last_byte = now;
        self.framer.push(bytes);
        while let Some(event) = self.framer.next_event().filter(|_| self.end.is_none()) {
            self.see(event, now);
        }
        if self.framer.pending() > LARGEST_EVENT {
            self.stop(AttemptError::broken(format!("the provider sent an event of over {} MB", LARGEST_EVENT >> 20)));
        }
    }

    fn see(&mut self, bytes: BytesMut, now: Time) {
        let event = Event::parse(&bytes);
        match if self.closing { Signal::Idle } else { self.watch.see(&event) } {
            Signal::Idle if self.translated => return,
            Signal::Idle => {}
            Signal::UsageOnly if self.hide_usage => return,
            Signal::Opening | Signal::UsageOnly => self.last_progress = now,
            Signal::Content => (self.has_content, self.last_progress) = (true, now),
            Signal::End => (self.has_content, self.closing, self.last_progress) = (true, true, now),
            Signal::Garbled => {
                return self.stop(AttemptError::broken("the provider's stream was cut short or garbled".into()));
            }
            Signal::Error { raised } => {
                let (head, ()): (Parts, ()) = Response::new(()).into_parts();
                let fault = classify(head.status, &HeaderMap::new(), &event.data, now);
                let as_sent = raised.then(|| Bytes::copy_from_slice(&event.data));
                let body = as_sent.or(fault.unwrapped.clone()).unwrap_or_default();
                let mut attempt_error = AttemptError::refused(fault, head, body, &self.secrets);
                if self.has_content {
                    attempt_error.reach = Delivery::Unknown;
                }
                let event =
                    self.restream.is_none().then(|| (Bytes::from(self.secrets.redact(&bytes).into_owned()), raised));
                self.end = Some(End::Failed { attempt_error, event });
                return;
            }
        }
        let Some(restream) = &mut self.restream else { return self.ready.unsplit(bytes) };
        let translated = restream.event(&event, &mut self.ready);
        // The caller need not wait for the provider to hang up.
        if let Err(why) = translated.and_then(|()| if self.closing { self.finish_translation() } else { Ok(()) }) {
            self.end = Some(End::Failed { attempt_error: AttemptError::untranslatable(why), event: None });
        }
    }

    fn finish_translation(&mut self) -> Result<(), TranslateError> {
        self.translated = self.restream.is_some() || self.translated;
        self.restream.take().map_or(Ok(()), |mut restream| restream.finish(&mut self.ready))
    }
}
