//! YAML values, with mappings in the order of the file.

use std::fmt;

use anyhow::anyhow;
use indexmap::IndexMap;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::options::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::variables::redact;

#[derive(Clone, Default)]
pub enum Value {
    #[default]
    Null,
    /// A string, number or boolean. LiteLLM takes `"60"` and `60` alike, as any value may come from a variable.
    Scalar(String),
    List(Vec<Value>),
    Map(Map),
}

#[derive(Clone, Default)]
pub struct Map {
    pub entries: IndexMap<String, Value>,
    /// Keys that were given more than once. As in LiteLLM, the last value counts.
    pub repeated: Vec<String>,
}

impl Value {
    pub fn as_str(&self) -> Option<&str> {
        if let Value::Scalar(text) = self { Some(text) } else { None }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        if let Value::Map(map) = self { map.entries.get(key) } else { None }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Value::Null => true,
            Value::Scalar(text) => text.trim().is_empty(),
            Value::List(items) => items.is_empty(),
            Value::Map(map) => map.entries.is_empty(),
        }
    }
}

/// Parses each document in `text`. The parser's limits bound nesting and the expansion of aliases.
pub fn parse(text: &str) -> anyhow::Result<Vec<Value>> {
    let options = serde_saphyr::options! {
        // Real files use one anchor for hundreds of models, which the limit on this ratio would refuse.
        budget: serde_saphyr::budget! {
            enforce_alias_anchor_ratio: false,
            max_merge_keys: 100_000,
            max_events: 300_000,
            max_recorded_anchor_events: 300_000,
        },
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        // The lines around an error may hold an API key.
        with_snippet: false,
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| match error.budget_breach() {
        Some(_) => anyhow!("this is too large or too deeply nested, once its aliases are expanded"),
        None => anyhow!(redact(&error.to_string())),
    })
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

macro_rules! visit_scalars {
    ($($method:ident $type:ty),*) => {
        $(fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(Value::Scalar(value.to_string()))
        })*
    };
}

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value;

    visit_scalars!(visit_bool bool, visit_i64 i64, visit_u64 u64, visit_i128 i128, visit_u128 u128);
    visit_scalars!(visit_f64 f64, visit_str &str);

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text, a number, a list or a mapping")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| access.next_element().transpose()).collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut map = Map::default();
        while let Some((key, value)) = access.next_entry::<Value, Value>()? {
            let key = key.as_str().unwrap_or("?");
            if map.entries.insert(key.into(), value).is_some() {
                map.repeated.push(key.into());
            }
        }
        Ok(Value::Map(map))
    }
}
