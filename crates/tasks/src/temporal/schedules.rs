//! Stores schedules in Temporal. Like a blob page, each is the input of a workflow that never executes.
//!
//! The time for which a schedule last started a run is kept too, since Temporal forgets the ids of old runs.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidegate_policy::Time;

use super::blob_store::MAX_CONCURRENT_REQUESTS;
use super::messages::to_json;
use super::{Status, TemporalClient};
use crate::{Error, Name, Schedule};

/// The types of the two workflows. Their ids are `TYPE/NAME`.
const SCHEDULE: &str = "tidegate.schedule";
const FIRED: &str = "tidegate.fired";

impl TemporalClient {
    async fn read_record<T: DeserializeOwned>(&self, kind: &str, name: &str) -> Result<Option<T>, Error> {
        let id = format!("{kind}/{name}");
        match self.server.request(self.api().describe(&id)).await?.map(|execution| execution.status) {
            Some(Status::Running) => {
                Ok(self.server.get(&id).await?.as_deref().map(serde_json::from_str).transpose()?)
            }
            _ => Ok(None),
        }
    }

    async fn delete_record(&self, kind: &str, name: &str) -> Result<bool, Error> {
        self.server.request(self.api().terminate(&format!("{kind}/{name}"))).await
    }

    async fn put_record(&self, kind: &'static str, name: &str, value: &(impl Serialize + Sync)) -> Result<(), Error> {
        self.delete_record(kind, name).await?;
        self.server.put(format!("{kind}/{name}"), kind, "Schedule", to_json(value)).await.map(drop)
    }

    async fn schedule_names(&self) -> Result<Vec<Name>, Error> {
        let query = format!("WorkflowType = '{SCHEDULE}' AND ExecutionStatus = 'Running'");
        let (mut names, mut token) = (Vec::new(), Vec::new());
        loop {
            let (page, next) = self.server.request(self.api().list(&query, token)).await?;
            names.extend(page.iter().filter_map(|execution| execution.id.get(SCHEDULE.len() + 1..)).map(Name::from));
            if next.is_empty() {
                names.sort();
                names.dedup();
                return Ok(names);
            }
            token = next;
        }
    }

    async fn read_schedule(&self, name: Name) -> Result<Option<(Schedule, Option<Time>)>, Error> {
        let Some(schedule) = self.read_record(SCHEDULE, &name).await? else { return Ok(None) };
        Ok(Some((schedule, self.read_record(FIRED, &name).await?)))
    }

    pub(crate) async fn schedules(&self, name: Option<&Name>) -> Result<Vec<(Schedule, Option<Time>)>, Error> {
        let names = if let Some(name) = name { vec![name.clone()] } else { self.schedule_names().await? };
        let reads: Vec<_> = names.into_iter().map(|name| self.read_schedule(name)).collect();
        let found: Vec<_> = stream::iter(reads).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    pub(crate) async fn put_schedule(&self, schedule: &Schedule) -> Result<(), Error> {
        self.put_record(SCHEDULE, &schedule.name, schedule).await
    }

    pub(crate) async fn delete_schedule(&self, name: &Name) -> Result<bool, Error> {
        let existed = self.delete_record(SCHEDULE, name).await?;
        self.delete_record(FIRED, name).await.map(|_| existed)
    }

    pub(crate) async fn mark_fired(&self, name: &Name, time: Time) -> Result<(), Error> {
        self.put_record(FIRED, name, &time).await
    }
}
