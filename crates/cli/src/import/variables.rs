//! References to environment variables, and secrets that are written in the file.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::LazyLock;

use regex_lite::{Captures, Regex};
use tidegate_engine::config::environment;

use super::notes::{Heading, Notes};
use super::section::Reason;
use super::yaml::{Map, Value};
use crate::text::sanitize;

/// LiteLLM's `os.environ/NAME`, or the shell's forms, which `envsubst` fills in before LiteLLM starts.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"^os\.environ/([A-Za-z_][\w.-]*)$|^\$([A-Z_][A-Z0-9_]*)$|\$\{([A-Za-z_]\w*)(?::?-([^}]*))?\}";
    Regex::new(pattern).expect("the pattern is valid")
});

/// A vendor's prefix for API keys, or a long run of letters and digits.
static MAYBE_SECRET: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b(?:sk-|nvapi-|AIza|eyJ)[\w.+/=-]+|[A-Za-z0-9]{20,}").expect("the pattern is valid")
});

fn is_secret(found: &str) -> bool {
    !found.chars().all(|c| c.is_ascii_alphabetic()) || found.len() > 30
}

pub fn holds_secret(text: &str) -> bool {
    MAYBE_SECRET.find_iter(text).any(|found| is_secret(found.as_str()))
}

/// Makes text from the file fit for a message, in case a secret was typed in the wrong place.
pub fn redact(text: &str) -> String {
    let hide = |found: &Captures| if is_secret(&found[0]) { "<hidden>".into() } else { found[0].to_owned() };
    sanitize(&MAYBE_SECRET.replace_all(text, hide))
}

fn name_in<'a>(reference: &Captures<'a>) -> &'a str {
    (1..=3).find_map(|group| reference.get(group)).map_or("", |name| name.as_str())
}

/// The variable, if all of `raw` is a reference to one.
pub fn referenced(raw: &str) -> Option<&str> {
    let reference = REFERENCE.captures(raw).filter(|reference| reference[0].len() == raw.len())?;
    Some(name_in(&reference)).filter(|name| !holds_secret(name))
}

/// Each holds the name of a variable.
pub enum Secret {
    Referenced(String),
    /// The secret is in the file, and the user has to put it in this variable.
    Literal(String),
}

#[derive(Default)]
pub struct Variables {
    /// The file's `environment_variables`, which override the environment.
    defined: HashMap<String, String>,
    /// The variable that was named for each literal secret.
    named: RefCell<HashMap<String, String>>,
    /// How many variables were named after each hint.
    counts: RefCell<HashMap<String, usize>>,
}

impl Variables {
    /// Takes `environment_variables` from `config`.
    pub fn new(config: &mut Map, notes: &Notes) -> Variables {
        let mut variables = Variables::default();
        let Some(Value::Map(map)) = config.entries.get_mut("environment_variables") else { return variables };
        for (name, value) in std::mem::take(&mut map.entries) {
            let text = "Tidegate's file sets no variables, so set those that you still need in its environment";
            notes.add(Heading::ToDo, &format!("environment_variables.{}", redact(&name)), text);
            variables.defined.extend(value.as_str().map(|value| (name, value.trim().to_owned())));
        }
        variables
    }

    /// The name under which `name` is found in the environment. `environment_variables` can give a variable another.
    fn outer_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.defined.get(name).and_then(|value| referenced(value)).unwrap_or(name)
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.value(name, &Notes::default()).is_some()
    }

    /// Reads a variable whose value will be written into the file.
    pub fn value(&self, name: &str, notes: &Notes) -> Option<String> {
        if let Some(value) = self.defined.get(name).filter(|value| referenced(value).is_none()) {
            return Some(value.clone()).filter(|value| !value.is_empty());
        }
        let name = self.outer_name(name);
        let value = environment::variable(name).filter(|value| !value.trim().is_empty())?;
        notes.add(Heading::Changed, name, "read during the import; a later change to the variable has no effect");
        Some(value.trim().into())
    }

    /// The value of the first of `names` that is set.
    pub fn first_value(&self, names: &[&str], notes: &Notes) -> Option<String> {
        names.iter().find_map(|name| self.value(name, notes))
    }

    /// The first of `names` that is set, or else the first, as Tidegate may run in another environment.
    pub fn first_name(&self, names: &[&str]) -> Option<String> {
        names.iter().find(|name| self.is_set(name)).or(names.first()).map(|name| self.outer_name(name).into())
    }

    /// Replaces the references in `raw` with their values.
    pub fn expand(&self, raw: &str, notes: &Notes) -> Result<String, Reason> {
        let mut unset = None;
        let text = REFERENCE.replace_all(raw, |reference: &Captures| {
            let name = name_in(reference);
            let value = self.value(name, notes).or_else(|| Some(reference.get(4)?.as_str().into()));
            value.unwrap_or_else(|| unset.insert(redact(self.outer_name(name))).clone())
        });
        match unset {
            Some(name) => Err(format!("the value of {name} has to go into the file; set it, and import again")),
            None if text.contains("{{") => Err("a value is a template; import the template's output".into()),
            None => Ok(text.into()),
        }
    }

    pub fn secret(&self, raw: &str, hint: &str) -> Secret {
        if let Some(name) = referenced(raw) {
            return Secret::Referenced(self.outer_name(name).into());
        }
        // The prefix keeps the name apart from a vendor's own variable, which may hold a key for another server.
        let new_name = || {
            let stem = format!("TIDEGATE_{}", hint.to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
            let count = *self.counts.borrow_mut().entry(stem.clone()).and_modify(|count| *count += 1).or_insert(1);
            if count == 1 { stem } else { format!("{stem}_{count}") }
        };
        Secret::Literal(self.named.borrow_mut().entry(raw.into()).or_insert_with(new_name).clone())
    }
}
