//! Duroxide's side of the tasks benchmark: `duroxide-bench AT_ONCE SECONDS DIR`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use duroxide::providers::sqlite::SqliteProvider;
use duroxide::runtime::registry::ActivityRegistry;
use duroxide::runtime::{Runtime, RuntimeOptions};
use duroxide::{ActivityContext, Client, OrchestrationContext, OrchestrationRegistry, OrchestrationStatus};
use tokio::task::JoinSet;

const STEPS: u64 = 10;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, at_once, seconds, dir] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("expected AT_ONCE SECONDS DIR".into());
    };
    let store = Arc::new(SqliteProvider::new(&format!("sqlite:{dir}/duroxide.db?mode=rwc"), None).await?);
    let add = async |_: ActivityContext, number: String| Ok((number.parse::<u64>().unwrap() + 1).to_string());
    let count = async |ctx: OrchestrationContext, mut number: String| {
        for _ in 0..STEPS {
            number = ctx.schedule_activity("add", number).await?;
        }
        Ok(number)
    };
    // With its default of 100 ms, a task would spend nearly all of its time waiting for a poll.
    let mut options = RuntimeOptions { dispatcher_min_poll_interval: Duration::from_millis(1), ..Default::default() };
    options.observability.log_level = "error".into();
    let activities = ActivityRegistry::builder().register("add", add).build();
    let orchestrations = OrchestrationRegistry::builder().register("count", count).build();
    let _runtime = Runtime::start_with_options(store.clone(), activities, orchestrations, options).await;

    let (began, seconds, mut lanes) = (Instant::now(), Duration::from_secs_f64(seconds.parse()?), JoinSet::new());
    for lane in 0..at_once.parse::<u64>()? {
        let client = Client::new(store.clone());
        lanes.spawn(async move {
            let mut steps = 0_u64;
            while began.elapsed() < seconds {
                let id = format!("{lane}-{steps}");
                client.start_orchestration(&id, "count", steps.to_string()).await.unwrap();
                match client.wait_for_orchestration(&id, Duration::from_secs(120)).await.unwrap() {
                    OrchestrationStatus::Completed { output, .. } => steps = output.parse().unwrap(),
                    other => panic!("{other:?}"),
                }
            }
            steps
        });
    }
    let steps: u64 = lanes.join_all().await.into_iter().sum();
    println!("{}", steps as f64 / began.elapsed().as_secs_f64());
    Ok(())
}
