//! Implements `TemporalApi` with the Rust SDK's client.

use std::time::Duration;

use async_trait::async_trait;
use temporalio_client::Client;
use temporalio_client::grpc::WorkflowService;
use temporalio_client::tonic::{Code, IntoRequest, Response, Status as GrpcError};
use temporalio_common::protos::temporal::api::common::v1::{Memo, Payloads, WorkflowExecution, WorkflowType};
use temporalio_common::protos::temporal::api::enums::v1::{
    HistoryEventFilterType, PendingActivityState, PendingWorkflowTaskState, TaskQueueType, WorkflowExecutionStatus,
    WorkflowIdReusePolicy,
};
use temporalio_common::protos::temporal::api::history::v1::history_event::Attributes;
use temporalio_common::protos::temporal::api::sdk::v1::UserMetadata;
use temporalio_common::protos::temporal::api::taskqueue::v1::TaskQueue;
use temporalio_common::protos::temporal::api::workflow::v1::WorkflowExecutionInfo;
use temporalio_common::protos::temporal::api::workflowservice::v1::{
    DescribeNamespaceRequest, DescribeTaskQueueRequest, DescribeWorkflowExecutionRequest,
    GetWorkflowExecutionHistoryRequest as HistoryRequest, ListWorkflowExecutionsRequest,
    RecordActivityTaskHeartbeatRequest, ResetStickyTaskQueueRequest, SignalWorkflowExecutionRequest,
    StartWorkflowExecutionRequest, TerminateWorkflowExecutionRequest,
};
use tidegate_tasks::temporal::{Execution, MEMO, Record, SIGNAL, StartWorkflow, Status, TemporalApi};

use crate::payload::{payload, payloads, text};

/// The events of one page, and the token of the next.
type HistoryPage = (Vec<Attributes>, Vec<u8>);

pub struct SdkClient {
    pub client: Client,
    pub namespace: String,
}

/// Unwraps a gRPC response. The error code `expected` becomes `None`.
fn none_on_code<T>(expected: Code, response: Result<Response<T>, GrpcError>) -> Result<Option<T>, String> {
    match response {
        Ok(response) => Ok(Some(response.into_inner())),
        Err(error) if error.code() == expected => Ok(None),
        Err(error) => Err(error.message().into()),
    }
}

fn latest_execution(id: &str) -> Option<WorkflowExecution> {
    Some(WorkflowExecution { workflow_id: id.into(), run_id: String::new() })
}

/// A unique id, which makes the SDK's own retries idempotent.
fn request_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

fn execution(info: WorkflowExecutionInfo) -> Execution {
    let status = match info.status() {
        WorkflowExecutionStatus::Running | WorkflowExecutionStatus::ContinuedAsNew => Status::Running,
        WorkflowExecutionStatus::Completed => Status::Completed,
        WorkflowExecutionStatus::Failed => Status::Failed,
        _ => Status::Other,
    };
    let memo = info.memo.and_then(|memo| text(memo.fields.get(MEMO)));
    Execution { id: info.execution.unwrap_or_default().workflow_id, status, memo, waiting_for_worker: false }
}

fn first_payload(payloads: Option<&Payloads>) -> Option<String> {
    text(&payloads?.payloads)
}

impl SdkClient {
    pub async fn check_namespace(&self) -> Result<(), String> {
        let request = DescribeNamespaceRequest { namespace: self.namespace.clone(), ..Default::default() };
        let response = self.client.clone().describe_namespace(request.into_request()).await;
        let found = none_on_code(Code::NotFound, response)?;
        found.map(drop).ok_or_else(|| format!("it has no namespace {:?}", self.namespace))
    }

    async fn events(&self, id: &str, request: HistoryRequest) -> Result<Option<HistoryPage>, String> {
        let request = HistoryRequest { namespace: self.namespace.clone(), execution: latest_execution(id), ..request };
        let response = self.client.clone().get_workflow_execution_history(request.into_request()).await;
        let Some(page) = none_on_code(Code::NotFound, response)? else { return Ok(None) };
        let events = page.history.unwrap_or_default().events.into_iter().filter_map(|event| event.attributes);
        Ok(Some((events.collect(), page.next_page_token)))
    }
}

#[async_trait]
impl TemporalApi for SdkClient {
    async fn launch(&self, launch: StartWorkflow) -> Result<bool, String> {
        let reuse = match launch.replaces {
            true => WorkflowIdReusePolicy::AllowDuplicateFailedOnly,
            false => WorkflowIdReusePolicy::RejectDuplicate,
        };
        let summary = serde_json::Value::from(launch.summary).to_string();
        let request = StartWorkflowExecutionRequest {
            namespace: self.namespace.clone(),
            workflow_id: launch.id,
            workflow_type: Some(WorkflowType { name: launch.workflow.into() }),
            task_queue: Some(TaskQueue { name: launch.task_queue, ..Default::default() }),
            input: payloads(launch.input),
            request_id: request_id(),
            workflow_id_reuse_policy: reuse.into(),
            memo: launch.memo.map(|memo| Memo { fields: [(MEMO.into(), payload(memo))].into() }),
            user_metadata: Some(UserMetadata { summary: Some(payload(summary)), details: None }),
            workflow_start_delay: launch.delay.and_then(|seconds| Duration::from_secs(seconds).try_into().ok()),
            ..Default::default()
        };
        let response = self.client.clone().start_workflow_execution(request.into_request()).await;
        Ok(none_on_code(Code::AlreadyExists, response)?.is_some())
    }

