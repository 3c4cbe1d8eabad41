//! Joining the fleet and leaving it.

use std::sync::Arc;
use std::time::Duration;

use tidegate_policy::{Index, LimiterState};
use tidegate_store::{Store, StoreError, WallClock};
use tokio::time::{Instant, sleep};

use super::Limiter;
use super::renewer::Renewer;
use crate::Event;

/// How long a starting replica waits for the store.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(10);
/// A replica that is alone asks the store for nothing. It notices a second one within this time.
const NOTICE_TIME: Duration = Duration::from_millis(250);
/// A warning is logged if the fleet's time is further ahead of the store's clock than this.
const CLOCK_AHEAD_WARNING_SECS: f64 = 3600.0;

impl Renewer {
    /// Takes the fleet's time, and reads what this replica needs from the store.
    pub async fn join(limiter: Arc<Limiter>, store: Arc<dyn Store>, wall: WallClock) -> Result<Renewer, StoreError> {
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        let mut renewer = Renewer::new(limiter, store, wall);
        loop {
            match renewer.try_join().await {
                Ok(()) => return Ok(renewer),
                Err(error) if error.permanent || Instant::now() > deadline => return Err(error),
                Err(_) => sleep(Duration::from_millis(200)).await,
            }
        }
    }

    async fn try_join(&mut self) -> Result<(), StoreError> {
        let view = self.store.renew(&[LimiterState::clock_report()]).await?.swap_remove(0);
        let fleet_time = LimiterState::fleet_time(&view);
        self.limiter.shift_clock(fleet_time - self.limiter.now());
        if fleet_time - view.now > CLOCK_AHEAD_WARNING_SECS {
            let hours = ((fleet_time - view.now) / 3600.0).round();
            let cause = "the store's clock was set too far ahead in the past";
            tracing::warn!(hours, "{cause}, so daily and monthly limits reset early; empty the store to fix this");
        }
        self.limiter.import_format_1(&*self.store).await?;
        self.limiter.with_state(|state, now| state.join(now));
        self.renew(Vec::new()).await?;
        let (joined_at, sightings) = (Instant::now(), self.limiter.limiter_state().needs_loading());
        // Among others, a replica reads an agent's or a task's budget when it first has a call for it.
        let indexes = Index::ALL.into_iter().filter(|index| sightings.is_some() || *index <= Index::Notices);
        self.read_changes(&indexes.collect::<Vec<_>>()).await?;
        if let Some(sightings) = sightings {
            self.limiter.limiter_state().finish_loading(sightings);
        } else if self.limiter.health().replicas == 2 {
            tokio::time::sleep_until(joined_at + NOTICE_TIME).await;
        }
        Ok(())
    }

    pub(super) async fn leave(mut self) {
        self.limiter.with_state(|state, now| state.leave(now));
        while self.limiter.with_state(|state, now| state.next_renewal().is_some_and(|due| due <= now)) {
            if let Err(error) = self.renew(Vec::new()).await {
                return self.limiter.observer.observe(&Event::StoreDown { cause: &error.message });
            }
        }
    }
}
