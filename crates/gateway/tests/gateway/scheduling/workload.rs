//! Runs a fleet against a simulated provider, directly or through Tidegate.

use std::future::ready;
use std::sync::Arc;

use tidegate_engine::Activity;
use tidegate_sim::{Fleet, FleetReport, Provider, Spec, Stats};
use tokio::io::{DuplexStream, duplex};
use tokio::task::JoinSet;

use crate::harness::{Rig, settings, to_sim};
use crate::mock::pause;

#[derive(Clone, Debug)]
pub struct Workload {
    pub spec: Spec,
    pub fleet: Fleet,
    /// While the fleet runs, a person asks a question at this interval, from five intervals after its start.
    pub person_every: Option<f64>,
}

#[derive(Debug)]
pub struct Outcome {
    pub report: FleetReport,
    pub stats: Stats,
    /// The seconds that each person waited, shortest first.
    pub people: Vec<f64>,
}

impl Outcome {
    pub fn cached_share(&self) -> f64 {
        self.stats.cached_tokens as f64 / self.stats.input_tokens as f64
    }

    pub fn people_percentile(&self, percent: usize) -> f64 {
        self.people[self.people.len() * percent / 100]
    }
}

pub fn connect_to(provider: Provider) -> impl Fn() -> DuplexStream + Clone + Send + Sync + 'static {
    move || {
        let (near, far) = duplex(1 << 16);
        provider.accept(far);
        near
    }
}

impl Workload {
    pub fn of(spec: Spec, fleet: Fleet) -> Workload {
        Workload { spec, fleet, person_every: None }
    }

    pub fn seeded(&self, seed: u64) -> Workload {
        Workload { spec: Spec { seed, ..self.spec.clone() }, fleet: Fleet { seed, ..self.fleet.clone() }, ..*self }
    }

    pub async fn direct(&self) -> Outcome {
        let provider = Provider::new(self.spec.clone());
        self.run(&provider, connect_to(provider.clone())).await
    }

    pub async fn through_tidegate(&self) -> Outcome {
        let provider = Provider::new(self.spec.clone());
        let rig = Rig::new(settings(""), to_sim(&provider)).await;
        let gateway = rig.clone();
        let outcome = self.run(&provider, move || gateway.connect()).await;
        assert_eq!(rig.engine.activity(), Activity::default(), "every counter is back to zero at rest");
        outcome
    }

    pub async fn run(
        &self,
        provider: &Provider,
        connect: impl Fn() -> DuplexStream + Clone + Send + Sync + 'static,
    ) -> Outcome {
        let connect = move || ready(Ok(connect()));
        let mut people = JoinSet::new();
        let ask = async {
            let interval = self.person_every.unwrap_or(1e7);
            pause(5.0 * interval).await;
            for seed in 1000..u64::MAX {
                let person =
                    Fleet { agents: 1, calls: 1, tasks: 1, profile: Some("interactive"), seed, ..self.fleet.clone() };
                let (person, connect) = (Fleet { opening_chars: 0, name: "person", ..person }, connect.clone());
                people.spawn(async move { person.run(connect, Arc::default()).await });
                pause(interval).await;
            }
        };
        let report = tokio::select! {
            report = self.fleet.run(connect.clone(), Arc::default()) => report,
            () = ask => unreachable!(),
        };
        let people = people.join_all().await;
        assert!(people.iter().all(|person| person.tasks_done == 1));
        let mut people: Vec<_> = people.iter().map(|person| person.seconds).collect();
        people.sort_by(f64::total_cmp);
        Outcome { report, stats: provider.stats(), people }
    }
}
