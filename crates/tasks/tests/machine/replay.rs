//! Replay of unchanged and of edited code.

use tidegate_tasks::*;

use crate::rig::*;

fn read(name: &str) -> Request {
    step(name, options(Effect::None))
}

fn write(name: &str) -> Request {
    step(name, options(Effect::Idempotent))
}

fn after(requests: impl IntoIterator<Item = Request>) -> Rig {
    let mut rig = Rig::default();
    requests.into_iter().for_each(|request| rig.complete(request));
    rig.restart(WorkerLoss::None);
    rig
}

#[test]
fn a_race_has_the_same_winner_again() {
    let mut rig = Rig::default();
    rig.request(read("slow"));
    rig.request(read("quick"));
    rig.jobs.reverse();
    rig.end(AttemptOutcome::Done(json("1")));
    rig.request(read("next"));
    rig.end(AttemptOutcome::Done(json("1")));
    rig.restart(WorkerLoss::Died);
    rig.request(read("slow"));
    rig.request(read("quick"));
    assert_eq!(rig.names_resolved(), ["quick"]);
    rig.request(read("next"));
    assert_eq!(rig.names_resolved(), ["quick", "slow"]);
}

#[test]
fn steps_can_be_reordered_and_reads_added_and_removed() {
    let mut rig = after([read("gone"), write("a"), write("b")]);
    rig.complete(read("new"));
    rig.report_blocked();
    rig.request(write("b"));
    rig.request(write("a"));
    assert_eq!(rig.names_resolved(), ["new", "b", "a"]);
    rig.request(write("c"));
    assert_eq!((rig.jobs.len(), rig.inbox.len()), (1, 0));
}

#[test]
fn a_new_effect_waits_until_other_branches_have_caught_up_however_late() {
    let mut rig = after([write("a")]);
    rig.request(write("new"));
    rig.report_blocked();
    assert_eq!((rig.reasons(), rig.jobs.len()), (vec![Reason::Parked], 0));
    rig.request(write("a"));
    assert_eq!((rig.inbox.len(), &*rig.jobs[0].step), (0, "new"));
}

#[test]
fn code_that_ends_before_a_recorded_effect_is_parked_and_undoes_nothing() {
    for outcome in [Ok(json("1")), Err("a typo".to_owned())] {
        let mut rig = after([Request { undo: Some(Undo(options(Effect::Idempotent).into())), ..write("a") }]);
        rig.apply(|run, now| run.finish(outcome, now));
        rig.report_blocked();
        assert_eq!((rig.reasons(), rig.jobs.len(), rig.run.wake_at()), (vec![Reason::Parked], 0, None));
    }
}

#[test]
fn a_failed_read_can_be_edited_but_a_recorded_one_cannot_change_its_input() {
    let edited = Request { input: json("2"), ..read("a") };
    let mut rig = Rig::default();
    rig.request(read("a"));
    rig.restart(WorkerLoss::Died);
    rig.request(edited.clone());
    assert_eq!(rig.end(AttemptOutcome::Done(json("3"))).input, json("2"));
    rig.restart(WorkerLoss::Died);
    rig.request(edited);
    assert_eq!(rig.names_resolved(), ["a"]);
    rig.restart(WorkerLoss::Died);
    rig.request(read("a"));
    assert_eq!(rig.reasons(), [Reason::Parked]);
}

#[test]
fn a_step_cannot_be_made_safe_to_repeat_by_editing_its_effect() {
    let mut rig = Rig::default();
    rig.request(step("pay", options(Effect::AtMostOnce)));
    rig.restart(WorkerLoss::Died);
    rig.request(read("pay"));
    assert_eq!((rig.reasons(), rig.jobs.len()), (vec![Reason::InDoubt], 0));
}

#[test]
fn a_question_that_lost_a_race_is_not_asked_again_unless_the_code_now_waits_for_it() {
    let (mut rig, question) = (Rig::default(), call("ask", Kind::Question { within: None, answer: None }));
    for _ in 0..2 {
        rig.request(question.clone());
        rig.apply(|run, now| run.abandon("ask", now));
        rig.request(call("rest", Kind::Sleep { seconds: HOUR }));
        rig.report_blocked();
        assert_eq!((rig.inbox.len(), rig.run.state()), (0, State::Sleeping));
        rig.restart(WorkerLoss::None);
    }
    rig.request(question);
    rig.report_blocked();
    assert_eq!(rig.reasons(), [Reason::Question]);
}

#[test]
fn a_step_that_is_edited_to_at_most_once_is_not_repeated() {
    for effect in [Effect::None, Effect::Idempotent] {
        let mut rig = Rig::default();
        rig.request(step("pay", options(effect)));
        rig.restart(WorkerLoss::Died);
        rig.request(step("pay", options(Effect::AtMostOnce)));
        assert_eq!((rig.reasons(), rig.jobs.len()), (vec![Reason::InDoubt], 0));
    }
}

#[test]
fn parked_code_resumes_once_it_is_fixed() {
    let mut rig = Rig::default();
    rig.apply(|run, now| run.park_for_bug("it panicked".into(), None, now));
    rig.restart(WorkerLoss::None);
    rig.request(write("a"));
    assert_eq!((rig.inbox.len(), rig.jobs.len()), (0, 1));
}
