//! The Rust side of the tasks benchmark: `tidegate-bench CASE AT_ONCE SECONDS STORE`.
//! `STORE` is a folder, or the URL of a Postgres database.

use std::time::{Duration, Instant};

use tidegate::tasks::{Effect, Filter, State, Step, Task, Tasks};
use tokio::task::JoinSet;

const STEPS: u64 = 10;

fn status(field: &str) -> anyhow::Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    Ok(status.split(field).nth(1).and_then(|rest| rest.split_whitespace().next()).unwrap_or_default().parse()?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, case, at_once, seconds, store] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("expected CASE AT_ONCE SECONDS STORE")
    };
    let began = Instant::now();
    let add = Step::new("add", Effect::Idempotent, async |_, number: u64| anyhow::Ok(number + 1));
    let clock =
        Step::new("clock", Effect::Idempotent, move |_, ()| async move { anyhow::Ok(began.elapsed().as_secs_f64()) });
    let builder = Tasks::builder().step(&add).step(&clock);
    let builder = if store.starts_with("postgresql:") { builder.postgres(store) } else { builder.data_dir(store) };
    let count = Task::new("count", async move |ctx, mut number: u64| {
        for step in 0..STEPS {
            number = ctx.step(&step.to_string(), &add, &number).await?;
        }
        anyhow::Ok(number)
    });
    let long = Task::new("long", async move |ctx, ()| {
        let mut times = Vec::new();
        for step in 0..5000 {
            times.push(ctx.step(&step.to_string(), &clock, &()).await?);
        }
        anyhow::Ok([times[500] - times[0], times[4999] - times[4499]].map(|seconds| seconds / 500.0 * 1e6))
    });
    let rest = Task::new("rest", async |ctx, ()| ctx.sleep("day", Duration::from_secs(86_400)).await);
    let tasks = builder.task(&count).task(&long).task(&rest).open().await?;

    let (at_once, mut lanes): (u64, _) = (at_once.parse()?, JoinSet::new());
    let (began, seconds) = (Instant::now(), Duration::from_secs_f64(seconds.parse()?));
    match case.as_str() {
        "long" => println!("{:?}", tasks.start(&long, &(), "long").await?.result().await?),
        "sleeping" => {
            let threads = status("Threads:")?;
            for lane in 0..at_once {
                let (tasks, rest) = (tasks.clone(), rest.clone());
                lanes.spawn(async move {
                    for run in 0..100_000 / at_once {
                        tasks.start(&rest, &(), &format!("{lane}-{run}")).await?;
                    }
                    anyhow::Ok(0)
                });
            }
            lanes.join_all().await.into_iter().try_for_each(|lane| lane.map(drop))?;
            while !tasks.list(Filter { state: Some(State::Running), ..Filter::default() }).await?.is_empty() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            println!(
                "{:?}",
                [status("VmHWM:")? / 1024.0, status("Threads:")? - threads, began.elapsed().as_secs_f64()]
            );
        }
        _ => {
            for lane in 0..at_once {
                let (tasks, count) = (tasks.clone(), count.clone());
                lanes.spawn(async move {
                    let mut steps = 0;
                    while began.elapsed() < seconds {
                        steps = tasks.start(&count, &steps, &format!("{lane}-{steps}")).await?.result().await?;
                    }
                    Ok(steps)
                });
            }
            let steps: u64 = lanes.join_all().await.into_iter().sum::<anyhow::Result<_>>()?;
            println!("{}", steps as f64 / began.elapsed().as_secs_f64());
        }
    }
    Ok(tasks.close().await?)
}
