//! Rust-specific behaviour of durable tasks. `tests/tasks` covers what Rust and Python share.

use std::num::NonZeroUsize;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use tidegate::Error;
use tidegate::tasks::{Choice, Decision, Effect, Reason, State, Step, Task, Tasks};

#[tokio::test]
async fn a_task_need_not_be_send_and_its_transitions_can_be_followed() {
    let dir = tempfile::tempdir().unwrap();
    let task = Task::new("ask", async |ctx, word: String| {
        let word = Rc::new(word);
        anyhow::Ok(format!("{word} {}", ctx.ask::<bool>("sure", &*word).await?))
    });
    let tasks = Tasks::builder().data_dir(dir.path()).task(&task).open().await.unwrap();
    let mut transitions = tasks.transitions();
    let run = tasks.start(&task, &"tide".into(), "one").await.unwrap();
    assert_eq!(run.wait().await.unwrap(), State::NeedsPerson);

    let refusal = run.answer("sure", &"no", Decision::by("test")).await.unwrap_err();
    assert!(refusal.to_string().contains("true or false"), "{refusal}");
    let item = tasks.inbox(10).await.unwrap().remove(0);
    tasks.decide(&item, Choice::Approve, Decision::by("test")).await.unwrap();
    assert_eq!(run.result().await.unwrap(), "tide true");
    assert_eq!(transitions.next().await.unwrap().state, State::Running);
    assert_eq!(transitions.next().await.unwrap().state, State::NeedsPerson);
    tasks.close().await.unwrap();
}

#[tokio::test]
async fn a_panic_or_a_result_that_cannot_be_deserialized_goes_to_the_inbox() {
    let dir = tempfile::tempdir().unwrap();
    let divide = Step::new("divide", Effect::None, async |_, by: u32| {
        anyhow::Ok(f64::from(1 / (by - 1).min(1)) / f64::from(by - 2))
    });
    let builder = Tasks::builder().data_dir(dir.path()).step(&divide);
    let task = Task::new("task", async move |ctx, by: u32| {
        assert!(by > 0);
        ctx.step("divide", &divide, &by).await
    });
    let tasks = builder.task(&task).open().await.unwrap();
    for (by, expected) in
        [(0, "its code panicked at crates/tidegate/tests"), (1, "divide by zero"), (2, "cannot be read back")]
    {
        let run = tasks.start(&task, &by, &format!("by {by}")).await.unwrap();
        assert_eq!(run.wait().await.unwrap(), State::NeedsPerson);
        assert!(run.show().await.unwrap().items[0].message.contains(expected));
    }
    assert_eq!(tasks.start(&task, &3, "by 3").await.unwrap().result().await.unwrap(), 1.0);
    tasks.close().await.unwrap();
}

#[tokio::test]
async fn a_batch_lists_its_failures_and_a_rerun_does_only_the_remaining_items() {
    let (dir, calls) = (tempfile::tempdir().unwrap(), Arc::new(AtomicU32::new(0)));
    let counter = calls.clone();
    let halve = Step::new("halve", Effect::AtMostOnce, move |_, number: u32| {
        counter.fetch_add(1, SeqCst);
        async move { if number == 7 { Err(Error::step_failed("odd")) } else { Ok(number / 2) } }
    });
    let builder = Tasks::builder().data_dir(dir.path()).step(&halve);
    let task = Task::new("task", async move |ctx, number: u32| ctx.step("halve", &halve, &number).await);
    let tasks = builder.task(&task).concurrency(2).open().await.unwrap();
    let summary = tasks.map(&task, [2, 2, 7, 4]).concurrency(NonZeroUsize::new(3).unwrap()).run().await.unwrap();
    assert_eq!((summary.completed, summary.failed[0].index, summary.failed[0].item, calls.load(SeqCst)), (3, 2, 7, 4));
    let summary = tasks.map(&task, [6, 4, 7, 2, 2]).run().await.unwrap();
    assert_eq!((summary.completed, summary.failed.len(), calls.load(SeqCst)), (4, 1, 5));
    tasks.map(&task, [7]).retry_failed().run().await.unwrap();
    assert_eq!(calls.load(SeqCst), 6);
    tasks.close().await.unwrap();
}

#[tokio::test]
async fn an_answer_with_an_invalid_nested_value_is_asked_for_again() {
    let dir = tempfile::tempdir().unwrap();
    let task = Task::new("ask", async |ctx, (): ()| ctx.ask::<Vec<u8>>("sizes", &()).await);
    let tasks = Tasks::builder().data_dir(dir.path()).task(&task).open().await.unwrap();
    let run = tasks.start(&task, &(), "one").await.unwrap();
    run.wait().await.unwrap();
    assert!(run.answer("sizes", &7, Decision::by("test")).await.unwrap_err().to_string().contains("array"));
    run.answer("sizes", &[700], Decision::by("test")).await.unwrap();
    let item = loop {
        if let Some(item) = tasks.inbox(10).await.unwrap().pop() {
            break item;
        }
    };
    assert!(item.reason == Reason::Question && item.message.contains("700"), "{item:?}");
    run.answer("sizes", &[7], Decision::by("test")).await.unwrap();
    assert_eq!(run.result().await.unwrap(), [7]);
    tasks.close().await.unwrap();
}