    async fn signal(&self, id: &str, json: String) -> Result<bool, String> {
        let request = SignalWorkflowExecutionRequest {
            namespace: self.namespace.clone(),
            workflow_execution: latest_execution(id),
            signal_name: SIGNAL.into(),
            input: payloads(json),
            request_id: request_id(),
            ..Default::default()
        };
        let response = self.client.clone().signal_workflow_execution(request.into_request()).await;
        Ok(none_on_code(Code::NotFound, response)?.is_some())
    }

    async fn terminate(&self, id: &str) -> Result<bool, String> {
        let request = TerminateWorkflowExecutionRequest {
            namespace: self.namespace.clone(),
            workflow_execution: latest_execution(id),
            reason: "its run has ended".into(),
            ..Default::default()
        };
        let response = self.client.clone().terminate_workflow_execution(request.into_request()).await;
        Ok(none_on_code(Code::NotFound, response)?.is_some())
    }

    async fn describe(&self, id: &str) -> Result<Option<Execution>, String> {
        let request =
            DescribeWorkflowExecutionRequest { namespace: self.namespace.clone(), execution: latest_execution(id) };
        let response = self.client.clone().describe_workflow_execution(request.into_request()).await;
        let Some(found) = none_on_code(Code::NotFound, response)? else { return Ok(None) };
        let (task, mut activities) = (found.pending_workflow_task, found.pending_activities.iter());
        let waiting_for_worker = task.is_some_and(|task| task.state() == PendingWorkflowTaskState::Scheduled)
            || activities.any(|activity| activity.state() == PendingActivityState::Scheduled && activity.attempt <= 1);
        Ok(found.workflow_execution_info.map(|info| Execution { waiting_for_worker, ..execution(info) }))
    }

    async fn heartbeat(&self, task_token: Vec<u8>) -> Result<bool, String> {
        let (namespace, details) = (self.namespace.clone(), payloads("true".into()));
        let request = RecordActivityTaskHeartbeatRequest { namespace, task_token, details, ..Default::default() };
        let response = self.client.clone().record_activity_task_heartbeat(request.into_request()).await;
        Ok(none_on_code(Code::NotFound, response)?.is_some())
    }

    async fn reset_sticky_queue(&self, id: &str) -> Result<bool, String> {
        let request =
            ResetStickyTaskQueueRequest { namespace: self.namespace.clone(), execution: latest_execution(id) };
        let response = self.client.clone().reset_sticky_task_queue(request.into_request()).await;
        Ok(none_on_code(Code::NotFound, response)?.is_some())
    }

    async fn pollers(&self, task_queue: &str) -> Result<Vec<f64>, String> {
        let request = DescribeTaskQueueRequest {
            namespace: self.namespace.clone(),
            task_queue: Some(TaskQueue { name: task_queue.into(), ..Default::default() }),
            task_queue_type: TaskQueueType::Workflow.into(),
            ..Default::default()
        };
        let response = self.client.clone().describe_task_queue(request.into_request()).await;
        let pollers = none_on_code(Code::NotFound, response)?.unwrap_or_default().pollers.into_iter();
        Ok(pollers.filter_map(|poller| Some(poller.last_access_time?.seconds as f64)).collect())
    }

    async fn history(&self, id: &str, all_events: bool) -> Result<Option<Vec<Record>>, String> {
        let (mut records, mut next_page_token) = (Vec::new(), Vec::new());
        loop {
            let request =
                HistoryRequest { next_page_token, maximum_page_size: i32::from(!all_events), ..Default::default() };
            let Some((events, next)) = self.events(id, request).await? else { return Ok(None) };
            records.extend(events.into_iter().filter_map(|event| match event {
                Attributes::WorkflowExecutionStartedEventAttributes(start) => {
                    first_payload(start.input.as_ref()).map(Record::Input)
                }
                Attributes::WorkflowExecutionSignaledEventAttributes(signal) if signal.signal_name == SIGNAL => {
                    first_payload(signal.input.as_ref()).map(Record::Signal)
                }
                Attributes::MarkerRecordedEventAttributes(marker) => {
                    first_payload(marker.details.get("result")).map(Record::Marker)
                }
                _ => None,
            }));
            if next.is_empty() || !all_events {
                return Ok(Some(records));
            }
            next_page_token = next;
        }
    }

    async fn result(&self, id: &str, seconds: f64) -> Result<Option<String>, String> {
        let history_event_filter_type = HistoryEventFilterType::CloseEvent.into();
        let request = HistoryRequest { wait_new_event: true, history_event_filter_type, ..Default::default() };
        let page = tokio::time::timeout(Duration::from_secs_f64(seconds), self.events(id, request)).await;
        Ok(match page.unwrap_or(Ok(None))?.unwrap_or_default().0.pop() {
            Some(Attributes::WorkflowExecutionCompletedEventAttributes(end)) => first_payload(end.result.as_ref()),
            _ => None,
        })
    }

    async fn list(&self, query: &str, next_page_token: Vec<u8>) -> Result<(Vec<Execution>, Vec<u8>), String> {
        let request = ListWorkflowExecutionsRequest {
            namespace: self.namespace.clone(),
            page_size: 1000,
            next_page_token,
            query: query.into(),
        };
        let page = self.client.clone().list_workflow_executions(request.into_request()).await;
        let page = page.map_err(|error| error.message().to_owned())?.into_inner();
        Ok((page.executions.into_iter().map(execution).collect(), page.next_page_token))
    }
}
