//! Detects conversations that repeat the same turn.

use serde::{Deserialize, Serialize};

use super::{CallEnd, Culprit, GuardAction, GuardRules, Reason};
use crate::Time;

/// Polling at intervals shorter than this many seconds counts as a tight loop.
const MIN_POLL_PERIOD_SECS: f64 = 1.0;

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
    /// A conversation is tracked once it has this many repeats.
    pub const MIN_REPEATS: u32 = 3;
}

/// The timing and cost of a conversation's repeated turns, which its message history does not show.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct TurnStats {
    repeats: u32,
    #[serde(rename = "forgiven")]
    ignored_repeats: u32,
    /// Consecutive repeats that each came too soon to be polling.
    #[serde(rename = "tight")]
    tight_repeats: u32,
    #[serde(rename = "waste")]
    wasted_usd: f64,
    last_arrival: Time,
    pub last_end: Time,
}

impl TurnStats {
    pub fn ignoring_repeats(repeats: u32, now: Time) -> TurnStats {
        TurnStats { repeats, ignored_repeats: repeats, last_arrival: now, last_end: now, ..TurnStats::default() }
    }

    /// The stored stats, unless the conversation has started over.
    fn unless_restarted(stored: Option<&TurnStats>, turn: RepeatedTurn) -> Option<TurnStats> {
        stored.copied().filter(|stored| turn.repeats > RepeatedTurn::MIN_REPEATS || turn.repeats >= stored.repeats)
    }

    fn on_arrival(stored: Option<TurnStats>, turn: RepeatedTurn, rules: &GuardRules, now: Time) -> TurnStats {
        let RepeatedTurn { repeats, kind, .. } = turn;
        let Some(stored) = stored else {
            let tight_repeats = if kind == TurnKind::ToolCall { repeats } else { 0 };
            return TurnStats { repeats, tight_repeats, ..TurnStats::default() };
        };
        let gap = now - stored.last_end;
        let is_tight = match kind {
            TurnKind::ToolCall => rules.is_tight(gap),
            TurnKind::Poll => now - stored.last_arrival < MIN_POLL_PERIOD_SECS,
            TurnKind::Message => false,
        };
        if gap > rules.polling_gap || repeats < stored.repeats {
            TurnStats::ignoring_repeats(repeats, now)
        } else if repeats == stored.repeats {
            stored
        } else {
            TurnStats { repeats, tight_repeats: if is_tight { stored.tight_repeats + 1 } else { 0 }, ..stored }
        }
    }

    /// The stats after a call ends. A turn counts once, even if it is retried or sent by several conversations at once.
    pub fn after(
        stored: Option<&TurnStats>,
        turn: RepeatedTurn,
        call_end: &CallEnd,
        rules: &GuardRules,
        now: Time,
    ) -> TurnStats {
        let stored = TurnStats::unless_restarted(stored, turn);
        stored.filter(|stored| turn.repeats <= stored.repeats).unwrap_or_else(|| {
            let stats = TurnStats::on_arrival(stored, turn, rules, call_end.arrived);
            let wasted_usd = stats.wasted_usd + call_end.cost;
            TurnStats { wasted_usd, last_arrival: call_end.arrived, last_end: now, ..stats }
        })
    }

    pub fn advise(
        stored: Option<&TurnStats>,
        turn: RepeatedTurn,
        rules: &GuardRules,
        now: Time,
    ) -> Option<GuardAction> {
        let stats = TurnStats::on_arrival(TurnStats::unless_restarted(stored, turn), turn, rules, now);
        let (calls, culprit) = (stats.repeats - stats.ignored_repeats, Culprit::Conversation(turn.id));
        let paced = rules.paced_repeats(calls)?;
        let reason = match turn.kind {
            TurnKind::Message => Reason::SameAnswer { turns: turn.repeats },
            _ => Reason::SameToolCall { turns: turn.repeats },
        };
        Some(if stats.tight_repeats >= rules.loop_calls? {
            GuardAction::Stop(reason, culprit)
        } else if stats.wasted_usd > rules.waste_usd && rules.paced_repeats(calls - 1).is_some() {
            GuardAction::Stop(Reason::Waste { calls, usd: stats.wasted_usd }, culprit)
        } else {
            GuardAction::Pace(reason, rules.delay(paced, stats.wasted_usd, now.since(stats.last_end)))
        })
    }
}
