//! What billing remembers of past calls: the usage ledger, and which budgets have refused a call.

use std::sync::Arc;
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tidegate_ledger::{Hour, Names, Recorder, Totals};
use tidegate_policy::{Spender, Time};
use tidegate_store::{LedgerStore, StoreError};
use tokio_util::sync::CancellationToken;

use super::BudgetRefusal;
use crate::Problem;
use crate::caller::{Caller, MAX_NAME_BYTES};
use crate::limiter::Limiter;

const MAX_BUDGET_REFUSALS: usize = 1000;

pub(crate) struct BillingHistory {
    /// `None` if there is no store.
    pub ledger: Option<Recorder>,
    pub budget_refusals: Mutex<LruCache<Spender, BudgetRefusal>>,
}

/// Whom the ledger attributes a charge to. A missing name is empty.
#[derive(Clone)]
pub(super) struct Payer {
    team: String,
    key: String,
    agent: String,
}

impl Payer {
    pub fn new(team: Option<&str>, key: Option<&str>, agent: Option<&str>) -> Payer {
        let [team, key, agent] = [team, key, agent].map(|name| name.unwrap_or_default().to_owned());
        Payer { team, key, agent }
    }

    pub fn of(caller: &Caller) -> Payer {
        let caller = caller.paying_caller();
        Payer::new(caller.team(), caller.grant.as_ref().map(|grant| &*grant.name), caller.shown_agent())
    }

    pub fn names(&self, target: &str) -> Names {
        let Payer { team, key, agent } = self.clone();
        Names { team, key, agent, model: target[..target.floor_char_boundary(MAX_NAME_BYTES)].to_owned() }
    }
}

impl BillingHistory {
    pub const TASK: &str = "writes the usage ledger";

    pub fn new(store: Option<Arc<dyn LedgerStore>>, id: u64) -> Arc<BillingHistory> {
        let ledger = store.map(|store| Recorder::new(store, id));
        Arc::new(BillingHistory { ledger, budget_refusals: Mutex::new(LruCache::new(MAX_BUDGET_REFUSALS)) })
    }

    pub(super) fn record(&self, payer: &Payer, target: &str, totals: &Totals, now: Time) {
        let Some(ledger) = &self.ledger else { return };
        ledger.record(Hour::of(now), payer.names(target), totals);
    }

    pub async fn write_ledger(self: Arc<Self>, limiter: Arc<Limiter>, closing: CancellationToken) {
        let Some(ledger) = &self.ledger else { return };
        let on_result = |result: Result<(), StoreError>| match result {
            Ok(()) => _ = limiter.problems.clear(Problem::Ledger),
            // An outage of the whole store is reported as that.
            Err(_) if !limiter.health().store_reachable => {}
            Err(error) => limiter.problems.report(Problem::Ledger, &error.message),
        };
        let note_losses = async {
            loop {
                limiter.data_lost.notified().await;
                let at = limiter.now();
                while ledger.store().note_loss(at).await.is_err() {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        };
        let write = ledger.run(|| Hour::of(limiter.now()), on_result, closing.cancelled());
        tokio::select! { biased; () = write => {}, never = note_losses => never }
    }
}
