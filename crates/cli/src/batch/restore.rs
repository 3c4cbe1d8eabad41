//! Gives a request that is back in the input the answer that was kept for it, so that it is not paid for again.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::Context;
use tidegate_tasks::KeyCounter;

use super::input::Input;
use super::output::{LineIds, Output, custom_id_key};

/// Passes each line of the file of removed answers to `on_line`, with its ids unless it is damaged.
pub fn read_removed(
    path: &Path,
    mut on_line: impl FnMut(&[u8], Option<LineIds>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    for line in BufReader::new(file).split(b'\n') {
        let line = line?;
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        on_line(text, serde_json::from_slice(text).ok())?;
    }
    Ok(())
}

/// Moves such answers to the output, and adds them to `done`.
pub fn restore_answers(input: &Input, output: &Output, done: &KeyCounter) -> anyhow::Result<()> {
    let path = &output.removed_path;
    if !path.exists() {
        return Ok(());
    }
    let wanted = KeyCounter::new()?;
    for request in input.requests()?.filter_map(|(_, request)| request.ok()) {
        wanted.add(&request.id())?;
    }
    let mut rest = BufWriter::new(tempfile::NamedTempFile::new_in(path.with_file_name("."))?);
    let (mut moved, mut kept) = (0, 0);
    read_removed(path, |line, ids| {
        if let Some(ids) = ids
            && wanted.contains(&ids.id)?
        {
            if !done.contains(&custom_id_key(&ids.custom_id))? {
                output.write_line(line)?;
                ids.add_to(done)?;
            }
            if done.contains(&ids.id)? {
                moved += 1;
                return Ok(());
            }
        }
        kept += 1;
        Ok(rest.write_all(&[line, b"\n"].concat())?)
    })?;
    if moved == 0 {
        return Ok(());
    }
    // An answer leaves this file only once it is safe in the output.
    output.sync()?;
    if kept == 0 {
        return Ok(std::fs::remove_file(path)?);
    }
    let rest = rest.into_inner()?;
    rest.as_file().set_permissions(path.metadata()?.permissions())?;
    rest.as_file().sync_all()?;
    Ok(rest.persist(path).map(drop)?)
}
