//! `tidegate check`: validates the configuration, and with `--live` tries each target.

use std::io::Write;
use std::sync::Arc;

use clap::Args;
use tidegate_engine::config::Settings;
use tidegate_engine::{Event, TargetCheck, today};

use crate::engine::start_engine;
use crate::options::ServeOptions;

/// A model that shuts down within this many days is named.
const NEAR_DAYS: i32 = 90;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: ServeOptions,
    /// Also make one small, paid call to each target of the routes, and name the models that will soon shut down
    #[arg(long)]
    live: bool,
}

pub async fn run(arguments: &Arguments) -> anyhow::Result<u8> {
    let settings = arguments.options.check()?;
    write!(std::io::stdout(), "{settings}")?;
    let mut problems = settings.route_problems(today());
    if arguments.live {
        problems.extend(check_live(settings).await?);
    }
    for problem in &problems {
        writeln!(std::io::stderr(), "tidegate: {problem}")?;
    }
    Ok(u8::from(!problems.is_empty()))
}

/// Prints a line for each target, and returns the failures.
async fn check_live(mut settings: Settings) -> anyhow::Result<Vec<String>> {
    // A semantic cache would load its model.
    settings.routes.values_mut().for_each(|route| route.cache = None);
    let engine = start_engine(settings, Arc::new(|_: &Event| ())).await?;
    let checks = engine.check_targets().await;
    engine.close().await;
    let (mut output, mut failures) = (std::io::stdout(), Vec::new());
    writeln!(
        output,
        "live check{}",
        if checks.is_empty() { "\n  there are no routes, so no target was tried" } else { "" }
    )?;
    for TargetCheck { target, outcome, shutdown_date } in checks {
        let result = match outcome {
            None => "was not tried, because it depends on the model that is asked for".into(),
            Some(Ok(time)) => format!("answered in {:.1} s", time.as_secs_f64()),
            Some(Err(cause)) => {
                failures.push(format!("{target} failed with {}", cause.replace(char::is_control, " ")));
                "failed".into()
            }
        };
        let days_left =
            shutdown_date.map(|day| (day, (day - today()).get_days())).filter(|(_, days)| *days <= NEAR_DAYS);
        let shutdown = days_left.map_or_default(|(day, days)| match days {
            ..0 => format!("; it was due to shut down on {day}"),
            _ => format!("; it shuts down on {day}, in {days} days"),
        });
        writeln!(output, "  {target} {result}{shutdown}")?;
    }
    Ok(failures)
}
