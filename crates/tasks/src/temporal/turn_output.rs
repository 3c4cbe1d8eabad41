//! Packs what a turn has decided into what its workflow records and does.

use serde_json::value::RawValue;
use tidegate_policy::Time;

use super::blob_store::{BlobStore, PAGE};
use super::messages::{
    Activity, ActivityInput, ActivityKind, ActivityWork, End, InitialState, JournalSegment, Memo, TurnInput,
    TurnOutput, WorkflowInput, summary, text,
};
use super::worker::{BetweenTurns, TemporalWorker};
use crate::{Commit, Effect, Error, Event, Job, Outcome, Run, RunView, State};

/// Bytes of a turn's leaf, and of all its steps' inputs, that stay in the history.
const INLINE_LEAF: usize = 32 << 10;
const INLINE_INPUTS: usize = 256 << 10;
const INLINE_ERRAND: usize = 8 << 10;
/// How often Temporal gives out a claimed step.
const MAX_DELIVERIES: u32 = 5;
/// A webhook that is down must not fill a workflow's input.
const MOST_NOTICES_CARRIED: usize = 50;
/// Timers are set no further off than this many seconds, and set again.
const LONGEST_TIMER: f64 = 365.0 * 86_400.0;

/// What a turn has decided, before it is packed.
pub(super) struct TurnDecision {
    pub commit: Commit,
    jobs: Vec<Job>,
    interrupts: Vec<u64>,
    pub view: RunView,
    outcome: Option<Outcome>,
    parked: bool,
    /// It is to be offered to another worker.
    moves: bool,
    wake: Option<Time>,
    /// It cannot go on from what is in memory.
    pub leaves: bool,
}

impl TurnDecision {
    pub fn take(
        run: &mut Run,
        jobs: Vec<Job>,
        interrupts: Vec<u64>,
        moves: bool,
        created_at: Time,
        now: Time,
    ) -> TurnDecision {
        let (commit, view) = (run.commit(), run.view(created_at, now));
        let leaves = view.state.is_final() || !(run.has_code() || run.is_closing());
        let restarts = leaves && !view.state.is_final() && !run.is_parked() && !moves;
        let wake = if restarts { Some(now) } else { run.next_timer() };
        TurnDecision {
            commit,
            jobs,
            interrupts,
            view,
            outcome: run.outcome(),
            parked: run.is_parked(),
            moves,
            wake,
            leaves,
        }
    }
}

impl TemporalWorker {
    fn activity(
        &self,
        id: String,
        kind: ActivityKind,
        summary: String,
        run: &crate::Name,
        work: ActivityWork,
    ) -> Activity {
        let attempts = if matches!(work, ActivityWork::ClaimedStep { .. }) { MAX_DELIVERIES } else { kind.attempts() };
        let payload = text(&ActivityInput { run: run.clone(), work });
        Activity { id, kind, summary, payload, attempts, lease: self.settings.lease.as_secs_f64() }
    }

    async fn activities(
        &self,
        decided: &mut TurnDecision,
        blobs: &mut BlobStore,
        number: u64,
    ) -> Result<Vec<Activity>, Error> {
        let (run, mut activities, mut room) = (&decided.view.id, Vec::new(), INLINE_INPUTS);
        for mut job in std::mem::take(&mut decided.jobs) {
            let input = blobs.pack(&std::mem::take(&mut job.input), room.min(PAGE)).await?;
            let summary = format!("{}{}", summary(&job.step), if job.reconcile { " (reconcile)" } else { "" });
            let (is_claimed, packed) = (job.effect == Effect::AtMostOnce, blobs.pack(&job, INLINE_ERRAND).await?);
            let work = match is_claimed {
                true => ActivityWork::ClaimedStep { job: packed, input },
                false => ActivityWork::Step { job: packed, input },
            };
            let activity = self.activity(job.entry.to_string(), ActivityKind::Step, summary, run, work);
            room = room.saturating_sub(activity.payload.len()).max(1024);
            activities.push(activity);
        }
        let Commit { letters, items, .. } = &decided.commit;
        if !letters.is_empty() {
            let work = ActivityWork::Letters(blobs.pack(letters, INLINE_ERRAND).await?);
            activities.push(self.activity(
                format!("letters-{number}"),
                ActivityKind::Errand,
                "Tell children or parent".into(),
                run,
                work,
            ));
        }
        if decided.moves {
            let (id, summary) = (format!("move-{:x}", fastrand::u64(..)), "Offer the run to another worker".into());
            activities.push(self.activity(id, ActivityKind::Errand, summary, run, ActivityWork::Move));
        }
        let opened: Vec<_> = items.iter().filter_map(|(_, item)| item.as_ref()).collect();
        if !opened.is_empty() && self.settings.announce.is_some() {
            let work = ActivityWork::Announce(blobs.pack(&opened, INLINE_ERRAND).await?);
            activities.push(self.activity(
                format!("webhook-{number}"),
                ActivityKind::Notice,
                "Call the webhook".into(),
                run,
                work,
            ));
        }
        Ok(activities)
    }

