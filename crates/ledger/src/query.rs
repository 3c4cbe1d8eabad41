//! What a report covers, and how it is broken down.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::calendar::parse_hours;
use crate::{Hour, Names};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Csv,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Column {
    Hour,
    Day,
    Month,
    Team,
    Key,
    Agent,
    Model,
}

impl Column {
    const ALL: [Column; 7] =
        [Column::Hour, Column::Day, Column::Month, Column::Team, Column::Key, Column::Agent, Column::Model];

    pub fn name(self) -> &'static str {
        ["hour", "day", "month", "team", "key", "agent", "model"][self as usize]
    }
}

/// A query as a person writes it, in flags or in a URL.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QueryText {
    pub since: Option<String>,
    pub until: Option<String>,
    pub by: Option<String>,
    pub team: Option<String>,
    pub key: Option<String>,
    pub agent: Option<String>,
    pub model: Option<String>,
    pub limit: Option<usize>,
    pub format: Option<Format>,
}

#[derive(Clone, Debug)]
pub struct Query {
    pub hours: Range<Hour>,
    pub by: Vec<Column>,
    /// Only usage with these names.
    pub filter: Names<Option<String>>,
    /// The most rows for each period. The cheaper ones are summed into one more.
    pub limit: usize,
}

fn parse_columns(text: &str) -> Result<Vec<Column>, String> {
    let mut columns = Vec::new();
    for name in text.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let column = Column::ALL.into_iter().find(|column| column.name().eq_ignore_ascii_case(name));
        let choices =
            || format!("`by` has no column {name:?}; there are: {}", Column::ALL.map(Column::name).join(", "));
        let column = column.ok_or_else(choices)?;
        if !columns.contains(&column) {
            columns.push(column);
        }
    }
    Ok(columns)
}

impl QueryText {
    pub fn parse(self) -> Result<Query, String> {
        let hours = |name: &str, text: Option<String>| {
            let malformed = || format!("`{name}` must look like 2027-01, 2027-01-31 or 2027-01-31T14:00Z");
            text.map(|text| parse_hours(&text).ok_or_else(malformed)).transpose()
        };
        let start = hours("since", self.since)?.map_or(Hour(0), |hours| hours.start);
        let end = hours("until", self.until)?.map_or(Hour(u32::MAX), |hours| hours.end);
        if start >= end {
            return Err("there is no time between `since` and `until`".into());
        }
        Ok(Query {
            hours: start..end,
            by: parse_columns(self.by.as_deref().unwrap_or("month,team,key"))?,
            filter: Names { team: self.team, key: self.key, agent: self.agent, model: self.model },
            limit: self.limit.unwrap_or(usize::MAX),
        })
    }
}

impl Query {
    /// The team, key, agent and model of the row that a series is summed into. `None` if the filter leaves it out.
    pub(crate) fn group_of<'a>(&self, names: &'a Names<impl AsRef<str>>) -> Option<[&'a str; 4]> {
        let pick = |column, wanted: &Option<String>, name: &'a str| {
            // A model can also be named without its provider.
            let short_name = name.split_once('/').filter(|_| column == Column::Model).map_or(name, |(_, model)| model);
            wanted
                .as_ref()
                .is_none_or(|wanted| wanted == name || wanted == short_name)
                .then(|| if self.by.contains(&column) { name } else { "" })
        };
        Some([
            pick(Column::Team, &self.filter.team, names.team.as_ref())?,
            pick(Column::Key, &self.filter.key, names.key.as_ref())?,
            pick(Column::Agent, &self.filter.agent, names.agent.as_ref())?,
            pick(Column::Model, &self.filter.model, names.model.as_ref())?,
        ])
    }

    /// Hours with the same result belong to the same rows.
    pub(crate) fn period_of(&self, hour: Hour) -> u32 {
        match self.by.iter().min() {
            Some(Column::Hour) => hour.0,
            Some(Column::Day) => hour.0 / 24,
            Some(Column::Month) => hour.month().0,
            _ => 0,
        }
    }
}
