//! Lets a caller in the same process read a call's attempts and cost, even before the reply arrives.

use std::sync::Arc;

use parking_lot::Mutex;
use tidegate_policy::Charge;

/// Add this to a request's extensions to follow the call. A streamed reply then also keeps its final usage chunk, which
/// is otherwise removed if Tidegate asked for it and the caller did not.
#[derive(Clone, Default)]
pub struct CallTracker(pub(crate) Arc<Mutex<(CallProgress, Option<OnCharge>)>>);

type OnCharge = Box<dyn Fn(&Charge) + Send>;

#[derive(Clone, Copy, Debug, Default)]
pub struct CallProgress {
    pub failed_attempts: u32,
    /// Sending the call again could have side effects beyond its cost.
    pub once_only: bool,
    /// The total charge for all finished attempts.
    pub charge: Option<Charge>,
    /// The charge for the latest attempt, unless that attempt failed.
    pub(crate) last_charge: Option<Charge>,
}

impl CallTracker {
    pub fn progress(&self) -> CallProgress {
        self.0.lock().0
    }

    /// A tracker that also calls `on_charge` for each charge. A charge may arrive after the caller has left.
    pub fn with_charge_callback(on_charge: impl Fn(&Charge) + Send + 'static) -> CallTracker {
        CallTracker(Arc::new(Mutex::new((CallProgress::default(), Some(Box::new(on_charge))))))
    }

    pub(crate) fn add(&self, charge: Charge) {
        let (progress, on_charge) = &mut *self.0.lock();
        charge.add_to(&mut progress.charge);
        progress.last_charge = Some(charge);
        on_charge.iter().for_each(|on_charge| on_charge(&charge));
    }
}
