//! Events, under crashes, repeats, deadlines and waits that the code gives up.

use fastrand::Rng;
use tidegate_tasks::*;

use crate::rig::*;

fn wait(number: usize, within: Option<f64>) -> Request {
    call(&format!("paid#{number}"), Kind::Event { name: "paid".into(), within })
}

fn send(rig: &mut Rig, number: u32) -> Result<(), Error> {
    rig.command(Command::send("paid", Json::of(&number).unwrap(), Some(&number.to_string()), rig.now).unwrap())
}

/// Code that waits for one event after another, and gives up every third wait at once.
#[derive(Default)]
struct Code {
    waits: usize,
    seen: Vec<u32>,
}

impl Code {
    fn run_until_blocked(&mut self, rig: &mut Rig) {
        loop {
            let step = format!("paid#{}", self.waits);
            if self.waits.is_multiple_of(3) {
                rig.apply_uncommitted(|run, now| run.abandon(&step, now));
            } else {
                match rig.resolved.iter().find(|(resolved, _)| *resolved == step) {
                    Some((_, Outcome::Done(value))) => self.seen.push(value.read().unwrap()),
                    Some(_) => {}
                    None => return,
                }
            }
            self.waits += 1;
            rig.apply_uncommitted(|run, now| run.request(wait(self.waits, Some(HOUR)), now)).unwrap();
        }
    }
}

#[test]
fn the_code_sees_each_event_once_and_in_order() {
    for seed in 0..300 {
        let (mut random, mut rig, mut code, mut sent) = (Rng::with_seed(seed), Rig::default(), Code::default(), 0);
        for _ in 0..60 {
            match random.u8(..6) {
                0 => {
                    rig.restart(if random.bool() { WorkerLoss::None } else { WorkerLoss::Died });
                    code = Code::default();
                }
                1 if sent > 0 => send(&mut rig, random.u32(..sent)).unwrap(),
                2 | 3 => {
                    send(&mut rig, sent).unwrap();
                    sent += 1;
                }
                4 if rig.run.next_timer().is_some() => drop(rig.wait()),
                _ => code.run_until_blocked(&mut rig),
            }
        }
        code.run_until_blocked(&mut rig);
        assert_eq!(code.seen, (0..sent).collect::<Vec<_>>(), "seed {seed}");
    }
}

#[test]
fn a_deadline_is_judged_by_when_the_event_was_sent() {
    for (sent_after, outcome) in [(HOUR - 1.0, Outcome::Done(json("1"))), (HOUR + 1.0, Outcome::Unanswered)] {
        let mut rig = Rig::default();
        rig.request(wait(1, Some(HOUR)));
        let event = Command::send("paid", json("1"), None, rig.now + sent_after).unwrap();
        rig.now = rig.now + 2.0 * HOUR;
        rig.command(event).unwrap();
        assert_eq!(rig.resolved, [("paid#1".to_owned(), outcome)]);
    }
}

#[test]
fn a_run_refuses_more_events_than_it_can_keep_and_still_knows_a_repeat() {
    let mut rig = Rig::default();
    (0..10_000).try_for_each(|number| send(&mut rig, number)).unwrap();
    assert!(send(&mut rig, 10_000).unwrap_err().to_string().contains("at most 10000"));
    send(&mut rig, 5).unwrap();
    rig.request(wait(1, None));
    send(&mut rig, 10_000).unwrap();
}
