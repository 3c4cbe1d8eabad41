//! `--check`: validates the input and estimates its cost, without sending or writing anything.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::Write;
use std::sync::Arc;

use indicatif::HumanCount;
use tidegate_engine::config::Settings;
use tidegate_engine::{BatchAccount, Event, ProviderModel};
use tidegate_policy::{Demand, Tier, Usage};

use super::destination::{Placement, needs_ordinary_call};
use super::input::Input;
use super::jobs::JobStore;
use super::output::Output;
use super::validate::{Counts, validate};
use super::{Arguments, state_dir_of};
use crate::engine::start_engine;
use crate::text::{aligned, counted, ignore_broken_pipe};

/// US dollars, for the input alone and with all the output that the requests allow.
#[derive(Clone, Copy, Default)]
struct CostRange {
    input: f64,
    most: f64,
}

impl CostRange {
    fn add(&mut self, account: &BatchAccount, usage: Usage) {
        self.input += account.price(Usage { output: 0, ..usage }).usd;
        self.most += account.price(usage).usd;
    }
}

#[derive(Default)]
struct Estimate {
    requests: u64,
    input_tokens: u64,
    max_output_tokens: u64,
    ordinary: CostRange,
    /// A request that no batch API takes is at its ordinary price here too.
    batched: CostRange,
    uncapped: u64,
    hidden_input: u64,
    unbatchable: u64,
    /// Left out of the other figures.
    in_jobs: u64,
}

impl Estimate {
    fn add(&mut self, account: &BatchAccount, demand: &Demand, is_batchable: bool) {
        let (input, output) = (demand.input.total().ceil() as u64, account.max_output(demand));
        let usage = Usage { input, output, tier: demand.tier, ..Usage::default() };
        self.ordinary.add(account, usage);
        self.batched.add(account, if is_batchable { Usage { tier: Tier::Batch, ..usage } } else { usage });
        self.requests += 1;
        self.input_tokens += input;
        self.max_output_tokens += output;
        self.uncapped += u64::from(demand.output_cap.is_none());
        self.hidden_input += u64::from(demand.hidden_input);
        self.unbatchable += u64::from(!is_batchable);
    }
}

type ByModel = HashMap<ProviderModel, (BatchAccount, Estimate)>;

fn describe(counts: Counts, by_model: &ByModel, total: &Estimate, is_batched: bool) -> String {
    let name = |target: &ProviderModel| format!("{}/{}", target.provider, target.model);
    let mut models: Vec<_> = by_model.iter().collect();
    models.sort_by_key(|(target, _)| name(target));
    let rows = models.iter().map(|(target, (_, estimate))| {
        let cost = if is_batched { estimate.batched } else { estimate.ordinary };
        let counts = [estimate.requests, estimate.input_tokens, estimate.max_output_tokens];
        let counts = counts.map(|count| HumanCount(count).to_string());
        [name(target)]
            .into_iter()
            .chain(counts)
            .chain([cost.input, cost.most].map(|usd| format!("${usd:.4}")))
            .collect()
    });
    let headings = ["MODEL", "REQUESTS", "INPUT", "MAX OUTPUT", "INPUT COST", "MAX COST"].map(String::from).to_vec();
    let mut text = format!("The input is valid: {}", counted(counts.total, "request"));
    text += &format!(", {} of them answered already.\n\n", counts.already_done);
    text += &aligned([headings].into_iter().chain(rows), 1);
    for (way, CostRange { input, most }) in
        [("\nAs ordinary calls", total.ordinary), ("With --via batch-api", total.batched)]
    {
        text += &format!("{way}: about ${input:.4} for the input, and up to ${most:.4} with the output.\n");
    }
    let notes = [
        (total.in_jobs, "Already in jobs at a provider, so not counted"),
        (total.uncapped, "With no output cap, so counted at the model's maximum"),
        (total.hidden_input, "With stored or fetched input, which is not counted"),
        (total.unbatchable, "Not taken by any batch API, so counted at the ordinary price"),
    ];
    for (count, note) in notes.into_iter().filter(|(count, _)| *count > 0) {
        text += &format!("{note}: {}.\n", counted(count, "request"));
    }
    for (target, _) in models.iter().filter(|(_, (account, _))| account.price(Usage::default()).lacks_price) {
        text += &format!("The price of {} is a guess; set it under [prices].\n", crate::text::sanitize(&name(target)));
    }
    text
}

pub async fn run(arguments: &Arguments, mut settings: Settings, input: &Input) -> anyhow::Result<()> {
    // With no store, webhook or embedding model, the engine touches neither the network nor the disk.
    (settings.data_dir, settings.redis, settings.webhook) = (None, None, None);
    settings.routes.values_mut().for_each(|route| route.cache = None);
    let engine = start_engine(settings, Arc::new(|_: &Event| ())).await?;
    let (mut by_model, mut total) = (ByModel::new(), Estimate::default());
    let submitted = JobStore::peek(arguments.output.as_deref().map(state_dir_of).as_deref())?;
    let counts = validate(input, &Output::peek(arguments.output.as_deref())?, |request, id, scan| {
        if submitted.contains(&id)? {
            total.in_jobs += 1;
            return Ok(Ok(()));
        }
        let Placement { target, api } = match Placement::of(&engine, request, scan) {
            Ok(Placement { api: Err(reason), .. }) if !arguments.allows_ordinary_calls() => {
                return Ok(Err(needs_ordinary_call(&reason)));
            }
            Ok(placement) => placement,
            Err(bad_line) => return Ok(Err(bad_line)),
        };
        let (account, estimate) = match by_model.entry(target) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let endpoint = tidegate_wire::Endpoint::at(request.endpoint()?.1.dialect);
                let account = engine.batch_account(entry.key(), endpoint, Default::default())?;
                entry.insert((account, Estimate::default()))
            }
        };
        estimate.add(account, &scan.demand, api.is_ok());
        total.add(account, &scan.demand, api.is_ok());
        Ok(Ok(()))
    });
    engine.close().await;
    let text = describe(counts?, &by_model, &total, arguments.via.is_some());
    ignore_broken_pipe(std::io::stdout().write_all(text.as_bytes()))
}
