//! Estimates a provider batch's worst-case cost, and reads its actual cost.

use tidegate_policy::{Charge, Tier, Usage, UsageReport, usual_output_hold};
use tidegate_wire::{BatchInput, ReplySummary, Scan, WorkState, scan_batch_call};

use super::Biller;
use super::poll::{Connection, PollError, is_plain_id};

/// By how much a tokenizer can exceed the estimate of ordinary text.
const INPUT_MARGIN: f64 = 1.5;
/// Bytes per input token for calls that cannot be parsed. The same number of output tokens is assumed.
const BYTES_PER_TOKEN: u64 = 3;

/// The part of a batch's path that comes before the vendor's resources.
fn root_of(path: &str) -> &str {
    let after =
        ["/messages/batches", "/batches", "/models/", "/tunedModels/"].into_iter().find_map(|own| path.rfind(own));
    &path[..after.unwrap_or(path.len())]
}

/// Gemini's names for files begin with their collection, and OpenAI's do not.
fn content_path(path: &str, file: &str) -> Option<String> {
    let root = root_of(path);
    is_plain_id(file).then(|| match file.contains('/') {
        true => format!("{root}/{file}:download?alt=media"),
        false => format!("{root}/files/{file}/content"),
    })
}

/// The worst case of the calls that have been added so far, and the model of the first.
#[derive(Default)]
pub(super) struct BatchQuote {
    pub most: Option<Charge>,
    pub model: Option<String>,
}

impl BatchQuote {
    fn add(&mut self, biller: &Biller, json: &[u8]) {
        let Some(Scan { model, demand, .. }) = scan_batch_call(json) else {
            return self.add_unread(biller, json.len() as u64);
        };
        let model_price = biller.price_of(model.as_deref());
        let uncapped = || usual_output_hold(model_price.largest_output(), None) * (1 + demand.more_choices as u64);
        let (input, output) =
            (INPUT_MARGIN * demand.input.total(), demand.output_cap.map_or_else(uncapped, |cap| cap as u64));
        let usage = Usage { input: input.ceil() as u64, output, tier: Tier::Batch, ..Usage::default() };
        let passes = vec![(model.clone(), model_price.price.worst_case(usage, demand.cacheable))];
        biller.charge_for(&UsageReport { passes, ..UsageReport::default() }).add_to(&mut self.most);
        self.model = self.model.take().or(model);
    }

    pub fn add_unread(&mut self, biller: &Biller, bytes: u64) {
        let tokens = bytes / BYTES_PER_TOKEN;
        let mut usage = Usage { input: tokens, output: tokens, tier: Tier::Batch, ..Usage::default() };
        usage.extras.is_total = true;
        biller.guess(usage).add_to(&mut self.most);
    }

    /// Quotes the batch that `body` creates at `path`.
    pub async fn of(biller: &Biller, connection: &Connection, path: &str, body: &[u8]) -> BatchQuote {
        let (billing, mut quote) = (&*biller.billing, BatchQuote::default());
        match BatchInput::of(body) {
            Some(BatchInput::Inline(calls)) => {
                for call in calls {
                    quote.add(biller, call.get().as_bytes());
                    tokio::task::coop::consume_budget().await;
                }
            }
            // Gemini does not return an uploaded file's content, only its size.
            Some(BatchInput::File(file)) if file.contains('/') && is_plain_id(&file) => {
                let described = connection.get(billing, &format!("{}/{file}", root_of(path))).await;
                described
                    .ok()
                    .and_then(|json| ReplySummary::of(&json).bytes)
                    .inspect(|bytes| quote.add_unread(biller, *bytes));
            }
            Some(BatchInput::File(file)) => {
                if let Some(content) = content_path(path, &file) {
                    // If it cannot be read, the provider will most likely refuse the batch.
                    let _ = connection.get_lines(billing, &content, |line| quote.add(biller, line)).await;
                }
            }
            None => {}
        }
        quote
    }
}

/// What the batch at `path` has cost, now that it has ended.
pub(super) async fn cost_of_batch(
    biller: &Biller,
    connection: &Connection,
    path: &str,
    batch: &ReplySummary,
) -> Result<Charge, PollError> {
    let mut total = Charge::default();
    let mut add = |result: &ReplySummary| {
        let Some(mut report) = result.report.clone() else { return };
        if report.passes.is_empty() {
            report.passes.push((None, report.usage));
        }
        for (model, usage) in &mut report.passes {
            (*model, usage.tier) = (model.take().or(result.model.clone()), Tier::Batch);
        }
        total = total.plus(biller.charge_for(&report));
    };
    let file = match &batch.results_file {
        None if path.contains("/messages/batches/") => Some(format!("{path}/results")),
        file => file.as_ref().and_then(|file| content_path(path, file)),
    };
    let read = match (&batch.results, file) {
        (Some(results), _) => {
            results.iter().for_each(&mut add);
            Ok(())
        }
        (None, Some(file)) => connection.get_lines(&biller.billing, &file, |line| add(&ReplySummary::of(line))).await,
        (None, None) if batch.report.is_none() || batch.state == Some(WorkState::Failed) => Ok(()),
        (None, None) => Err(PollError(None)),
    };
    // The batch's own total is less exact, since it does not show which calls had a long context.
    let stated = batch.report.clone().map(|mut report| {
        (report.usage.tier, report.usage.extras.is_total) = (Tier::Batch, true);
        report.passes = vec![(batch.model.clone(), report.usage)];
        biller.charge_for(&report)
    });
    match (read, stated) {
        (Ok(()), Some(stated)) if stated.amount().tokens > total.amount().tokens => Ok(stated),
        (Ok(()), _) => Ok(total),
        (Err(error), stated) => stated.ok_or(error),
    }
}
