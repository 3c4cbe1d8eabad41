//! The entries of `model_list`, which LiteLLM calls deployments.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use super::address;
use super::connection::Connection;
use super::notes::Heading;
use super::routes::is_exact_name;
use super::section::{Reason, Section};
use super::settings::Defaults;
use super::validate::validate_connection;
use super::variables::redact;
use super::vendors::{VENDORS, Vendor};
use super::yaml::{Map, Value};

/// LiteLLM's names for limits and prices, with Tidegate's.
pub const LIMITS: [(&str, &str); 5] = [
    ("rpm", "rpm"),
    ("tpm", "tpm"),
    ("itpm", "input_tpm"),
    ("otpm", "output_tpm"),
    ("max_parallel_requests", "concurrency"),
];
pub const PRICES: [(&str, &str); 4] = [
    ("input_cost_per_token", "input"),
    ("output_cost_per_token", "output"),
    ("cache_read_input_token_cost", "cache_read"),
    ("cache_creation_input_token_cost", "cache_write"),
];
pub const SIZES: [(&str, &str); 2] = [("max_input_tokens", "max_input"), ("max_output_tokens", "max_output")];

const NOT_ROUTED: &str = "routes serve chat and embedding models; a call for images, sound or the like goes to the \
                          first provider of its API, under the name that the client sends";
const MAX_NAME_BYTES: usize = 256;

pub type Limits = [Option<i64>; LIMITS.len()];

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Price {
    /// Dollars for a million tokens.
    pub dollars: [Option<f64>; PRICES.len()],
    pub sizes: [Option<i64>; SIZES.len()],
}

#[derive(Clone)]
pub struct Deployment {
    /// The name or pattern that clients ask for.
    pub name: String,
    /// LiteLLM's `model` and `model_info.id`, by which a fallback may name this one deployment.
    pub other_names: Vec<String>,
    pub vendor: &'static Vendor,
    pub connection: Connection,
    /// The provider's name for the model. It may hold `*`.
    pub model: String,
    pub base_model: Option<String>,
    pub is_embedding: bool,
    pub limits: Limits,
    pub price: Option<Price>,
    pub order: Option<i64>,
    pub weight: Option<f64>,
}

pub struct Models {
    pub deployments: Vec<Deployment>,
    /// The names of the chat and embedding models that were left out.
    pub dropped: Vec<String>,
    /// How many entries `model_list` has, and how many of them became deployments.
    pub listed: usize,
    pub carried: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Chat,
    Embedding,
}

pub fn read_all(root: &mut Section, defaults: &Defaults) -> Models {
    let context = root.context;
    let credentials = read_credentials(root);
    let entries = root.list("model_list");
    let in_use: HashSet<_> = entries.iter().filter_map(credential_of).collect();
    for name in credentials.keys().filter(|name| !in_use.contains(name.as_str())) {
        root.note(Heading::LeftOut, &format!("credential_list.{name}"), "no model names this credential");
    }
    let mut models = Models { deployments: Vec::new(), dropped: Vec::new(), listed: entries.len(), carried: 0 };
    let mut seen: HashMap<String, usize> = HashMap::new();
    for (index, entry) in entries.into_iter().enumerate() {
        let map = if let Value::Map(map) = entry { map } else { Map::default() };
        let name = map.entries.get("model_name").and_then(Value::as_str).filter(|name| !name.trim().is_empty());
        let name = name.map_or_else(|| format!("entry {}", index + 1), redact);
        let count = *seen.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
        let label = if count == 1 { name } else { format!("{name} #{count}") };
        let mut asked_for = None;
        let outcome = context.notes.attempt(|| {
            let mut entry = Section::new(context, "", map);
            entry.model = Some(label.clone());
            let name = entry.text("model_name")?.ok_or("it has no `model_name`")?;
            asked_for = Some(name.clone());
            read(name, entry, &credentials, defaults)
        });
        match outcome {
            Ok(deployments) => {
                models.deployments.extend(deployments);
                models.carried += 1;
            }
            Err(reason) => {
                models.dropped.extend(asked_for.filter(|name| reason != NOT_ROUTED && can_name_route(name)));
                context.notes.add(Heading::ModelLeftOut, &label, reason);
            }
        }
    }
    models
}

