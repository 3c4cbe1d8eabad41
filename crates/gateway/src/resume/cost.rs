//! Adds up what one call is charged. A stream's cost is in no header, so it is taken from the call's events.

use std::sync::Arc;

use http::Extensions;
use parking_lot::Mutex;
use tidegate_engine::config::Provider;
use tidegate_engine::{CallInfo, CallObserver, Event, Observer};
use tidegate_policy::{Charges, PoolId};

use super::store::Cost;

/// Passes everything on to the call's own observer.
pub(super) struct CostObserver {
    inner: Option<Arc<dyn CallObserver>>,
    cost: Mutex<Cost>,
}

impl CostObserver {
    pub fn install(extensions: &mut Extensions) -> Arc<CostObserver> {
        let observer = Arc::new(CostObserver { inner: extensions.remove(), cost: Mutex::default() });
        extensions.insert(observer.clone() as Arc<dyn CallObserver>);
        observer
    }

    pub fn cost(&self) -> Cost {
        *self.cost.lock()
    }
}

impl Observer for CostObserver {
    fn observe(&self, event: &Event) {
        if let Event::Charged { charge, .. } = event {
            let (input_tokens, output_tokens) = (charge.usage.input, charge.usage.output);
            let is_estimated = charge.is_estimated();
            self.cost.lock().add(Cost { input_tokens, output_tokens, usd: charge.usd, is_estimated });
        }
        self.inner.iter().for_each(|inner| inner.observe(event));
    }
}

impl CallObserver for CostObserver {
    fn begin(&self, info: &CallInfo) {
        self.inner.iter().for_each(|inner| inner.begin(info));
    }

    fn set_target(&self, target: &Arc<str>, pool: Option<PoolId>, provider: &Provider) {
        self.inner.iter().for_each(|inner| inner.set_target(target, pool, provider));
    }

    fn set_provider_message(&self, message: String) {
        if let Some(inner) = &self.inner {
            inner.set_provider_message(message);
        }
    }

    fn count_against(&self, pool: PoolId, charges: &Charges) {
        self.inner.iter().for_each(|inner| inner.count_against(pool, charges));
    }
}
