//! How a provider turns a call into a charge against a limit.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::Resource;
use crate::demand::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenRule {
    /// The larger of the input and the output cap, with no refund.
    Larger,
    /// The input plus the output cap, with no refund.
    Sum,
    /// The input plus the actual output.
    Used,
    /// The input alone.
    Input,
    /// The input plus the output cap while the call runs, and then the input plus the weighted output.
    Reserved,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputBasis {
    Tokens,
    /// Reads from the prompt cache are free.
    Uncached,
    /// Four characters count as a token, whatever the tokenizer says.
    Characters,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metering {
    pub rule: TokenRule,
    pub input: InputBasis,
    /// The weight of one output token under [`TokenRule::Used`].
    pub output_weight: u8,
}

/// Counts each input and output token once.
impl Default for Metering {
    fn default() -> Metering {
        Metering { rule: TokenRule::Used, input: InputBasis::Tokens, output_weight: 1 }
    }
}

impl Metering {
    pub(crate) fn charge(self, resource: Resource, size: &Size) -> f64 {
        let input = match self.input {
            InputBasis::Tokens => size.input,
            InputBasis::Uncached => size.uncached,
            InputBasis::Characters => size.by_characters,
        };
        match (resource, self.rule) {
            (Resource::Requests, _) => size.requests,
            (Resource::InputTokens, _) | (Resource::Tokens, TokenRule::Input) => input,
            (Resource::Tokens, TokenRule::Larger) => input.max(size.cap),
            (Resource::Tokens, TokenRule::Sum | TokenRule::Reserved) => input + size.cap,
            (Resource::Tokens, TokenRule::Used) => input + size.output * f64::from(self.output_weight),
            (Resource::OutputTokens, TokenRule::Larger | TokenRule::Sum) => size.cap,
            (Resource::OutputTokens, TokenRule::Used | TokenRule::Input | TokenRule::Reserved) => size.output,
        }
    }

    /// The ways in which a provider might count `resource`: `self` first, then the rest from most to least common.
    /// Only the fields that affect the charge for `resource` are varied.
    pub(crate) fn candidates(self, resource: Resource) -> Vec<Metering> {
        let all_bases = [InputBasis::Tokens, InputBasis::Characters, InputBasis::Uncached];
        let (rules, bases): (&[TokenRule], &[InputBasis]) = match resource {
            Resource::Requests => (&[], &[]),
            Resource::Tokens => (&[TokenRule::Larger, TokenRule::Sum, TokenRule::Used, TokenRule::Input], &all_bases),
            Resource::InputTokens => (&[self.rule], &all_bases),
            Resource::OutputTokens => (&[TokenRule::Used, TokenRule::Sum], &[self.input]),
        };
        let all = rules.iter().flat_map(|&rule| bases.iter().map(move |&input| Metering { rule, input, ..self }));
        [self].into_iter().chain(all.filter(|other| *other != self)).collect()
    }
}

/// An amount of each resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charges([f64; 4]);

impl Charges {
    pub fn from_fn(amount: impl FnMut(Resource) -> f64) -> Charges {
        Charges(Resource::ALL.map(amount))
    }

    pub fn plus(&self, other: &Charges) -> Charges {
        Charges::from_fn(|resource| self[resource] + other[resource])
    }

    pub fn minus(&self, other: &Charges) -> Charges {
        Charges::from_fn(|resource| self[resource] - other[resource])
    }
}

impl Index<Resource> for Charges {
    type Output = f64;
    fn index(&self, resource: Resource) -> &f64 {
        &self.0[resource as usize]
    }
}

impl IndexMut<Resource> for Charges {
    fn index_mut(&mut self, resource: Resource) -> &mut f64 {
        &mut self.0[resource as usize]
    }
}