fn can_name_route(name: &str) -> bool {
    is_exact_name(&name.replace('*', "x")) && name.len() <= MAX_NAME_BYTES
}

fn credential_of(entry: &Value) -> Option<&str> {
    entry.get("litellm_params")?.get("litellm_credential_name")?.as_str()
}

fn read_credentials(root: &mut Section) -> IndexMap<String, Map> {
    let entries = root.list("credential_list");
    let read = |entry| {
        let Value::Map(map) = entry else { return root.malformed("credential_list", "a list of mappings") };
        let mut entry = Section::new(root.context, "credential_list.", map);
        Some((entry.word("credential_name")?, entry.map("credential_values")))
    };
    entries.into_iter().filter_map(read).collect()
}

fn read(
    name: String,
    mut entry: Section,
    credentials: &IndexMap<String, Map>,
    defaults: &Defaults,
) -> Result<Vec<Deployment>, Reason> {
    let mut info = entry.section("model_info");
    let params = entry.map("litellm_params");
    let mut params = entry.child("", params);
    if let Some(credential) = params.text("litellm_credential_name")? {
        let missing = || format!("its credential `{}` is not in `credential_list`", redact(&credential));
        params.fill_from(credentials.get(&credential).ok_or_else(missing)?);
    }
    let model = params.text("model")?.ok_or("it has no `litellm_params.model`")?;
    if [&name, &model].iter().any(|text| text.contains(char::is_control) || text.len() > MAX_NAME_BYTES) {
        return Err("its name has a control character, or is over 256 bytes".into());
    }
    if params.has("mock_response") {
        return Err("Tidegate sends no `mock_response`; `tidegate sim` is a provider for tests".into());
    }
    if model.matches('*').count() > name.matches('*').count() {
        return Err("its `model` has a `*` that its `model_name` lacks".into());
    }
    let stated = params.text("custom_llm_provider")?;
    let has_address = params.has("api_base") || params.has("base_url");
    let mut sections = Sections { entry: &mut entry, params: &mut params, info: &mut info };
    if model == "*" && stated.is_none() && !has_address {
        return any_vendor(&name, &mut sections, defaults);
    }
    let (vendor, id) = Vendor::of(&model, stated.as_deref(), has_address)?;
    if let Some(api) = vendor.converts_to(stated.as_deref().unwrap_or(&model), id) {
        let text =
            format!("LiteLLM turns chat calls into calls to {api}; Tidegate does not, so clients must call that");
        sections.params.note(Heading::Changed, "model", text);
    }
    let mut deployment = sections.deployment(name, vendor, id, defaults)?;
    deployment.other_names.push(model);
    Ok(vec![deployment])
}

/// `model: "*"` lets a client name any provider. Those whose API keys are set become patterns.
fn any_vendor(name: &str, sections: &mut Sections, defaults: &Defaults) -> Result<Vec<Deployment>, Reason> {
    let context = sections.params.context;
    let has_key = |vendor: &&Vendor| vendor.key_variables.iter().any(|key| context.variables.is_set(key));
    let mut deployments = Vec::new();
    for vendor in VENDORS.iter().filter(has_key).filter(|_| name == "*") {
        let mut own = [(); 3].map(|()| sections.params.child("", Map::default()));
        let [entry, params, info] = &mut own;
        let pattern = format!("{}/*", vendor.name());
        deployments.extend(Sections { entry, params, info }.deployment(pattern, vendor, "*", defaults));
    }
    let text = "`*` became a pattern for each provider whose API key was set during the import";
    sections.params.note(Heading::Changed, "model", text);
    let reason = "it stands for any provider; set the API keys of those that you use, and import again";
    if deployments.is_empty() { Err(reason.into()) } else { Ok(deployments) }
}

/// The three places in which an entry has settings.
struct Sections<'s, 'a> {
    entry: &'s mut Section<'a>,
    params: &'s mut Section<'a>,
    info: &'s mut Section<'a>,
}