    pub(super) async fn direct(
        &self,
        mut directions: TurnOutput,
        mut decided: TurnDecision,
        read: Vec<(u64, Option<String>)>,
        news: &TurnInput,
        opening: Option<WorkflowInput>,
        BetweenTurns { head, blobs, .. }: &mut BetweenTurns,
    ) -> Result<TurnOutput, Error> {
        let mut leaf = JournalSegment {
            read,
            declined_by: decided.moves.then_some(self.id).into_iter().collect(),
            ..JournalSegment::default()
        };
        for entry in &decided.commit.entries {
            let (line, stored) = head.append(&news.run, entry);
            leaf.lines.push((head.hash.clone(), RawValue::from_string(line)?));
            leaf.values.extend(stored.zip(entry.value.clone()));
        }
        directions.start.extend(self.activities(&mut decided, blobs, head.entries).await?);
        let TurnDecision { commit, interrupts, view, outcome, parked, wake, .. } = decided;
        directions.cancel = interrupts.iter().map(u64::to_string).collect();
        directions.wake = wake.map(|due| (due, (due - (self.client.clock)()).min(LONGEST_TIMER)));
        directions.end = match outcome {
            Some(Outcome::Done(result)) => Some(End::Complete(text(&blobs.pack(&result, PAGE).await?))),
            _ if view.state.is_final() => {
                let kind = if view.state == State::Cancelled { "Cancelled" } else { "Failed" };
                Some(End::Fail { kind: kind.into(), message: view.error.clone().unwrap_or_default() })
            }
            _ => None,
        };
        let is_news = |event: &Event| matches!(event, Event::Entered { .. } | Event::Parked(_) | Event::Unparked);
        // Continuing as new brings back the memo that the run was started with.
        let is_first = news.history.as_ref().is_some_and(|(_, turns)| turns.is_empty());
        directions.memo = (is_first || commit.entries.iter().any(|entry| is_news(&entry.event)))
            .then(|| text(&Memo { run: view, parked }));
        (leaf.items, leaf.pages) = (commit.items, std::mem::take(&mut blobs.fresh));
        directions.leaf = Some(blobs.pack(&leaf, INLINE_LEAF).await?);

        let handover = news.handover.as_ref().zip(opening).zip(news.history.as_ref());
        if let Some(((errands, opening), (_, turns))) = handover.filter(|_| directions.end.is_none()) {
            let mut journal =
                JournalSegment { earlier: opening.journal(), ..JournalSegment::of_turns(turns, blobs).await? };
            journal.extend(leaf);
            (journal.read, journal.pages) = (Vec::new(), blobs.known.iter().cloned().collect());
            let (mut notices, errands): (Vec<_>, Vec<_>) = errands
                .iter()
                .chain(&directions.start)
                .cloned()
                .partition(|errand| errand.kind == ActivityKind::Notice);
            let errands = errands
                .into_iter()
                .chain(notices.drain(notices.len().saturating_sub(MOST_NOTICES_CARRIED)..))
                .collect();
            let past = InitialState::Journal(blobs.pack(&journal, 0).await?);
            directions.end = Some(End::Continue(text(&WorkflowInput {
                past,
                mail: Vec::new(),
                errands,
                token: directions.token,
                ..opening
            })));
            directions.wake = None;
        } else if directions.end.is_some() && !blobs.known.is_empty() {
            let work = ActivityWork::Release(blobs.pack(&blobs.known.clone(), INLINE_ERRAND).await?);
            directions.release = Some(self.activity(
                "release".into(),
                ActivityKind::Errand,
                "Release large values".into(),
                &news.run,
                work,
            ));
        }
        Ok(directions)
    }
}
