//! Receives one call's events, and passes them to its timeline, the metrics, the agent totals, the trace and the log.

use std::sync::Arc;

use http::request::Parts;
use tidegate_engine::config::Provider;
use tidegate_engine::{CallInfo, CallObserver, Event, Observer, Refusal};
use tidegate_policy::PoolId;

use crate::Monitor;
use crate::calls::SharedTimeline;
use crate::timeline::{CallLabels, CallTimeline, prompt_excerpt};
use crate::traces::CallSpan;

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

    /// Records a refusal that came before the call began, as for an oversized body. `key` names the Tidegate key.
    pub fn record_refusal(&self, key: Option<&str>, Refusal { class, message, .. }: &Refusal) {
        if self.timeline.lock().id == 0 {
            let labels = CallLabels { key: key.map(Into::into), agent: key.map(Into::into), ..CallLabels::default() };
            self.start_timeline(labels);
            self.observe(&Event::Refused { target: "", class: *class, message });
            self.observe(&Event::Finished { target: "", failure: Some(*class), waited: 0.0 });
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
            return monitor.agents.lock().add_charge(&timeline, charge, now);
        } else if timeline.ended_at.is_none() {
            return;
        }
        monitor.calls.lock().end(timeline.id, timeline.is_troubled(now));
        monitor.agents.lock().add_call(&timeline, now);
        monitor.metrics.record_ended_call(&timeline, now);
        if let Some(span) = &self.span {
            span.end(&timeline);
        }
        if monitor.options.log_calls {
            let (labels, usage) = (&timeline.labels, timeline.charge.map(|charge| charge.usage));
            tracing::info!(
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
