//! Run ids and the progress bar for a batch.

use parking_lot::Mutex;
use pyo3::prelude::*;
use tidegate_tasks::{KeyCounter, Name, Progress, batch_run_id, checked_name};

use super::{json, task_exception};

#[pyclass(module = "tidegate._native")]
pub struct BatchProgress {
    name: Name,
    key_counter: Mutex<KeyCounter>,
    progress: Option<Progress>,
}

#[pymethods]
impl BatchProgress {
    #[new]
    fn new(name: &str, total: Option<u64>, shows_progress: bool) -> PyResult<BatchProgress> {
        let (name, key_counter) =
            (checked_name("id", name).map_err(task_exception)?, KeyCounter::new().map_err(task_exception)?);
        Ok(BatchProgress {
            name,
            key_counter: Mutex::new(key_counter),
            progress: shows_progress.then(|| Progress::new(total)),
        })
    }

    fn run_id(&self, item: String) -> PyResult<String> {
        Ok(batch_run_id(&self.name, &json("item", item)?, &self.key_counter.lock())
            .map_err(task_exception)?
            .to_string())
    }

    fn advance(&mut self, failed: bool, was_already_done: bool) {
        self.progress.iter_mut().for_each(|progress| progress.advance(failed, was_already_done));
    }

    fn close(&mut self) {
        self.progress = None;
    }
}
