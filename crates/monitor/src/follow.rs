//! Hears one call's events, and passes them to whatever keeps or counts them.

use std::sync::Arc;

use http::request::Parts;
use tidegate_engine::config::Provider;
use tidegate_engine::{Event, Observer, Opening, Refusal, Witness};
use tidegate_policy::PoolId;

use crate::Monitor;
use crate::calls::Shared;
use crate::story::{Names, Story, excerpt};
use crate::traces::CallSpan;

pub struct Follower {
    monitor: Arc<Monitor>,
    /// Its id is zero until the call has begun.
    story: Shared,
    span: Option<CallSpan>,
}

impl Follower {
    pub(crate) fn attach(monitor: &Arc<Monitor>, head: &mut Parts) -> Arc<Follower> {
        let span = monitor.options.traces.as_ref().map(|traces| traces.start(&mut head.headers));
        let follower = Follower::new(monitor.clone(), span);
        head.extensions.insert(follower.clone() as Arc<dyn Witness>);
        follower
    }

    pub(crate) fn new(monitor: Arc<Monitor>, span: Option<CallSpan>) -> Arc<Follower> {
        Arc::new(Follower { monitor, story: Shared::default(), span })
    }

    fn open(&self, names: Names) {
        let mut story = self.story.lock();
        let id = self.monitor.calls.lock().open(self.story.clone());
        *story = Story::new(id, names, self.monitor.engine.now());
    }

    /// Keeps a refusal that came before there was a call, such as of a body that is too large.
    pub fn note_refusal(&self, key: Option<&str>, Refusal { class, message, .. }: &Refusal) {
        if self.story.lock().id == 0 {
            self.open(Names { key: key.map(Into::into), agent: key.map(Into::into), ..Names::default() });
            self.observe(&Event::Refused { target: "", class: *class, message });
            self.observe(&Event::Finished { target: "", failure: Some(*class), waited: 0.0 });
        }
    }
}

impl Witness for Follower {
    fn begin(&self, opening: &Opening) {
        self.open(Names::of(opening));
        if self.monitor.options.record_prompts {
            self.story.lock().prompt = Some(excerpt(opening.body));
        }
        if let Some(span) = &self.span {
            span.begin(opening);
        }
    }

    fn aim(&self, target: &Arc<str>, pool: Option<PoolId>, provider: &Provider) {
        let mut story = self.story.lock();
        (story.target, story.pool) = (Some(target.clone()), pool);
        if let Some(span) = &self.span {
            span.aim(provider);
        }
    }
}

impl Observer for Follower {
    fn observe(&self, event: &Event) {
        let (monitor, mut story) = (&*self.monitor, self.story.lock());
        if story.id == 0 {
            return;
        }
        let now = monitor.engine.now();
        story.hear(event, now);
        monitor.metrics.hear(event);
        if let Event::Charged { charge, .. } = event {
            return monitor.agents.lock().add_charge(&story, charge, now);
        } else if story.ended.is_none() {
            return;
        }
        monitor.calls.lock().close(story.id, story.is_troubled(now));
        monitor.agents.lock().add_call(&story, now);
        monitor.metrics.add(&story, now);
        if let Some(span) = &self.span {
            span.end(&story);
        }
        if monitor.options.log_calls {
            let (names, usage) = (&story.names, story.charge.map(|charge| charge.usage));
            tracing::info!(
                key = names.key.as_deref(),
                agent = names.agent.as_deref(),
                task = names.task.as_deref(),
                model = story.target.as_deref(),
                outcome = story.outcome(),
                attempts = story.attempts,
                seconds = now.since(story.started),
                waited = story.waited(now),
                input_tokens = usage.map(|usage| usage.input),
                output_tokens = usage.map(|usage| usage.output),
                usd = story.charge.map(|charge| charge.usd),
                estimated = story.is_estimated().then_some(true),
                "call"
            );
        }
    }
}
