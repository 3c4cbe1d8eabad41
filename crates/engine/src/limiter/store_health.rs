//! Watches for a store that is full, evicts keys or denies commands.

use std::sync::Arc;
use std::time::Duration;

use tidegate_store::{Store, StoreWarning};
use tokio_util::sync::CancellationToken;

use super::Limiter;
use crate::{Event, Problem};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

impl Limiter {
    pub async fn watch_store(self: Arc<Self>, store: Arc<dyn Store>, closing: CancellationToken) {
        let watch = async {
            loop {
                let warnings = store.warnings().await;
                for warning in StoreWarning::ALL {
                    let problem = Problem::Store(warning);
                    match warnings.iter().find(|(found, _)| *found == warning) {
                        Some((_, cause)) => {
                            self.problems.report(problem, cause);
                            self.observer.observe(&Event::StoreDegraded { problem, cause });
                        }
                        None if self.problems.clear(problem) => tracing::info!("no longer true: {problem}"),
                        None => {}
                    }
                }
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
        };
        closing.run_until_cancelled(watch).await;
    }
}
