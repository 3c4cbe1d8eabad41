//! One turn of a run: the state machine applies new events, the code runs until it blocks, and the result is all that
//! the workflow must record and do. A turn has no side effects, so it can be lost or repeated.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::blob_store::BlobStore;
use super::messages::{JournalSegment, Mail, TurnInput, TurnOutput, WorkflowInput, to_json};
use super::progress::PROGRESS;
use super::turn_output::TurnDecision;
use super::worker::{BetweenTurns, CachedRun, TemporalWorker};
use crate::{
    AttemptOutcome, AttemptReport, Attribution, Command, Error, Event, HostCommand, Slot, Transition, WorkerLoss,
};

/// Well below Temporal's limit of 2,000 pending activities for each workflow.
const MAX_CONCURRENT_ATTEMPTS: usize = 200;
/// How long task code may wait for anything but a step, sleep, question or child before the run is parked.
const CODE_TIMEOUT: Duration = Duration::from_secs(60);

const REPLACED: Error = Error::Closed("a later turn has taken this one's place");

impl TemporalWorker {
    /// The body of the local activity. Temporal retries it on an error.
    pub async fn turn(&self, input: &str) -> Result<String, Error> {
        let mut turn_input: TurnInput = serde_json::from_str(input)?;
        let workflow_input =
            turn_input.history.as_ref().map(|(workflow_input, _)| WorkflowInput::read(workflow_input)).transpose()?;
        let first_input = workflow_input.as_ref().filter(|_| turn_input.is_first());
        turn_input.token = turn_input.token.or(first_input.and_then(|input| input.token));
        let Some((slot, mut saved)) = self.load_run(&turn_input, workflow_input.as_ref()).await? else {
            return Ok(to_json(&TurnOutput::default()));
        };

        let initial_mail = first_input.map(|input| input.mail.clone()).unwrap_or_default();
        let processed_mail = self.apply_input(slot, &turn_input, initial_mail, &mut saved.blobs).await?;
        self.run_code_until_blocked(slot).await?;
        let should_reassign = self.reassign_or_park(slot, &std::mem::take(&mut saved.declined_by)).await?;
        let now = (self.client.clock)();
        let decision =
            self.with_cached(slot, |cached| TurnDecision::take(cached, should_reassign, saved.created_at, now));
        let decision = decision.ok_or(REPLACED)?;
        let should_evict = decision.should_evict;
        self.publish_events(&decision);

        // A turn may be repeated with the same input. A random token identifies the repetition that was recorded.
        saved.token = fastrand::u64(..);
        let follow_ups = first_input.map(|input| input.follow_ups.clone()).unwrap_or_default();
        let output =
            TurnOutput { token: (!should_evict).then_some(saved.token), start: follow_ups, ..TurnOutput::default() };
        let output =
            self.build_output(output, decision, processed_mail, &turn_input, workflow_input, &mut saved).await?;
        saved.since = Instant::now();
        self.with_cache(|cache| match should_evict {
            true => cache.evict(slot),
            false => cache.with_cached(slot, |cached| cached.between_turns = Some(saved)).unwrap_or_default(),
        });
        Ok(to_json(&output))
    }

    /// Finds the run in the cache, or loads it from its history. `None` if the history is needed but was not sent.
    async fn load_run(
        &self,
        turn_input: &TurnInput,
        workflow_input: Option<&WorkflowInput>,
    ) -> Result<Option<(Slot, BetweenTurns)>, Error> {
        let cached = self.with_cache(|cache| {
            let slot = *cache.slots.get(&turn_input.run)?;
            let between_turns = &mut cache.cached_runs.get_mut(&slot)?.between_turns;
            Some((slot, between_turns.take_if(|saved| Some(saved.token) == turn_input.token)?))
        });
        let (None, Some(workflow_input), Some((_, turns))) = (&cached, workflow_input, &turn_input.history) else {
            return Ok(cached);
        };
        let mut blobs = self.client.server.blobs(&turn_input.run);
        let journal = JournalSegment::from_history(workflow_input, turns, &mut blobs).await?;
        let (mut run, head) = journal.load_run(&turn_input.run, workflow_input, &mut blobs).await?;
        run.set_other_workers(true);
        let slot = self.with_cache(|cache| cache.admit(run, self.settings.concurrency));
        let (created_at, declined_by) = (workflow_input.created_at, journal.declined_by);
        Ok(Some((slot, BetweenTurns { token: 0, since: Instant::now(), head, blobs, created_at, declined_by })))
    }

    /// If the code does not match the journal, parks the run or returns `true` to offer it to another worker.
    async fn reassign_or_park(&self, slot: Slot, declined_by: &[u64]) -> Result<bool, Error> {
        let task = self.with_cached(slot, |CachedRun { run, .. }| {
            run.code_cannot_continue().then(|| run.run_options().task.clone())
        });
        let Some(task) = task.ok_or(REPLACED)? else { return Ok(false) };
        let should_reassign = self.has_untried_worker(&task, declined_by).await;
        if !should_reassign {
            self.with_cached(slot, |cached| cached.run.park_after_all_workers_tried());
        }
        Ok(should_reassign)
    }

