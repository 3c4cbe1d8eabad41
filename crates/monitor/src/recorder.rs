//! Receives one call's events, and passes them to its timeline, the metrics, the agent totals, the trace and the log.

use std::sync::Arc;

use http::request::Parts;
use tidegate_engine::config::Provider;
use tidegate_engine::keys::Grant;
use tidegate_engine::{CallInfo, CallObserver, Event, Observer, Refusal};
use tidegate_policy::{Charges, PoolId};

use crate::calls::SharedTimeline;
use crate::failures::FailureKind;
use crate::timeline::{CallLabels, CallTimeline, MAX_MODEL_NAME_BYTES, State, prompt_excerpt};
use crate::traces::CallSpan;
use crate::{Monitor, Totals};

pub struct CallRecorder {
    monitor: Arc<Monitor>,
    /// The timeline's id is zero until the call has begun.
    timeline: SharedTimeline,
    span: Option<CallSpan>,
}

impl Monitor {
    /// Attaches a recorder to the request, so that the engine reports the call's events to the recorder.
    pub fn record_call(self: &Arc<Self>, head: &mut Parts) -> Arc<CallRecorder> {
        let span = self.options.traces.as_ref().map(|traces| traces.start(&mut head.headers));
        let recorder = CallRecorder::new(self.clone(), span);
        head.extensions.insert(recorder.clone() as Arc<dyn CallObserver>);
        recorder
    }
}

impl CallRecorder {
    pub(crate) fn new(monitor: Arc<Monitor>, span: Option<CallSpan>) -> Arc<CallRecorder> {
        Arc::new(CallRecorder { monitor, timeline: SharedTimeline::default(), span })
    }

    fn start_timeline(&self, labels: CallLabels) {
        let mut timeline = self.timeline.lock();
        let id = self.monitor.calls.lock().start(self.timeline.clone());
        *timeline = CallTimeline::new(id, labels, self.monitor.engine.now());
    }

    /// `None` until the call has begun.
    pub fn call_id(&self) -> Option<u64> {
        Some(self.timeline.lock().id).filter(|id| *id != 0)
    }

    /// Records a refusal that came before the call began, as for an oversized body.
    pub fn record_refusal(&self, grant: Option<&Grant>, Refusal { class, message, .. }: &Refusal) {
        if self.call_id().is_none() {
            let key: Option<Box<str>> = grant.map(|grant| grant.name.as_str().into());
            let team = grant.and_then(|grant| grant.team.as_deref()).map(Into::into);
            self.start_timeline(CallLabels { agent: key.clone(), key, team, ..CallLabels::default() });
            self.end_with_refusal(*class, message);
        }
    }
}

impl CallObserver for CallRecorder {
    fn begin(&self, info: &CallInfo) {
        self.start_timeline(CallLabels::from_call(info));
        if self.monitor.options.record_prompts {
            self.timeline.lock().prompt = Some(prompt_excerpt(info.body));
        }
        if let Some(span) = &self.span {
            span.begin(info);
        }
    }

    fn set_target(&self, target: &Arc<str>, pool: Option<PoolId>, provider: &Provider) {
        let mut timeline = self.timeline.lock();
        (timeline.target, timeline.pool) = (Some(target.clone()), pool);
        if let Some(span) = &self.span {
            span.set_provider(provider);
        }
    }

    fn set_provider_message(&self, message: String) {
        self.timeline.lock().provider_message = Some(message.into());
    }

    fn count_against(&self, pool: PoolId, charges: &Charges) {
        let timeline = self.timeline.lock();
        self.monitor.agents.lock().count_against(&timeline.labels, pool, charges, self.monitor.engine.now());
    }
}

impl Observer for CallRecorder {
    fn observe(&self, event: &Event) {
        let (monitor, mut timeline) = (&*self.monitor, self.timeline.lock());
        if timeline.id == 0 {
            return;
        }
        let now = monitor.engine.now();
        timeline.record_event(event, now);
        monitor.metrics.record_event(event);
        if let Event::Charged { charge, .. } = event {
            return monitor.agents.lock().add(&timeline.labels, &Totals::of_charge(charge), now);
        } else if timeline.ended_at.is_none() {
            return;
        }
        monitor.calls.lock().end(timeline.id, timeline.is_troubled(now), timeline.error.is_some());
        monitor.agents.lock().add(&timeline.labels, &Totals::of_call(&timeline), now);
        if timeline.state != State::Answered {
            let target =
                timeline.target.as_deref().map(|name| name[..name.floor_char_boundary(MAX_MODEL_NAME_BYTES)].into());
            let (outcome, team) = (timeline.outcome().into(), timeline.labels.team.clone());
            let kind = FailureKind { outcome, target, team, is_unlisted: false };
            monitor.failures.lock().add(kind, &timeline.failure_reason(now), now);
        }
        monitor.metrics.record_ended_call(&timeline, now);
        if let Some(span) = &self.span {
            span.end(&timeline);
        }
        if monitor.options.log_calls {
            let (labels, usage) = (&timeline.labels, timeline.charge.map(|charge| charge.usage));
            tracing::info!(
                id = timeline.id,
                team = labels.team.as_deref(),
                key = labels.key.as_deref(),
                agent = labels.agent.as_deref(),
                task = labels.task.as_deref(),
                model = timeline.target.as_deref(),
                outcome = timeline.outcome(),
                attempts = timeline.attempts,
                seconds = now.since(timeline.started_at),
                waited = timeline.waited(now),
                input_tokens = usage.map(|usage| usage.input),
                cache_read_tokens = usage.map(|usage| usage.cache_read),
                output_tokens = usage.map(|usage| usage.output),
                usd = timeline.charge.map(|charge| charge.usd),
                prompt_cache_saved_usd = timeline.charge.and_then(|charge| charge.cache_saved_usd),
                estimated = timeline.is_estimated().then_some(true),
                "call"
            );
        }
    }
}
