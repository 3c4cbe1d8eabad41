//! Lets `tidegate status` find the gateways of `tidegate run`, which listen on any free port.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::path::Path;

use tempfile::NamedTempFile;

const EXTENSION: &str = "run-url";

/// Writes the gateway's URL to a file, which is locked until it is dropped or the process ends.
pub fn announce(data_dir: &Path, address: SocketAddr) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::with_suffix_in(format!(".{EXTENSION}"), data_dir)?;
    file.as_file().lock()?;
    write!(file, "http://{address}")?;
    Ok(file)
}

/// The URLs of the gateways that are running. Removes the files of those that were killed.
pub fn urls(data_dir: &Path) -> Vec<String> {
    let url_in = |path: &Path| {
        let (mut file, mut url) = (File::open(path).ok()?, String::new());
        // An empty file has not been locked yet.
        file.read_to_string(&mut url).ok().filter(|length| *length > 0)?;
        if file.try_lock_shared().is_ok() {
            let _ = fs::remove_file(path);
            return None;
        }
        Some(url)
    };
    let paths = fs::read_dir(data_dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension() == Some(EXTENSION.as_ref())).filter_map(|path| url_in(&path)).collect()
}
