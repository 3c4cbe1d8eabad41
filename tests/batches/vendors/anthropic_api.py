import json
import re
from datetime import UTC, datetime

from .vendor import Vendor, require, results_file

ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    529: "overloaded_error",
}


def timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class Anthropic(Vendor):
    kind, model, prices, job_prefix, path = "anthropic", "claude-haiku-4-5", (1, 5), "msgbatch_", "/v1/messages"
    # The address that the vendor puts in its URLs, if that is not the one it was called at.
    public_url = None

    def environment(self):
        return {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": self.key}

    def body(self, prompt):
        return {"model": self.model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 16}

    def prompt_of(self, body):
        return body["messages"][0]["content"]

    def answer(self, text, input, output):
        message = {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "stop_reason": "end_turn",
        }
        return message | {
            "content": [{"type": "text", "text": text}],
            "usage": {"input_tokens": input, "output_tokens": output},
        }

    def text_of(self, answer):
        return answer["content"][0]["text"]

    def error(self, status, message, code=None):
        return {"type": "error", "error": {"type": ERRORS[status], "message": message}}

    def authorise(self, request):
        key = request.headers["x-api-key"] or request.headers.get("authorization", "").removeprefix("Bearer ")
        require(key == self.key, "invalid x-api-key", 401)
        require(request.headers["anthropic-version"], "anthropic-version: header is required")

    def routes(self):
        return [
            ("POST /v1/messages", "call", lambda request: self.call(json.loads(request.body))),
            ("POST /v1/messages/batches", "create", self.create),
            ("GET /v1/messages/batches", "list", self.list),
            ("GET /v1/messages/batches/(.+)/results", "download", self.download),
            ("GET /v1/messages/batches/(.+)", "poll", lambda _, id: self.describe(self.job(id))),
            ("POST /v1/messages/batches/(.+)/cancel", "cancel", self.cancel),
        ]

    def create(self, request):
        require(len(request.body) <= 256_000_000, "Request exceeds the maximum allowed number of bytes.", 413)
        fields = json.loads(request.body)
        requests = [(entry["custom_id"], entry["params"]) for entry in fields.pop("requests")]
        require(not fields, "Extra inputs are not permitted")
        require(1 <= len(dict(requests)) == len(requests) <= 100_000, "requests: too many, or with the same custom_id")
        for index, (id, params) in enumerate(requests):
            require(
                re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", id), f"requests.{index}.custom_id: String should match pattern"
            )
            require("malformed" not in params, f"requests.{index}.params.malformed: Extra inputs are not permitted")
            require(params["model"] == self.model, f"requests.{index}.params.model: no such model")
        require(self.has_room(len(requests)), "This would exceed the limit on requests in the processing queue.", 429)
        return self.describe(self.add_job(requests))

    def describe(self, job):
        counts = dict.fromkeys(["processing", "succeeded", "errored", "canceled", "expired"], 0)
        has_ended = job.state != "running"
        if has_ended:
            unrun = "canceled" if job.state == "cancelled" else "expired"
            counts |= {
                "succeeded": job.count(True),
                "errored": job.count(False),
                unrun: len(job.requests) - len(job.results),
            }
        else:
            counts["processing"] = len(job.requests)
        return {
            "id": job.id,
            "type": "message_batch",
            "processing_status": "ended" if has_ended else "canceling" if job.is_cancelling else "in_progress",
            "request_counts": counts,
            "created_at": timestamp(job.created),
            "expires_at": timestamp(job.created + 86_400),
            "cancel_initiated_at": timestamp(job.created) if job.is_cancelling or job.state == "cancelled" else None,
            "results_url": f"{self.public_url or self.url}/v1/messages/batches/{job.id}/results" if has_ended else None,
        }

    def list(self, request):
        jobs, has_more = self.page(request.query.get("after_id"), int(request.query.get("limit", 20)))
        return {"data": jobs, "has_more": has_more, "last_id": jobs[-1]["id"] if jobs else None}

    def cancel(self, _, id):
        require(self.job(id).state == "running", "The batch has already ended.")
        self.job(id).is_cancelling = True
        return self.describe(self.job(id))

    def download(self, _, id):
        job = self.job(id)
        require(job.state != "running", "The batch has not ended.")

        def result(status, answer):
            if status is None:
                return {"type": "canceled" if job.state == "cancelled" else "expired"}
            if answer is None:
                return {"type": "errored", "error": self.error(status, "As scripted.")}
            return {"type": "succeeded", "message": answer}

        return results_file(
            {"custom_id": id, "result": result(*job.results.get(id, (None, None)))} for id, _ in job.requests
        )
