//! Finds the error's fields in any provider's error body (its envelope), skipping generated text and echoed input.

use serde_json::Value;

#[derive(Debug, Default)]
pub(super) struct Envelope {
    error: Value,
    /// The message as the provider wrote it.
    pub raw_message: String,
    /// The message in lower case, followed by the upstream provider's message if OpenRouter relayed one.
    pub message: String,
    /// Every code, type, status and reason, in lower case and without punctuation.
    codes: Vec<String>,
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

fn normalized(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase())
}

fn message_of(error: &Value) -> Option<&str> {
    error.as_str().or_else(|| {
        ["message", "Message", "detail", "msg", "status_msg"].iter().find_map(|field| error[field].as_str())
    })
}

/// Describes a list of validation errors, as servers built on Pydantic send. Leaves out the input that they echo.
fn validation_message(error: &Value) -> Option<String> {
    let list = [&error["detail"], &error["message"]["detail"], error].into_iter().find_map(Value::as_array)?;
    let describe = |item: &Value| {
        let location: Vec<_> = item["loc"].as_array().into_iter().flatten().filter_map(text_of).collect();
        Some(format!("{}: {}", location.join("."), message_of(item)?).trim_start_matches(": ").to_owned())
    };
    Some(list.iter().filter_map(describe).take(5).collect::<Vec<_>>().join("; "))
}

fn codes_of(error: &Value) -> Vec<String> {
    let fields = [
        "/code",
        "/type",
        "/status",
        "/status_code",
        "/error_type",
        "/details/error_code",
        "/metadata/error_type",
        "/metadata/reason",
    ];
    let reasons = error["details"].as_array().into_iter().flatten().map(|detail| &detail["reason"]);
    let codes = fields.iter().filter_map(|field| error.pointer(field)).chain(reasons);
    codes.filter_map(text_of).map(|name| normalized(&name).collect()).collect()
}

impl Envelope {
    pub fn parse(body: &[u8]) -> Envelope {
        let root = match serde_json::from_slice(body) {
            Ok(Value::Array(items)) => {
                let failed = items.iter().position(|item| !item["error"].is_null()).unwrap_or(0);
                items.into_iter().nth(failed).unwrap_or_default()
            }
            Ok(root) => root,
            // A proxy's short plain-text error may include a retry delay. An HTML page has nothing reliable.
            Err(_) if body.len() <= 512 && !body.contains(&b'<') => Value::from(String::from_utf8_lossy(body)),
            Err(_) => Value::Null,
        };
        let pointers = ["/error", "/response/error", "/choices/0/error", "/x_groq/error", "/base_resp"];
        let nested = pointers.iter().filter_map(|pointer| root.pointer(pointer)).find(|error| !error.is_null());
        let error = nested.or(root.get("detail").filter(|detail| detail.is_object())).unwrap_or(&root).clone();
        let raw_message = message_of(&error).or(message_of(&root)).unwrap_or_default().to_owned();
        let mut codes = codes_of(&error);
        if error.is_string() && root.get("error").is_some() {
            codes.extend(codes_of(&root));
        }
        let mut message = raw_message.to_lowercase();
        // OpenRouter puts its upstream's error here. The "invalid input" prefix makes `Wording` ignore any phrase about
        // credit or API keys in it, which would concern OpenRouter's account and not the caller's.
        if let Some(raw) = error["metadata"]["raw"].as_str().filter(|_| error["code"] == 400) {
            let upstream = serde_json::from_str::<Value>(raw).unwrap_or_default();
            let upstream = message_of(&upstream["error"]).or(message_of(&upstream)).unwrap_or(raw);
            message = format!("{message}. invalid input: {}", upstream.to_lowercase());
        }
        let raw_message =
            if raw_message.is_empty() { validation_message(&error).unwrap_or_default() } else { raw_message };
        Envelope { message, raw_message, codes, error }
    }

    pub fn add_code(&mut self, code: &str) {
        self.codes.push(normalized(code).collect());
    }

    pub fn has_code(&self, codes: &[&str]) -> bool {
        self.codes.iter().any(|code| codes.iter().any(|name| normalized(name).eq(code.chars())))
    }

    /// Whether the code and message only report success. Some servers attach such an `error` to every answer.
    pub fn reports_success(&self) -> bool {
        let is_success = |text: &str| matches!(text, "" | "0" | "200" | "ok" | "success");
        !self.codes.is_empty() && is_success(&self.message) && self.codes.iter().all(|name| is_success(name))
    }

    /// Whether the error's `param` names a part of the prompt.
    pub fn param_is_prompt(&self) -> bool {
        let param = self.error["param"].as_str().unwrap_or_default();
        ["messages", "input", "prompt", "contents", "tools"].iter().any(|field| param.starts_with(field))
    }

    /// The error's `code`, if it is an HTTP error status.
    pub fn status(&self) -> Option<u16> {
        text_of(&self.error["code"])?.parse().ok().filter(|status| (400..600).contains(status))
    }

    pub fn has_metadata(&self, key: &str) -> bool {
        !self.error["metadata"][key].is_null()
    }

    /// A rate-limit header that OpenRouter copied into the error's body.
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

    /// The error as `{"error": ...}`, which every SDK can read.
    pub fn to_json(&self) -> String {
        serde_json::json!({"error": self.error}).to_string()
    }
}
