//! Tracks each job (a background response, a batch or a hosted session) until the provider reports its cost.
//!
//! Jobs are kept in the limiter state, so they survive a restart. Any reply about a job can settle it, whether to a
//! caller's request or to Tidegate's own poll.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidegate_policy::{Amount, Budget, CallId, Charge, Job, Time, Usage, output_of_cut_call};
use tidegate_wire::{ReplySummary, WorkState};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::batch::cost_of_batch;
use super::history::Payer;
use super::poll::{PollError, RequestTemplate, StoredRequestTemplate, is_plain_id};
use super::{Biller, Billing};
use crate::caller::Caller;
use crate::event::Observers;
use crate::hash::short_hash;
use crate::route::{Target, label};
use crate::tracker::CallTracker;
use crate::{CallInfo, CallObserver, Event};

/// Once this many jobs are tracked, a new job is charged its worst-case cost at once.
pub(super) const MAX_JOBS: usize = 100_000;
/// Seconds until a job is first polled. Each later interval is a fifth of the job's age, up to a maximum.
const FIRST_POLL_SECS: f64 = 2.0;
const MAX_POLL_SECS: f64 = 60.0;
const MAX_BATCH_POLL_SECS: f64 = 300.0;
/// Seconds for which a provider may report a job as not found before the job is charged its worst-case cost.
const NOT_FOUND_TIMEOUT_SECS: f64 = 600.0;
/// The poller closes a job this many seconds before it expires, because expiry in the limiter reports no charge.
const EXPIRY_MARGIN_SECS: f64 = 60.0;
/// The longest that a deletion waits for jobs to be settled.
const MAX_DELETION_DELAY: Duration = Duration::from_secs(30);
const DAY_SECS: f64 = 86_400.0;

/// Creates an observer for a job whose call was made before a restart, or on another replica.
pub type CallObserverFactory = Box<dyn Fn() -> Option<Arc<dyn CallObserver>> + Send + Sync>;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum JobKind {
    Background,
    Batch,
    Session,
}

