//! Applies what the guards decide about a call: delays it, holds it or refuses it.

use tidegate_policy::{Class, Priority};

use super::{Call, CallReporter};
use crate::guards::subject_text;
use crate::{Event, Observer, Refusal};

/// Seconds between checks of whether a stopped call with `batch` priority may continue.
const RECHECK_SECS: f64 = 0.5;
/// A guard delays a call by at most this fraction of the time for which the call may still wait.
const MAX_DELAY_FRACTION: f64 = 0.1;

impl Call<'_> {
    /// Delays a call from a suspected runaway agent, and refuses a call that a guard has stopped. A stopped `batch`
    /// call waits instead.
    pub(super) async fn guard(&mut self, reporter: &mut CallReporter) -> Result<(), Refusal> {
        let Call { engine, caller, body, retries, .. } = self;
        let Some(guarded) = &mut reporter.guarded else { return Ok(()) };
        guarded.read_body(caller, self.api, body, &self.scan);
        while let Err(stop) = guarded.admit(caller) {
            let secs_left = stop.until.since(engine.limiter.now());
            let is_batch = caller.profile.priority == Priority::Batch;
            if is_batch {
                reporter.observers.observe(&Event::Held { why: "a guard has stopped its caller" });
                let wait_left = retries.allowance.wait_left();
                if wait_left != 0.0
                    && retries.wait(engine, RECHECK_SECS.min(secs_left).min(wait_left), body.len()).await
                {
                    continue;
                }
            }
            let (subject, reason) = (subject_text(&stop.subject), stop.reason);
            let message =
                format!("{subject} is stopped for {secs_left:.0} s more, for {reason}; the dashboard can lift that");
            let refusal = Refusal::new(Class::Guard, message);
            // A `batch` caller should keep waiting, so its SDK is told to retry.
            return Err(if is_batch { refusal.retry_after(secs_left.min(1.0)) } else { refusal.not_before(secs_left) });
        }
        let Some(warning) = &mut guarded.warning else { return Ok(()) };
        warning.delay = warning.delay.min(MAX_DELAY_FRACTION * retries.allowance.wait_left());
        if warning.delay > 0.0 {
            reporter.observers.observe(&Event::Held { why: "a guard is slowing its caller" });
            // The delay never fails the call: it uses a copy of the allowance, and a full queue or a shutdown ends it.
            let mut retries = *retries;
            Box::pin(engine.shared.shutdown.run_until_cancelled(retries.wait(engine, warning.delay, body.len()))).await;
        }
        self.warning = warning.to_string().try_into().ok();
        Ok(())
    }
}
