//! Estimates the cost of a pass-through request from its body.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tidegate_policy::{Extras, Usage};

use super::{Scan, scan};
use crate::json::lexer::field;
use crate::reply::TOKENS_PER_IMAGE;
use crate::{Api, Product};

/// The byte rate of compressed speech. Most audio has a higher rate, so durations are overestimated.
const AUDIO_BYTES_PER_SECOND: u64 = 4000;
/// The byte rate of speech in an Ogg or WebM file, which is most often Opus.
const OPUS_BYTES_PER_SECOND: u64 = 1000;
const AUDIO_TOKENS_PER_SECOND: u64 = 20;
const SPOKEN_CHARACTERS_PER_SECOND: u64 = 12;
const DEFAULT_VIDEO_SECONDS: u64 = 8;

#[derive(Debug, Default)]
pub struct PassThroughEstimate {
    pub model: Option<String>,
    /// A deliberately high estimate. `None` if the body gives nothing to estimate from.
    pub usage: Option<Usage>,
    /// The request only interrupts or cancels a session of an agent that the provider hosts.
    pub only_interrupts_session: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields<'a> {
    model: Value,
    n: Value,
    seconds: Value,
    parameters: Value,
    events: Vec<SessionEvent>,
    #[serde(borrow, alias = "prompt")]
    input: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct SessionEvent {
    #[serde(rename = "type")]
    kind: String,
}

/// A short text field of a multipart form.
fn form_field(body: &[u8], name: &str) -> Value {
    let find = |bytes, text: &str| memchr::memmem::find(bytes, text.as_bytes());
    let text = || {
        let part = &body[find(body, &format!("; name=\"{name}\"\r\n"))?..];
        let value = &part[find(part, "\r\n\r\n")? + 4..];
        str::from_utf8(&value[..find(value, "\r\n").filter(|length| *length <= 512)?]).ok()
    };
    text().into()
}

fn parse_count(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok()).map(|count| count.clamp(1, 10_000))
}

impl PassThroughEstimate {
    pub fn of(product: Product, body: &[u8]) -> PassThroughEstimate {
        let is_multipart_form = body.starts_with(b"--");
        let fields = if is_multipart_form {
            let [model, n, seconds] = ["model", "n", "seconds"].map(|name| form_field(body, name));
            Fields { model, n, seconds, ..Fields::default() }
        } else {
            serde_json::from_slice(body).unwrap_or_default()
        };
        let outputs = parse_count(&fields.n).or(parse_count(&fields.parameters["sampleCount"])).unwrap_or(1);
        let characters = fields.input.map_or(0, |text| text.get().chars().count().saturating_sub(2) as u64);
        let (text_tokens, no_extras) = (characters.div_ceil(4), Extras::default());
        let estimate = match product {
            Product::Images => {
                let image_tokens = outputs * TOKENS_PER_IMAGE;
                Some((text_tokens, image_tokens, Extras { images: outputs, image_output: image_tokens, ..no_extras }))
            }
            Product::Speech => {
                let speech_tokens = characters * AUDIO_TOKENS_PER_SECOND / SPOKEN_CHARACTERS_PER_SECOND;
                Some((text_tokens, speech_tokens, Extras { characters, audio_output: speech_tokens, ..no_extras }))
            }
            Product::Transcription => {
                let starts_file = |magic: &[u8]| memchr::memmem::find(body, &[b"\r\n\r\n", magic].concat()).is_some();
                let is_opus = starts_file(b"OggS") || starts_file(b"\x1a\x45\xdf\xa3");
                let seconds =
                    (body.len() as u64).div_ceil(if is_opus { OPUS_BYTES_PER_SECOND } else { AUDIO_BYTES_PER_SECOND });
                let audio_tokens = seconds * AUDIO_TOKENS_PER_SECOND;
                Some((audio_tokens, audio_tokens / 4, Extras { seconds, audio_input: audio_tokens, ..no_extras }))
            }
            Product::Video => {
                let seconds = parse_count(&fields.seconds).or(parse_count(&fields.parameters["durationSeconds"]));
                Some((0, 0, Extras { seconds: outputs * seconds.unwrap_or(DEFAULT_VIDEO_SECONDS), ..no_extras }))
            }
            Product::Batch | Product::Session | Product::WebSocket | Product::Other => None,
        };
        let is_stop = |event: &SessionEvent| event.kind.ends_with(".interrupt") || event.kind.ends_with(".cancel");
        PassThroughEstimate {
            only_interrupts_session: product == Product::Session
                && !fields.events.is_empty()
                && fields.events.iter().all(is_stop),
            model: fields.model.as_str().map(str::to_owned),
            usage: estimate.map(|(input, output, extras)| Usage { input, output, extras, ..Usage::default() }),
        }
    }
}

/// The calls of a new batch: inline in the body, or in an uploaded file.
pub enum BatchInput<'a> {
    Inline(Vec<&'a RawValue>),
    File(String),
}

/// Returns the value at `path`. Each element lists the alternative spellings of one key.
fn value_at<'a>(json: &'a [u8], path: &[&[&str]]) -> Option<&'a [u8]> {
    path.iter().try_fold(json, |json, names| field(json, names))
}

impl BatchInput<'_> {
    pub fn of(body: &[u8]) -> Option<BatchInput<'_>> {
        serde_json::from_slice::<&RawValue>(body).ok()?;
        let config = value_at(body, &[&["batch"], &["inputConfig", "input_config"]]).unwrap_or(body);
        if let Some(file) = value_at(config, &[&["input_file_id", "fileName", "file_name"]]) {
            return serde_json::from_slice(file).ok().map(BatchInput::File);
        }
        let requests = value_at(config, &[&["requests"]])?;
        let requests = if requests.starts_with(b"{") { value_at(requests, &[&["requests"]])? } else { requests };
        serde_json::from_slice(requests).ok().map(BatchInput::Inline)
    }
}

/// Scans one call of a batch, in any vendor's batch format.
pub fn scan_batch_call(json: &[u8]) -> Option<Scan> {
    #[derive(Deserialize)]
    struct Call<'a> {
        url: Option<String>,
        #[serde(borrow)]
        body: Option<&'a RawValue>,
        params: Option<&'a RawValue>,
        request: Option<&'a RawValue>,
    }
    let call: Call = serde_json::from_slice(json).ok()?;
    let openai_api = match call.url.as_deref().and_then(|url| url.split_once("v1/")) {
        Some((_, "embeddings")) => Api::Embeddings,
        Some((_, "completions")) => Api::Completions,
        _ => Api::Chat,
    };
    let wrapped = [(call.body, openai_api), (call.params, Api::Messages), (call.request, Api::Generate)];
    let (body, api) = wrapped.into_iter().find_map(|(body, api)| Some((body?, api)))?;
    scan(api, body.get().as_bytes()).ok()
}
