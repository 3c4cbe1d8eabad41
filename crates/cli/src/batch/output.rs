//! Writes the output file, which also records which requests are done, and the errors file beside it.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tidegate_tasks::{Json, KeyCounter};

use super::input::{CustomId, Request};

/// The start of every line in both files.
const LINE_PREFIX: &[u8] = br#"{"id":"batch_req_"#;

#[derive(Serialize, Deserialize)]
pub struct Response {
    pub status_code: u16,
    pub request_id: Option<String>,
    pub body: Json,
}

#[derive(Serialize)]
struct Failure<'a> {
    code: &'a str,
    message: &'a str,
}

#[derive(Serialize)]
struct Line<'a> {
    id: String,
    custom_id: &'a CustomId,
    response: Option<Response>,
    error: Option<Failure<'a>>,
}

#[derive(Deserialize)]
struct LineIds {
    id: String,
    custom_id: CustomId,
}

pub struct Output {
    path: PathBuf,
    answers: File,
    pub errors_path: PathBuf,
    errors: Option<File>,
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The key for a custom id in the set of answered requests. The space keeps it from colliding with a request's id.
pub fn custom_id_key(custom_id: &CustomId) -> String {
    format!(" {custom_id}")
}

fn append(file: &mut File, path: &Path, line: &Line) -> anyhow::Result<()> {
    let text = serde_json::to_string(line)? + "\n";
    file.write_all(text.as_bytes()).with_context(|| cannot_write(path))
}

impl Output {
    /// Opens and locks the output. Also returns a set with each answered request's id and `custom_id_key`.
    pub fn open(path: &Path) -> anyhow::Result<(Output, KeyCounter)> {
        let (name, done) = (path.display(), KeyCounter::new()?);
        let file = OpenOptions::new().read(true).append(true).create(true).open(path);
        let mut answers = file.with_context(|| cannot_write(path))?;
        ensure!(answers.metadata()?.is_file(), "{name} has to be a file, since it is the record of what is done");
        answers.try_lock().map_err(|_| anyhow!("another batch is writing {name}"))?;
        let (mut reader, mut valid_bytes) = (BufReader::new(answers.try_clone()?), 0);
        for number in 1.. {
            let mut line = Vec::new();
            if reader.read_until(b'\n', &mut line)? == 0 {
                break;
            }
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            let starts_like_output = text.starts_with(LINE_PREFIX) || LINE_PREFIX.starts_with(text);
            match serde_json::from_slice::<LineIds>(text) {
                Ok(ids) => {
                    done.add(&ids.id)?;
                    done.add(&custom_id_key(&ids.custom_id))?;
                }
                Err(_) if text.is_empty() => {}
                // The process was killed while writing this line. The answer is still in the task store.
                Err(_) if starts_like_output && !line.ends_with(b"\n") => {
                    answers.set_len(valid_bytes)?;
                    break;
                }
                Err(_) => bail!("{name}:{number} is not a line of a batch's output; name another file"),
            }
            valid_bytes += line.len() as u64;
            if !line.ends_with(b"\n") {
                answers.write_all(b"\n")?;
                break;
            }
        }
        let errors_path = path.with_extension("errors.jsonl");
        Ok((Output { path: path.into(), answers, errors_path, errors: None }, done))
    }

    /// Deletes the errors file that the command left last time, because those requests are about to be retried.
    pub fn clear_failures(&self) -> anyhow::Result<()> {
        let Ok(mut errors) = File::open(&self.errors_path).map(BufReader::new) else { return Ok(()) };
        let head = errors.fill_buf()?;
        ensure!(head.is_empty() || head.starts_with(LINE_PREFIX), "{} is in the way", self.errors_path.display());
        Ok(std::fs::remove_file(&self.errors_path)?)
    }

    pub fn write_response(&mut self, request: &Request, response: Response) -> anyhow::Result<()> {
        let line = Line { id: request.id(), custom_id: &request.custom_id, response: Some(response), error: None };
        append(&mut self.answers, &self.path, &line)
    }

    pub fn write_failure(&mut self, request: &Request, code: &str, message: &str) -> anyhow::Result<()> {
        let error = Some(Failure { code, message });
        let line = Line { id: request.id(), custom_id: &request.custom_id, response: None, error };
        let errors = match &mut self.errors {
            Some(errors) => errors,
            none => none.insert(File::create(&self.errors_path).with_context(|| cannot_write(&self.errors_path))?),
        };
        append(errors, &self.errors_path, &line)
    }

    pub fn sync(&self) -> anyhow::Result<()> {
        self.answers.sync_all().with_context(|| cannot_write(&self.path))
    }
}
