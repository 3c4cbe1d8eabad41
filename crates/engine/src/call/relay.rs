//! Relays a stream to the caller once it can no longer be retried. A failure becomes an error event.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tidegate_policy::{MIN_OVERDUE, ProviderFeedback, Settlement, Time};
use tidegate_wire::{Api, Dialect, error_event, keep_alive};

use super::Call;
use super::attempt_error::{AttemptError, StreamedError};
use super::conversation::Turn;
use super::idempotency::StoreResponse;
use super::reporter::CallReporter;
use super::retry_state::RetryState;
use super::stream::{End, Stream};
use crate::Clock;
use crate::broken_streams::BrokenStreams;
use crate::carried::Saving;
use crate::limiter::Lease;

/// Seconds between a stream's lease renewals, and between its stall checks.
const CHECK_INTERVAL_SECS: f64 = 5.0;
/// If the provider sends bytes but no event to relay, the caller gets a keep-alive, at most once in this many seconds.
const KEEP_ALIVE_INTERVAL_SECS: f64 = 0.5;
/// A caller that disconnects after this many seconds of silence has timed out, so its retry is not counted as a loop.
const CALLER_TIMEOUT_SECS: f64 = 3.0;
/// How long to keep reading a stream for its usage, after the caller has left with the whole answer.
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// Seconds by which a lease outlasts the stream's own deadline.
pub(super) const LEASE_SLACK_SECS: f64 = 60.0;

pub(super) struct Relay {
    stream: Box<Stream>,
    /// Taken when the call is settled.
    unsettled: Option<(Lease, CallReporter)>,
    /// The buffered events wait for this, so that the caller's next turn finds what they refer to.
    saving: Option<Saving>,
    store_response: StoreResponse,
    turn: Option<(Turn, Arc<BrokenStreams>)>,
    started_at: Time,
    retries: RetryState,
    api: Api,
    clock: Clock,
    last_write_at: Time,
    last_renewal_at: Time,
    next_stall_check_at: Time,
}

impl Relay {
    pub fn new(call: &Call, stream: Box<Stream>, lease: Lease, reporter: CallReporter, turn: Option<Turn>) -> Relay {
        let now = call.engine.clock.now();
        Relay {
            stream,
            unsettled: Some((lease, reporter)),
            saving: None,
            store_response: call.status.store_response.clone(),
            turn: turn.map(|turn| (turn, call.engine.quirks.broken_streams.clone())),
            started_at: now,
            retries: call.retries,
            api: call.api,
            clock: call.engine.clock,
            last_write_at: now,
            last_renewal_at: now,
            next_stall_check_at: now,
        }
    }

    /// Notes the usage so far, and takes what is needed to settle the call. Returns `None` if it is already settled.
    fn take_unsettled(&mut self) -> Option<(Lease, CallReporter, Settlement)> {
        let (mut lease, mut reporter) = self.unsettled.take()?;
        let settlement = lease.note_usage(self.stream.inspector.seen());
        if !self.stream.has_content {
            reporter.forget_answer();
        }
        Some((lease, reporter, settlement))
    }

    fn complete(&mut self) {
        if let Some((turn, streams)) = self.turn.take() {
            streams.note_complete(turn.target, turn.conversation);
        }
        if let Some((lease, mut reporter, settlement)) = self.take_unsettled() {
            reporter.append_answer(&self.stream.ready);
            self.store_response.confirm();
            lease.finish(None, settlement);
            reporter.finish(None, self.retries.allowance.waited);
        }
    }

