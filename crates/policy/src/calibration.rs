//! Corrects token estimates by the usage that a provider reports.

use std::array;

use serde::{Deserialize, Serialize};

use crate::demand::Size;
use crate::{Demand, Estimate, InputMix, Usage};

/// The kinds of input, plus two preambles that providers add: one to every call, and one to calls that offer tools.
const KINDS: usize = InputMix::KINDS + 2;
/// Output tokens assumed for a call until the first reply is seen.
const DEFAULT_OUTPUT_TOKENS: f64 = 512.0;
/// Allows for overestimates: a call is rejected as too large only if this share of its estimate is still too large.
const LOWER_BOUND_SHARE: f64 = 0.8;
/// The variance, from call to call, of the ratio of actual to estimated input tokens.
const RATIO_NOISE: f64 = 0.002;
/// Variance added to each fitted weight per call, so that the fit can follow a changing workload.
const DRIFT: f64 = 0.000_02;

/// The factor by which the peak output decays with each reply.
const PEAK_DECAY: f64 = 0.98;

/// A value that differs from the expected one by more than this factor is an outlier.
const OUTLIER_FACTOR: f64 = 4.0;

/// A running mean and mean absolute deviation.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Average {
    samples: u32,
    pub mean: f64,
    deviation: f64,
}

impl Average {
    pub fn add(&mut self, sample: f64) {
        self.samples = (self.samples + 1).min(16);
        let weight = 1.0 / f64::from(self.samples);
        if self.samples > 1 {
            self.deviation += ((sample - self.mean).abs() - self.deviation) * weight;
        }
        self.mean += (sample - self.mean) * weight;
    }

    /// Adds a token count, capped if huge. A mean of one or two samples that is far above it is discarded.
    fn add_tokens(&mut self, tokens: f64) {
        let is_far_below = OUTLIER_FACTOR * OUTLIER_FACTOR * (tokens + DEFAULT_OUTPUT_TOKENS) < self.mean;
        if is_far_below && self.samples < 3 {
            *self = Average::default();
        }
        let cap = self
            .above_mean(1.0)
            .map_or(f64::MAX, |usual| OUTLIER_FACTOR * OUTLIER_FACTOR * (usual + DEFAULT_OUTPUT_TOKENS));
        self.add(tokens.min(cap));
    }

    pub fn above_mean(&self, deviations: f64) -> Option<f64> {
        (self.samples > 0).then_some(self.mean + deviations * self.deviation)
    }
}

/// A weight for each kind of input, fitted by a Kalman filter, plus averages for what a request body cannot show.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Calibration {
    weights: [f64; KINDS],
    covariance: [[f64; KINDS]; KINDS],
    /// The relative error of the input estimate.
    #[serde(rename = "miss")]
    input_error: Average,
    /// The input tokens that the provider adds to a call that refers to stored or fetched input.
    #[serde(rename = "hidden")]
    hidden_input: Average,
    /// Of the input that is not known to be cached, the share that really is not. Others may have cached the rest.
    uncached_share: Average,
    /// Of the input that is believed to be cached, the share that is not.
    #[serde(default)]
    missed_share: Average,
    output: Average,
    /// The latest call's input was an outlier, and was left out of the fit.
    #[serde(default)]
    after_outlier: bool,
    /// The most output tokens in a recent reply. The value decays by `PEAK_DECAY` with each reply.
    #[serde(default)]
    peak_output: Option<f64>,
}

impl Default for Calibration {
    fn default() -> Calibration {
        // In the order of `amounts_by_kind`. Errors in the three kinds of text are correlated; the rest are not.
        // A preamble is first estimated at one token, but can have hundreds.
        let variances = [0.05, 0.3, 0.3, 9.0, 25.0, 60.0 * 60.0, 600.0 * 600.0];
        let covariance = array::from_fn(|row| {
            array::from_fn(
                |col| if row < 3 && col < 3 { 0.5 } else { 0.0 } + if row == col { variances[row] } else { 0.0 },
            )
        });
        Calibration {
            weights: [1.0; KINDS],
            covariance,
            input_error: Average::default(),
            hidden_input: Average::default(),
            uncached_share: Average::default(),
            missed_share: Average::default(),
            output: Average::default(),
            after_outlier: false,
            peak_output: None,
        }
    }
}

fn amounts_by_kind(demand: &Demand) -> [f64; KINDS] {
    let [words, symbols, non_ascii, framing, media] = demand.input.parts();
    [words, symbols, non_ascii, framing, media, 1.0, f64::from(demand.offers_tools)]
}

