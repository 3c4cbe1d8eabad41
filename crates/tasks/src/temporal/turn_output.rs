//! Converts a turn's decisions into the output that the workflow records and acts on.

use serde_json::value::RawValue;
use tidegate_policy::Time;

use super::blob_store::{BlobStore, PAGE_BYTES};
use super::messages::{
    Activity, ActivityInput, ActivityKind, ActivityWork, End, InitialState, JournalSegment, Memo, TurnInput,
    TurnOutput, WorkflowInput, summary, to_json,
};
use super::worker::{BetweenTurns, CachedRun, TemporalWorker};
use crate::{AttemptSpec, Commit, Effect, Error, Event, Name, Outcome, RunView, State};

/// Bytes kept inline in the history for a turn's journal segment, for all its steps' inputs, and for any other activity
/// payload. The rest goes to blob pages.
const INLINE_SEGMENT_BYTES: usize = 32 << 10;
const INLINE_INPUT_BYTES: usize = 256 << 10;
const INLINE_PAYLOAD_BYTES: usize = 8 << 10;
/// How many times Temporal may deliver a claimed step.
const MAX_DELIVERIES: u32 = 5;
/// About a day of retries.
const MAX_WEBHOOK_ATTEMPTS: u32 = 1440;
/// The most webhook calls carried over on continue-as-new, so that an outage cannot fill the workflow's input.
const MAX_CARRIED_WEBHOOKS: usize = 50;
/// A longer wait is split into timers of at most this length.
const MAX_TIMER_SECS: f64 = 365.0 * 86_400.0;

pub(super) struct TurnDecision {
    pub commit: Commit,
    jobs: Vec<AttemptSpec>,
    interrupts: Vec<u64>,
    pub view: RunView,
    outcome: Option<Outcome>,
    parked: bool,
    /// The run is to be offered to another worker.
    should_reassign: bool,
    wake: Option<Time>,
    /// The run cannot continue from its state in memory, so it is evicted from the cache.
    pub should_evict: bool,
}

impl TurnDecision {
    pub fn take(cached: &mut CachedRun, should_reassign: bool, created_at: Time, now: Time) -> TurnDecision {
        let run = &mut cached.run;
        let (jobs, interrupts) = (std::mem::take(&mut cached.jobs), std::mem::take(&mut cached.interrupts));
        let (commit, view) = (run.take_commit(), run.view(created_at, now));
        let should_evict = view.state.is_final() || !(run.is_executing() || run.is_closing());
        let must_replay_now = should_evict && !view.state.is_final() && !run.is_parked() && !should_reassign;
        let wake = if must_replay_now { Some(now) } else { run.next_timer() };
        let (outcome, parked) = (run.outcome(), run.is_parked());
        TurnDecision { commit, jobs, interrupts, view, outcome, parked, should_reassign, wake, should_evict }
    }
}

impl TemporalWorker {
    fn activity(&self, run: &Name, id: String, summary: impl Into<String>, work: ActivityWork) -> Activity {
        let (kind, attempts) = match work {
            ActivityWork::Step { .. } => (ActivityKind::Step, 1),
            ActivityWork::ClaimedStep { .. } => (ActivityKind::Step, MAX_DELIVERIES),
            ActivityWork::CallWebhook(_) => (ActivityKind::Webhook, MAX_WEBHOOK_ATTEMPTS),
            ActivityWork::SendMessages(_) | ActivityWork::Release(_) | ActivityWork::Move => {
                (ActivityKind::FollowUp, 0)
            }
        };
        let payload = to_json(&ActivityInput { run: run.clone(), work });
        Activity { id, kind, summary: summary.into(), payload, attempts, lease: self.settings.lease.as_secs_f64() }
    }

    async fn activities(
        &self,
        decision: &mut TurnDecision,
        blobs: &mut BlobStore,
        number: u64,
    ) -> Result<Vec<Activity>, Error> {
        let (run, mut activities, mut inline_budget) = (&decision.view.id, Vec::new(), INLINE_INPUT_BYTES);
        for mut job in std::mem::take(&mut decision.jobs) {
            let input = blobs.pack(&std::mem::take(&mut job.input), inline_budget.min(PAGE_BYTES)).await?;
            let summary = format!("{}{}", summary(&job.step), if job.reconcile { " (reconcile)" } else { "" });
            let packed = blobs.pack(&job, INLINE_PAYLOAD_BYTES).await?;
            let work = match job.effect == Effect::AtMostOnce {
                true => ActivityWork::ClaimedStep { job: packed, input },
                false => ActivityWork::Step { job: packed, input },
            };
            let activity = self.activity(run, job.entry.to_string(), summary, work);
            inline_budget = inline_budget.saturating_sub(activity.payload.len()).max(1024);
            activities.push(activity);
        }
        let messages = &decision.commit.messages;
        if !messages.is_empty() {
            let work = ActivityWork::SendMessages(blobs.pack(messages, INLINE_PAYLOAD_BYTES).await?);
            activities.push(self.activity(run, format!("letters-{number}"), "Tell children or parent", work));
        }
        if decision.should_reassign {
            let id = format!("move-{:x}", fastrand::u64(..));
            activities.push(self.activity(run, id, "Offer the run to another worker", ActivityWork::Move));
        }
        let opened: Vec<_> = decision.commit.opened_items().collect();
        if !opened.is_empty() && self.settings.notify.is_some() {
            let work = ActivityWork::CallWebhook(blobs.pack(&opened, INLINE_PAYLOAD_BYTES).await?);
            activities.push(self.activity(run, format!("webhook-{number}"), "Call the webhook", work));
        }
        Ok(activities)
    }

