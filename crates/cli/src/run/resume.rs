//! The `--resume` flags of `tidegate run`, and what it says about stored answers.

use std::convert::Infallible;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use indicatif::HumanCount;
use tidegate_engine::config::size_in;
use tidegate_gateway::resume::{AnswerStore, Cost, MAX_AGE_DAYS, Name, Options, Report};

use crate::text::{counted, sanitize};

const WARNING_INTERVAL: Duration = Duration::from_millis(250);
/// After this many calls without a match, the user is warned, in time to stop the program.
const CALLS_BEFORE_WARNING: u64 = 10;
const NOTHING_MATCHED: &str = "no request matched a stored answer. A request has to be the same as before: look for a \
                               timestamp, a random id or a tool's changing output in the prompt, or another model";
const OTHER_ACCOUNT: &str = "answers that were received with another API key or from another server are not served. \
                             If you rotated the key, add --resume-any-account";

#[derive(Args)]
pub struct ResumeFlags {
    /// Store the command's answers under this name, and serve those of its earlier runs again, unpaid. The command
    /// starts from its beginning, so its tools run again
    #[arg(long, value_name = "NAME")]
    resume: Option<Name>,
    /// The most disk space for the answers under one name
    #[arg(long, value_name = "SIZE", default_value = "1GB", value_parser = parse_size, requires = "resume")]
    resume_max_size: usize,
    /// Also serve answers that were received with another API key or from another server
    #[arg(long, requires = "resume")]
    resume_any_account: bool,
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    size_in(text).ok_or("expected a size above zero, such as 500MB")
}

fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "tidegate: {text}");
}

pub struct Resume {
    name: String,
    pub store: Arc<AnswerStore>,
}

impl ResumeFlags {
    /// Opens the stored answers, and says what will happen. `None` if the command is to run without them.
    pub fn open(&self, data_dir: Option<&Path>) -> anyhow::Result<Option<Resume>> {
        let Some(name) = &self.resume else { return Ok(None) };
        let Some(data_dir) = data_dir else { bail!("--resume needs a data directory; name one with --data-dir") };
        let options = Options { max_bytes: self.resume_max_size, any_account: self.resume_any_account };
        let (opened, name) = (AnswerStore::open(data_dir, name.clone(), options), sanitize(name.as_str()));
        let store = match opened {
            Ok(store) => Arc::new(store),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("another run is using --resume `{name}`; wait for it to end, or choose another name")
            }
            Err(error) => {
                say(&format!("no answers will be stored or served again: {}: {error}", data_dir.display()));
                return Ok(None);
            }
        };
        say(&match store.report().earlier {
            0 => format!("storing answers under `{name}`. If you resume it, the program's tools run again"),
            earlier => format!(
                "resuming `{name}` with {}. The program starts from its beginning, so its tools run again: \
                 whatever it wrote, sent or bought, it will do again",
                counted(earlier, "stored answer")
            ),
        });
        Ok(Some(Resume { name, store }))
    }
}

/// Says at once, and once each, why calls are being paid for again or will have to be.
pub async fn warn(resume: Option<&Resume>) -> Infallible {
    let Some(Resume { store, .. }) = resume else { match std::future::pending::<Infallible>().await {} };
    let mut said = [false; 3];
    loop {
        tokio::time::sleep(WARNING_INTERVAL).await;
        let report = store.report();
        let warnings = [
            (nothing_matched(&report) && report.unmatched >= CALLS_BEFORE_WARNING)
                .then(|| format!("so far, {NOTHING_MATCHED}")),
            (report.other_account > 0).then(|| OTHER_ACCOUNT.into()),
            report.store_error.map(|cause| format!("an answer could not be stored: {cause}")),
        ];
        for (warning, said) in warnings.iter().zip(&mut said).filter(|(_, said)| !**said) {
            *said = warning.as_deref().map(say).is_some();
        }
    }
}

fn nothing_matched(report: &Report) -> bool {
    report.earlier > 0 && report.unmatched > 0 && report.served + report.other_account + report.damaged == 0
}

impl Resume {
    /// The lines that follow the run's summary.
    pub fn summary(&self) -> String {
        let (name, report) = (&self.name, self.store.report());
        let Report { earlier, served, stored, unmatched, other_account, damaged, not_stored, .. } = report;
        let Cost { input_tokens, output_tokens, usd, is_estimated } = report.saved;
        let (input, output) = (HumanCount(input_tokens), HumanCount(output_tokens));
        let about = if is_estimated { "about " } else { "" };
        let saving = format!(", saving {about}${usd:.4} (tokens {input} in, {output} out)");
        let saving = if served > 0 { &saving } else { "" };
        let (unused, cause) = (earlier - served - damaged, report.store_error.as_deref().unwrap_or_default());
        let (calls, answers) = (|count| counted(count, "call"), |count| counted(count, "answer"));
        let lines = [
            (true, format!("resume `{name}`: {served} served again{saving}; {stored} newly stored")),
            (nothing_matched(&report), NOTHING_MATCHED.into()),
            (
                served > 0 && unmatched > 0 && unused > other_account,
                format!("{} went unused, so some requests may differ from the earlier run's", answers(unused)),
            ),
            (other_account > 0, format!("{} sent again: {OTHER_ACCOUNT}", calls(other_account))),
            (damaged > 0, format!("{} sent again: the stored answer could not be read", calls(damaged))),
            (
                report.with_side_effects > 0,
                format!("{} with side effects at the provider: never stored", calls(report.with_side_effects)),
            ),
            (not_stored > 0, format!("{} could not be stored: {cause}", answers(not_stored))),
            (
                earlier + stored > 0,
                format!("answers are kept for {MAX_AGE_DAYS} days; `tidegate resume remove NAME` starts afresh"),
            ),
        ];
        lines.into_iter().filter(|(applies, _)| *applies).map(|(_, line)| format!("  {line}\n")).collect()
    }
}