    fn fail(&mut self, attempt_error: &AttemptError, streamed: Option<StreamedError>) {
        let class = attempt_error.failure.class;
        if let Some((turn, streams)) = self.turn.take().filter(|_| class.is_outage()) {
            streams.note_break(turn.target, turn.conversation, self.started_at, self.clock.now());
        }
        if let Some((lease, reporter, _)) = self.take_unsettled() {
            let verdict = self.retries.final_verdict(&attempt_error.failure);
            lease.finish(Some(ProviderFeedback { readings: Vec::new(), verdict }), attempt_error.settlement());
            reporter.attempt_failed(self.retries.allowance.attempts, attempt_error);
            reporter.finish(Some(class), self.retries.allowance.waited);
        }
        let StreamedError { events, sdk_raises } = streamed.unwrap_or_default();
        self.stream.ready.extend_from_slice(&events);
        // Add our own error event if the SDK may not raise an exception for the provider's, as with Gemini's clients.
        if !sdk_raises || (self.api.dialect() == Dialect::Gemini && self.api != Api::Interactions) {
            let prefix = if attempt_error.provider_reply().is_some() { "" } else { "Tidegate: " };
            let message = format!("{prefix}{}", attempt_error.cause);
            self.stream.ready.extend_from_slice(&error_event(self.api, class, &message));
        }
    }
}

impl Body for Relay {
    type Data = Bytes;
    type Error = std::io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, std::io::Error>>> {
        let this = &mut *self;
        if this.unsettled.is_none() {
            return Poll::Ready(None);
        }
        let now = this.clock.now();
        if this.saving.is_none() {
            this.stream.read_available(cx, now);
            this.saving = this.stream.save_for_later_turns();
        }
        if let Some(saving) = &mut this.saving {
            ready!(saving.as_mut().poll(cx));
            this.saving = None;
            // A wake-up for more data may have been used up while this waited.
            cx.waker().wake_by_ref();
        }
        if let (Some((turn, _)), Some((lease, _))) = (&this.turn, &mut this.unsettled) {
            turn.record_signatures(&this.stream.ready, lease);
        }
        match this.stream.end.take() {
            Some(End::Complete) => this.complete(),
            Some(End::Failed(attempt_error, streamed)) => this.fail(&attempt_error, streamed),
            None => {}
        }
        if let Some((lease, reporter)) = &mut this.unsettled {
            reporter.append_answer(&this.stream.ready);
            let last_byte_at = this.stream.last_byte_at;
            if last_byte_at - this.last_renewal_at >= CHECK_INTERVAL_SECS {
                this.last_renewal_at = now;
                lease.renew(this.stream.deadline().since(now) + LEASE_SLACK_SECS);
            }
            this.next_stall_check_at = this.next_stall_check_at.max(last_byte_at + MIN_OVERDUE);
            if now >= this.next_stall_check_at {
                this.next_stall_check_at = now + CHECK_INTERVAL_SECS;
                // This call can no longer fall back, but detecting the stall lets later calls avoid the target.
                lease.is_stuck(None);
            }
            // Send a keep-alive only if the provider sent something, so that the caller's own timeouts still work.
            if this.stream.ready.is_empty() && last_byte_at - this.last_write_at >= KEEP_ALIVE_INTERVAL_SECS {
                this.stream.ready.extend_from_slice(&keep_alive(this.api.dialect()));
            }
        }
        if !this.stream.ready.is_empty() {
            this.last_write_at = now;
            Poll::Ready(Some(Ok(Frame::data(this.stream.ready.split().freeze()))))
        } else if this.unsettled.is_none() {
            Poll::Ready(None)
        } else {
            this.stream.wake_by(this.next_stall_check_at, cx, now);
            Poll::Pending
        }
    }

    fn is_end_stream(&self) -> bool {
        self.unsettled.is_none()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        // SDKs hang up as soon as they have seen the last event.
        if self.stream.inspector.is_complete() {
            self.complete();
        }
        if let Some((lease, mut reporter, _)) = self.take_unsettled() {
            // Drop the lease first: that charges the call, and the reporter reports the charge.
            drop(lease);
            if self.clock.now() - self.stream.last_byte_at >= CALLER_TIMEOUT_SECS {
                reporter.forget_answer();
            }
        }
    }
}

/// Keeps reading a stream after the caller disconnects, until its usage arrives. A chat stream sends its usage after
/// the finish reason, and many clients disconnect at the finish reason.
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
            let inspector = &relay.stream.inspector;
            relay.unsettled.is_some() && inspector.is_complete() && inspector.usage().is_none()
        };
        if let Some(mut relay) = self.0.take_if(lacks_usage)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(tokio::time::timeout(USAGE_TIMEOUT, async move { while relay.frame().await.is_some() {} }));
        }
    }
}
