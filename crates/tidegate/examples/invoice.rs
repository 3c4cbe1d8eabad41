//! A durable task that extracts an invoice with a model, charges it, asks for approval, and refunds when refused.
//!
//! It reads `OPENAI_API_KEY` and `OPENAI_BASE_URL`. Kill it at any point and run it again: it goes on where it was.

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tidegate::tasks::{Effect, State, Step, StepInfo, Task, Tasks};
use tidegate::{Message, OpenAIBackend, Request};

#[derive(Serialize, Deserialize)]
struct Order {
    text: String,
    cents: u64,
}

async fn charge(step: StepInfo, order: Order) -> anyhow::Result<String> {
    println!("charged {} cents", order.cents);
    Ok(format!("receipt for {}", step.run))
}

async fn refund(step: StepInfo, order: Order) -> anyhow::Result<()> {
    println!("refunded {} cents under the key {}", order.cents, step.idempotency_key);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let extract = OpenAIBackend::new("gpt-5.4-mini")?.step("extract");
    // The person who refuses the invoice has thereby approved its refund.
    let charge = Step::new("charge", Effect::AtMostOnce, charge).approve_undo(false);
    let refund = Step::new("refund", Effect::Idempotent, refund);
    let tasks = Tasks::builder().data_dir("state").step(&extract).step(&charge).step(&refund);

    let invoice = Task::new("invoice", async move |ctx, order: Order| {
        let request = Request::new(&[Message::user(format!("Name the vendor and the goods: {}", order.text))]);
        let summary = ctx.step("extract", &extract, &request).await?.text;
        let receipt = ctx.step("pay", &charge, &order).undo(&refund).await?;
        let approved: bool = ctx.ask("approve", &json!({"summary": summary, "cents": order.cents})).await?;
        ensure!(approved, "the invoice was refused");
        Ok(receipt)
    });

    let tasks = tasks.task(&invoice).open().await?;
    let order = Order { text: "Harbour Supplies: 40 m of rope".into(), cents: 12_000 };
    let run = tasks.start(&invoice, &order, "order-17").await?;
    if run.wait().await? == State::NeedsPerson {
        println!("waiting for a person: tidegate inbox --data-dir state");
    }
    println!("{}", run.result().await.unwrap_or_else(|error| error.to_string()));
    Ok(tasks.close().await?)
}
