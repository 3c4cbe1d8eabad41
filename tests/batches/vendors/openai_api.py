import json
import re

from .vendor import Refusal, Vendor, require, results_file

ENDPOINTS = ("/v1/responses", "/v1/chat/completions", "/v1/embeddings", "/v1/completions")


def form_fields(request):
    boundary = request.headers.get_boundary().encode()
    require(request.body.endswith(b"\r\n--" + boundary + b"--\r\n"), "The form is not closed.")
    for part in (b"\r\n" + request.body).split(b"\r\n--" + boundary)[1:-1]:
        head, _, content = part.partition(b"\r\n\r\n")
        names = dict(re.findall(r'(\w+)="(.*?)"', head.decode()))
        yield names["name"], (names.get("filename"), content)


class OpenAI(Vendor):
    kind, model, prices, job_prefix = "openai", "gpt-5.4-mini", (0.75, 4.5), "batch_"
    root, path = "/v1", "/v1/chat/completions"

    def environment(self):
        return {"OPENAI_BASE_URL": self.url + "/v1", "OPENAI_API_KEY": self.key}

    def body(self, prompt):
        return {"model": self.model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 16}

    def prompt_of(self, body):
        return body["messages"][0]["content"] if "messages" in body else body["input"][0]

    def answer(self, text, input, output):
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output}
        return {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "model": self.model,
            "choices": [choice],
            "usage": usage,
        }

    def text_of(self, answer):
        return answer["choices"][0]["message"]["content"]

    def error(self, status, message, code=None):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def authorise(self, request):
        require(request.headers["authorization"] == f"Bearer {self.key}", "Incorrect API key provided.", 401)

    def routes(self):
        root = self.root
        return [
            (f"POST {self.path}", "call", lambda request: self.call(json.loads(request.body))),
            (f"POST {root}/files", "upload", self.upload),
            (f"GET {root}/files", "list files", lambda _: {"data": [about for about, _ in self.files.values()]}),
            (f"GET {root}/files/file-(out|err)-(.+)/content", "download", self.download),
            (rf"GET {root}/files/([\w-]+)", "get file", self.get_file),
            (f"DELETE {root}/files/(.+)", "delete", self.delete),
            (f"POST {root}/batches", "create", self.create),
            (f"GET {root}/batches", "list", self.list),
            (f"GET {root}/batches/(.+)", "poll", lambda _, id: self.describe(self.job(id))),
            (f"POST {root}/batches/(.+)/cancel", "cancel", self.cancel),
        ]

    def upload(self, request):
        fields = dict(form_fields(request))
        name, content = fields["file"]
        require(fields["purpose"][1] == b"batch" and name.endswith(".jsonl"), "Invalid file format for Batch API.")
        require(len(content) <= 200_000_000, "The file is too large.", 413)
        about = {"id": f"file-{next(self.numbers)}", "object": "file", "bytes": len(content), "filename": name}
        about |= {"purpose": "batch", "created_at": 0, "status": "pending" if self.kind == "azure" else "processed"}
        self.files[about["id"]] = (about, content)
        return about

    def get_file(self, _, id):
        require(id in self.files, "No such file.", 404)
        self.files[id][0]["status"] = "processed"
        return self.files[id][0]

    def delete(self, _, id):
        require(self.files.pop(id, None), "No such file.", 404)
        return {"id": id, "object": "file", "deleted": True}

    def problems(self, lines, endpoint):
        inputs = sum(len(line["body"]["input"]) if endpoint == "/v1/embeddings" else 1 for line in lines)
        if inputs > 50_000:
            yield "too_many_tasks", "The batch has over 50,000 requests or inputs.", None
        seen = set()
        for number, line in enumerate(lines, 1):
            if not isinstance(line["custom_id"], str) or line["custom_id"] in seen:
                yield "duplicate_custom_id", "The custom_id must be a unique string.", number
            elif (line["method"], line["url"]) != ("POST", endpoint):
                yield "mismatched_url", "The URL does not match the batch's endpoint.", number
            elif line["body"]["model"] != lines[0]["body"]["model"] or "/" in line["body"]["model"]:
                yield "mismatched_model", "Each batch must contain requests for a single model.", number
            elif "malformed" in line["body"]:
                yield "invalid_request", "Unknown parameter: 'malformed'.", number
            seen.add(line["custom_id"])
        if not self.has_room(len(lines)):
            yield "token_limit_exceeded", "Enqueued token limit reached for this model.", None

    def create(self, request):
        fields = json.loads(request.body)
        require(fields["completion_window"] == "24h" and fields["endpoint"] in ENDPOINTS, "Invalid value.")
        about, content = self.files[fields["input_file_id"]]
        require(about["status"] == "processed", "The file has not been imported yet.")
        lines = [json.loads(line) for line in content.splitlines()]
        problems = self.problems(lines, fields["endpoint"])
        errors = [{"code": code, "message": message, "line": line} for code, message, line in problems]
        if errors and self.kind == "azure":
            raise Refusal(400, errors[0]["message"], errors[0]["code"])
        job = self.add_job([(line["custom_id"], line["body"]) for line in lines], **fields)
        reply = self.describe(job) | {"status": "validating"}
        if errors:
            job.state, job.details["errors"] = "failed", {"object": "list", "data": errors}
        return reply

    def describe(self, job):
        has_files = job.state not in ("running", "failed")
        counts = {"total": len(job.requests), "completed": job.count(True), "failed": job.count(False)}
        return {
            "id": job.id,
            "object": "batch",
            "input_file_id": "file-theirs",
            "created_at": int(job.created),
            "status": {"running": "cancelling" if job.is_cancelling else "in_progress"}.get(job.state, job.state),
            "request_counts": counts,
            "output_file_id": f"file-out-{job.id}" if has_files and counts["completed"] else None,
            "error_file_id": f"file-err-{job.id}" if has_files and counts["completed"] < counts["total"] else None,
        } | job.details

    def list(self, request):
        size = int(request.query.get("limit", 20))
        require(size <= 100, "The limit is too high.")
        jobs, has_more = self.page(request.query.get("after"), size)
        return {"object": "list", "data": jobs, "has_more": has_more}

    def cancel(self, _, id):
        require(self.job(id).state == "running", "Cannot cancel a batch that has ended.", 409)
        self.job(id).is_cancelling = True
        return self.describe(self.job(id))

    def download(self, _, which, id):
        job, lines = self.job(id), []
        for custom_id, _ in job.requests:
            status, answer = job.results.get(custom_id, (None, None))
            body = answer or status and self.error(status, "As scripted.")
            response = status and {"status_code": status, "request_id": "req_1", "body": body}
            error = None if status else {"code": f"batch_{job.state}", "message": "This request was not executed."}
            if (status == 200) == (which == "out"):
                lines.append({"id": "batch_req_1", "custom_id": custom_id, "response": response, "error": error})
        return results_file(lines)


class Azure(OpenAI):
    """Imports a file before it can be used, and refuses a job at once if the queue is full."""

    kind, root, path = "azure", "/openai/v1", "/openai/v1/chat/completions"

    def environment(self):
        return {"AZURE_OPENAI_ENDPOINT": self.url, "AZURE_OPENAI_API_KEY": self.key}

    def authorise(self, request):
        require(request.headers["api-key"] == self.key, "Access denied due to invalid subscription key.", 401)
