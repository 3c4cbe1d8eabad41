//! Hands a committed stream on to the caller. From here nothing is replayed: a break becomes an error event.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tidegate_policy::{Class, MIN_OVERDUE, ProviderFeedback, Settlement, Time};
use tidegate_wire::{Api, Dialect, error_event, keep_alive};

use super::attempt_error::AttemptError;
use super::idempotency::StoreResponse;
use super::reporter::CallReporter;
use super::retry_state::RetryState;
use super::stream::{End, Stream};
use crate::Clock;
use crate::limiter::Lease;

/// Seconds between the times that a stream tells the other replicas that it is alive, or looks at its own silence.
const REPORT_INTERVAL: f64 = 5.0;
/// Bytes of the provider's that yield no event become a comment, at most once in this many seconds.
const KEEP_ALIVE_INTERVAL: f64 = 0.5;
/// A caller that hangs up after so many seconds of silence has given up on the answer, and is right to ask again.
const GIVEN_UP_AFTER: f64 = 3.0;
/// How long a stream is read on for its usage, once its caller has left with the whole answer.
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// Seconds by which a lease outlasts the stream's own deadline.
pub(super) const LEASE_SLACK: f64 = 60.0;

pub(super) struct Relay {
    stream: Box<Stream>,
    /// Taken when the call is settled.
    open: Option<(Lease, CallReporter)>,
    lasting: StoreResponse,
    retries: RetryState,
    api: Api,
    clock: Clock,
    last_write: Time,
    last_renewal: Time,
    next_stall_check: Time,
}

impl Relay {
    pub fn new(
        stream: Box<Stream>,
        lease: Lease,
        record: CallReporter,
        retries: RetryState,
        api: Api,
        clock: Clock,
        lasting: StoreResponse,
    ) -> Relay {
        let now = clock.now();
        Relay {
            stream,
            open: Some((lease, record)),
            lasting,
            retries,
            api,
            clock,
            last_write: now,
            last_renewal: now,
            next_stall_check: now,
        }
    }

    fn close(&mut self) -> Option<(Lease, CallReporter, Settlement)> {
        let (mut lease, mut record) = self.open.take()?;
        let ending = lease.note_usage(self.stream.watch.seen());
        if !self.stream.has_content {
            record.forget_answer();
        }
        Some((lease, record, ending))
    }

    fn complete(&mut self) {
        if let Some((lease, mut record, ending)) = self.close() {
            record.saw(&self.stream.ready);
            self.lasting.confirm();
            lease.finish(None, ending);
            record.finish(None, self.retries.allowance.waited);
        }
    }

    fn fail(&mut self, attempt_error: &AttemptError, event: Option<(Bytes, bool)>) {
        let class = attempt_error.failure.class;
        if let Some((lease, record, _)) = self.close() {
            let verdict =
                self.retries.verdict(&attempt_error.failure, self.retries.delay(&attempt_error.failure, 1, 0.0));
            lease.finish(Some(ProviderFeedback { readings: Vec::new(), verdict }), attempt_error.ending());
            record.attempt_failed(self.retries.allowance.attempts, attempt_error);
            record.finish(Some(class), self.retries.allowance.waited);
        }
        let (bytes, raised) = event.unwrap_or_default();
        self.stream.ready.extend_from_slice(&bytes);
        // Only the ending that we write is sure to make all of Gemini's clients raise.
        if !raised || (self.api.dialect() == Dialect::Gemini && self.api != Api::Interactions) {
            self.stream.ready.extend_from_slice(&break_event(self.api, class, attempt_error));
        }
    }
}

fn break_event(api: Api, class: Class, attempt_error: &AttemptError) -> Bytes {
    let message =
        attempt_error.provider_message().map_or_else(|| format!("Tidegate: {}", attempt_error.cause), str::to_owned);
    error_event(api, class, &message)
}

impl Body for Relay {
    type Data = Bytes;
    type Error = std::io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, std::io::Error>>> {
        let this = &mut *self;
        if this.open.is_none() {
            return Poll::Ready(None);
        }
        let now = this.clock.now();
        this.stream.pump(cx, now);
        match this.stream.end.take() {
            Some(End::Complete) => this.complete(),
            Some(End::Failed { attempt_error, event }) => this.fail(&attempt_error, event),
            None => {}
        }
        if let Some((lease, record)) = &mut this.open {
            record.saw(&this.stream.ready);
            let last_byte = this.stream.last_byte;
            if last_byte - this.last_renewal >= REPORT_INTERVAL {
                this.last_renewal = now;
                lease.renew(this.stream.deadline().0.since(now) + LEASE_SLACK);
            }
            this.next_stall_check = this.next_stall_check.max(last_byte + MIN_OVERDUE);
            if now >= this.next_stall_check {
                this.next_stall_check = now + REPORT_INTERVAL;
                // It cannot move any more, but later calls can.
                lease.is_stuck(None);
            }
            // The caller hears only as much as the provider says, so that its own timers still work.
            if this.stream.ready.is_empty() && last_byte - this.last_write >= KEEP_ALIVE_INTERVAL {
                this.stream.ready.extend_from_slice(&keep_alive(this.api.dialect()));
            }
        }
        if !this.stream.ready.is_empty() {
            this.last_write = now;
            Poll::Ready(Some(Ok(Frame::data(this.stream.ready.split().freeze()))))
        } else if this.open.is_none() {
            Poll::Ready(None)
        } else {
            this.stream.wake_by(this.next_stall_check, cx, now);
            Poll::Pending
        }
    }

    fn is_end_stream(&self) -> bool {
        self.open.is_none()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // SDKs hang up as soon as they have seen the last event.
        if self.stream.watch.is_complete() {
            self.complete();
        }
        if let Some((lease, mut record, _)) = self.close() {
            // The record tells of what the lease is charged.
            drop(lease);
            if self.clock.now() - self.stream.last_byte >= GIVEN_UP_AFTER {
                record.forget_answer();
            }
        }
    }
}

/// A chat stream's usage comes after its finish reason, at which many programs hang up. This reads on for it.
pub(super) struct UntilUsage(pub Option<Relay>);

impl Body for UntilUsage {
    type Data = Bytes;
    type Error = std::io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, std::io::Error>>> {
        self.0.as_mut().map_or(Poll::Ready(None), |relay| Pin::new(relay).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Relay::is_end_stream)
    }
}

impl Drop for UntilUsage {
    fn drop(&mut self) {
        let lacks_usage = |relay: &mut Relay| {
            relay.open.is_some() && relay.stream.watch.is_complete() && relay.stream.watch.usage().is_none()
        };
        if let Some((mut relay, runtime)) = self.0.take_if(lacks_usage).zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(tokio::time::timeout(USAGE_TIMEOUT, async move { while relay.frame().await.is_some() {} }));
        }
    }
}
