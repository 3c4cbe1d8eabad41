//! OpenTelemetry spans that follow the semantic conventions for generative AI clients.

mod exporter;

use std::time::{Duration, SystemTime};

use http::{HeaderMap, Uri};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use parking_lot::Mutex;
use tidegate_engine::CallInfo;
use tidegate_engine::config::{Kind, Provider};
use tidegate_wire::Api;

use crate::timeline::{CallTimeline, MAX_MODEL_NAME_BYTES, State};
use exporter::{non_empty_variable, otlp_variable};

#[derive(Clone)]
pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Traces {
    /// Configures tracing from the standard `OTEL_` variables. Returns `None` unless they name an endpoint. An invalid
    /// value is only logged, because these variables are often set for a whole cluster.
    pub fn from_env() -> Option<Traces> {
        let var_is = |name, word| non_empty_variable(name).is_some_and(|value| value.eq_ignore_ascii_case(word));
        if var_is("OTEL_SDK_DISABLED", "true") || var_is("OTEL_TRACES_EXPORTER", "none") {
            return None;
        }
        let processor = exporter::processor(otlp_variable("ENDPOINT")?)?;
        let mut resource = Resource::builder();
        let attributes = non_empty_variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
        if non_empty_variable("OTEL_SERVICE_NAME").is_none() && !attributes.contains("service.name=") {
            resource = resource.with_service_name("tidegate");
        }
        let provider =
            SdkTracerProvider::builder().with_resource(resource.build()).with_span_processor(processor).build();
        Some(Traces { tracer: provider.tracer("tidegate"), provider })
    }

    /// Flushes the remaining spans and shuts the exporter down.
    pub async fn close(&self) {
        let provider = self.provider.clone();
        let _ = tokio::task::spawn_blocking(move || provider.shutdown()).await;
    }

    /// Starts a span as a child of the trace context in `headers`. Writes the new span's context into `headers`, so
    /// that the provider receives it.
    pub(crate) fn start(&self, headers: &mut HeaderMap) -> CallSpan {
        let (propagator, started) = (TraceContextPropagator::new(), SystemTime::now());
        let parent = propagator.extract(&HeaderExtractor(headers));
        let span =
            self.tracer.span_builder("request").with_kind(SpanKind::Client).start_with_context(&self.tracer, &parent);
        let context = parent.with_span(span);
        propagator.inject_context(&context, &mut HeaderInjector(headers));
        CallSpan { context, started, provider: Mutex::default() }
    }
}

pub(crate) struct CallSpan {
    context: Context,
    started: SystemTime,
    /// The kind and address of the provider that the call tried last.
    provider: Mutex<Option<(Kind, Uri)>>,
}

impl CallSpan {
    fn set(&self, name: &'static str, value: Option<impl Into<opentelemetry::Value>>) {
        self.context.span().set_attributes(value.map(|value| KeyValue::new(name, value)));
    }

    pub fn begin(&self, info: &CallInfo) {
        let operation = match info.api {
            Some(Api::Chat | Api::Responses | Api::Messages | Api::Converse | Api::Interactions) => "chat",
            Some(Api::Completions) => "text_completion",
            Some(Api::Generate | Api::Decisions | Api::GeminiDecisions) | None => "generate_content",
            Some(Api::Embeddings | Api::GeminiEmbeddings) => "embeddings",
        };
        let model = &info.model[..info.model.floor_char_boundary(MAX_MODEL_NAME_BYTES)];
        self.context.span().update_name(format!("{operation} {model}"));
        self.set("gen_ai.operation.name", Some(operation));
        self.set("gen_ai.request.model", Some(model.to_owned()));
        self.set("gen_ai.request.max_tokens", info.output_cap.filter(|cap| *cap > 0.0).map(|cap| cap as i64));
    }

    pub fn set_provider(&self, provider: &Provider) {
        *self.provider.lock() = Some((provider.kind, provider.base.origin().clone()));
    }

    pub fn end(&self, timeline: &CallTimeline) {
        let (span, labels) = (self.context.span(), &timeline.labels);
        if let Some((kind, origin)) = self.provider.lock().take() {
            let name = match kind {
                Kind::Azure => "azure.ai.openai",
                Kind::Bedrock => "aws.bedrock",
                Kind::Vertex => "gcp.vertex_ai",
                Kind::Gemini => "gcp.gemini",
                Kind::Mistral => "mistral_ai",
                Kind::Xai => "x_ai",
                Kind::OpenaiCompatible => "openai",
                other => other.name(),
            };
            self.set("gen_ai.provider.name", Some(name));
            self.set("server.address", origin.host().map(String::from));
            let default_port = if origin.scheme_str() == Some("https") { 443 } else { 80 };
            self.set("server.port", Some(i64::from(origin.port_u16().unwrap_or(default_port))));
        }
        let usage = timeline.charge.map(|charge| charge.usage);
        let served_by = timeline.target.as_deref().filter(|_| timeline.state == State::Answered);
        self.set("gen_ai.response.model", served_by.and_then(|target| Some(target.split_once('/')?.1.to_owned())));
        self.set("gen_ai.usage.input_tokens", usage.map(|usage| usage.input as i64));
        self.set("gen_ai.usage.output_tokens", usage.map(|usage| usage.output as i64));
        self.set("gen_ai.usage.cache_read.input_tokens", usage.map(|usage| usage.cache_read as i64));
        self.set("gen_ai.agent.name", labels.agent.as_deref().map(String::from));
        self.set("tidegate.key", labels.key.as_deref().map(String::from));
        self.set("tidegate.team", labels.team.as_deref().map(String::from));
        self.set("tidegate.task", labels.task.as_deref().map(String::from));
        self.set("tidegate.served_by", served_by.map(String::from));
        self.set("tidegate.attempts", Some(i64::from(timeline.attempts)));
        self.set("tidegate.waited_seconds", timeline.ended_at.map(|end| timeline.waited(end)));
        self.set("tidegate.usage_estimated", timeline.is_estimated().then_some(true));
        self.set("tidegate.cost_usd", timeline.charge.map(|charge| charge.usd));
        self.set("tidegate.prompt_cache_saved_usd", timeline.charge.and_then(|charge| charge.cache_saved_usd));
        if timeline.state != State::Answered {
            self.set("error.type", Some(timeline.outcome()));
            span.set_status(Status::error(timeline.outcome()));
        }
        for step in timeline.step_views().filter(|step| step.kind != "ended") {
            let target = step.target.map(|target| KeyValue::new("tidegate.target", target));
            let attributes = target.into_iter().chain([KeyValue::new("tidegate.reason", step.text)]).collect();
            let at = self.started + Duration::from_secs_f64(step.at);
            span.add_event_with_timestamp(format!("tidegate.{}", step.kind), at, attributes);
        }
        span.end();
    }
}
