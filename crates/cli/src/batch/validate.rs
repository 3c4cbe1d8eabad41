//! Checks the whole input before anything is sent.

use anyhow::ensure;
use tidegate_tasks::KeyCounter;
use tidegate_wire::Scan;

use super::input::{Input, Request};
use super::output::custom_id_key;
use crate::text::sanitize;

const MAX_BAD_LINES_SHOWN: usize = 50;

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub total: u64,
    /// Answered by an earlier run of the command.
    pub already_done: u64,
}

/// Why one line cannot be sent. Any other error from `on_pending` is not the line's fault, and ends the check.
#[derive(Debug)]
pub struct BadLine(pub String);

/// The error for an input with bad lines.
#[derive(Debug)]
pub struct BadInput {
    pub counts: Counts,
    text: String,
}

impl std::fmt::Display for BadInput {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

/// Validates the input, and passes each unanswered request to `on_pending` with its id.
pub fn validate(
    input: &Input,
    done: &KeyCounter,
    mut on_pending: impl FnMut(&Request, String, &Scan) -> anyhow::Result<Result<(), BadLine>>,
) -> anyhow::Result<Counts> {
    let (custom_ids, mut counts) = (KeyCounter::new()?, Counts::default());
    let (mut problems, mut bad_lines) = (String::new(), 0);
    for (line, request) in input.requests()? {
        let check = |request: Request| {
            let (custom_id, id, scan) = (request.custom_id.to_string(), request.id(), request.scan()?);
            ensure!(custom_ids.add(&custom_id)? == 1, "the custom_id {custom_id:?} is used twice");
            if done.contains(&id)? {
                return Ok(None);
            }
            ensure!(
                !done.contains(&custom_id_key(&request.custom_id))?,
                "the output has an answer to another request {custom_id:?}; delete that answer from the output \
                 file, or name another output file"
            );
            Ok(Some((request, id, scan)))
        };
        counts.total += 1;
        let checked = match request.and_then(check) {
            Ok(Some((request, id, scan))) => on_pending(&request, id, &scan)?,
            Ok(None) => {
                counts.already_done += 1;
                Ok(())
            }
            Err(problem) => Err(BadLine(format!("{problem:#}"))),
        };
        if let Err(BadLine(problem)) = checked {
            bad_lines += 1;
            if bad_lines <= MAX_BAD_LINES_SHOWN {
                problems += &format!("\n{}", sanitize(&format!("{}:{line}: {problem}", input.path.display())));
            }
        }
    }
    let text = match bad_lines {
        0 => return Ok(counts),
        1 => problems.trim_start().into(),
        2..=MAX_BAD_LINES_SHOWN => format!("nothing was sent, because {bad_lines} lines are wrong:{problems}"),
        _ => format!("nothing was sent, because {bad_lines} lines are wrong. These are the first:{problems}"),
    };
    Err(anyhow::Error::msg(BadInput { counts, text }))
}