impl JobKind {
    /// Seconds without new work after which a job expires.
    pub(super) fn ttl_secs(self) -> f64 {
        match self {
            JobKind::Background => DAY_SECS,
            JobKind::Batch => 3.0 * DAY_SECS,
            JobKind::Session => 30.0 * DAY_SECS,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct JobDetails {
    kind: JobKind,
    /// The provider's name and kind. The name is not enough, since all providers created by `--upstream` share one.
    provider: (String, String),
    model: String,
    /// The job's path at the provider.
    path: String,
    #[serde(rename = "connection")]
    template: StoredRequestTemplate,
    tenant: u64,
    /// A hash of the API key that the caller presented.
    credential: u64,
    #[serde(rename = "key")]
    tidegate_key_name: Option<String>,
    #[serde(default)]
    team: Option<String>,
    agent: Option<String>,
    task: Option<String>,
    started: Time,
    #[serde(rename = "most")]
    worst_case: Usage,
}

/// A job whose id has not arrived from the provider yet.
#[derive(Clone)]
pub(crate) struct NewJob {
    details: JobDetails,
    template: RequestTemplate,
}

struct TrackedJob {
    /// Uses the same version of the settings as `template`, since a reload can change the providers' indexes.
    biller: Option<Biller>,
    template: Option<RequestTemplate>,
    wake: Arc<Notify>,
    /// The job is a batch that has ended, and its results have not been read yet.
    has_unread_results: bool,
}

#[derive(Default)]
pub(crate) struct JobTracker {
    tracked: Mutex<HashMap<u64, TrackedJob>>,
    /// Jobs from before a restart that need their caller's API key for polling, by its hash and the provider's index.
    awaiting_api_key: Mutex<HashMap<(u64, usize), Vec<u64>>>,
    pub observer_factory: Mutex<Option<CallObserverFactory>>,
}

/// The `key` by which a job is looked up. Only the id's last segment is hashed, as Gemini's are like `batches/123`.
pub(super) fn job_key(id: &str) -> u64 {
    short_hash([id.rsplit('/').next().unwrap_or(id).as_bytes()])
}

impl NewJob {
    pub fn new(billing: &Billing, kind: JobKind, target: &Target, caller: &Caller, worst_case: Usage) -> NewJob {
        let template = RequestTemplate::for_target(target);
        let details = JobDetails {
            kind,
            provider: (target.provider.id().into(), target.provider.kind.name().into()),
            model: target.model.clone(),
            path: target.uri.path().trim_end_matches('/').to_owned(),
            template: template.stored(billing),
            tenant: caller.tenant,
            credential: caller.credential,
            tidegate_key_name: caller.grant.as_ref().map(|grant| grant.name.clone()),
            team: caller.team().map(Into::into),
            agent: caller.shown_agent().map(Into::into),
            task: caller.task.clone(),
            started: billing.limiter.now(),
            worst_case,
        };
        NewJob { details, template }
    }

    pub fn worst_case(&self) -> Usage {
        self.details.worst_case
    }

    /// The job's path at the provider, derived from the path that created it.
    fn path_of(&self, id: &str) -> String {
        let path = &*self.details.path;
        let before = |part: &str| path.rfind(part).map(|at| &path[..at]);
        match self.details.kind {
            JobKind::Session => {
                format!("{}/sessions/{id}", before("/sessions").or(before("/deployments/")).unwrap_or(path))
            }
            _ => format!("{}/{id}", before("/models/").or(before("/tunedModels/")).unwrap_or(path)),
        }
    }

    /// Replaces `call`'s budget hold with the job. Returns whether the job can be tracked.
    pub fn open(self, id: &str, biller: &Biller, call: CallId, budgets: &[Budget], max_cost: Amount) -> bool {
        let billing = &biller.billing;
        let model = biller.target.split_once('/').map_or("", |(_, model)| model).to_owned();
        let details = JobDetails { path: self.path_of(id), model, ..self.details };
        let job = Job {
            spenders: budgets.iter().map(|budget| budget.spender.clone()).collect(),
            max_cost,
            charged: Amount::default(),
            is_over: false,
            expires: billing.limiter.now() + details.kind.ttl_secs(),
            details: serde_json::to_string(&details).expect("plain data written to memory"),
        };
        let opened = is_plain_id(id).then(|| billing.limiter.open_job(call, job_key(id), job, MAX_JOBS)).flatten();
        opened.map(|key| billing.start_polling(key, Some((biller.clone(), self.template)))).is_some()
    }
}

/// A job that a request's path names.
pub(crate) struct NamedJob {
    pub key: u64,
    /// The reply will describe the job itself, not a sub-resource of it.
    pub is_job_itself: bool,
    /// The index of the provider that runs the job. `None` if the job belongs to another tenant.
    pub own_job_provider: Option<usize>,
}

impl Billing {
    fn job(&self, key: u64) -> Option<(Job, JobDetails)> {
        let job = self.limiter.limiter_state().spend().job(key)?.clone();
        serde_json::from_str(&job.details).ok().map(|details| (job, details))
    }

    fn unfinished_job(&self, key: u64) -> Option<(Job, JobDetails)> {
        self.job(key).filter(|(job, _)| !job.is_over)
    }

    fn provider_of(&self, JobDetails { provider: (name, kind), .. }: &JobDetails) -> Option<usize> {
        self.settings.providers.iter().position(|provider| provider.id() == **name && provider.kind.name() == kind)
    }

    pub(crate) fn job_named_by(&self, path: &str, caller: &Caller) -> Option<NamedJob> {
        let mut segments = path.trim_end_matches('/').rsplit(['/', ':']).take(4).enumerate();
        let (position, key, details) =
            segments.find_map(|(position, id)| Some((position, job_key(id), self.job(job_key(id))?.1)))?;
        let collection = path.trim_end_matches('/').rsplit(['/', ':']).nth(position + 1);
        if collection != details.path.rsplit('/').nth(1) {
            return None;
        }
        let provider = self.provider_of(&details);
        Some(NamedJob {
            key,
            is_job_itself: position == 0 || (position == 1 && path.ends_with("cancel")),
            own_job_provider: provider.filter(|_| details.tenant == caller.tenant),
        })
    }

    /// Resumes polling the jobs that were open when this replica started.
    pub(crate) fn resume_jobs(self: &Arc<Self>) {
        let open: Vec<_> =
            self.limiter.limiter_state().spend().jobs().filter(|(_, job)| !job.is_over).map(|(key, _)| key).collect();
        for key in open {
            self.start_polling(key, None);
            if let Some((_, details)) = self.job(key).filter(|(_, details)| details.template.needs_callers_key)
                && let Some(provider) = self.provider_of(&details)
            {
                self.jobs.awaiting_api_key.lock().entry((details.credential, provider)).or_default().push(key);
            }
        }
    }

    /// Lets jobs that were waiting for this caller's API key since a restart be polled again.
    pub(crate) fn resume_jobs_with_api_key(self: &Arc<Self>, caller: &Caller, target: &Target) {
        let waiting = self.jobs.awaiting_api_key.lock().remove(&(caller.credential, target.provider_index));
        waiting.into_iter().flatten().for_each(|key| self.note_job_accessed(key, target, true));
    }

    /// Settles jobs before a DELETE, which may remove the only record of their cost: a job, or a batch's results.
    pub(crate) async fn settle_jobs_before_deletion(self: &Arc<Self>, caller: &Caller, named: Option<&NamedJob>) {
        let mut keys: Vec<u64> = named.map(|job| job.key).into_iter().collect();
        keys.extend(self.jobs.tracked.lock().iter().filter(|(_, job)| job.has_unread_results).map(|(key, _)| *key));
        let settle_all = async {
            for key in keys {
                if let Some((_, details)) = self.unfinished_job(key)
                    && details.tenant == caller.tenant
                    && let Some((biller, Some(template))) = self.biller_and_template(key, &details)
                    && let Ok(json) = template.get(&biller.billing, &details.path).await
                {
                    let _ = self.settle_job(key, &ReplySummary::of(&json), true).await;
                }
            }
        };
        let _ = timeout(MAX_DELETION_DELAY, settle_all).await;
    }

    /// Notes that a caller has accessed the job, so that later polls use this caller's API key. If `is_new_work`, also
    /// extends the job's expiry and wakes its poller.
    pub(crate) fn note_job_accessed(self: &Arc<Self>, key: u64, target: &Target, is_new_work: bool) {
        let Some((job, details)) = self.unfinished_job(key) else { return };
        if self.provider_of(&details) != Some(target.provider_index) {
            return;
        }
        if is_new_work {
            let expires = self.limiter.now() + details.kind.ttl_secs();
            self.limiter.update_job(key, |_, _| Job { expires, ..job });
        }
        self.start_polling(key, None);
        if let Some(tracked_job) = self.jobs.tracked.lock().get_mut(&key) {
            tracked_job.template = Some(RequestTemplate::for_target(target));
            if let Some(biller) = &mut tracked_job.biller {
                (biller.billing, biller.provider) = (self.clone(), target.provider_index);
            }
            if is_new_work {
                tracked_job.wake.notify_one();
            }
        }
    }

    fn start_polling(self: &Arc<Self>, key: u64, known: Option<(Biller, RequestTemplate)>) {
        let (wake, (biller, template)) = (Arc::new(Notify::new()), known.unzip());
        let mut tracked = self.jobs.tracked.lock();
        if tracked.contains_key(&key) {
            return;
        }
        tracked.insert(key, TrackedJob { biller, template, wake: wake.clone(), has_unread_results: false });
        let billing = self.clone();
        tokio::spawn(async move {
            billing.shutdown.run_until_cancelled(billing.poll_job(key, &wake)).await;
            billing.jobs.tracked.lock().remove(&key);
        });
    }

    /// The job's biller, and the request template for polling it if there is one.
    fn biller_and_template(
        self: &Arc<Self>,
        key: u64,
        details: &JobDetails,
    ) -> Option<(Biller, Option<RequestTemplate>)> {
        let mut tracked = self.jobs.tracked.lock();
        let tracked_job = tracked.get_mut(&key)?;
        if tracked_job.biller.is_none() {
            let index = self.provider_of(details)?;
            let provider = &self.settings.providers[index];
            let restored = || RequestTemplate::restore(&details.template, self, index);
            tracked_job.template = tracked_job.template.take().or_else(restored);
            tracked_job.biller = Some(Biller {
                billing: self.clone(),
                provider: index,
                target: label(&provider.name, &details.model),
                price: self.settings.price_of(provider, &details.model),
                payer: Payer::new(
                    details.team.as_deref(),
                    details.tidegate_key_name.as_deref(),
                    details.agent.as_deref(),
                ),
                observers: Observers { observer: self.observer.clone(), call_observer: None },
                tracker: CallTracker::default(),
            });
        }
        Some((tracked_job.biller.clone()?, tracked_job.template.clone()))
    }

    async fn poll_job(self: &Arc<Self>, key: u64, wake: &Notify) -> Option<()> {
        let mut last_work_at = self.limiter.now();
        let mut missing_since = None;
        let mut is_idle = false;
        loop {
            let (job, details) = self.unfinished_job(key)?;
            let secs_left = job.expires.since(self.limiter.now()) - EXPIRY_MARGIN_SECS;
            let age = self.limiter.now().since(last_work_at);
            let is_gone = missing_since.is_some_and(|at| self.limiter.now().since(at) > NOT_FOUND_TIMEOUT_SECS);
            if secs_left <= 0.0 || is_gone {
                let (biller, _) = self.biller_and_template(key, &details)?;
                let worst = Charge { usd: job.max_cost.usd, ..biller.guess(details.worst_case) };
                self.charge_job(key, biller, &details, worst, true);
                return Some(());
            }
            let max_interval = if details.kind == JobKind::Batch { MAX_BATCH_POLL_SECS } else { MAX_POLL_SECS };
            let pause =
                if is_idle { secs_left } else { (age / 5.0).clamp(FIRST_POLL_SECS, max_interval).min(secs_left) };
            if timeout(Duration::from_secs_f64(pause + 0.001), wake.notified()).await.is_ok() {
                last_work_at = self.limiter.now();
                sleep(Duration::from_secs_f64(FIRST_POLL_SECS)).await;
            }
            self.unfinished_job(key)?;
            let (biller, Some(template)) = self.biller_and_template(key, &details)? else { continue };
            let summary = template.get(&biller.billing, &details.path).await.map(|json| ReplySummary::of(&json));
            let polled = match summary {
                Ok(summary) => self.settle_job(key, &summary, true).await.map(|()| summary.state),
                Err(error) => Err(error),
            };
            // A session may look idle for a moment after it has been given work.
            is_idle = matches!(polled, Ok(Some(WorkState::Idle))) && age >= 5.0 * FIRST_POLL_SECS;
            let is_missing = matches!(polled, Err(PollError(Some(StatusCode::NOT_FOUND | StatusCode::GONE))));
            missing_since = missing_since.or(Some(self.limiter.now())).filter(|_| is_missing);
        }
    }

    /// Settles a job from a reply that a caller fetched.
    pub(crate) async fn settle_job_from_reply(self: &Arc<Self>, key: u64, summary: &ReplySummary) {
        let _ = self.settle_job(key, summary, false).await;
    }

    async fn settle_job(
        self: &Arc<Self>,
        key: u64,
        summary: &ReplySummary,
        may_download: bool,
    ) -> Result<(), PollError> {
        let Some((_, details)) = self.unfinished_job(key) else { return Ok(()) };
        let Some((mut biller, template)) = self.biller_and_template(key, &details) else { return Ok(()) };
        if let Some(model) = summary.model.as_ref().filter(|_| biller.price.is_unknown) {
            biller.set_model(model);
        }
        let has_ended = matches!(summary.state, Some(WorkState::Ended | WorkState::Failed));
        let has_stopped = summary.state.is_some_and(|state| state != WorkState::Running);
        let (total, is_over) = match (details.kind, summary.report.clone(), template) {
            (JobKind::Session, report, _) => {
                let mut report = report.unwrap_or_default();
                report.usage.extras.is_total = true;
                (biller.charge_for(&report), has_ended)
            }
            (JobKind::Background, Some(report), _) if has_stopped => (biller.charge_for(&report), true),
            (JobKind::Background, None, _) if has_stopped => {
                let elapsed = self.limiter.now().since(details.started);
                let output = output_of_cut_call(details.worst_case.output as f64, 0, elapsed);
                (biller.guess(Usage { output, ..details.worst_case }), true)
            }
            (JobKind::Batch, _, Some(template)) if has_ended && may_download => {
                (cost_of_batch(&biller, &template, &details.path, summary).await?, true)
            }
            (JobKind::Batch, ..) if has_ended => {
                if let Some(tracked_job) = self.jobs.tracked.lock().get_mut(&key) {
                    tracked_job.has_unread_results = true;
                    tracked_job.wake.notify_one();
                }
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.charge_job(key, biller, &details, total, is_over);
        Ok(())
    }

    /// Raises the job's charge to `total`, and reports the increase.
    fn charge_job(&self, key: u64, mut biller: Biller, details: &JobDetails, total: Charge, is_over: bool) {
        let before = self.limiter.update_job(key, |job, now| job.at_total(total.amount(), is_over, now));
        let Some(before) = before.filter(|before| total.amount().exceeds(*before)) else { return };
        if biller.observers.call_observer.is_none() {
            biller.observers.call_observer = self.observer_for(details, &biller.target);
            self.jobs.tracked.lock().entry(key).and_modify(|tracked_job| tracked_job.biller = Some(biller.clone()));
        }
        match before == Amount::default() {
            true => biller.report(total, &[]),
            false => biller.report_calls(0, total.beyond(before), &[]),
        }
    }

    /// Creates an observer, and replays the start and end of the job's call to it.
    fn observer_for(&self, details: &JobDetails, target: &str) -> Option<Arc<dyn CallObserver>> {
        let call_observer = self.jobs.observer_factory.lock().as_ref()?()?;
        call_observer.begin(&CallInfo {
            key: details.tidegate_key_name.as_deref(),
            team: details.team.as_deref(),
            agent: details.agent.as_deref(),
            task: details.task.as_deref(),
            profile: "",
            api: None,
            model: &details.model,
            output_cap: None,
            body: &Default::default(),
        });
        call_observer.observe(&Event::Finished { target, failure: None, waited: 0.0 });
        Some(call_observer)
    }
}
