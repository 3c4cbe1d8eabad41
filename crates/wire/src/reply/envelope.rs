//! Finds the error fields in any provider's envelope. Generated text and echoed input are never read.

use serde_json::Value;

#[derive(Debug, Default)]
pub(super) struct Envelope {
    error: Value,
    /// The message as the provider wrote it.
    pub wording: String,
    /// The message in lower case.
    pub message: String,
    /// Every code, type, status and reason, in lower case.
    names: Vec<String>,
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

impl Envelope {
    pub fn of(body: &[u8]) -> Envelope {
        let root = match serde_json::from_slice(body) {
            Ok(Value::Array(items)) => {
                let failed = items.iter().position(|item| !item["error"].is_null()).unwrap_or(0);
                items.into_iter().nth(failed).unwrap_or_default()
            }
            Ok(root) => root,
            // A proxy's one line of text can say when to come back. A page of HTML says nothing reliable.
            Err(_) if body.len() <= 512 && !body.contains(&b'<') => Value::from(String::from_utf8_lossy(body)),
            Err(_) => Value::Null,
        };
        let places = ["/error", "/response/error", "/choices/0/error", "/x_groq/error"];
        let nested = places.iter().filter_map(|place| root.pointer(place)).find(|error| !error.is_null());
        let error = nested.unwrap_or(&root).clone();
        let wording = error.as_str().or(error["message"].as_str()).or(error["detail"].as_str());
        let wording = wording.unwrap_or_default().to_owned();
        let fields = ["/code", "/type", "/status", "/details/error_code", "/metadata/error_type", "/metadata/reason"];
        let reasons = error["details"].as_array().into_iter().flatten().map(|detail| &detail["reason"]);
        let beside = error.is_string().then(|| &root["code"]);
        let names = fields.iter().filter_map(|field| error.pointer(field)).chain(reasons).chain(beside);
        let names = names.filter_map(text_of).map(|name| name.to_lowercase()).collect();
        Envelope { message: wording.to_lowercase(), wording, names, error }
    }

    pub fn is(&self, names: &[&str]) -> bool {
        self.names.iter().any(|name| names.contains(&name.as_str()))
    }

    pub fn says(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.message.contains(phrase))
    }

    /// The HTTP status that a numeric code stands for.
    pub fn status(&self) -> Option<u16> {
        text_of(&self.error["code"])?.parse().ok().filter(|status| (400..600).contains(status))
    }

    pub fn has_metadata(&self, key: &str) -> bool {
        !self.error["metadata"][key].is_null()
    }

    pub fn echoed_header(&self, name: &str) -> Option<String> {
        let headers = self.error["metadata"]["headers"].as_object()?;
        text_of(headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1)
    }

    fn details(&self, kind: &'static str) -> impl Iterator<Item = &Value> {
        let details = self.error["details"].as_array().into_iter().flatten();
        details.filter(move |detail| detail["@type"].as_str().is_some_and(|name| name.ends_with(kind)))
    }

    pub fn retry_delay(&self) -> Option<&str> {
        self.details("RetryInfo").find_map(|detail| detail["retryDelay"].as_str())
    }

    pub fn has_quota_failure(&self) -> bool {
        self.details("QuotaFailure").next().is_some()
    }

    /// Google's violated quotas: each one's id in lower case, and its value.
    pub fn quotas(&self) -> impl Iterator<Item = (String, Option<f64>)> {
        let violations = self.details("QuotaFailure").filter_map(|detail| detail["violations"].as_array()).flatten();
        violations.map(|violation| {
            let value = text_of(&violation["quotaValue"]).and_then(|value| value.parse().ok());
            (violation["quotaId"].as_str().unwrap_or_default().to_lowercase(), value)
        })
    }

    /// The error in the plain envelope that every SDK reads.
    pub fn wrapped(&self) -> String {
        serde_json::json!({"error": self.error}).to_string()
    }
}
