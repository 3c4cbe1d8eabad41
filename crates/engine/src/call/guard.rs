//! Applies what the guards decide about a call: delays it, holds it or refuses it.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use bytes::Bytes;
use tidegate_policy::{Class, Priority};
use tidegate_wire::{Api, Scan};

use super::{CallReporter, RetryState};
use crate::caller::Caller;
use crate::guards::{Warning, subject_text};
use crate::{Engine, Event, Observer, Refusal};

/// Seconds between checks of whether a stopped `batch` call may continue.
const RECHECK_SECS: f64 = 0.5;
/// The largest fraction of a call's remaining wait allowance that a guard's delay may use. The allowance is at most
/// half the client's timeout.
const MAX_PACED_SHARE: f64 = 0.1;

impl Engine {
    /// Delays a call from a suspected runaway agent, and refuses a call that a guard has stopped. A stopped `batch`
    /// call waits instead.
    pub(crate) async fn guard(
        &self,
        CallReporter { guarded, observers, .. }: &mut CallReporter,
        caller: &Caller,
        api: Api,
        body: &Bytes,
        scan: &Scan,
        retries: &mut RetryState,
    ) -> Result<(), Refusal> {
        let Some(guarded) = guarded else { return Ok(()) };
        guarded.read(caller, api, body, scan);
        while let Err(stop) = guarded.admit(caller) {
            let secs_left = stop.until.since(self.limiter.now());
            let is_batch = caller.profile.priority == Priority::Batch;
            if is_batch {
                observers.observe(&Event::Held { why: "a guard has stopped its caller" });
            }
            if !is_batch
                || retries.allowance.wait_left() == 0.0
                || !self.wait(retries, RECHECK_SECS.min(secs_left).min(retries.allowance.wait_left()), body.len()).await
            {
                let message = format!(
                    "{} is stopped for {secs_left:.0} s more, for {}; the dashboard can lift that",
                    subject_text(&stop.subject),
                    stop.reason
                );
                // A `batch` caller should keep waiting, so its SDK is told to retry.
                let refusal = Refusal::new(Class::Guard, message);
                return Err(if is_batch {
                    refusal.retry_after(secs_left.min(1.0))
                } else {
                    refusal.not_before(secs_left)
                });
            }
        }
        if let Some(Warning { delay, .. }) = &mut guarded.warning {
            *delay = delay.min(MAX_PACED_SHARE * retries.allowance.wait_left());
            if *delay > 0.0 {
                observers.observe(&Event::Held { why: "a guard is slowing its caller" });
                Box::pin(self.pace(*retries, *delay, body.len())).await;
            }
        }
        Ok(())
    }

    /// Delays a call but never fails it: the delay uses a copy of the call's allowance, and a full queue or a shutdown
    /// ends it early.
    async fn pace(&self, mut retries: RetryState, seconds: f64, body_bytes: usize) {
        let mut waiting = pin!(self.wait(&mut retries, seconds, body_bytes));
        poll_fn(|cx| if self.is_shutting_down() { Poll::Ready(false) } else { waiting.as_mut().poll(cx) }).await;
    }
}
