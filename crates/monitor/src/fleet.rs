//! The admin API's queries. Each is put to every gateway, and the answers are merged.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidegate_engine::BudgetRefusal;
use tidegate_policy::Time;

use crate::failures::{self, FailureGroup};
use crate::pool_view::PoolView;
use crate::{Agent, CallFilter, CallView, Monitor, Ranking, Totals};

/// All gateways together send at most about this many agents for one listing, each its heaviest users.
const MAX_AGENTS_MERGED: usize = 50_000;

trait Question: Serialize + DeserializeOwned + Send + 'static {
    const NAME: &str;
    type Answer: Serialize + DeserializeOwned + Send;

    /// Answers for one gateway. Blocks.
    fn answer(&self, monitor: &Monitor) -> Self::Answer;
}

#[derive(Serialize, Deserialize)]
pub struct StatusQuery {
    /// Only this team's calls, and no pools.
    pub team: Option<String>,
    pub max_pools: usize,
    pub with_history: bool,
}

#[derive(Serialize, Deserialize)]
pub struct FleetStatus {
    /// The totals have each running gateway's calls since it started, so they are complete only from this time on.
    pub last_started_at: Time,
    /// Gateways that did not answer, and so are not in these figures.
    pub missing_gateways: usize,
    pub waiting: usize,
    pub in_flight: usize,
    pub totals: Totals,
    pub pool_count: usize,
    pub pools: Vec<PoolView>,
}

impl Question for StatusQuery {
    const NAME: &str = "status";
    type Answer = FleetStatus;

    fn answer(&self, monitor: &Monitor) -> FleetStatus {
        let team = self.team.as_deref();
        let (waiting, in_flight) = monitor.activity(team);
        let (pools, pool_count) =
            team.map_or_else(|| monitor.pools(self.max_pools, self.with_history), |_| (Vec::new(), 0));
        let (last_started_at, totals) = (monitor.started_at, monitor.agents.lock().totals(team));
        FleetStatus { last_started_at, missing_gateways: 0, waiting, in_flight, totals, pool_count, pools }
    }
}

#[derive(Serialize, Deserialize)]
struct AgentsQuery {
    team: Option<String>,
    ranking: Ranking,
    limit: usize,
}

impl Question for AgentsQuery {
    const NAME: &str = "agents";
    type Answer = (Vec<Agent>, usize);

    fn answer(&self, monitor: &Monitor) -> (Vec<Agent>, usize) {
        monitor.agents.lock().top(self.team.as_deref(), self.ranking, self.limit)
    }
}

impl Question for CallFilter {
    const NAME: &str = "calls";
    type Answer = Vec<CallView>;

    fn answer(&self, monitor: &Monitor) -> Vec<CallView> {
        monitor.own_calls(self)
    }
}

#[derive(Serialize, Deserialize)]
struct TroublesQuery;

/// What has gone wrong lately, as far as the shared counters do not show it.
#[derive(Default, Serialize, Deserialize)]
pub struct Troubles {
    pub failures: Vec<FailureGroup>,
    pub budget_refusals: Vec<BudgetRefusal>,
    /// The gateways' failures in background work.
    pub problems: Vec<String>,
}

impl Question for TroublesQuery {
    const NAME: &str = "troubles";
    type Answer = Troubles;

    fn answer(&self, Monitor { engine, failures, .. }: &Monitor) -> Troubles {
        Troubles {
            failures: failures.lock().recent(engine.now()),
            budget_refusals: engine.budget_refusals(),
            problems: engine.problems().iter().map(ToString::to_string).collect(),
        }
    }
}

fn answer_in_json<Q: Question>(monitor: &Monitor, question: &RawValue) -> Option<Vec<u8>> {
    serde_json::to_vec(&serde_json::from_str::<Q>(question.get()).ok()?.answer(monitor)).ok()
}

impl Monitor {
    /// Returns the answers, with this gateway's first, and the number that are missing.
    async fn ask_all<Q: Question>(self: &Arc<Self>, question: Q) -> (Vec<Q::Answer>, usize) {
        let message = serde_json::to_vec(&(Q::NAME, &question)).expect("plain data written to memory");
        let (others, monitor) = (self.peers.ask(&self.engine, &message).await, self.clone());
        let expected = 1 + others.bodies.len() + others.missing;
        let answer = move || {
            let others = others.bodies.iter().filter_map(|body| serde_json::from_slice(body).ok());
            [question.answer(&monitor)].into_iter().chain(others).collect::<Vec<_>>()
        };
        let answers = tokio::task::spawn_blocking(answer).await.expect("an answer does not panic");
        let missing = expected - answers.len();
        (answers, missing)
    }

