//! The Rust equivalent of `tests/tasks/worker.py`, whose docstring describes the scripts.

use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::future::{FutureExt, LocalBoxFuture, select_all, try_join_all};
use serde_json::{Value, json};
use tidegate::tasks::{Ctx, Effect, Events, Finding, Step, StepInfo, Task, Tasks, TasksBuilder};
use tidegate::{Error, Message, Need, OpenAIBackend, Reply, Request, RetryPolicy};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::sleep;

static SETTINGS: LazyLock<Value> = LazyLock::new(|| serde_json::from_str(&std::env::args().nth(1).unwrap()).unwrap());

pub fn setting(name: &str) -> Option<&'static str> {
    SETTINGS[name].as_str()
}

fn seconds(value: &Value) -> Option<Duration> {
    value.as_f64().map(Duration::from_secs_f64)
}

fn note(step: &StepInfo, what: &str) {
    let line = json!({"run": step.run, "step": step.name, "key": step.idempotency_key, "attempt": step.attempt, "what": what, "undone": step.undone_result, "worker": std::process::id()});
    let mut ledger = std::fs::File::options().append(true).open(setting("ledger").unwrap()).unwrap();
    // A kill can cut a write where it crosses a page. Lines of 256 bytes never do.
    ledger.write_all(format!("{:255}\n", line.to_string()).as_bytes()).unwrap();
}

fn count(step: &StepInfo, what: &str) -> usize {
    let ledger = std::fs::read_to_string(setting("ledger").unwrap()).unwrap();
    ledger
        .lines()
        .filter(|line| line.contains(&step.idempotency_key) && line.contains(&format!("\"what\":\"{what}\"")))
        .count()
}

async fn act(step: StepInfo, op: Value) -> anyhow::Result<Value> {
    let plan = op[if step.undone_key.is_some() { "undo_plan" } else { "plan" }]
        .as_array()
        .cloned()
        .unwrap_or(vec![json!("ok")]);
    let turn = if plan.len() > 1 { count(&step, "begin").min(plan.len() - 1) } else { 0 };
    let (what, pause) = (plan[turn].as_str().unwrap(), seconds(&op["pause"]).unwrap_or_default());
    op["emit"].as_array().into_iter().flatten().try_for_each(|value| step.emit(value))?;
    note(&step, "begin");
    match what {
        "fail" => anyhow::bail!("as planned"),
        "refuse" => Err(Error::step_failed("declined"))?,
        "throttle" => Err(Error::throttled(seconds(&op["wait"])))?,
        "stall" => std::future::pending().await,
        _ => sleep(pause).await,
    }
    note(&step, "effect");
    sleep(if what == "hang" { Duration::from_secs(3600) } else { pause }).await;
    Ok(op["size"].as_u64().map_or(json!(step.name), |size| json!("x".repeat(size as usize))))
}

async fn check(step: StepInfo, _: Value) -> anyhow::Result<Finding<Value>> {
    note(&step, "reconcile");
    Ok(if count(&step, "effect") > 0 { Finding::Happened(json!("found")) } else { Finding::NotHappened })
}

static STEPS: LazyLock<[(&str, Step<Value, Value>); 7]> = LazyLock::new(|| {
    let retry = RetryPolicy { backoff: Duration::from_millis(20), jitter: Duration::ZERO, ..RetryPolicy::default() };
    let define = |name, effect, more: fn(Step<Value, Value>) -> Step<Value, Value>| {
        (name, more(Step::new(name, effect, act).retry(retry)))
    };
    [
        define("none", Effect::None, |step| step),
        define("idempotent", Effect::Idempotent, |step| step),
        define("at_most_once", Effect::AtMostOnce, |step| step),
        define("reconciled", Effect::AtMostOnce, |step| step.reconcile(check)),
        define("unapproved", Effect::AtMostOnce, |step| step.approve_undo(false)),
        define("timed", Effect::Idempotent, |step| step.timeout(Duration::from_secs(1)).fail_without_asking()),
        define("timed_once", Effect::AtMostOnce, |step| step.timeout(Duration::from_secs(1))),
    ]
});
static MODEL: LazyLock<Step<Request, Reply>> = LazyLock::new(|| {
    OpenAIBackend::builder("gpt-4o-mini").base_url(setting("provider").unwrap()).build().unwrap().step("model")
});
static SCRIPT: LazyLock<Task<Value, Value>> = LazyLock::new(|| Task::new("script", script));
static RESERVING: LazyLock<Task<Value, Value>> = LazyLock::new(|| {
    Task::new("reserving", script)
        .reserve(Need { calls: Some(4), tokens: None })
        .answer_within(Duration::from_secs(3600))
});

fn named(name: &Value) -> Option<&'static Step<Value, Value>> {
    STEPS.iter().find(|(known, _)| name == known).map(|(_, step)| step)
}

async fn converse(ctx: &Ctx, name: &str, op: &Value) -> Result<Value, Error> {
    let mut messages = Vec::new();
    for turn in 0..op["turns"].as_u64().unwrap_or(1) {
        messages.push(Message::user(format!(
            "{} {turn} {}",
            ctx.id(),
            "tide ".repeat(op["words"].as_u64().unwrap_or(1) as usize)
        )));
        messages.push(ctx.step(&format!("{name}-{turn}"), &MODEL, &Request::new(&messages)).await?.message);
    }
    Ok(json!(messages.len()))
}

