//! `tidegate check`: validates the configuration.

use std::io::Write;

use clap::Args;

use crate::options::ServeOptions;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: ServeOptions,
}

pub async fn run(arguments: &Arguments) -> anyhow::Result<u8> {
    write!(std::io::stdout(), "{}", arguments.options.check()?)?;
    Ok(0)
}
