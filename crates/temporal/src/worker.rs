//! The SDK's workers, one for each task.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use temporalio_client::Client;
use temporalio_sdk::runtime::worker_tuner::{FixedSizeSlotSupplier, TunerHolder};
use temporalio_sdk::{Runtime, Worker, WorkerOptions};
use tidegate_tasks::temporal::{TemporalWorker, task_queue};
use tokio::runtime::Handle;

use crate::activities::Activities;
use crate::workflow::TaskRun;

type BoxError = Box<dyn std::error::Error>;

fn sdk_worker(
    runtime: &Runtime,
    client: &Client,
    worker: &Arc<TemporalWorker>,
    task: &str,
) -> Result<Worker, BoxError> {
    let (settings, slots) = (&worker.settings, FixedSizeSlotSupplier::new);
    let tuner = TunerHolder::builder()
        .workflow_task_slot_supplier(slots(100))
        .activity_task_slot_supplier(slots(settings.concurrency))
        .local_activity_task_slot_supplier(slots(100))
        .nexus_task_slot_supplier(slots(1));
    let options = WorkerOptions::new(task_queue(task))
        .register_activities(Activities(worker.clone()))
        .register_workflow::<TaskRun>()?
        .tuner(tuner.build())
        .max_cached_workflows(settings.concurrency.max(100))
        .max_heartbeat_throttle_interval(settings.heartbeat_interval())
        .sticky_queue_schedule_to_start_timeout(settings.heartbeat_interval().max(Duration::from_secs(1)));
    Ok(Worker::new(runtime, client.clone(), options.build())?)
}

async fn run(client: Client, worker: &Arc<TemporalWorker>) -> Result<(), BoxError> {
    let runtime = Runtime::from_current_tokio(Default::default())?;
    let workers = worker.settings.tasks.iter().map(|task| sdk_worker(&runtime, &client, worker, task));
    let mut workers: Vec<Worker> = workers.collect::<Result<_, _>>()?;
    let shutdowns: Vec<_> = workers.iter().map(Worker::shutdown_handle).collect();
    let shut_down = async {
        worker.until_closing().await;
        shutdowns.iter().for_each(|shutdown| shutdown());
        Ok(())
    };
    tokio::try_join!(try_join_all(workers.iter_mut().map(Worker::run)), shut_down)?;
    Ok(())
}

/// Runs the SDK's workers on a thread of their own, since workflows are not `Send`.
pub fn spawn(client: Client, worker: Arc<TemporalWorker>, runtime: Handle) -> Result<(), tidegate::Error> {
    let work = move || worker.end(runtime.block_on(run(client, &worker)).err().map(|error| error.to_string()));
    let thread = std::thread::Builder::new().name("tidegate-temporal".into()).spawn(work);
    thread.map(drop).map_err(|error| tidegate::Error::Engine(format!("cannot start Temporal's thread: {error}")))
}
