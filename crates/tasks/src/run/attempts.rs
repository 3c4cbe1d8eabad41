//! Decides when a step is attempted, retried, postponed or put in doubt.

use tidegate_policy::Time;

use super::{Action, Call, Run, Stage, WorkerMode, truncate_error, truncate_traceback};
use crate::chain::sha256;
use crate::{AttemptOutcome, AttemptReport, AttemptSpec, Effect, Event, FailureKind, Outcome, Reason, Undone};

/// A step gives up after this many worker crashes. They have their own limit, as they are rarely the step's fault.
const MAX_CRASHES: u32 = 5;
/// How many times a step that a worker cannot start is offered to other workers, and the delay between offers.
const MAX_NOT_STARTED: u32 = 16;
const NOT_STARTED_DELAY_SECS: f64 = 0.1;
/// The backoff after hitting a limit doubles from a second up to this. It is never less than the limit's own wait.
const MAX_LIMIT_BACKOFF_SECS: f64 = 300.0;
/// A step gives up once limits have postponed it more than twice, and for longer than this.
const MAX_POSTPONEMENT_SECS: f64 = 7.0 * 86_400.0;
/// How long an attempt with a side effect may continue once its run has begun to end.
const GRACE_SECS: f64 = 30.0;

impl Call {
    fn is_at_most_once(&self) -> bool {
        self.options().is_some_and(|options| options.effect == Effect::AtMostOnce)
    }
}

impl Run {
    fn idempotency_key(&self, index: usize) -> String {
        ["tidegate-", &sha256(&[&self.id, "\n", &self.calls[index].name])[..32]].concat()
    }

    pub(super) fn attempt(&mut self, index: usize) {
        let call = &self.calls[index];
        let repeats_safely =
            call.options().zip(call.maybe_applied_since).is_none_or(|(options, since)| match options.effect {
                _ if call.acted => false,
                Effect::None => true,
                Effect::Idempotent => self.now - since <= options.key_ttl_secs(),
                Effect::AtMostOnce => false,
            });
        match repeats_safely {
            true => self.execute(index, Event::Attempting { step: call.name.clone(), attempt: call.attempts + 1 }),
            false => self.mark_in_doubt(index),
        }
    }

    pub(super) fn execute(&mut self, index: usize, start_event: Event) {
        let reconcile = matches!(start_event, Event::Reconciling { .. });
        self.record(start_event);
        self.calls[index].interrupt_cause = None;
        let call = &self.calls[index];
        let Some(options) = call.options() else { return };
        let undone = call.undoes.map(|undone| Undone {
            idempotency_key: self.idempotency_key(undone),
            function: self.calls[undone].kind.function().cloned(),
            result: match &self.calls[undone].stage {
                Stage::Finished(Outcome::Done(result)) => Some(result.clone()),
                _ => None,
            },
        });
        self.actions.push(Action::Execute(Box::new(AttemptSpec {
            run: self.id.clone(),
            run_options: self.run_options.clone(),
            step: call.name.clone(),
            entry: self.last_entry,
            function: options.function.clone(),
            effect: options.effect,
            reconcile,
            attempt: call.attempts,
            idempotency_key: self.idempotency_key(index),
            input: call.input.clone().unwrap_or_default(),
            need: self.run_options.need.filter(|_| !self.has_called_a_model && undone.is_none()),
            undone,
            timeout: options.timeout,
            may_change_worker: false,
        })));
    }

    /// Interrupts an attempt whose time is up, or else returns its deadline.
    pub(super) fn enforce_deadline(&mut self, index: usize, entry: u64, since: Time) -> Option<Time> {
        let call = &self.calls[index];
        let options = call.options().filter(|_| call.interrupt_cause.is_none())?;
        // Interrupting a side effect would leave its outcome unknown, so it gets a grace period.
        let stop_at = match options.effect {
            _ if !self.is_abandoned_or_closing(index) => None,
            Effect::None => Some(self.now),
            _ => self.closing.as_ref().map(|closing| closing.since.max(since) + GRACE_SECS),
        };
        let limits = [
            options.timeout.map(|timeout| (since + timeout, FailureKind::Timeout)),
            stop_at.map(|at| (at, FailureKind::Stopped)),
        ];
        let (due, why) = limits.into_iter().flatten().min_by_key(|(due, _)| *due)?;
        if due > self.now {
            return Some(due);
        }
        self.calls[index].interrupt_cause = Some(why);
        self.actions.push(Action::Interrupt(entry));
        None
    }

