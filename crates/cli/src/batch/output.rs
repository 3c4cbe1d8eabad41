//! Writes the output file, which also records which requests are done, and the errors file beside it.

use std::cell::{OnceCell, Ref, RefCell};
use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tidegate_tasks::{Json, KeyCounter};

use super::failure::{Failure, FailureSummary};
use super::input::CustomId;
use super::restore::read_removed;

/// The start of every line in these files.
const LINE_PREFIX: &[u8] = br#"{"id":"batch_req_"#;

#[derive(Serialize, Deserialize)]
pub struct Response {
    pub status_code: u16,
    pub request_id: Option<String>,
    pub body: Json,
}

#[derive(Serialize)]
struct LineError<'a> {
    code: &'a str,
    message: &'a str,
}

#[derive(Serialize)]
struct Line<'a> {
    id: String,
    custom_id: &'a CustomId,
    response: Option<&'a Response>,
    error: Option<LineError<'a>>,
}

#[derive(Deserialize)]
pub struct LineIds {
    pub id: String,
    pub custom_id: CustomId,
}

impl LineIds {
    pub fn add_to(&self, done: &KeyCounter) -> anyhow::Result<()> {
        done.add(&self.id)?;
        done.add(&custom_id_key(&self.custom_id))?;
        Ok(())
    }
}

pub struct Output {
    path: PathBuf,
    answers: File,
    pub errors_path: PathBuf,
    errors: OnceCell<File>,
    /// Where answers go that were paid for, and whose requests are no longer in the input.
    pub removed_path: PathBuf,
    removed: OnceCell<File>,
    tally: RefCell<Tally>,
}

/// What this run of the command has written.
#[derive(Default)]
pub struct Tally {
    pub answered: u64,
    pub failed: u64,
    pub removed: u64,
    pub first_failures: FailureSummary,
}

