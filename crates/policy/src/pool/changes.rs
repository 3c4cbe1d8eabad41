//! What happened to a pool's calls, for the breakers and stall detectors.

use super::{CallId, Pool, ProviderFeedback, Request, Settlement};
use crate::CircuitId;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PoolChange {
    Admitted {
        request: Request,
    },
    /// The provider responded to a call that is still running.
    Answered {
        call: CallId,
        answer: ProviderFeedback,
    },
    /// A call ended. `answer` is `None` if there was no response, or if it was reported already.
    Finished {
        call: CallId,
        answer: Option<ProviderFeedback>,
        ending: Settlement,
    },
    /// A call's lease was extended.
    Renewed {
        call: CallId,
    },
    /// The pool's learned limits and pauses were cleared, so the breakers of `circuits` close.
    Reset {
        circuits: Vec<CircuitId>,
    },
}

impl Pool {
    pub(crate) fn take_changes(&mut self) -> impl Iterator<Item = PoolChange> {
        self.changes.drain(..)
    }
}
