//! The two activities that every worker runs.

use std::sync::Arc;

use temporalio_common::data_converters::RawValue;
use temporalio_macros::activities;
use temporalio_sdk::ApplicationFailure;
use temporalio_sdk::activities::{ActivityContext, ActivityError};
use tidegate_tasks::temporal::{Delivery, Failure, TemporalWorker};

use crate::payload::{raw, text};

pub struct Activities(pub Arc<TemporalWorker>);

#[activities]
impl Activities {
    #[activity(name = "tidegate.turn")]
    pub async fn turn(self: Arc<Self>, _: ActivityContext, turn_input: RawValue) -> Result<RawValue, ActivityError> {
        let output = self.0.turn(&text(&turn_input.payloads).unwrap_or_default()).await;
        output.map(raw).map_err(|error| ActivityError::Application(ApplicationFailure::new(error).into()))
    }

    #[activity(name = "tidegate.perform")]
    pub async fn perform(
        self: Arc<Self>,
        context: ActivityContext,
        input: RawValue,
    ) -> Result<RawValue, ActivityError> {
        let beat_until_cancelled = async {
            while tokio::time::timeout(self.0.settings.heartbeat_interval(), context.cancelled()).await.is_err() {
                let _ = context.record_heartbeat(raw("true".into())).await;
            }
        };
        let was_claimed = !context.heartbeat_details().raw().is_empty();
        let delivery = Delivery { task_token: context.info().task_token.clone(), was_claimed };
        let performed =
            self.0.perform(&text(&input.payloads).unwrap_or_default(), delivery, beat_until_cancelled).await;
        performed.map(raw).map_err(|Failure { kind, message, is_final, details }| {
            let failure = ApplicationFailure::builder(message).type_name(kind.to_owned()).non_retryable(is_final);
            ActivityError::Application(failure.maybe_details(details.map(raw)).build().into())
        })
    }
}
