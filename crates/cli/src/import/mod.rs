//! `tidegate import litellm`: turns a LiteLLM proxy's configuration into a `tidegate.toml`.
//!
//! `files` reads the YAML. `deployment` and `settings` take what they know from it, and `section` reports the rest.
//! `providers` and `routes` group the deployments, and `render` writes the TOML.

mod address;
mod connection;
mod deployment;
mod files;
mod notes;
mod providers;
mod reasons;
mod redis;
mod render;
mod routes;
mod section;
mod settings;
mod validate;
mod variables;
mod vendors;
mod yaml;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use clap::Subcommand;

use self::notes::{Heading, Notes};
use self::section::Section;
use self::variables::Variables;
use self::yaml::Value;
use crate::text::{counted, ignore_broken_pipe, sanitize};

#[derive(Subcommand)]
pub enum Source {
    /// Convert a LiteLLM proxy's config.yaml. What cannot be carried over is listed on standard error
    Litellm {
        /// LiteLLM's config.yaml, or a Kubernetes ConfigMap or Helm values file that holds it
        file: PathBuf,
    },
}

/// What every step of one import shares.
struct Context {
    notes: Notes,
    variables: Variables,
}

pub fn run(Source::Litellm { file }: &Source) -> anyhow::Result<()> {
    let notes = Notes::default();
    let mut config = files::read(file, &notes)?;
    let is_list = |models: &Value| models.is_empty() || matches!(models, Value::List(_));
    ensure!(config.entries.get("model_list").is_none_or(is_list), "`model_list` is not a list");
    let context = Context { variables: Variables::new(&mut config, &notes), notes };

    let mut root = Section::new(&context, "", config);
    let general = settings::read(&mut root);
    let models = deployment::read_all(&mut root, &general.defaults);
    drop(root);
    ensure!(models.listed > 0, reasons::NO_MODELS);
    ensure!(models.carried > 0, "no model could be carried over\n{}", context.notes.to_text().trim_end());
    let (providers, members) = providers::group(models.deployments, &context.notes);
    let routes = routes::build(members, &models.dropped, &general.routing, &context.notes)?;
    let document = render::document(&general, &providers, &routes);
    let settings =
        validate::validate(&document).map_err(|error| anyhow!("the imported settings would not load: {error}"))?;

    for problem in settings.route_problems(tidegate_engine::today()) {
        context.notes.add(Heading::ToDo, "", format!("Fix this in the new file: {problem}."));
    }
    let variables = render::variables(&general, &providers);
    if !variables.is_empty() {
        context.notes.add(Heading::ToDo, "", format!("Set {} where Tidegate runs.", variables.join(", ")));
    }
    let name = sanitize(&file.file_name().unwrap_or_default().to_string_lossy());
    let counts = format!("{} of {}", models.carried, counted(models.listed as u64, "model"));
    let report = format!("Imported {counts} from LiteLLM's {name}.\n{}", context.notes.to_text());
    let _ = write!(std::io::stderr(), "{report}");
    ignore_broken_pipe(write!(std::io::stdout(), "{}{document}", render::comment(&report)))
}
