//! Estimates a provider batch's worst-case cost, and reads its actual cost.

use bytes::Bytes;
use tidegate_policy::{Charge, Demand, Tier, Usage, UsageReport, usual_output_hold};
use tidegate_wire::{BatchInput, ReplySummary, Scan, WorkState, scan_batch_call};

use super::Biller;
use super::poll::{PollError, RequestTemplate, is_plain_id};
use crate::route::Target;

/// The factor by which a tokenizer's count can exceed the estimate for ordinary text.
const INPUT_MARGIN: f64 = 1.5;
/// Bytes per input token for calls that cannot be parsed. Their output is assumed to be as long as their input.
const BYTES_PER_TOKEN: u64 = 3;

/// The API's base path: the part of a batch's path before the resource name.
fn base_path_of(path: &str) -> &str {
    let root_end = ["/messages/batches", "/batches", "/models/", "/tunedModels/"]
        .into_iter()
        .find_map(|marker| path.rfind(marker));
    &path[..root_end.unwrap_or(path.len())]
}

/// The path from which to download `file`. Gemini's file ids begin with a collection (`files/`), and OpenAI's do not.
fn content_path(path: &str, file: &str) -> Option<String> {
    let root = base_path_of(path);
    is_plain_id(file).then(|| match file.contains('/') {
        true => format!("{root}/{file}:download?alt=media"),
        false => format!("{root}/files/{file}/content"),
    })
}

pub(super) fn worst_case_of_call(biller: &Biller, model: Option<String>, demand: &Demand) -> Charge {
    let model_price = biller.price_of(model.as_deref());
    let default_output =
        || usual_output_hold(model_price.max_output_or_default(), None) * (1 + demand.more_choices as u64);
    let input = INPUT_MARGIN * demand.input.total();
    let output = demand.output_cap.map_or_else(default_output, |cap| cap as u64);
    let usage = Usage { input: input.ceil() as u64, output, tier: Tier::Batch, ..Usage::default() };
    let usage_by_model = vec![(model, model_price.price.worst_case(usage, demand.cacheable))];
    biller.charge_for(&UsageReport { usage_by_model, ..UsageReport::default() })
}

/// The cost of one call in a batch. `None` if its result has no usage.
pub(super) fn charge_for_result(biller: &Biller, result: &ReplySummary) -> Option<Charge> {
    let mut report = result.report.clone()?;
    if report.usage_by_model.is_empty() {
        report.usage_by_model.push((None, report.usage));
    }
    for (model, usage) in &mut report.usage_by_model {
        (*model, usage.tier) = (model.take().or(result.model.clone()), Tier::Batch);
    }
    Some(biller.charge_for(&report))
}

/// A batch's worst-case cost, summed over the calls added so far, and the first call's model.
#[derive(Default)]
pub(super) struct BatchQuote {
    pub worst_case: Option<Charge>,
    pub model: Option<String>,
}

impl BatchQuote {
    fn add(&mut self, biller: &Biller, json: &[u8]) {
        let Some(Scan { model, demand, .. }) = scan_batch_call(json) else {
            return self.add_by_size(biller, json.len() as u64);
        };
        worst_case_of_call(biller, model.clone(), &demand).add_to(&mut self.worst_case);
        self.model = self.model.take().or(model);
    }

    fn add_by_size(&mut self, biller: &Biller, bytes: u64) {
        let tokens = bytes / BYTES_PER_TOKEN;
        let mut usage = Usage { input: tokens, output: tokens, tier: Tier::Batch, ..Usage::default() };
        usage.extras.is_total = true;
        biller.guess(usage).add_to(&mut self.worst_case);
    }

    /// Quotes the batch that `body` creates at `target`. `body` is `Err` with its size if it is too long to be read.
    pub async fn estimate(biller: &Biller, target: &Target<'_>, body: Result<&Bytes, u64>) -> BatchQuote {
        let (billing, mut quote) = (&*biller.billing, BatchQuote::default());
        let (template, path) = (RequestTemplate::for_target(target), target.uri.path());
        match body.map(|body| BatchInput::of(body)) {
            Err(bytes) => quote.add_by_size(biller, bytes),
            Ok(Some(BatchInput::Inline(calls))) => {
                for call in calls {
                    quote.add(biller, call.get().as_bytes());
                    tokio::task::coop::consume_budget().await;
                }
            }
            // Gemini does not return an uploaded file's content, only its size.
            Ok(Some(BatchInput::File(file))) if file.contains('/') && is_plain_id(&file) => {
                let metadata = template.get(billing, &format!("{}/{file}", base_path_of(path))).await;
                if let Some(bytes) = metadata.ok().and_then(|json| ReplySummary::of(&json).bytes) {
                    quote.add_by_size(biller, bytes);
                }
            }
            Ok(Some(BatchInput::File(file))) => {
                if let Some(content) = content_path(path, &file) {
                    // If we cannot read the input file, the provider will most likely reject the batch.
                    let _ = template.get_lines(billing, &content, |line| quote.add(biller, line)).await;
                }
            }
            Ok(None) => {}
        }
        quote
    }
}

/// The actual cost of the batch at `path`, which has ended.
pub(super) async fn cost_of_batch(
    biller: &Biller,
    template: &RequestTemplate,
    path: &str,
    batch: &ReplySummary,
) -> Result<Charge, PollError> {
    let mut total = Charge::default();
    let mut add =
        |result: &ReplySummary| total = charge_for_result(biller, result).into_iter().fold(total, Charge::plus);
    let file = match &batch.results_file {
        None if path.contains("/messages/batches/") => Some(format!("{path}/results")),
        file => file.as_ref().and_then(|file| content_path(path, file)),
    };
    let read = match (&batch.results, file) {
        (Some(results), _) => {
            results.iter().for_each(&mut add);
            Ok(())
        }
        (None, Some(file)) => template.get_lines(&biller.billing, &file, |line| add(&ReplySummary::of(line))).await,
        (None, None) if batch.report.is_none() || batch.state == Some(WorkState::Failed) => Ok(()),
        (None, None) => Err(PollError(None)),
    };
    // The provider's total for the batch is less exact than the sum: it hides which calls had long-context prices.
    let reported = batch.report.clone().map(|mut report| {
        (report.usage.tier, report.usage.extras.is_total) = (Tier::Batch, true);
        report.usage_by_model = vec![(batch.model.clone(), report.usage)];
        biller.charge_for(&report)
    });
    match (read, reported) {
        (Ok(()), Some(reported)) if reported.amount().tokens > total.amount().tokens => Ok(reported),
        (Ok(()), _) => Ok(total),
        (Err(error), reported) => reported.ok_or(error),
    }
}