    /// Answers the other gateways for as long as it is polled.
    pub(crate) async fn answer_peers(self: &Arc<Self>) -> Infallible {
        let answer = |message: Vec<u8>| {
            let monitor = self.clone();
            let answer = move || match serde_json::from_slice(&message).ok()? {
                (StatusQuery::NAME, question) => answer_in_json::<StatusQuery>(&monitor, question),
                (AgentsQuery::NAME, question) => answer_in_json::<AgentsQuery>(&monitor, question),
                (CallFilter::NAME, question) => answer_in_json::<CallFilter>(&monitor, question),
                (TroublesQuery::NAME, question) => answer_in_json::<TroublesQuery>(&monitor, question),
                _ => None,
            };
            async { tokio::task::spawn_blocking(answer).await.ok()? }
        };
        self.peers.serve(&self.engine, answer).await
    }

    pub async fn status(self: &Arc<Self>, query: StatusQuery) -> FleetStatus {
        let max_pools = query.max_pools;
        let (mut answers, missing_gateways) = self.ask_all(query).await;
        // A replica that is not a gateway, such as a library or `batch`, shows only in the pools' shared counters.
        let has_other_programs = self.engine.health().replicas > answers.len();
        let mut fleet = FleetStatus { missing_gateways, ..answers.remove(0) };
        for other in answers {
            fleet.last_started_at = fleet.last_started_at.max(other.last_started_at);
            fleet.waiting += other.waiting;
            fleet.in_flight += other.in_flight;
            fleet.totals.add(&other.totals);
            fleet.pool_count = fleet.pool_count.max(other.pool_count);
            for pool in other.pools {
                match fleet.pools.iter_mut().find(|known| known.id == pool.id) {
                    Some(known) => known.merge(pool),
                    None => fleet.pools.push(pool),
                }
            }
        }
        fleet.pool_count = fleet.pool_count.max(fleet.pools.len());
        fleet.pools.iter_mut().for_each(|pool| pool.finish(has_other_programs));
        if has_other_programs {
            fleet.waiting = fleet.waiting.max(fleet.pools.iter().map(|pool| pool.waiting).sum());
        }
        fleet.pools.sort_by_key(|pool| Reverse(pool.waiting));
        fleet.pools.truncate(max_pools);
        fleet
    }

    /// Returns the top `limit` agents of a team or of the fleet, and the total number of such agents.
    pub async fn agents(self: &Arc<Self>, team: Option<String>, ranking: Ranking, limit: usize) -> (Vec<Agent>, usize) {
        // An agent may be among the heaviest overall and not at any one gateway, so each sends more than `limit`.
        let replicas = self.engine.health().replicas;
        let each = if replicas > 1 { limit.max(MAX_AGENTS_MERGED / replicas) } else { limit };
        let (answers, _) = self.ask_all(AgentsQuery { team, ranking, limit: each }).await;
        let (mut by_name, mut count) = (BTreeMap::<_, Agent>::new(), 0);
        for (agents, own_count) in answers {
            count = count.max(own_count);
            for agent in agents {
                let merge = |known: &mut Agent| {
                    known.used.add(&agent.used);
                    known.last_seen = known.last_seen.max(agent.last_seen);
                };
                let names = (agent.team.clone(), agent.key.clone(), agent.name.clone());
                by_name.entry(names).and_modify(merge).or_insert(agent);
            }
        }
        let mut agents: Vec<_> = by_name.into_values().collect();
        let count = count.max(agents.len());
        agents.sort_unstable_by(|a, b| ranking.compare(a, b));
        agents.truncate(limit);
        (agents, count)
    }

    /// Returns the calls that match `filter`, newest first.
    pub async fn calls(self: &Arc<Self>, filter: CallFilter) -> Vec<CallView> {
        let limit = filter.limit;
        let mut calls: Vec<_> = self.ask_all(filter).await.0.into_iter().flatten().collect();
        calls.sort_by_key(|call| Reverse((call.started_at, call.id)));
        calls.truncate(limit);
        calls
    }

    /// A prompt never leaves the gateway that recorded it.
    pub async fn call(self: &Arc<Self>, id: u64, team: Option<String>) -> Option<CallView> {
        let mut call = self.calls(CallFilter { ids: vec![id], team, limit: 1, ..CallFilter::default() }).await.pop()?;
        call.prompt = Some(self.prompt_of(id));
        Some(call)
    }

    /// For a team, only its own failures are included.
    pub async fn troubles(self: &Arc<Self>, team: Option<&str>) -> Troubles {
        let mut all = Troubles::default();
        for answer in self.ask_all(TroublesQuery).await.0 {
            all.failures.extend(answer.failures);
            all.budget_refusals.extend(answer.budget_refusals);
            all.problems.extend(answer.problems);
        }
        all.failures.retain(|group| team.is_none() || group.kind.team.as_deref() == team);
        all.failures = failures::merge(all.failures);
        all.budget_refusals.sort_by_key(|refusal| refusal.at);
        all.problems.sort_unstable();
        all.problems.dedup();
        all
    }
}