impl<'a> Sections<'_, 'a> {
    /// The first section that has `key`.
    fn with(&mut self, key: &str) -> &mut Section<'a> {
        match (self.params.has(key), self.entry.has(key)) {
            (true, _) => self.params,
            (_, true) => self.entry,
            _ => self.info,
        }
    }

    fn deployment(
        &mut self,
        name: String,
        vendor: &'static Vendor,
        id: &str,
        defaults: &Defaults,
    ) -> Result<Deployment, Reason> {
        match vendor.kind {
            "vertex" => self.params.fill_from(&defaults.for_vertex),
            "openai" | "azure" | "anthropic" => self.params.fill_from(&defaults.for_others),
            _ => {}
        }
        let mut model = vendor.model_id(id)?;
        let mut base_model = self.with("base_model").word("base_model");
        let mode = self.mode(base_model.as_deref().unwrap_or(&model))?;
        // On Bedrock, this is the ARN of provisioned throughput or of an inference profile.
        if vendor.kind == "bedrock"
            && let Some(arn) = self.params.text("model_id")?
        {
            base_model = base_model.or(Some(std::mem::replace(&mut model, arn)));
        }
        let mut address = address::read(self.params, vendor, &model, mode == Mode::Embedding)?;
        if mode != Mode::Chat && ["bedrock", "vertex", "gemini", "anthropic"].contains(&address.kind) {
            return Err(format!("Tidegate routes only chat models to `{}`", vendor.name()));
        }
        let model = address.deployment.take().unwrap_or(model);
        let connection = Connection::read(self.params, vendor, address, &model, defaults)?;
        validate_connection(&connection)?;
        let mut limits = LIMITS.map(|(key, _)| self.with(key).count(key));
        if let [None, None, .., concurrency @ None] = &mut limits {
            *concurrency = defaults.concurrency;
        }
        Ok(Deployment {
            name,
            other_names: self.info.word("id").into_iter().collect(),
            vendor,
            connection,
            base_model: base_model
                .and_then(|base| Some(base.rsplit('/').next()?.to_owned()))
                .filter(|base| *base != model),
            model,
            is_embedding: mode == Mode::Embedding,
            limits,
            price: self.price(mode),
            order: self.with("order").parse("order", "a whole number", |text| text.parse().ok()),
            weight: self.params.number("weight"),
        })
    }

    fn mode(&mut self, model: &str) -> Result<Mode, Reason> {
        const OTHERS: &str = "whisper transcribe tts dall-e gpt-image imagen sora veo rerank reranker moderation \
                              stability nova-canvas nova-reel titan-image";
        let words = format!("-{}-", model.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
        let is_other = OTHERS.split(' ').any(|word| words.contains(&format!("-{word}-")));
        match self.with("mode").word("mode").as_deref() {
            Some("chat" | "completion" | "responses") => Ok(Mode::Chat),
            Some("embedding") => Ok(Mode::Embedding),
            None if words.contains("embed") => Ok(Mode::Embedding),
            None if !is_other => Ok(Mode::Chat),
            _ => Err(NOT_ROUTED.into()),
        }
    }

    fn price(&mut self, mode: Mode) -> Option<Price> {
        let [(input, _), (output, _), ..] = PRICES;
        let has_input = self.with(input).has(input);
        if !has_input || !(self.with(output).has(output) || mode == Mode::Embedding) {
            for (key, _) in PRICES {
                if self.with(key).take(key).is_some() {
                    self.params.note(Heading::LeftOut, key, "a price needs both the input's and the output's cost");
                }
            }
            return None;
        }
        // Rounding removes the error of binary fractions, as in 0.30000000000000004.
        let per_million = |dollars: f64| (dollars * 1e15).round() / 1e9;
        let parse = |text: &str| text.parse().ok().filter(|dollars| (0.0..1e3).contains(dollars)).map(per_million);
        let mut dollars = PRICES.map(|(key, _)| self.with(key).parse(key, "dollars for a token", parse));
        dollars[1] = dollars[1].or((mode == Mode::Embedding).then_some(0.0));
        dollars[0].and(dollars[1])?;
        Some(Price { dollars, sizes: SIZES.map(|(key, _)| self.info.count(key)) })
    }
}
