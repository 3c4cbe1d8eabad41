//! Scanning and translating a request.

use bytes::Bytes;

use super::*;

const MODELS: [(&str, &str); 6] = [
    ("", ""),
    ("openai", "gpt-5.4"),
    ("anthropic", "claude-haiku-4-5"),
    ("mistral", "mistral-large"),
    ("deepseek", "deepseek-chat"),
    ("bedrock", "meta.llama3"),
];

pub fn check(body: &[u8]) {
    TARGETS.into_iter().chain([Api::Interactions, Api::Embeddings]).for_each(|api| check_as(api, body));
    if scan(Api::Chat, body).is_ok() {
        check_canonical(body);
    }
    check_pass_through(body);
}

fn check_as(api: Api, body: &[u8]) {
    if let Ok(written) = direct::request(&plan(Api::Chat, api), &String::from_utf8_lossy(body), &[]) {
        assert_scans(api, &written.body);
    }
    let scanned = scan(api, body);
    assert_eq!(is_json(body), !matches!(scanned, Err(ScanError::Malformed(_))));
    let Ok(scanned) = scanned else { return };
    let demand = scanned.demand;
    let sizes = [demand.input.total(), demand.characters, demand.output_cap.unwrap_or(0.0), demand.more_choices];
    assert!(sizes.iter().all(|size| size.is_finite() && *size >= 0.0), "{demand:?}");
    assert!(scanned.messages.iter().all(|span| is_json(&body[span.clone()])));

    let edits = Edits { model: Some("other"), include_usage: demand.streamed, flex: None };
    let edited = edits.apply(&Bytes::copy_from_slice(body), &scanned);
    assert!(is_json(&edited), "{}", String::from_utf8_lossy(&edited));
    // The provider must read the same values that the Tidegate key and the budget were checked against.
    if let (Ok(before), Ok(after)) = (serde_json::from_slice::<Value>(body), serde_json::from_slice::<Value>(&edited)) {
        // An agent that Google hosts takes the place of a model.
        let is_agent = api == Api::Interactions && !before["model"].is_string() && scanned.model.is_some();
        let name = if is_agent { "agent" } else { "model" };
        assert_eq!((before[name].as_str(), after[name].as_str()), (scanned.model.as_deref(), Some("other")));
        assert_eq!(before["stream"] == true, demand.streamed);
        assert!(!demand.streamed || after["stream_options"]["include_usage"] == true, "{after}");
        let asks_for_usage = before["stream_options"]["include_usage"] == true;
        assert!(!scanned.wants_usage || asks_for_usage);
        let cap = ["max_tokens", "max_completion_tokens", "max_output_tokens"].map(|name| before[name].as_f64());
        let highest = cap.into_iter().flatten().filter(|cap| *cap >= 1.0).reduce(f64::max);
        if let (Api::Chat, Some(highest), Some(scanned)) = (api, highest, demand.output_cap) {
            assert!(scanned >= highest.min(1e9), "a cap of {highest} was taken for {scanned}");
        }
    }

    let history = History::of(api, body, &scanned, NOW);
    let _ = (history.opening(), history.repeated_turns(), prompt_digest(body, NOW), binding_of(api, body));
    if let Some(last) = last_user_text(api, body) {
        assert_eq!(serde_json::from_slice::<String>(&body[last.span]).unwrap(), last.text);
    }
    let _ = (carried_ids(body), signature_digests(body).count());
    if let Some(stripped) = checked_ok(without_reasoning(api, body, usize::MAX)) {
        assert_scans(api, &stripped);
    }
    if let Some(flex) = FlexField::for_request(api, body).filter(|_| scanned.model.is_some()) {
        let edited = Edits { flex: Some(flex), ..edits }.apply(&Bytes::copy_from_slice(body), &scanned);
        assert_json(&edited);
        assert!(FlexField::for_request(api, &edited).is_none(), "{edited:?}");
    }
    for to in TARGETS {
        // The length picks the target's rules, so that each input costs one translation for each target.
        let (vendor, model) = MODELS[body.len() % MODELS.len()];
        let plan = Translation { rules: TargetRules::of(vendor, model), ..plan(api, to) };
        if let Some(output) = checked_ok(translate(&plan, body, &Carried::new(), 0)) {
            assert_scans(to, &output.body);
            assert_not_quoted(&output.dropped);
        }
    }
}

/// A stored answer is found by the canonical form, so it must ignore spelling and nothing else.
fn check_canonical(body: &[u8]) {
    let Some(canonical) = checked_ok(canonical_request(body)) else { return };
    let spaced = [b" ", body, b"\n"].concat();
    assert_eq!(canonical_request(&spaced).unwrap(), canonical);
    // Writing a `Value` once settles repeated keys and the spelling of numbers.
    let Some(mut value) = value_of(body) else { return };
    let of = |json: String| canonical_request(json.as_bytes()).unwrap();
    let compact = of(value.to_string());
    assert_eq!(of(format!("{value:#}").replace('/', "\\/")), compact);
    value["user"] = "another".into();
    assert_eq!(of(value.to_string()), compact);
    value["messages"] = Value::from([value["messages"].take()]);
    assert_ne!(of(value.to_string()), compact);
}

fn check_pass_through(body: &[u8]) {
    for product in [Product::Images, Product::Speech, Product::Transcription, Product::Video, Product::Session] {
        let estimate = PassThroughEstimate::of(product, body);
        assert_eq!(estimate.usage.is_none(), product == Product::Session);
        // A budget is checked against the price of this model.
        if let (Some(model), Some(request @ Value::Object(_))) = (estimate.model, value_of(body)) {
            assert_eq!(request["model"], model);
        }
    }
    if let Some(BatchInput::Inline(calls)) = BatchInput::of(body) {
        let sizes = calls.iter().filter_map(|call| scan_batch_call(call.get().as_bytes()));
        assert!(sizes.map(|scan| scan.demand.input.total()).all(f64::is_finite));
    }
}
