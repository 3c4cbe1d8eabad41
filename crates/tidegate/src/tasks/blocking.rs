//! A client for programs that are not async.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_tasks::{Progress, State};

use super::{Run, Tasks};
use crate::{Error, runtime};

/// Starts runs, sends them events and waits for them, on the calling thread. Cloning it is cheap.
///
/// ```
/// use tidegate::tasks::{BlockingClient, State, Tasks};
///
/// # let dir = tempfile::tempdir()?;
/// let client = BlockingClient::open(Tasks::builder().data_dir(dir.path()).open())?;
/// let run = client.start::<String>("invoice", &1200, "order-17")?;
/// assert!(run.send("paid", &"by card", Some("evt_1"))?);
/// assert_eq!(run.state()?, State::Running);
/// // Any other method of `Tasks` or `Run`:
/// assert_eq!(BlockingClient::block_on(client.tasks().list(Default::default()))?.len(), 1);
/// # anyhow::Ok(())
/// ```
#[derive(Clone)]
pub struct BlockingClient(Tasks);

impl BlockingClient {
    /// `opening` is the future from [`TasksBuilder::open`](super::TasksBuilder::open), or its Temporal counterpart.
    pub fn open(opening: impl Future<Output = Result<Tasks, Error>>) -> Result<BlockingClient, Error> {
        BlockingClient::block_on(opening).map(BlockingClient)
    }

    /// Blocks until a method of [`Tasks`] or [`Run`] returns.
    pub fn block_on<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let runtime = runtime::handle()?;
        let _timers = runtime.enter();
        pollster::block_on(work)
    }

    /// The async client, for [`block_on`](BlockingClient::block_on).
    pub fn tasks(&self) -> &Tasks {
        &self.0
    }

    /// See [`Tasks::start_by_name`].
    pub fn start<O>(&self, task: &str, input: &impl Serialize, id: &str) -> Result<BlockingRun<O>, Error> {
        BlockingClient::block_on(self.0.start_by_name(task, input, id)).map(BlockingRun)
    }

    /// See [`Tasks::run`].
    pub fn run<O>(&self, id: &str) -> BlockingRun<O> {
        BlockingRun(self.0.run(id))
    }
}

/// A handle to a run, whose methods block.
pub struct BlockingRun<O>(Run<O>);

impl<O> BlockingRun<O> {
    /// See [`Run::result`].
    pub fn result(&self) -> Result<O, Error>
    where
        O: DeserializeOwned,
    {
        BlockingClient::block_on(self.0.result())
    }

    /// See [`Run::wait`].
    pub fn wait(&self) -> Result<State, Error> {
        BlockingClient::block_on(self.0.wait())
    }

    /// See [`Run::state`].
    pub fn state(&self) -> Result<State, Error> {
        BlockingClient::block_on(self.0.state())
    }

    /// See [`Run::send`].
    pub fn send(&self, name: &str, value: &impl Serialize, id: Option<&str>) -> Result<bool, Error> {
        BlockingClient::block_on(self.0.send(name, value, id))
    }

    /// See [`Run::events`].
    pub fn events(&self, after: u64) -> impl Iterator<Item = Result<Progress, Error>> + use<O> {
        let mut events = self.0.events(after);
        std::iter::from_fn(move || BlockingClient::block_on(events.next()).transpose())
    }
}