fn removed_path(output: &Path) -> PathBuf {
    output.with_extension("removed.jsonl")
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The key for a custom id in the set of answered requests. The space keeps it from colliding with a request's id.
pub fn custom_id_key(custom_id: &CustomId) -> String {
    format!(" {custom_id}")
}

fn append(mut file: &File, path: &Path, line: &Line) -> anyhow::Result<()> {
    let text = serde_json::to_string(line)? + "\n";
    file.write_all(text.as_bytes()).with_context(|| cannot_write(path))
}

/// Appends to a file that is created only if there is something to put in it.
fn append_lazily(file: &OnceCell<File>, path: &Path, line: &Line) -> anyhow::Result<()> {
    if let Some(file) = file.get() {
        return append(file, path, line);
    }
    let opened = OpenOptions::new().append(true).create(true).open(path).with_context(|| cannot_write(path))?;
    append(file.get_or_init(|| opened), path, line)
}

/// How the output's last line ends.
enum Ending {
    Clean,
    NoLineBreak,
    /// The process was killed while writing the line that starts at this offset. Its answer can be had again for free.
    Torn(u64),
}

/// Adds each answered request's id and `custom_id_key` to `done`.
fn read_answers(file: &File, path: &Path, done: &KeyCounter) -> anyhow::Result<Ending> {
    let (mut reader, mut valid_bytes, name) = (BufReader::new(file), 0, path.display());
    ensure!(file.metadata()?.is_file(), "{name} has to be a file, since it is the record of what is done");
    for number in 1.. {
        let mut line = Vec::new();
        if reader.read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        let starts_like_output = text.starts_with(LINE_PREFIX) || LINE_PREFIX.starts_with(text);
        match serde_json::from_slice::<LineIds>(text) {
            Ok(ids) => ids.add_to(done)?,
            Err(_) if text.is_empty() => {}
            Err(_) if starts_like_output && !line.ends_with(b"\n") => return Ok(Ending::Torn(valid_bytes)),
            Err(_) => bail!("{name}:{number} is not a line of a batch's output; name another file"),
        }
        valid_bytes += line.len() as u64;
        if !line.ends_with(b"\n") {
            return Ok(Ending::NoLineBreak);
        }
    }
    Ok(Ending::Clean)
}

impl Output {
    /// Opens and locks the output. Also returns a set with each answered request's id and `custom_id_key`.
    pub fn open(path: &Path) -> anyhow::Result<(Output, KeyCounter)> {
        let done = KeyCounter::new()?;
        let file = OpenOptions::new().read(true).append(true).create(true).open(path);
        let mut answers = file.with_context(|| cannot_write(path))?;
        answers.try_lock().map_err(|_| anyhow!("another batch is writing {}", path.display()))?;
        match read_answers(&answers, path, &done)? {
            Ending::Clean => {}
            Ending::NoLineBreak => answers.write_all(b"\n")?,
            Ending::Torn(offset) => answers.set_len(offset)?,
        }
        let (errors_path, removed_path) = (path.with_extension("errors.jsonl"), removed_path(path));
        let (errors, removed, tally) = Default::default();
        Ok((Output { path: path.into(), answers, errors_path, errors, removed_path, removed, tally }, done))
    }

    /// The same set as `open` returns, with the removed answers that a run would restore. It changes no file.
    pub fn peek(path: Option<&Path>) -> anyhow::Result<KeyCounter> {
        let done = KeyCounter::new()?;
        if let Some(path) = path.filter(|path| path.exists()) {
            read_answers(&File::open(path).with_context(|| format!("cannot read {}", path.display()))?, path, &done)?;
        }
        if let Some(path) = path.map(removed_path).filter(|path| path.exists()) {
            read_removed(&path, |_, ids| ids.map_or(Ok(()), |ids| Ok(done.add(&ids.id).map(drop)?)))?;
        }
        Ok(done)
    }

    /// Deletes the errors file that the command left last time, because those requests are about to be retried.
    pub fn clear_failures(&self) -> anyhow::Result<()> {
        let Ok(mut errors) = File::open(&self.errors_path).map(BufReader::new) else { return Ok(()) };
        let head = errors.fill_buf()?;
        ensure!(head.is_empty() || head.starts_with(LINE_PREFIX), "{} is in the way", self.errors_path.display());
        Ok(std::fs::remove_file(&self.errors_path)?)
    }

    pub fn write_response(&self, id: String, custom_id: &CustomId, response: Response) -> anyhow::Result<()> {
        append(&self.answers, &self.path, &Line { id, custom_id, response: Some(&response), error: None })?;
        self.tally.borrow_mut().answered += 1;
        Ok(())
    }

    pub fn write_removed(&self, id: String, custom_id: &CustomId, response: Response) -> anyhow::Result<()> {
        self.tally.borrow_mut().removed += 1;
        append_lazily(
            &self.removed,
            &self.removed_path,
            &Line { id, custom_id, response: Some(&response), error: None },
        )
    }

    /// Appends an answer that is already in the form of a line.
    pub fn write_line(&self, line: &[u8]) -> anyhow::Result<()> {
        (&self.answers).write_all(&[line, b"\n"].concat()).with_context(|| cannot_write(&self.path))
    }

    pub fn write_failure(&self, id: String, custom_id: &CustomId, failure: &Failure) -> anyhow::Result<()> {
        let (mut tally, Failure { code, message, response }) = (self.tally.borrow_mut(), failure);
        tally.failed += 1;
        tally.first_failures.add(custom_id, message);
        let line = Line { id, custom_id, response: response.as_ref(), error: Some(LineError { code, message }) };
        append_lazily(&self.errors, &self.errors_path, &line)
    }

    pub fn tally(&self) -> Ref<'_, Tally> {
        self.tally.borrow()
    }

    pub fn sync(&self) -> anyhow::Result<()> {
        self.removed.get().map_or(Ok(()), File::sync_all).with_context(|| cannot_write(&self.removed_path))?;
        self.answers.sync_all().with_context(|| cannot_write(&self.path))
    }
}