fn perform<'a>(ctx: &'a Ctx, op: &'a Value) -> LocalBoxFuture<'a, anyhow::Result<Value>> {
    let work = async move {
        let (name, inner) = (op["name"].as_str().unwrap_or_default(), || {
            op["ops"].as_array().unwrap().iter().map(|op| perform(ctx, op))
        });
        let with_undo = |call: tidegate::tasks::Pending<Value, Value>| {
            named(&op["undo"]).into_iter().fold(call, |call, undo| call.undo(undo))
        };
        let result = match op["do"].as_str().unwrap() {
            "all" => return Ok(try_join_all(inner()).await?.into()),
            "race" => return select_all(inner()).await.0,
            "raise" => anyhow::bail!("{name}"),
            "bug" => panic!("{name}"),
            "unawaited" => {
                drop(ctx.sleep(name, Duration::ZERO));
                Ok(json!(false))
            }
            "ask" if op["boolean"] == true => ctx.ask::<bool>(name, &op["question"]).await.map(Value::from),
            "sleep" => ctx.sleep(name, seconds(&op["seconds"]).unwrap()).await.map(|()| Value::Null),
            "ask" => {
                seconds(&op["timeout"])
                    .map_or_else(|| ctx.ask(name, &op["question"]), |time| ctx.ask_within(name, &op["question"], time))
                    .await
            }
            "event" if op["boolean"] == true => ctx.event::<bool>(name).await.map(Value::from),
            "event" => {
                seconds(&op["timeout"]).map_or_else(|| ctx.event(name), |time| ctx.event_within(name, time)).await
            }
            "child" => with_undo(ctx.child(name, &SCRIPT, op)).await,
            "model" => converse(ctx, name, op).await,
            _ => with_undo(ctx.step(name, named(&op["do"]).unwrap(), op)).await,
        };
        match result {
            Err(Error::StepFailed(_) | Error::Unanswered(_)) if op["catch"] == true => Ok(json!("caught")),
            result => Ok(result?),
        }
    };
    work.boxed_local()
}

async fn script(ctx: Ctx, input: Value) -> anyhow::Result<Value> {
    let input = input["file"]
        .as_str()
        .map(|file| setting("code").unwrap_or(file))
        .map_or(Ok(input.clone()), |file| serde_json::from_slice(&std::fs::read(file).unwrap()))?;
    let mut results = Vec::new();
    for op in input["ops"].as_array().unwrap() {
        let result = perform(&ctx, op).await?;
        results.push(if op["size"].is_u64() { json!(result.as_str().map(str::len)) } else { result });
    }
    Ok(results.into())
}

pub async fn builder() -> TasksBuilder {
    if SETTINGS["config"].is_string() || SETTINGS["redis"].is_string() {
        let (file, redis) = (setting("config").map(Into::into), setting("redis").map(Into::into));
        tidegate::configure(tidegate::Config { file, redis, ..Default::default() }).await.unwrap();
    }
    let builder = STEPS.iter().fold(Tasks::builder(), |builder, (_, step)| builder.step(step));
    let builder = setting("webhook").into_iter().fold(builder, |builder, url| builder.webhook(url, setting("secret")));
    let builder = seconds(&SETTINGS["lease"]).into_iter().fold(builder, TasksBuilder::lease);
    builder
        .step(&MODEL)
        .task(&SCRIPT)
        .task(&RESERVING)
        .grace(seconds(&SETTINGS["grace"]).unwrap_or(Duration::from_secs(2)))
}

async fn all_events(mut events: Events) -> Result<Value, Error> {
    let mut all = Vec::new();
    while let Some(event) = events.next().await? {
        all.push(json!(event));
    }
    Ok(all.into())
}

pub async fn serve(tasks: Tasks) -> anyhow::Result<()> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    println!("\"ready\"");
    if SETTINGS["serve"] == true {
        return Ok(tasks.serve().await?);
    }
    while let Some(line) = lines.next_line().await? {
        let order: Value = serde_json::from_str(&line)?;
        let (id, task) =
            (order["id"].as_str().unwrap(), if order["task"] == "reserving" { &RESERVING } else { &SCRIPT });
        let text = |field: &str| order[field].as_str().unwrap();
        let reply = match order["do"].as_str().unwrap() {
            "start" => tasks.start(task, &order["input"], id).await.map(|run| json!(run.id())),
            "schedule" => {
                tasks.schedule(id, task, &order["input"], text("cron"), text("zone")).await.map(|()| Value::Null)
            }
            "send" => tasks
                .run::<Value>(id)
                .send(text("name"), &order["value"], order["event_id"].as_str())
                .await
                .map(Value::from),
            "events" => all_events(tasks.run::<Value>(id).events(order["after"].as_u64().unwrap())).await,
            "wait" => tasks.run::<Value>(id).wait().await.map(|state| json!(state)),
            _ => tasks.run(id).result().await,
        };
        println!("{}", reply.unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(tasks.close().await?)
}
