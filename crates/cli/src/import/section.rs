//! A mapping of settings, from which each is taken as it is carried over.

use indexmap::IndexMap;

use super::notes::Heading;
use super::variables::{Secret, redact};
use super::yaml::{Map, Value};
use super::{Context, reasons};

/// Why a model or setting cannot be carried over.
pub type Reason = String;

/// When it is dropped, it reports each setting that was not taken, so that none is lost in silence.
pub struct Section<'a> {
    pub context: &'a Context,
    /// What precedes a key in notes, such as `router_settings.`.
    prefix: String,
    /// The model that these settings belong to.
    pub model: Option<String>,
    entries: IndexMap<String, Value>,
    repeated: Vec<String>,
}

impl<'a> Section<'a> {
    pub fn new(context: &'a Context, prefix: &str, map: Map) -> Section<'a> {
        Section { context, prefix: prefix.into(), model: None, entries: map.entries, repeated: map.repeated }
    }

    pub fn name_of(&self, key: &str) -> String {
        format!("{}{}", self.prefix, redact(key))
    }

    pub fn note(&self, heading: Heading, key: &str, text: impl Into<String>) {
        self.context.notes.add_for(self.model.as_deref(), heading, &self.name_of(key), text);
    }

    pub fn keys(&self) -> Vec<String> {
        self.entries.keys().cloned().collect()
    }

    pub fn has(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(|value| !value.is_empty())
    }

    pub fn is_map(&self, key: &str) -> bool {
        matches!(self.entries.get(key), Some(Value::Map(_)))
    }

    /// `None` if the setting is missing or empty.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.entries.get_mut(key).map(std::mem::take).filter(|value| !value.is_empty())
    }

    pub fn split_off(&mut self, keys: &[&str]) -> Map {
        let entries = keys.iter().filter_map(|key| Some((key.to_string(), self.take(key)?))).collect();
        Map { entries, repeated: Vec::new() }
    }

    /// Adds the settings of `defaults` that this section lacks.
    pub fn fill_from(&mut self, defaults: &Map) {
        for (key, value) in &defaults.entries {
            if !self.has(key) {
                self.entries.insert(key.clone(), value.clone());
            }
        }
    }

    pub fn map(&mut self, key: &str) -> Map {
        match self.take(key) {
            Some(Value::Map(map)) => map,
            Some(_) => self.malformed(key, "a mapping"),
            None => Map::default(),
        }
    }

    pub fn section(&mut self, key: &str) -> Section<'a> {
        let map = self.map(key);
        self.child(&format!("{}.", self.name_of(key)), map)
    }

    /// A section that belongs to the same model as this one.
    pub fn child(&self, prefix: &str, map: Map) -> Section<'a> {
        let mut child = Section::new(self.context, prefix, map);
        child.model.clone_from(&self.model);
        child
    }

    pub fn list(&mut self, key: &str) -> Vec<Value> {
        match self.take(key) {
            Some(Value::List(items)) => items,
            Some(_) => self.malformed(key, "a list"),
            None => Vec::new(),
        }
    }

    pub fn malformed<T: Default>(&self, key: &str, expected: &str) -> T {
        self.note(Heading::LeftOut, key, format!("expected {expected}"));
        T::default()
    }

    /// The text as it is written, which may refer to a variable.
    pub fn raw(&mut self, key: &str) -> Result<Option<String>, Reason> {
        let text = |value: Value| value.as_str().map(|text| text.trim().to_owned());
        self.take(key).map(|value| text(value).ok_or_else(|| format!("`{}` is not text", redact(key)))).transpose()
    }

    /// Text that is not a secret. If it comes from a variable, that is read now.
    pub fn text(&mut self, key: &str) -> Result<Option<String>, Reason> {
        self.raw(key)?.map(|raw| self.context.variables.expand(&raw, &self.context.notes)).transpose()
    }

    /// The variable that holds a secret. For one that is written in the file, a new variable is named after `hint`.
    pub fn secret(&mut self, key: &str, hint: &str) -> Result<Option<String>, Reason> {
        Ok(self.raw(key)?.map(|raw| self.variable_for(key, &raw, hint)))
    }

    pub fn variable_for(&self, key: &str, raw: &str, hint: &str) -> String {
        match self.context.variables.secret(raw, hint) {
            Secret::Referenced(name) => name,
            Secret::Literal(name) => {
                let text = format!("the file holds this secret itself, and it was not copied; put it in {name}");
                self.note(Heading::ToDo, key, text);
                name
            }
        }
    }

    /// The value of `result`. If it is an error, the setting `key` is noted as left out.
    pub fn or_note<T>(&self, key: &str, result: Result<Option<T>, Reason>) -> Option<T> {
        result.inspect_err(|reason| self.note(Heading::LeftOut, key, reason)).ok().flatten()
    }

    /// Reads a setting that the import can do without.
    pub fn parse<T>(&mut self, key: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let text = self.text(key);
        parse(&self.or_note(key, text)?).or_else(|| self.malformed(key, expected))
    }

    pub fn word(&mut self, key: &str) -> Option<String> {
        self.parse(key, "text", |text| Some(text.into()))
    }

    pub fn number(&mut self, key: &str) -> Option<f64> {
        self.parse(key, "a number from 0 to 1e12", |text| number_from(0.0, text))
    }

    pub fn count(&mut self, key: &str) -> Option<i64> {
        self.parse(key, "a number from 1 to 1e12", |text| number_from(1.0, text)).map(|count| count as i64)
    }

    pub fn seconds(&mut self, key: &str) -> Option<f64> {
        let parse = |text: &str| number_from(0.001, text).filter(|seconds| *seconds < 1e7);
        self.parse(key, "a number of seconds above zero", parse)
    }

    pub fn flag(&mut self, key: &str) -> bool {
        let parse = |text: &str| match &*text.to_lowercase() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        };
        self.parse(key, "true or false", parse).unwrap_or(false)
    }
}

fn number_from(least: f64, text: &str) -> Option<f64> {
    text.replace('_', "").parse().ok().filter(|number| (least..1e12).contains(number))
}

impl Drop for Section<'_> {
    fn drop(&mut self) {
        for key in &self.repeated {
            self.note(Heading::LeftOut, key, "given more than once, and as in LiteLLM only the last value counts");
        }
        for (key, _) in self.entries.iter().filter(|(_, value)| !value.is_empty()) {
            self.note(Heading::LeftOut, key, reasons::for_setting(&self.prefix, key));
        }
    }
}