fn dot(a: &[f64; KINDS], b: &[f64; KINDS]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Calibration {
    fn visible_input(&self, demand: &Demand) -> f64 {
        dot(&self.weights, &amounts_by_kind(demand)).max(demand.input.total() * 0.05)
    }

    /// The call's estimated size, with `caution` times the usual error added.
    fn size(&self, demand: &Demand, caution: f64) -> Size {
        let hidden_input = if demand.hidden_input { self.hidden_input.above_mean(caution).unwrap_or(0.0) } else { 0.0 };
        let input = self.visible_input(demand) * (1.0 + caution * self.input_error.mean) + hidden_input;
        let of_cold = self.uncached_share.above_mean(caution).filter(|_| demand.cacheable && !demand.is_warm());
        let of_warm = self.missed_share.above_mean(caution).unwrap_or(0.0);
        let uncached_share =
            (1.0 - demand.cached_share) * of_cold.unwrap_or(1.0).min(1.0) + demand.cached_share * of_warm;
        let output =
            self.output.above_mean(caution).unwrap_or(DEFAULT_OUTPUT_TOKENS).min(demand.output_cap.unwrap_or(f64::MAX));
        Size::new(demand, input, input * uncached_share.min(1.0), output)
    }

    pub fn likely_size(&self, demand: &Demand) -> Size {
        self.size(demand, 0.0)
    }

    /// The size to reserve: the most likely size plus the average estimation error.
    pub fn cautious_size(&self, demand: &Demand) -> Size {
        self.size(demand, 1.0)
    }

    /// A lower bound on the call's size, used to reject oversized calls. A rejected call reports no usage to correct
    /// the fit, so weights are capped at 1. Media is left out because its estimate is rough.
    pub fn minimum_size(&self, demand: &Demand) -> Size {
        let text = Demand { input: InputMix { media: 0.0, ..demand.input }, ..*demand };
        let input = dot(&self.weights.map(|weight| weight.min(1.0)), &amounts_by_kind(&text)) * LOWER_BOUND_SHARE;
        Size::new(&text, input, if demand.cacheable { 0.0 } else { input }, 0.0)
    }

    pub fn estimate(&self, demand: &Demand) -> Estimate {
        let Size { input, output, .. } = self.cautious_size(demand);
        // The tokenizer is unknown until usage has been reported, so allow a wide margin.
        let margin = if self.knows_tokenizer() { 1.25 } else { 3.0 };
        let max_input = self.size(demand, 3.0).input * margin;
        let likely =
            Usage { input: input.ceil() as u64, output: output.ceil() as u64, tier: demand.tier, ..Usage::default() };
        Estimate { likely, max_input: max_input.ceil() as u64, peak_output: self.peak_output.map(|peak| peak as u64) }
    }

    /// Whether reported usage has shown how the provider's tokenizer counts.
    pub fn knows_tokenizer(&self) -> bool {
        self.input_error.samples > 0
    }

    pub fn learn(&mut self, demand: &Demand, usage: &Usage) {
        if demand.output_cap != Some(0.0) {
            self.output.add_tokens(usage.output as f64);
            self.peak_output = Some((PEAK_DECAY * self.peak_output.unwrap_or(0.0)).max(usage.output as f64));
        }
        self.learn_input(demand, usage);
    }

    pub fn learn_input(&mut self, demand: &Demand, usage: &Usage) {
        let (actual, estimate) = (usage.input as f64, demand.input.total());
        if actual == 0.0 || estimate <= 0.0 {
            return;
        }
        let uncached_share = Size::used(demand, usage).uncached / actual;
        let cold_share = 1.0 - demand.cached_share;
        if demand.is_warm() {
            self.missed_share.add((uncached_share - cold_share).max(0.0) / demand.cached_share);
        } else if demand.cacheable {
            self.uncached_share.add((uncached_share / cold_share).min(1.0));
        }
        if demand.hidden_input {
            self.hidden_input.add_tokens((actual - self.visible_input(demand)).max(0.0));
        } else if self.accept_sample(demand, actual) {
            // Short calls get less weight, since a few tokens change their ratio a lot.
            let noise = RATIO_NOISE + (10.0 / estimate).powi(2);
            self.fit(amounts_by_kind(demand).map(|part| part / estimate), actual / estimate, noise);
        }
    }

    /// Whether to learn from a call that had `actual` input tokens. A single outlier is skipped. Two in a row mean that
    /// the fit is wrong, so it is reset.
    fn accept_sample(&mut self, demand: &Demand, actual: f64) -> bool {
        let expected = self.visible_input(demand);
        let is_outlier = self.knows_tokenizer() && actual.max(expected) > OUTLIER_FACTOR * actual.min(expected) + 100.0;
        let is_second_outlier = std::mem::replace(&mut self.after_outlier, is_outlier) && is_outlier;
        if is_second_outlier {
            let Calibration { hidden_input, uncached_share, missed_share, output, peak_output, .. } = *self;
            *self = Calibration {
                hidden_input,
                uncached_share,
                missed_share,
                output,
                peak_output,
                ..Calibration::default()
            };
        }
        !is_outlier || is_second_outlier
    }

    /// One Kalman update. `shares` is the call's mix of input, and `ratio` is its actual input over the estimate.
    fn fit(&mut self, shares: [f64; KINDS], ratio: f64, noise: f64) {
        let spread = self.covariance.map(|row| dot(&row, &shares));
        let variance = dot(&shares, &spread) + noise;
        let error = ratio - dot(&self.weights, &shares);
        for (kind, row) in self.covariance.iter_mut().enumerate() {
            let gain = spread[kind] / variance;
            self.weights[kind] =
                (self.weights[kind] + gain * error).clamp(0.0, if kind < InputMix::KINDS { 100.0 } else { 1e5 });
            for (cell, spread) in row.iter_mut().zip(spread) {
                *cell -= gain * spread;
            }
            row[kind] += DRIFT;
        }
        // Count only the share of the error that is noise. The update above has corrected the rest.
        self.input_error.add((error.abs() / ratio * noise / variance).min(0.5));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demand(words: f64, non_ascii: f64) -> Demand {
        Demand { input: InputMix { words, non_ascii, framing: 4.0, ..InputMix::default() }, ..Demand::default() }
    }

    fn usage(input: u64) -> Usage {
        Usage { input, output: 50, ..Usage::default() }
    }

    #[test]
    fn one_reply_corrects_for_a_tokenizer_that_counts_double() {
        let mut calibration = Calibration::default();
        calibration.learn(&demand(1000.0, 0.0), &usage(2000));
        assert!((calibration.likely_size(&demand(3000.0, 0.0)).input - 6000.0).abs() < 150.0);
    }

    #[test]
    fn an_outlier_is_corrected_within_two_calls() {
        for calls_before in [0, 1, 50] {
            let (mut calibration, call) = (Calibration::default(), demand(1000.0, 0.0));
            (0..calls_before).for_each(|_| calibration.learn(&call, &usage(1000)));
            calibration.learn(&call, &Usage { output: 100_000, ..usage(28_000) });
            (0..2).for_each(|_| calibration.learn(&call, &usage(1000)));
            let size = calibration.likely_size(&call);
            assert!((size.input - 1000.0).abs() < 50.0 && size.output < 2500.0, "{calls_before}: {size:?}");
        }
    }

    #[test]
    fn ascii_and_non_ascii_text_are_corrected_separately() {
        let mut calibration = Calibration::default();
        for _ in 0..3 {
            calibration.learn(&demand(1000.0, 0.0), &usage(1000));
            calibration.learn(&demand(0.0, 1000.0), &usage(1800));
        }
        assert!((calibration.likely_size(&demand(500.0, 500.0)).input - 1400.0).abs() < 30.0);
    }

    #[test]
    fn input_held_by_the_provider_does_not_distort_other_calls() {
        let mut calibration = Calibration::default();
        let chained = Demand { hidden_input: true, ..demand(100.0, 0.0) };
        calibration.learn(&chained, &usage(50_000));
        assert_eq!(calibration.likely_size(&chained).input, 50_000.0);
        assert_eq!(calibration.likely_size(&demand(100.0, 0.0)).input, 105.0);
    }

    #[test]
    fn a_tool_preamble_does_not_raise_the_estimate_for_text() {
        let mut calibration = Calibration::default();
        calibration.learn(&Demand { offers_tools: true, ..demand(30.0, 0.0) }, &usage(1330));
        assert!(calibration.likely_size(&demand(12_000.0, 0.0)).input < 13_000.0);
        calibration.learn(&demand(100.0, 0.0), &usage(9000));
        assert!(calibration.minimum_size(&demand(12_000.0, 0.0)).input < 12_000.0);
    }
}
