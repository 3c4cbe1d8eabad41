//! The workflow that every run uses. It carries out the instructions of its [`WorkflowDriver`].

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use temporalio_common::RetryPolicy;
use temporalio_common::data_converters::RawValue;
use temporalio_common::error::IncomingError;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_sdk::{
    ActivityCancellationType, ActivityExecutionError, ActivityOptions, ApplicationFailure, CancellableFuture,
    LocalActivityOptions, MemoValue, SyncWorkflowContext, TimerOptions, TimerResult, WaitConditionOptions,
    WorkflowCancellationToken, WorkflowContext, WorkflowResult,
};
use tidegate_tasks::temporal::{
    ACTIVITY_TIMEOUT, Activity, Instruction, MAX_BACKOFF, MEMO, TURN_TIMEOUT, WorkflowDriver,
};

use crate::activities::Activities;
use crate::payload::{raw, text};

type ActivityResult = Result<RawValue, ActivityExecutionError>;
type Pending<'a, T> = Pin<Box<dyn CancellableFuture<Output = T> + 'a>>;

#[workflow]
#[derive(Default)]
pub struct TaskRun {
    mail: Vec<String>,
}

/// A cancellation token that cancelling the workflow does not trigger, since a cancelled run still has steps to undo.
fn detached_token() -> WorkflowCancellationToken {
    WorkflowCancellationToken::new()
}

fn retry_policy(attempts: u32) -> RetryPolicy {
    RetryPolicy::builder().maximum_attempts(attempts).maximum_interval(MAX_BACKOFF).build()
}

fn perform(context: &WorkflowContext<TaskRun>, activity: Activity) -> Pending<'_, ActivityResult> {
    let options = ActivityOptions::with_start_to_close_timeout(ACTIVITY_TIMEOUT)
        .activity_id(activity.id)
        .summary(activity.summary)
        .heartbeat_timeout(Duration::from_secs_f64(activity.lease))
        .retry_policy(retry_policy(activity.attempts))
        .cancellation_type(ActivityCancellationType::WaitCancellationCompleted)
        .cancellation_token(detached_token());
    Box::pin(context.execute_activity(Activities::perform, raw(activity.payload), options.build()))
}

fn report(result: ActivityResult) -> Option<String> {
    match result.as_ref().map_err(ActivityExecutionError::cause) {
        Ok(result) => text(&result.payloads),
        Err(Some(IncomingError::Application(failure))) => text(failure.raw_details()?),
        Err(_) => None,
    }
}

#[workflow_methods]
impl TaskRun {
    #[signal(name = "tidegate.mail")]
    pub fn mail(&mut self, _: &mut SyncWorkflowContext<Self>, mail: RawValue) {
        self.mail.extend(text(&mail.payloads));
    }

    #[run(name = "tidegate.run")]
    pub async fn run(context: &mut WorkflowContext<Self>, workflow_input: RawValue) -> WorkflowResult<RawValue> {
        let context = &*context;
        let mut driver = WorkflowDriver::new(context.workflow_id(), text(&workflow_input.payloads).unwrap_or_default());
        let mut activities = BTreeMap::<String, Pending<ActivityResult>>::new();
        let mut timer: Option<Pending<TimerResult>> = None;
        let mut cancellation = pin!(context.cancelled().fuse());
        loop {
            if context.state(|run| !run.mail.is_empty()) {
                let mail = context.state_mut(|run| std::mem::take(&mut run.mail));
                mail.into_iter().for_each(|mail| driver.signalled(mail));
            }
            match driver.next(context.continue_as_new_suggested()) {
                Some(Instruction::Turn(turn_input)) => {
                    let options = LocalActivityOptions::builder()
                        .start_to_close_timeout(TURN_TIMEOUT)
                        .retry_policy(retry_policy(0))
                        .cancellation_token(detached_token());
                    let turn = context.execute_local_activity(Activities::turn, raw(turn_input), options.build());
                    if let Err(error) = driver.turn_completed(text(&turn.await?.payloads).unwrap_or_default()) {
                        context.force_task_fail(error);
                        std::future::pending::<()>().await;
                    }
                }
                Some(Instruction::Start(activity)) => {
                    drop(activities.insert(activity.id.clone(), perform(context, activity)))
                }
                Some(Instruction::Cancel(id)) => activities.get(&id).into_iter().for_each(|activity| activity.cancel()),
                Some(Instruction::Timer(seconds)) => {
                    timer.take().into_iter().for_each(|timer| timer.cancel());
                    if let Some(seconds) = seconds {
                        let options = TimerOptions::builder(Duration::from_secs_f64(seconds))
                            .cancellation_token(detached_token());
                        timer = Some(Box::pin(context.timer(options.build())));
                    }
                }
                Some(Instruction::Memo(memo)) => context.upsert_memo([(MEMO, Some(MemoValue::new(raw(memo))))])?,
                Some(Instruction::ContinueAsNew(workflow_input)) => {
                    match context.continue_as_new(raw(workflow_input), Default::default())? {}
                }
                Some(Instruction::Complete(result)) => return Ok(raw(result)),
                Some(Instruction::Fail { kind, message }) => {
                    let failure = ApplicationFailure::builder(message).type_name(kind).non_retryable(true);
                    return Err(failure.build().into());
                }
                None => {
                    let options = WaitConditionOptions::builder().cancellation_token(detached_token()).build();
                    let mut mail = pin!(context.wait_condition_with_options(|run| !run.mail.is_empty(), options));
                    poll_fn(|cx| {
                        let before = activities.len();
                        activities.retain(|id, activity| {
                            activity.poll_unpin(cx).map(|done| driver.activity_ended(id, report(done))).is_pending()
                        });
                        let fired =
                            timer.take_if(|timer| timer.poll_unpin(cx).is_ready()).map(|_| driver.timer_fired());
                        let cancelled = cancellation.poll_unpin(cx).map(|_| driver.cancelled());
                        let has_events = activities.len() < before || fired.is_some() || cancelled.is_ready();
                        if has_events { Poll::Ready(()) } else { mail.poll_unpin(cx).map(drop) }
                    })
                    .await;
                }
            }
        }
    }
}
