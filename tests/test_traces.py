"""Trace export over each OTLP protocol, and invalid `OTEL_` variables."""

import json
import subprocess

import pytest
from helpers import chat, free_port
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

# A Node collector, since Python has no built-in HTTP/2. It prints its port and then each request.
GRPC_COLLECTOR = """
const server = require("node:http2").createServer(async (request, response) => {
  const message = Buffer.concat(await request.toArray()).subarray(5);
  console.log(request.url, request.headers["x-team"], message.toString("hex"));
  response.writeHead(200, { "content-type": "application/grpc" }).addTrailers({ "grpc-status": "0" });
  response.end(Buffer.alloc(5));
});
server.listen(0, "127.0.0.1", () => console.log(`${server.address().port}`));
"""


@pytest.fixture
def trace_a_call(start, sim):
    """Makes one call with the given `OTEL_` variables, stops the gateway and returns its log."""

    def trace_a_call(port, **variables):
        variables = {"EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"} | variables
        gateway = start("serve", "--upstream", sim.url, env={f"OTEL_{name}": text for name, text in variables.items()})
        assert chat(gateway)[0] == 200
        gateway.process.terminate()
        assert gateway.process.wait(15) == 0
        return gateway.log.read_text()

    return trace_a_call


@pytest.fixture
def http_collector(serve_http):
    exports = []

    def collect(request):
        exports.append((request.headers["content-type"], request.rfile.read(int(request.headers["content-length"]))))
        request.send_response(200)
        request.end_headers()

    return serve_http(collect), exports


def test_traces_are_exported_over_grpc(trace_a_call):
    with subprocess.Popen(["node", "-e", GRPC_COLLECTOR], stdout=subprocess.PIPE, text=True) as collector:
        try:
            port = int(collector.stdout.readline())
            log = trace_a_call(port, EXPORTER_OTLP_PROTOCOL="grpc", EXPORTER_OTLP_HEADERS="x-team=harbour")
        finally:
            collector.terminate()
        path, team, message = collector.stdout.read().split()
    assert (path, team) == ("/opentelemetry.proto.collector.trace.v1.TraceService/Export", "harbour")
    [group] = ExportTraceServiceRequest.FromString(bytes.fromhex(message)).resource_spans
    assert group.scope_spans[0].spans[0].name == "chat sim" and "tidegate" in str(group.resource) and "WARN" not in log


def test_traces_are_exported_as_json(trace_a_call, http_collector):
    port, exports = http_collector
    trace_a_call(port, EXPORTER_OTLP_PROTOCOL="http/json")
    [(kind, body)] = exports
    [span] = json.loads(body)["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert (kind, span["name"]) == ("application/json", "chat sim")


@pytest.mark.parametrize(
    "variables",
    [
        {"EXPORTER_OTLP_PROTOCOL": "thrift"},
        {"EXPORTER_OTLP_COMPRESSION": "gzip"},
        {"EXPORTER_OTLP_HEADERS": "no sense,=", "EXPORTER_OTLP_TIMEOUT": "soon", "TRACES_SAMPLER": "whim"},
        {"BSP_MAX_QUEUE_SIZE": "99999999999999", "BSP_MAX_EXPORT_BATCH_SIZE": "0", "BSP_SCHEDULE_DELAY": "0"},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_an_invalid_or_unsupported_otel_setting_is_ignored(variables, trace_a_call, http_collector):
    port, exports = http_collector
    trace_a_call(port, **variables)
    assert [kind for kind, _ in exports] == ["application/x-protobuf"]


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_an_unreachable_or_invalid_collector_is_logged_and_calls_are_served(protocol, trace_a_call):
    port = free_port()
    for scheme in ("http", "https"):
        log = trace_a_call(port, EXPORTER_OTLP_PROTOCOL=protocol, EXPORTER_OTLP_ENDPOINT=f"{scheme}://127.0.0.1:{port}")
        assert "the collector did not take the traces" in log
    faulty = f"http://user:a secret@127.0.0.1:{port}"
    log = trace_a_call(port, EXPORTER_OTLP_PROTOCOL=protocol, EXPORTER_OTLP_ENDPOINT=faulty)
    assert "serving without traces" in log and "a secret" not in log