    /// Applies mail and attempt reports to the run. Returns each signal's id, with the reason if it was refused.
    async fn apply_input(
        &self,
        slot: Slot,
        turn_input: &TurnInput,
        mut mail: Vec<Mail>,
        blobs: &mut BlobStore,
    ) -> Result<Vec<(u64, Option<String>)>, Error> {
        let is_reopened = !mail.is_empty();
        mail.extend(turn_input.mail.iter().filter_map(|signal| serde_json::from_str(signal).ok()));
        let (mut reports, mut commands) = (Vec::<(u64, AttemptReport)>::new(), Vec::new());
        for (id, report) in &turn_input.ended {
            let report: AttemptReport = match report.as_deref().map(serde_json::from_str) {
                Some(Ok(report)) => blobs.unpack(&report).await?,
                // A dead worker cannot be told apart from one that is disconnected and still running.
                _ => AttemptReport { emitted: true, ..AttemptOutcome::Interrupted { lingering: true }.into() },
            };
            if report.emitted {
                blobs.track_pages(&[PROGRESS.into()]);
            }
            reports.extend(id.parse().ok().map(|entry| (entry, report)));
        }
        for mail in mail {
            commands.extend(blobs.command(&mail).await?.map(|command| (mail.id, command)));
        }
        commands.extend(
            turn_input.cancelled.then(|| (0, Command::Cancel(Attribution::automatic("a request to Temporal")))),
        );
        let now = (self.client.clock)();
        let processed_mail = self.with_cached(slot, |cached| {
            let run = &mut cached.run;
            run.limit_attempts(if turn_input.draining { 0 } else { MAX_CONCURRENT_ATTEMPTS });
            // Apply answers and events before timers fire, since a deadline may have passed while they waited for a
            // worker. Cancels keep their order among the answers, since a later answer may be for an item that a
            // cancel opens.
            let last_answer =
                commands.iter().rposition(|(_, command)| matches!(command, Command::Answer(_) | Command::Send(_)));
            let answers = commands.extract_if(..last_answer.map_or(0, |last| last + 1), |(_, command)| {
                matches!(command, Command::Answer(_) | Command::Send(_) | Command::Cancel(_))
            });
            let mut processed_mail: Vec<_> = answers.map(|(id, answer)| (id, run.deliver(answer, now))).collect();
            if !run.is_resumed() {
                run.resume(WorkerLoss::None, now);
            }
            run.tick(now);
            reports.into_iter().for_each(|(entry, report)| run.report_attempt(entry, report, now));
            cached.blocked = false;
            processed_mail.extend(commands.into_iter().map(|(id, command)| match command {
                // The run's pages are being released, so it can be retried only in a new execution.
                Command::Retry(_) if run.state().is_final() && !is_reopened => {
                    (id, Some("the run has just ended; try again".into()))
                }
                command => (id, run.deliver(command, now)),
            }));
            processed_mail
        });
        processed_mail.ok_or(REPLACED)
    }

    async fn run_code_until_blocked(&self, slot: Slot) -> Result<(), Error> {
        let deadline = Instant::now() + CODE_TIMEOUT;
        loop {
            let changed = self.with_cache(|cache| {
                let cached = cache.cached_runs.get_mut(&slot).ok_or(REPLACED)?;
                let is_waiting = cached.blocked && cached.run.code_has_requests_or_result();
                let Some(probe) = cached.run.delivery_count().filter(|_| !is_waiting) else { return Ok(None) };
                if !cached.blocked && !std::mem::replace(&mut cached.awaiting_blocked_report, true) {
                    cache.commands.push(HostCommand::Probe { slot, probe });
                }
                Ok::<_, Error>(Some(cached.changed.clone()))
            })?;
            let Some(changed) = changed else { return Ok(()) };
            if timeout_at(deadline, changed.notified()).await.is_err() {
                let why =
                    format!("its code has waited for {} s for something that is not a step", CODE_TIMEOUT.as_secs());
                self.with_cached(slot, |cached| cached.run.park_for_bug(why, None, (self.client.clock)()));
            }
        }
    }

    fn publish_events(&self, TurnDecision { commit, view, .. }: &TurnDecision) {
        let flag = format!("--temporal {}", self.client.server.address);
        self.with_cache(|cache| {
            cache.commands.extend(commit.opened_items().filter_map(|item| HostCommand::warning_for(item, &flag)));
            for entry in &commit.entries {
                if let Event::Entered { state } = entry.event {
                    let transition = Transition { run: view.id.clone(), task: view.task.clone(), state, at: entry.at };
                    self.publish(cache, transition);
                }
            }
        });
    }
}
