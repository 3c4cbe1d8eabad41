//! Writes a job's requests in the vendor's format, uploads them if the vendor wants a file, and deletes that file.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, Request};
use http_body::{Body, Frame, SizeHint};
use serde_json::json;
use tidegate_engine::Payload;
use tidegate_policy::Class;
use tidegate_wire::batch_api::{BatchApi, BatchError};

use super::client::{Client, Result, broken, json_body, path_in, post_json, read_json, unexpected_reply};
use super::job::Job;
use super::pacing::backoff;
use super::store::JobStore;

const FRAME_BYTES: u64 = 256 << 10;
/// The size of each part of an upload to Gemini, as in its SDK.
const GEMINI_PART_BYTES: u64 = 8 << 20;
/// With the backoff between them, these take about four minutes.
const MAX_FILE_POLLS: u32 = 10;

/// A request's body that is read from a file as it is sent.
struct FileBody(io::Take<File>);

impl Body for FileBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut frame = Vec::new();
        Poll::Ready(match self.0.by_ref().take(FRAME_BYTES).read_to_end(&mut frame) {
            Ok(0) => None,
            read => Some(read.map(|_| Frame::data(frame.into()))),
        })
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.limit())
    }
}

/// What has to be sent for a job's requests, in a temporary file.
pub struct Spool {
    file: File,
    length: u64,
}

impl Spool {
    pub fn write(job: &Job, store: &JobStore, folder: &Path) -> anyhow::Result<Spool> {
        let (name, api) = (&job.name, &job.destination.api);
        // The job's name serves as the form's boundary. No line of JSON starts with two hyphens.
        let (start, separator, end) = match api {
            BatchApi::OpenAi(_) => {
                let part = format!("--{name}\r\nContent-Disposition: form-data; name=");
                let file = format!("\"file\"; filename=\"{name}.jsonl\"\r\nContent-Type: application/octet-stream");
                (
                    format!("{part}\"purpose\"\r\n\r\nbatch\r\n{part}{file}\r\n\r\n"),
                    "\n",
                    format!("\n\r\n--{name}--\r\n"),
                )
            }
            BatchApi::Anthropic => (r#"{"requests":["#.into(), ",", "]}".into()),
            BatchApi::Gemini(_) => (String::new(), "\n", "\n".into()),
        };
        let (mut writer, mut before) = (BufWriter::new(tempfile::tempfile_in(folder)?), &*start);
        store.read_bodies(name, |id, body| {
            let line = api.protocol().request_line(&job.key_of(id), body);
            Ok(write!(writer, "{}{line}", std::mem::replace(&mut before, separator))?)
        })?;
        writer.write_all(end.as_bytes())?;
        let mut file = writer.into_inner()?;
        Ok(Spool { length: file.stream_position()?, file })
    }

    fn part(&self, offset: u64, max_bytes: u64) -> Result<Payload> {
        let open = || {
            let mut file = self.file.try_clone()?;
            file.seek(io::SeekFrom::Start(offset))?;
            Ok(Payload::Arriving(Box::pin(FileBody(file.take(max_bytes.min(self.length - offset))))))
        };
        open().map_err(|error: io::Error| broken(format!("cannot read a temporary file: {error}")))
    }

    pub fn whole(&self) -> Result<Payload> {
        self.part(0, self.length)
    }
}

impl Client {
    /// Uploads a job's requests to `path`, and returns the file's id.
    pub async fn upload(&self, path: &str, name: &str, spool: &Spool) -> Result<String> {
        let uploaded = match self.destination.api {
            BatchApi::Gemini(_) => self.upload_in_parts(path, name, spool).await,
            _ => self.upload_form(path, name, spool).await,
        };
        uploaded.map_err(|error| match error.class {
            Class::NotFound => BatchError { message: format!("the provider has no batch API: {error}"), ..error },
            _ => error,
        })
    }

    async fn upload_form(&self, path: &str, name: &str, spool: &Spool) -> Result<String> {
        let request = Request::post(path).header(CONTENT_TYPE, format!("multipart/form-data; boundary={name}"));
        let mut file = read_json(self.send(request, spool.whole()?).await?).await?;
        let id = file["id"].as_str().ok_or_else(unexpected_reply)?.to_owned();
        // Azure takes a while to import a file, and refuses a job until then.
        for polls in 1..=MAX_FILE_POLLS {
            if file["status"] != "pending" && file["status"] != "running" {
                return Ok(id);
            }
            tokio::time::sleep(Duration::from_secs_f64(backoff(polls, None))).await;
            file = self.get(&format!("{path}/{id}")).await?;
        }
        Err(broken("the provider did not finish importing the job's file"))
    }

    async fn upload_in_parts(&self, path: &str, name: &str, spool: &Spool) -> Result<String> {
        let (length, content_type) = (spool.length, "application/jsonl");
        let start = post_json(path)
            .header("x-goog-upload-protocol", "resumable")
            .header("x-goog-upload-command", "start")
            .header("x-goog-upload-header-content-length", length)
            .header("x-goog-upload-header-content-type", content_type);
        let file = json!({"name": gemini_file(name), "mimeType": content_type, "sizeBytes": length});
        let mut reply = self.send(start, json_body(&json!({"file": file}))).await?;
        let path = path_in(reply.headers().get("x-goog-upload-url"), "/upload/")?;
        for offset in (0..length).step_by(GEMINI_PART_BYTES as usize) {
            let command = if offset + GEMINI_PART_BYTES < length { "upload" } else { "upload, finalize" };
            let part =
                Request::post(&path).header("x-goog-upload-command", command).header("x-goog-upload-offset", offset);
            reply = self.send(part, spool.part(offset, GEMINI_PART_BYTES)?).await?;
        }
        Ok(read_json(reply).await?["file"]["name"].as_str().ok_or_else(unexpected_reply)?.to_owned())
    }

    /// Finds the file of a job whose upload was cut short.
    async fn find_file(&self, name: &str) -> Result<Option<String>> {
        let (BatchApi::OpenAi(_), Some(path)) = (&self.destination.api, self.protocol().files_path()) else {
            return Ok(Some(gemini_file(name)));
        };
        // The first page has the newest 10,000 files.
        let listing = self.get(&format!("{path}?purpose=batch")).await?;
        let ours =
            listing["data"].as_array().into_iter().flatten().find(|file| file["filename"] == format!("{name}.jsonl"));
        Ok(ours.and_then(|file| file["id"].as_str()).map(Into::into))
    }

    pub async fn delete_file(&self, job: &Job) -> Result<()> {
        let delete = async {
            let file = match &job.file {
                None if job.may_have_file => self.find_file(&job.name).await?,
                file => file.clone(),
            };
            match file.and_then(|file| self.protocol().file_path(&file)) {
                Some(path) => self.call(Method::DELETE, &path).await.map(drop),
                None => Ok(()),
            }
        };
        // Gemini answers with a 403 for a file that does not exist.
        delete
            .await
            .or_else(|error| if matches!(error.class, Class::NotFound | Class::Auth) { Ok(()) } else { Err(error) })
    }
}

fn gemini_file(job_name: &str) -> String {
    format!("files/{job_name}")
}
