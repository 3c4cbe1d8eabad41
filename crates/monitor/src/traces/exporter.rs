//! Sends spans to a collector, in any of OTLP's three protocols.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{ExporterBuildError, Protocol, WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{BatchConfig, BatchConfigBuilder, BatchSpanProcessor, SpanData, SpanExporter};
use tidegate_engine::config::environment::variable;
use tidegate_engine::{Network, fetch};
use tokio::runtime::Handle;
use tracing::warn;

const HTTP_TIMEOUT: Duration = Duration::from_secs(10);
/// Capped, because the SDK allocates the whole queue at startup.
const MAX_QUEUED_SPANS: u64 = 1 << 16;
const MAX_DELAY_MS: u64 = 3_600_000;

pub(super) fn non_empty_variable(name: &str) -> Option<String> {
    variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(super) fn otlp_variable(name: &str) -> Option<String> {
    non_empty_variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| non_empty_variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

pub(super) fn processor(endpoint: String) -> Option<BatchSpanProcessor> {
    let otlp = otlp_exporter(&endpoint).inspect_err(|error| {
        warn!(cause = redacted(error, &endpoint), "serving without traces, since an OTEL_ variable is faulty");
    });
    let exporter = Exporter { otlp: otlp.ok()?, endpoint };
    Some(BatchSpanProcessor::builder(exporter).with_batch_config(batch_config()).build())
}

/// Removes the endpoint from an error message, because its URL may contain a password.
fn redacted(error: impl ToString, endpoint: &str) -> String {
    error.to_string().replace(endpoint, "[endpoint]")
}

fn otlp_exporter(endpoint: &str) -> Result<opentelemetry_otlp::SpanExporter, ExporterBuildError> {
    let builder = opentelemetry_otlp::SpanExporter::builder();
    let protocol = match otlp_variable("PROTOCOL").map(|name| name.to_lowercase()).as_deref() {
        Some("grpc") if endpoint.starts_with("http://") => return builder.with_tonic().build(),
        Some("grpc") => {
            return builder.with_tonic().with_tls_config(ClientTlsConfig::new().with_enabled_roots()).build();
        }
        Some("http/json") => Protocol::HttpJson,
        Some("http/protobuf") | None => Protocol::HttpBinary,
        Some(_) => {
            warn!("OTEL_EXPORTER_OTLP_PROTOCOL is not grpc, http/protobuf or http/json, so http/protobuf is used");
            Protocol::HttpBinary
        }
    };
    let client = Client { runtime: Handle::current(), network: Arc::new(Network::from_env()) };
    builder.with_http().with_protocol(protocol).with_http_client(client).build()
}

/// Clamps the `OTEL_BSP_` variables, since the SDK accepts values that would make it busy-loop or run out of memory.
fn batch_config() -> BatchConfig {
    let read_clamped = |name: &str, max: u64| {
        let value = non_empty_variable(name)?.parse::<u64>().ok()?;
        if !(1..=max).contains(&value) {
            warn!("{name} is outside the range 1 to {max}, so it is clamped");
        }
        Some(value.clamp(1, max))
    };
    let queue_size = read_clamped("OTEL_BSP_MAX_QUEUE_SIZE", MAX_QUEUED_SPANS).unwrap_or(2048);
    let batch_size = read_clamped("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", MAX_QUEUED_SPANS).unwrap_or(512);
    let delay_ms = read_clamped("OTEL_BSP_SCHEDULE_DELAY", MAX_DELAY_MS).unwrap_or(5000);
    BatchConfigBuilder::default()
        .with_max_queue_size(queue_size as usize)
        .with_max_export_batch_size(batch_size.min(queue_size) as usize)
        .with_scheduled_delay(Duration::from_millis(delay_ms))
        .build()
}

/// Wraps the OTLP exporter to log failures, which the SDK does not report.
#[derive(Debug)]
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    endpoint: String,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let exported = self.otlp.export(batch).await;
        exported.inspect_err(|error| {
            warn!(cause = redacted(error, &self.endpoint), "the collector did not take the traces")
        })
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.otlp.shutdown_with_timeout(timeout)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

/// Lets the exporter's thread use Tidegate's HTTP client, so that the binary does not need a second client.
struct Client {
    runtime: Handle,
    network: Arc<Network>,
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Client")
    }
}

#[async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        self.runtime.spawn(fetch(self.network.clone(), request, HTTP_TIMEOUT)).await?
    }
}
