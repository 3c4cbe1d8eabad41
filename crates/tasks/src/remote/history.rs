//! A run's journal, put together from its workflow's history.

use super::messages::{Directions, Leaf, Opening, Past};
use super::shelf::Shelf;
use crate::chain::Head;
use crate::{Error, Name, Run};

impl Leaf {
    pub fn extend(&mut self, later: Leaf) {
        self.lines.extend(later.lines);
        self.values.extend(later.values);
        self.items.extend(later.items);
        self.read.extend(later.read);
        self.pages.extend(later.pages);
        match later.declined_by.is_empty() {
            true => self.declined_by.clear(),
            false => self.declined_by.extend(later.declined_by),
        }
    }

    /// What one execution's turns have recorded.
    pub async fn of_turns(turns: &[String], shelf: &mut Shelf) -> Result<Leaf, Error> {
        let mut all = Leaf::default();
        for turn in turns {
            if let Some(leaf) = serde_json::from_str::<Directions>(turn)?.leaf {
                all.extend(shelf.unpack(&leaf).await?);
            }
        }
        Ok(all)
    }

    /// The whole journal.
    pub async fn of_history(opening: &Opening, turns: &[String], shelf: &mut Shelf) -> Result<Leaf, Error> {
        let mut leaves = vec![Leaf::of_turns(turns, shelf).await?];
        let mut earlier = opening.journal();
        while let Some(packed) = earlier {
            let mut leaf: Leaf = shelf.unpack(&packed).await?;
            earlier = leaf.earlier.take();
            leaves.push(leaf);
        }
        let mut all = Leaf::default();
        leaves.into_iter().rev().for_each(|leaf| all.extend(leaf));
        shelf.known.extend(all.pages.iter().cloned());
        Ok(all)
    }

    pub fn value(&self, sha256: &str) -> Result<Option<String>, Error> {
        Ok(self.values.get(sha256).map(|value| value.as_str().into()))
    }

    /// A run that has had no turn is created.
    pub async fn run(&self, id: &Name, opening: &Opening, shelf: &mut Shelf) -> Result<(Run, Head), Error> {
        let mut head = Head::default();
        if let (Past::Input(input), []) = (&opening.past, &self.lines[..]) {
            let input = shelf.unpack(input).await?;
            return Ok((
                Run::create(id.clone(), opening.origin.clone(), input, fastrand::u64(..), opening.created_at),
                head,
            ));
        }
        let entries = self
            .lines
            .iter()
            .map(|(hash, line)| head.follow(id, line.get(), hash)?.into_entry(|sha256| self.value(sha256)));
        Ok((Run::load(id.clone(), entries, fastrand::u64(..))?, head))
    }
}

impl Opening {
    pub fn journal(&self) -> Option<super::messages::Packed> {
        if let Past::Journal(journal) = &self.past { Some(journal.clone()) } else { None }
    }
}
