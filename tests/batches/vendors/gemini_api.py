import json
import re

from .vendor import Reply, Vendor, require, results_file

# By HTTP status: gRPC's name and code.
STATUSES = {
    400: ("INVALID_ARGUMENT", 3),
    401: ("UNAUTHENTICATED", 16),
    403: ("PERMISSION_DENIED", 7),
    404: ("NOT_FOUND", 5),
    429: ("RESOURCE_EXHAUSTED", 8),
    500: ("INTERNAL", 13),
}
STATES = {"completed": "SUCCEEDED"}


class Gemini(Vendor):
    kind, model, prices, job_prefix = "gemini", "gemini-3.5-flash", (1.5, 9), "batches/b"
    path = f"/v1/models/{model}:generateContent"
    # The address that the vendor puts in its URLs, if that is not the one it was called at.
    public_url = None

    def __init__(self):
        super().__init__()
        self.uploads = {}

    def environment(self):
        return {"GOOGLE_GEMINI_BASE_URL": self.url, "GEMINI_API_KEY": self.key}

    def body(self, prompt):
        return {
            "contents": [{"role": "user", "parts": [{"text": prompt}]}],
            "generationConfig": {"maxOutputTokens": 16},
        }

    def prompt_of(self, body):
        return (body.get("content") or body["contents"][0])["parts"][0]["text"]

    def answer(self, text, input, output):
        candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": input, "candidatesTokenCount": output, "totalTokenCount": input + output}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": self.model}

    def text_of(self, answer):
        return answer["candidates"][0]["content"]["parts"][0]["text"]

    def error(self, status, message, code=None):
        return {"error": {"code": status, "message": message, "status": STATUSES[status][0]}}

    def authorise(self, request):
        require(
            "upload_id" in request.query or request.headers["x-goog-api-key"] == self.key, "API key not valid.", 401
        )

    def routes(self):
        def redirect(request):
            return Reply(b"", 302, {"location": f"{self.public_url or self.url}/download{request.path}"})

        return [
            (f"POST {self.path}", "call", lambda request: self.call(json.loads(request.body))),
            ("POST /upload/v1/files", "upload part", self.upload),
            ("GET /v1/files/batch-.+:download", "redirect", redirect),
            ("GET /download/v1/files/batch-(.+):download", "download", self.download),
            ("DELETE /v1/(files/.+)", "delete", self.delete),
            (r"POST /v1/models/([\w.-]+):(batchGenerateContent|asyncBatchEmbedContent)", "create", self.create),
            ("GET /v1/batches", "list", self.list),
            ("GET /v1/(batches/.+)", "poll", lambda _, id: self.describe(self.job(id))),
            ("POST /v1/(batches/.+):cancel", "cancel", self.cancel),
        ]

    def upload(self, request):
        headers = request.headers
        if headers["x-goog-upload-command"] == "start":
            require(headers["x-goog-upload-protocol"] == "resumable", "Unknown protocol.")
            require(headers["x-goog-upload-header-content-type"], "The file has no type.")
            id, size = str(next(self.numbers)), int(headers["x-goog-upload-header-content-length"])
            name = json.loads(request.body)["file"].get("name", f"files/f{id}")
            require(re.fullmatch(r"files/[a-z0-9-]{1,40}", name) and name not in self.files, "Invalid file name.")
            require(size <= 2 << 30, "The file is too large.")
            self.uploads[id] = (name, size, bytearray())
            url = f"{self.public_url or self.url}/upload/v1/files?upload_id={id}&upload_protocol=resumable"
            return Reply(b"", headers={"x-goog-upload-url": url, "x-goog-upload-status": "active"})
        name, size, content = self.uploads[request.query["upload_id"]]
        require(int(headers["x-goog-upload-offset"]) == len(content), "Wrong offset.")
        content += request.body
        if "finalize" not in headers["x-goog-upload-command"]:
            require(len(request.body) % (8 << 20) == 0, "A part must be a multiple of 8 MB.")
            return Reply(b"", headers={"x-goog-upload-status": "active"})
        require(len(content) == size, "Wrong size.")
        self.files[name] = content
        self.happen("after upload")
        file = {"name": name, "sizeBytes": str(size), "state": "ACTIVE"}
        return Reply({"file": file}, headers={"x-goog-upload-status": "final"})

    def delete(self, _, name):
        require(self.files.pop(name, None), "You do not have permission to access the File or it may not exist.", 403)
        return {}

    def create(self, request, model, action):
        batch = json.loads(request.body)["batch"]
        require(("embedding" in model) == (action == "asyncBatchEmbedContent"), "The model does not support this.", 404)
        source = batch["inputConfig"]
        lines = [json.loads(line) for line in self.files[source.get("fileName") or source["file_name"]].splitlines()]
        require(
            self.has_room(len(lines)),
            "You exceeded your current quota, please check your plan and billing details.",
            429,
        )
        requests = [(line["key"], line["request"]) for line in lines]
        return self.describe(self.add_job(requests, displayName=batch["displayName"], model=f"models/{model}"))

    def describe(self, job):
        counts = {"requestCount": len(job.requests), "successfulRequestCount": job.count(True)}
        metadata = {"state": "BATCH_STATE_" + STATES.get(job.state, job.state.upper()), "displayName": "theirs"}
        metadata |= job.details | {"batchStats": {name: str(count) for name, count in counts.items() if count}}
        operation = {"name": job.id, "metadata": metadata}
        if job.state in ("completed", "cancelled") and job.results:
            operation["response"] = metadata["output"] = {"responsesFile": job.id.replace("batches/", "files/batch-")}
        elif job.state == "failed":
            operation["error"] = {"code": 13, "message": "Internal error."}
        return operation | ({} if job.state == "running" else {"done": True})

    def list(self, request):
        after = request.query.get("pageToken", "").removesuffix("+=")
        jobs, has_more = self.page(after, int(request.query.get("pageSize", 50)))
        return ({"operations": jobs} if jobs else {}) | ({"nextPageToken": jobs[-1]["name"] + "+="} if has_more else {})

    def cancel(self, _, id):
        self.job(id).is_cancelling = True
        return {}

    def download(self, request, id):
        require(request.query["alt"] == "media", "Only the content can be downloaded.")

        def outcome(status, answer):
            return (
                {"response": answer} if answer else {"error": {"code": STATUSES[status][1], "message": "As scripted."}}
            )

        return results_file(
            {"key": key} | outcome(*result) for key, result in self.job(f"batches/{id}").results.items()
        )
