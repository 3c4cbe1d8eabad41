//! The store's side of a renewal. The SQLite store runs this code, and the Redis store a script that does the same.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::{Counts, MAX_EVENTS, Part, Report, Stamp, View};
use crate::Time;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    epoch: u32,
    version: u64,
    totals: Counts,
    gauges: Counts,
    parts: BTreeMap<String, Part>,
    stamp: Stamp,
    #[serde(with = "serde_bytes")]
    value: Vec<u8>,
    /// The latest events, each with its author.
    events: VecDeque<(String, serde_bytes::ByteBuf)>,
    event_count: u64,
}

impl Row {
    /// Applies a report. Returns the view, and whether the row changed. `new_epoch` is used if this creates the row.
    pub fn renew(&mut self, report: &Report, new_epoch: u32, store_time: Time) -> (View, bool) {
        if report.epoch != 0 && report.epoch != self.epoch {
            return (View { epoch: self.epoch, now: store_time, ..View::default() }, false);
        }
        if report.version > self.version {
            *self = Row::default();
            return (View { now: store_time, ..View::default() }, true);
        }
        self.version += u64::from(report.writes());
        if self.epoch == 0 && report.writes() {
            self.epoch = new_epoch;
        }
        report.parts.iter().for_each(|part| self.restate(part));
        let has_expired_parts = self.expire_parts(report.now);
        let value = (self.stamp > report.after).then(|| self.value.clone());
        let new_value = report.value.as_ref().filter(|_| report.stamp > self.stamp);
        if let Some(new_value) = new_value {
            (self.stamp, self.value) = (report.stamp, new_value.clone());
        }
        let unseen = self.event_count.saturating_sub(report.seen);
        let readable = if unseen <= MAX_EVENTS || report.seen == 0 { unseen as usize } else { 0 };
        let latest = self.events.iter().skip(self.events.len().saturating_sub(readable));
        let events = latest.filter(|(author, _)| *author != report.author).map(|(_, event)| event.to_vec()).collect();
        for event in &report.events {
            self.events.push_back((report.author.clone(), event.clone().into()));
            self.event_count += 1;
        }
        self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS as usize));
        let view = View {
            epoch: self.epoch,
            version: self.version,
            now: store_time,
            totals: self.totals.clone(),
            gauges: self.gauges.clone(),
            position: self.position_of(&report.author),
            stamp: self.stamp,
            value: value.filter(|_| new_value.is_none()),
            events,
            event_count: self.event_count,
        };
        (view, report.writes() || has_expired_parts)
    }

    fn restate(&mut self, part: &Part) {
        let old = self.parts.entry(part.id.clone()).or_default();
        if part.sequence > old.sequence {
            self.totals.add_all(&part.totals.clone().minus(&old.totals), 1.0);
            self.gauges.add_all(&part.gauges.clone().minus(&old.gauges), 1.0);
            *old = part.clone();
        }
    }

    /// A part expires twice. First its gauges are replaced, and after `keep` it is forgotten.
    fn expire_parts(&mut self, now: Time) -> bool {
        let mut has_changed = false;
        self.parts.retain(|_, part| {
            if part.expires > now {
                return true;
            }
            has_changed = true;
            let keep = std::mem::take(&mut part.keep);
            if keep > 0.0 {
                self.gauges.add_all(&part.if_lost.clone().minus(&part.gauges), 1.0);
                (part.gauges, part.rank, part.expires) = (std::mem::take(&mut part.if_lost), None, now + keep);
            }
            keep > 0.0
        });
        has_changed
    }

    fn position_of(&self, author: &str) -> u32 {
        let Some(rank) = self.parts.get(author).and_then(|part| part.rank) else { return 0 };
        let is_ahead = |part: &&Part| part.rank.is_some_and(|other| (other, &*part.id) < (rank, author));
        self.parts.values().filter(is_ahead).count() as u32
    }
}