    pub(super) async fn build_output(
        &self,
        mut output: TurnOutput,
        mut decision: TurnDecision,
        processed_mail: Vec<(u64, Option<String>)>,
        turn_input: &TurnInput,
        workflow_input: Option<WorkflowInput>,
        BetweenTurns { head, blobs, .. }: &mut BetweenTurns,
    ) -> Result<TurnOutput, Error> {
        let mut segment = JournalSegment {
            processed_mail,
            declined_by: decision.should_reassign.then_some(self.id).into_iter().collect(),
            ..JournalSegment::default()
        };
        for entry in &decision.commit.entries {
            let (line, stored) = head.append(&turn_input.run, entry);
            segment.lines.push((head.hash.clone(), RawValue::from_string(line)?));
            segment.values.extend(stored.zip(entry.value.clone()));
        }
        output.start.extend(self.activities(&mut decision, blobs, head.entries).await?);
        let TurnDecision { commit, interrupts, view, outcome, parked, wake, .. } = decision;
        output.cancel = interrupts.iter().map(u64::to_string).collect();
        output.wake = wake.map(|due| (due, (due - (self.client.clock)()).min(MAX_TIMER_SECS)));
        output.end = match outcome {
            Some(Outcome::Done(result)) => Some(End::Complete(to_json(&blobs.pack(&result, PAGE_BYTES).await?))),
            _ if view.state.is_final() => {
                let kind = if view.state == State::Cancelled { "Cancelled" } else { "Failed" };
                Some(End::Fail { kind: kind.into(), message: view.error.clone().unwrap_or_default() })
            }
            _ => None,
        };
        let changes_memo = |event: &Event| matches!(event, Event::Entered { .. } | Event::Parked(_) | Event::Unparked);
        // Continuing as new resets the memo to its initial value, so an execution's first turn always writes it.
        output.memo = (turn_input.is_first() || commit.entries.iter().any(|entry| changes_memo(&entry.event)))
            .then(|| to_json(&Memo { run: view, parked }));
        (segment.items, segment.pages) = (commit.items, std::mem::take(&mut blobs.new_pages));
        output.segment = Some(blobs.pack(&segment, INLINE_SEGMENT_BYTES).await?);

        let handover = turn_input.handover.as_ref().zip(workflow_input).zip(turn_input.history.as_ref());
        if let Some(((follow_ups, workflow_input), (_, turns))) = handover.filter(|_| output.end.is_none()) {
            let mut journal =
                JournalSegment { earlier: workflow_input.journal(), ..JournalSegment::from_turns(turns, blobs).await? };
            journal.extend(segment);
            (journal.processed_mail, journal.pages) = (Vec::new(), blobs.known.iter().cloned().collect());
            let unfinished = follow_ups.iter().chain(&output.start).cloned();
            let (mut webhooks, mut follow_ups): (Vec<_>, Vec<_>) =
                unfinished.partition(|follow_up| follow_up.kind == ActivityKind::Webhook);
            follow_ups.extend(webhooks.drain(webhooks.len().saturating_sub(MAX_CARRIED_WEBHOOKS)..));
            let initial_state = InitialState::Journal(blobs.pack(&journal, 0).await?);
            let next = WorkflowInput { initial_state, mail: vec![], follow_ups, token: output.token, ..workflow_input };
            output.end = Some(End::Continue(to_json(&next)));
            output.wake = None;
        } else if output.end.is_some() && !blobs.known.is_empty() {
            let work = ActivityWork::Release(blobs.pack(&blobs.known.clone(), INLINE_PAYLOAD_BYTES).await?);
            output.release = Some(self.activity(&turn_input.run, "release".into(), "Release large values", work));
        }
        Ok(output)
    }
}