    /// Records the end of the job whose [`AttemptSpec::entry`] is `entry`. A duplicate report is ignored.
    pub fn report_attempt(&mut self, entry: u64, report: AttemptReport, now: Time) {
        let Some(&index) = self.in_flight.get(&entry) else { return };
        self.now = now;
        if report.calls > 0 {
            self.record(Event::Spent { step: self.calls[index].name.clone(), calls: report.calls, cost: report.cost });
        }
        // A result that cost money or cannot be reproduced must survive a crash, so store it before the code sees it.
        if self.calls[index].is_at_most_once() || report.acted || report.calls > 0 {
            self.actions.push(Action::Sync);
        }
        match self.calls[index].stage {
            Stage::Attempting { reconciling: true, .. } => self.record_reconcile(index, report.outcome),
            _ => self.record_attempt(index, report),
        }
        self.process_call(index);
        self.make_progress();
    }

    fn interruption_cause(&self, index: usize, closing: bool) -> (FailureKind, String) {
        let call = &self.calls[index];
        let timeout = call.options().and_then(|options| options.timeout).unwrap_or_default();
        match call.interrupt_cause {
            Some(FailureKind::Timeout) => (FailureKind::Timeout, format!("it timed out after {timeout} s")),
            Some(_) => (FailureKind::Stopped, "it was stopped".into()),
            None if closing || self.mode == WorkerMode::Draining => {
                (FailureKind::Stopped, "its worker was closed".into())
            }
            None => (FailureKind::Crash, "its worker was lost".into()),
        }
    }

    fn record_attempt(&mut self, index: usize, report: AttemptReport) {
        let step = self.calls[index].name.clone();
        let lingering = matches!(report.outcome, AttemptOutcome::Interrupted { lingering: true });
        let ((how, error), retryable, wait) = match report.outcome {
            AttemptOutcome::Done(result) => return self.record_with(Event::Completed { step }, Some(result)),
            AttemptOutcome::Refused(error) => ((FailureKind::Refused, error), false, None),
            AttemptOutcome::NotStarted(error) => ((FailureKind::NotStarted, error), true, None),
            AttemptOutcome::Failed { error, retryable, wait } => ((FailureKind::Error, error), retryable, wait),
            AttemptOutcome::Postponed { error, wait } => ((FailureKind::Limit, error), true, Some(wait)),
            AttemptOutcome::Interrupted { .. } => (self.interruption_cause(index, report.closing), true, None),
        };
        let at_most_once = report.acted || self.calls[index].is_at_most_once();
        let how = if at_most_once && how == FailureKind::Limit { FailureKind::Error } else { how };
        let (error, traceback) = (truncate_error(error), report.traceback.map(truncate_traceback));
        let is_bug = report.is_bug || how == FailureKind::NotStarted;
        self.record(Event::AttemptFailed { step, how, error, lingering, acted: report.acted, is_bug, traceback });
        match how {
            FailureKind::Refused => self.give_up(index, true),
            FailureKind::NotStarted => self.retry(index, true, None),
            _ if at_most_once => self.mark_in_doubt(index),
            _ => self.retry(index, retryable, wait),
        }
    }

