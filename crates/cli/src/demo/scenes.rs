//! Extra activity for the demo's dashboard: a fallback, a looping agent, a budget, and tasks that need approval.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use serde_json::{Value, json};
use tidegate::tasks::{Effect, Step, StepInfo, Task, Tasks};
use tidegate_engine::config::Settings;
use tidegate_engine::{Network, fetch};
use tidegate_sim::{Fault, Spec};
use tokio::time::sleep;

use super::start_provider;

const CALL_INTERVAL: Duration = Duration::from_secs(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

pub fn settings(main: SocketAddr, claude: SocketAddr) -> anyhow::Result<Settings> {
    let (_, shaky) = start_provider(Spec { fault_rate: 0.5, faults: vec![Fault::Overloaded], ..Spec::DEFAULT })?;
    let (_, spare) = start_provider(Spec { rpm: Some(600), input_tpm: Some(50_000), ..Spec::DEFAULT })?;
    let text = format!(
        "providers.main = {{ kind = 'openai', base_url = 'http://{main}' }}
        providers.shaky = {{ kind = 'openai', base_url = 'http://{shaky}' }}
        providers.spare = {{ kind = 'openai', base_url = 'http://{spare}' }}
        providers.claude = {{ kind = 'anthropic', base_url = 'http://{claude}' }}
        routes.smart = {{ targets = ['shaky/gpt-5.4', 'spare/gpt-5.4'], fallback_after = 0.5 }}
        budgets = [{{ scope = 'fleet', period = 'day', usd = 50 }}]"
    );
    Ok(Settings::from_toml(&text, Path::new(""), |_| None)?)
}

async fn call(gateway: SocketAddr, agent: &str, body: Value) -> anyhow::Result<()> {
    let request = Request::post(format!("http://{gateway}/v1/chat/completions")).header("x-tidegate-agent", agent);
    // The result is ignored, because the call exists only to appear on the dashboard.
    let _ = fetch(Arc::new(Network::from_env()), request.body(body.to_string().into())?, CALL_TIMEOUT).await;
    Ok(())
}

/// Simulates two agents. One uses a route whose first target often fails. The other is stuck repeating a tool call.
async fn run_agents(gateway: SocketAddr) -> anyhow::Result<()> {
    let turn = [
        json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "run_tests", "arguments": "{}"}}]}),
        json!({"role": "tool", "tool_call_id": "1", "content": "1 failed"}),
    ];
    let mut history = vec![json!({"role": "user", "content": "Fix the build."})];
    history.extend(turn.into_iter().cycle().take(50));
    call(gateway, "build-fixer", json!({"model": "spare/gpt-5.4", "messages": history})).await?;
    for ticket in 1_u64.. {
        let prompt = format!("Answer ticket {ticket}.{}", " Be kind.".repeat(ticket as usize % 90));
        let messages = json!([{"role": "user", "content": prompt}]);
        call(gateway, "support", json!({"model": "smart", "messages": messages, "max_tokens": 200})).await?;
        sleep(CALL_INTERVAL).await;
    }
    Ok(())
}

/// Runs invoice tasks one at a time. Each waits for approval, and the next starts after the decision.
async fn run_invoices(data_dir: &Path) -> anyhow::Result<()> {
    let pay = Step::new("pay", Effect::AtMostOnce, async |step: StepInfo, _: Value| {
        anyhow::Ok(format!("receipt for {}", step.run))
    });
    let tasks = Tasks::builder().data_dir(data_dir).step(&pay);
    let invoice = Task::new("invoice", async move |ctx, order: Value| {
        let approved: bool = ctx.ask("approve", &order).await?;
        anyhow::ensure!(approved, "the invoice was refused");
        Ok(ctx.step("pay", &pay, &order).await?)
    });
    let tasks = tasks.task(&invoice).open().await?;
    for number in 17_u64.. {
        let order = json!({"vendor": "Harbour Supplies", "goods": "40 m of rope", "cents": 12_000 + number});
        let _ = tasks.start(&invoice, &order, &format!("order-{number}")).await?.result().await;
        sleep(5 * CALL_INTERVAL).await;
    }
    Ok(())
}

pub async fn run(gateway: SocketAddr, data_dir: &Path) -> anyhow::Result<()> {
    tokio::try_join!(run_agents(gateway), run_invoices(data_dir)).map(drop)
}
