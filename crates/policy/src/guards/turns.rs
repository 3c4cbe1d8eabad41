//! Detects conversations that repeat the same turn.

use serde::{Deserialize, Serialize};

use super::{CallEnd, Culprit, GuardAction, GuardRules, Reason};
use crate::Time;

/// Polling at intervals shorter than this many seconds counts as a tight loop.
const MIN_POLL_PERIOD: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TurnKind {
    ToolCall,
    /// A tool call whose text suggests that it is polling.
    Poll,
    /// The same message, and the same answer.
    Message,
}

/// A repeated turn found in a request's message history.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RepeatedTurn {
    /// Identifies the conversation and the turn that it repeats.
    pub id: u64,
    pub repeats: u32,
    pub kind: TurnKind,
}

impl RepeatedTurn {
    /// A conversation is watched from this many repeats.
    pub const MIN_REPEATS: u32 = 3;
}

/// What the history cannot show: how fast the turns came, and what they cost.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct TurnStats {
    repeats: u32,
    forgiven: u32,
    /// Repeats in a row that came with no pause.
    tight: u32,
    waste: f64,
    last_arrival: Time,
    last_end: Time,
}

impl TurnStats {
    pub fn forgiven(repeats: u32, now: Time) -> TurnStats {
        TurnStats { repeats, forgiven: repeats, last_arrival: now, last_end: now, ..TurnStats::default() }
    }

    pub fn last_end(&self) -> Time {
        self.last_end
    }

    /// The stored stats, unless the conversation has started over.
    fn relevant(known: Option<&TurnStats>, turn: RepeatedTurn) -> Option<TurnStats> {
        known.copied().filter(|known| turn.repeats > RepeatedTurn::MIN_REPEATS || turn.repeats >= known.repeats)
    }

    fn on_arrival(known: Option<TurnStats>, turn: RepeatedTurn, rules: &GuardRules, now: Time) -> TurnStats {
        let RepeatedTurn { repeats, kind, .. } = turn;
        let Some(known) = known else {
            return TurnStats {
                repeats,
                tight: if kind == TurnKind::ToolCall { repeats } else { 0 },
                ..TurnStats::default()
            };
        };
        let gap = now - known.last_end;
        let is_tight = match kind {
            TurnKind::ToolCall => rules.is_tight(gap),
            TurnKind::Poll => now - known.last_arrival < MIN_POLL_PERIOD,
            TurnKind::Message => false,
        };
        if gap > rules.polling_gap || repeats < known.repeats {
            TurnStats::forgiven(repeats, now)
        } else if repeats == known.repeats {
            known
        } else {
            TurnStats { repeats, tight: if is_tight { known.tight + 1 } else { 0 }, ..known }
        }
    }

    /// The stats after a call ends. A turn counts once, even if it is retried or sent by several conversations at once.
    pub fn after(
        known: Option<&TurnStats>,
        turn: RepeatedTurn,
        call_end: &CallEnd,
        rules: &GuardRules,
        now: Time,
    ) -> TurnStats {
        let known = TurnStats::relevant(known, turn);
        known.filter(|known| turn.repeats <= known.repeats).unwrap_or_else(|| {
            let turns = TurnStats::on_arrival(known, turn, rules, call_end.arrived);
            TurnStats { waste: turns.waste + call_end.cost, last_arrival: call_end.arrived, last_end: now, ..turns }
        })
    }

    pub fn advise(known: Option<&TurnStats>, turn: RepeatedTurn, rules: &GuardRules, now: Time) -> Option<GuardAction> {
        let turns = TurnStats::on_arrival(TurnStats::relevant(known, turn), turn, rules, now);
        let (calls, culprit) = (turns.repeats - turns.forgiven, Culprit::Conversation(turn.id));
        let paced = rules.paced_repeats(calls)?;
        let reason = match turn.kind {
            TurnKind::Message => Reason::SameAnswer { turns: turn.repeats },
            _ => Reason::SameToolCall { turns: turn.repeats },
        };
        Some(if turns.tight >= rules.loop_calls? {
            GuardAction::Stop(reason, culprit)
        } else if turns.waste > rules.waste_usd && rules.paced_repeats(calls - 1).is_some() {
            GuardAction::Stop(Reason::Waste { calls, usd: turns.waste }, culprit)
        } else {
            GuardAction::Pace(reason, rules.delay(paced, turns.waste, now.since(turns.last_end)))
        })
    }
}