    fn retry(&mut self, index: usize, retryable: bool, wait: Option<f64>) {
        let (call, random) = (&self.calls[index], self.random.f64());
        let (Some(options), Some((how, _)), counts) = (call.options(), &call.last_failure, call.counts) else { return };
        let postponed_secs = counts.first_postponed.map_or(0.0, |first| self.now - first);
        let delay = match how {
            _ if self.is_abandoned_or_closing(index) => return,
            FailureKind::Stopped => Some(0.0),
            FailureKind::NotStarted => {
                (self.has_other_workers && counts.not_started < MAX_NOT_STARTED).then_some(NOT_STARTED_DELAY_SECS)
            }
            FailureKind::Crash => (counts.crashes < MAX_CRASHES).then_some(0.0),
            FailureKind::Limit if counts.postponements > 2 && postponed_secs > MAX_POSTPONEMENT_SECS => None,
            FailureKind::Limit => {
                let backoff = 2_f64.powf(f64::from(counts.postponements) - 1.0).min(MAX_LIMIT_BACKOFF_SECS);
                Some(backoff.max(wait.filter(|wait| wait.is_finite()).unwrap_or_default()))
            }
            _ if retryable && counts.failures <= options.retry.max_retries => {
                Some(options.retry.delay(counts.failures, wait, random))
            }
            _ => None,
        };
        match delay {
            Some(delay) => self.record(Event::Scheduled { step: call.name.clone(), due: self.now + delay }),
            None => self.give_up(index, options.raises),
        }
    }

    fn last_error(&self, index: usize) -> &str {
        self.calls[index].last_failure.as_ref().map_or("", |(_, error)| error)
    }

    fn give_up(&mut self, index: usize, raise_in_code: bool) {
        let (call, error) = (&self.calls[index], self.last_error(index).to_owned());
        match call.undoes {
            Some(_) => self.ask(index, Reason::UndoFailed, format!("the undo failed: {error}"), None),
            None if raise_in_code && !call.is_bug => self.record(Event::Failed { step: call.name.clone(), error }),
            None => self.ask(index, Reason::Failed, format!("attempt {} failed: {error}", call.attempts.max(1)), None),
        }
    }

    fn mark_in_doubt(&mut self, index: usize) {
        let call = &self.calls[index];
        match call.options().is_some_and(|options| options.reconciles) {
            true => self.record(Event::Doubted { step: call.name.clone(), due: self.now }),
            false => self.ask_about_doubt(index, ""),
        }
    }

    fn ask_about_doubt(&mut self, index: usize, detail: &str) {
        let call = &self.calls[index];
        let key_has_expired = call.options().zip(call.maybe_applied_since).is_some_and(|(options, since)| {
            options.effect == Effect::Idempotent && self.now - since > options.key_ttl_secs()
        });
        let stale = if key_has_expired { ", and its key has expired" } else { "" };
        let lingering = if call.lingering { "; it may still be running" } else { "" };
        let message =
            format!("it may or may not have taken effect: {}{stale}{lingering}{detail}", self.last_error(index));
        self.ask(index, Reason::InDoubt, message, None);
    }

    fn record_reconcile(&mut self, index: usize, outcome: AttemptOutcome) {
        let step = self.calls[index].name.clone();
        let reconciled_event = |took_effect, error| Event::Reconciled { step: step.clone(), took_effect, error };
        let (error, retryable, wait) = match outcome {
            AttemptOutcome::Done(result) => {
                self.record(reconciled_event(Some(true), None));
                return self.record_with(Event::Completed { step }, Some(result));
            }
            AttemptOutcome::Refused(_) if self.calls[index].lingering => {
                ("it has not taken effect so far".into(), false, None)
            }
            AttemptOutcome::Refused(_) => {
                self.record(reconciled_event(Some(false), None));
                return self.retry(index, true, None);
            }
            AttemptOutcome::NotStarted(error) => (error, true, None),
            AttemptOutcome::Failed { error, retryable, wait } => (error, retryable, wait),
            AttemptOutcome::Postponed { error, wait } => (error, true, Some(wait)),
            AttemptOutcome::Interrupted { .. } => (self.interruption_cause(index, false).1, true, None),
        };
        self.record(reconciled_event(None, Some(truncate_error(error.clone()))));
        let (call, random) = (&self.calls[index], self.random.f64());
        let tries = call.counts.reconcile_attempts;
        match call.options().map(|options| options.retry).filter(|retry| retryable && tries <= retry.max_retries) {
            Some(retry) => self.record(Event::Doubted { step, due: self.now + retry.delay(tries, wait, random) }),
            None => self.ask_about_doubt(index, &format!("; reconcile: {}", truncate_error(error))),
        }
    }
}
