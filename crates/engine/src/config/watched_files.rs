//! A value from files that may be replaced while the program runs, such as mounted secrets.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The files are checked for changes when the value is used, at most this often.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

type Load<T> = Box<dyn Fn() -> Result<T, String> + Send + Sync>;
/// Each file's inode, size and change time (seconds and nanoseconds).
type FileVersions = Vec<Option<(u64, u64, i64, i64)>>;

/// If the files become unreadable or invalid, the last good value stays in use.
pub struct WatchedFiles<T> {
    paths: Vec<PathBuf>,
    load: Load<T>,
    latest: Mutex<Latest<T>>,
}

struct Latest<T> {
    value: Arc<T>,
    versions: FileVersions,
    checked_at: Instant,
    /// Why the last load failed. The failure may be temporary, so the next check loads again.
    error: Option<String>,
}

fn versions(paths: &[PathBuf]) -> FileVersions {
    let version = |file: std::fs::Metadata| (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
    paths.iter().map(|path| path.metadata().ok().map(version)).collect()
}

impl<T> WatchedFiles<T> {
    pub fn open(
        paths: Vec<PathBuf>,
        load: impl Fn() -> Result<T, String> + Send + Sync + 'static,
    ) -> Result<WatchedFiles<T>, String> {
        let versions = versions(&paths);
        let latest = Mutex::new(Latest { value: Arc::new(load()?), versions, checked_at: Instant::now(), error: None });
        Ok(WatchedFiles { paths, load: Box::new(load), latest })
    }

    pub fn path(&self) -> &Path {
        &self.paths[0]
    }

    /// Returns the value, after loading it again if the files have changed.
    pub fn current(&self) -> Arc<T> {
        let latest = &mut *self.latest.lock();
        if latest.checked_at.elapsed() >= RECHECK_INTERVAL {
            latest.checked_at = Instant::now();
            let old_versions = std::mem::replace(&mut latest.versions, versions(&self.paths));
            if latest.versions != old_versions || latest.error.is_some() {
                let error = (self.load)().map(|new| latest.value = Arc::new(new)).err();
                if let Some(cause) = error.as_ref().filter(|_| error != latest.error) {
                    tracing::warn!(cause, "a changed file is ignored, and what it held before stays in force");
                }
                latest.error = error;
            }
        }
        latest.value.clone()
    }
}

impl<T> fmt::Debug for WatchedFiles<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.paths.fmt(f)
    }
}
