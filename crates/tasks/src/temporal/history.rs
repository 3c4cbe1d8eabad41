//! A run's journal, put together from its workflow's history.

use super::blob_store::BlobStore;
use super::messages::{InitialState, JournalSegment, TurnOutput, WorkflowInput};
use crate::chain::Head;
use crate::{Error, Name, Run};

impl JournalSegment {
    pub fn extend(&mut self, later: JournalSegment) {
        self.lines.extend(later.lines);
        self.values.extend(later.values);
        self.items.extend(later.items);
        self.processed_mail.extend(later.processed_mail);
        self.pages.extend(later.pages);
        match later.declined_by.is_empty() {
            true => self.declined_by.clear(),
            false => self.declined_by.extend(later.declined_by),
        }
    }

    /// The segment that one execution's turns have recorded.
    pub async fn from_turns(turns: &[String], blobs: &mut BlobStore) -> Result<JournalSegment, Error> {
        let mut all = JournalSegment::default();
        for turn in turns {
            if let Some(segment) = serde_json::from_str::<TurnOutput>(turn)?.segment {
                all.extend(blobs.unpack(&segment).await?);
            }
        }
        Ok(all)
    }

    /// The whole journal, including what earlier workflow executions recorded.
    pub async fn from_history(
        workflow_input: &WorkflowInput,
        turns: &[String],
        blobs: &mut BlobStore,
    ) -> Result<JournalSegment, Error> {
        let mut segments = vec![JournalSegment::from_turns(turns, blobs).await?];
        let mut earlier = workflow_input.journal();
        while let Some(packed) = earlier {
            let mut segment: JournalSegment = blobs.unpack(&packed).await?;
            earlier = segment.earlier.take();
            segments.push(segment);
        }
        let mut all = JournalSegment::default();
        segments.into_iter().rev().for_each(|segment| all.extend(segment));
        blobs.known.extend(all.pages.iter().cloned());
        Ok(all)
    }

    pub fn value(&self, sha256: &str) -> Result<Option<String>, Error> {
        Ok(self.values.get(sha256).map(|value| value.as_str().into()))
    }

    /// Loads the run from this journal, or creates it if it has had no turn yet.
    pub async fn load_run(
        &self,
        id: &Name,
        workflow_input: &WorkflowInput,
        blobs: &mut BlobStore,
    ) -> Result<(Run, Head), Error> {
        let mut head = Head::default();
        if let (InitialState::Input(input), []) = (&workflow_input.initial_state, &self.lines[..]) {
            let input = blobs.unpack(input).await?;
            let (run_options, created_at) = (workflow_input.run_options.clone(), workflow_input.created_at);
            return Ok((Run::create(id.clone(), run_options, input, fastrand::u64(..), created_at), head));
        }
        let lines = self.lines.iter().map(|(hash, line)| head.follow(id, line.get(), hash));
        let entries = lines.map(|line| line?.into_entry(|sha256| self.value(sha256)));
        Ok((Run::load(id.clone(), entries, fastrand::u64(..))?, head))
    }
}

impl WorkflowInput {
    pub fn journal(&self) -> Option<super::messages::BlobRef> {
        if let InitialState::Journal(journal) = &self.initial_state { Some(journal.clone()) } else { None }
    }
}
