//! What this replica has noticed about providers and keeps to itself.

use std::collections::HashMap;

use bytes::Bytes;
use http::Response;
use parking_lot::{Mutex, RwLock};
use tidegate_policy::{Account, PoolId};

use crate::route::Target;

const MOST_EXHAUSTED: usize = 1000;

#[derive(Default)]
pub(crate) struct Quirks {
    /// The providers that reject `stream_options`, by index.
    refuse_usage: RwLock<Vec<usize>>,
    /// The provider's last word on a used-up quota, which calls get while it is parked.
    exhausted: Mutex<HashMap<(PoolId, Account), Response<Bytes>>>,
}

impl Quirks {
    pub(super) fn refuses_usage(&self, target: &Target) -> bool {
        self.refuse_usage.read().contains(&target.provider_index)
    }

    pub(super) fn note_refuses_usage(&self, target: &Target) {
        if !self.refuses_usage(target) {
            self.refuse_usage.write().push(target.provider_index);
        }
    }

    pub(super) fn exhaustion(&self, target: &Target) -> Option<Response<Bytes>> {
        self.exhausted.lock().get(&(target.pool, target.account)).cloned()
    }

    pub(super) fn note_exhaustion(&self, target: &Target, reply: &Response<Bytes>) {
        let mut exhausted = self.exhausted.lock();
        if exhausted.len() >= MOST_EXHAUSTED {
            exhausted.clear();
        }
        exhausted.insert((target.pool, target.account), reply.clone());
    }
}
