//! Retries, limits, doubt, deadlines and undo, over hours and days.

use tidegate_tasks::*;

use crate::rig::*;

fn postponed(wait: f64) -> AttemptOutcome {
    AttemptOutcome::Postponed { error: "the day's quota".into(), wait }
}

#[test]
fn retries_follow_the_policy_across_a_restart_and_then_ask() {
    let mut rig = Rig::default();
    rig.request(step("a", options(Effect::Idempotent)));
    let first = rig.end(failure());
    assert_eq!(rig.wait(), 0.5);
    rig.end(failure());
    rig.restart(WorkerLoss::Died);
    rig.request(step("a", options(Effect::Idempotent)));
    assert_eq!(rig.wait(), 1.0);
    let third = rig.end(failure());
    assert_eq!((third.attempt, third.idempotency_key), (3, first.idempotency_key));
    assert_eq!((rig.reasons(), rig.run.state()), (vec![Reason::Failed], State::NeedsPerson));
}

#[test]
fn a_long_limit_is_slept_through_and_spends_no_attempt_but_not_for_ever() {
    let mut rig = Rig::default();
    rig.request(step("a", options(Effect::None)));
    for _ in 0..8 {
        assert_eq!(rig.end(postponed(24.0 * HOUR)).attempt, 1);
        rig.report_blocked();
        assert_eq!((rig.run.state(), rig.run.is_idle()), (State::Sleeping, true));
        assert_eq!(rig.wait(), 24.0 * HOUR);
    }
    rig.end(postponed(24.0 * HOUR));
    assert_eq!(rig.reasons(), [Reason::Failed]);
}

#[test]
fn an_idempotent_step_is_in_doubt_once_its_key_has_expired() {
    for (hours, doubted) in [(23.0, false), (25.0, true)] {
        let mut rig = Rig::default();
        rig.request(step("a", options(Effect::Idempotent)));
        rig.now = rig.now + hours * HOUR;
        rig.restart(WorkerLoss::Died);
        rig.request(step("a", options(Effect::Idempotent)));
        assert_eq!((rig.reasons() == [Reason::InDoubt], rig.jobs.is_empty()), (doubted, doubted));
    }
}

#[test]
fn a_failed_at_most_once_step_is_in_doubt_unless_it_refused() {
    for outcome in [failure(), postponed(1.0), AttemptOutcome::Interrupted { lingering: false }] {
        let mut rig = Rig::default();
        rig.request(step("a", StepOptions { raises: true, ..options(Effect::AtMostOnce) }));
        rig.end(outcome);
        assert_eq!((rig.reasons(), rig.run.next_timer()), (vec![Reason::InDoubt], None));
        assert!(rig.command(Command::Retry(Attribution::new("test", None).unwrap())).is_err());
    }
}

#[test]
fn a_tools_unkeyed_effect_puts_any_step_in_doubt() {
    let mut rig = Rig::default();
    rig.request(step("a", options(Effect::None)));
    let entry = rig.jobs[0].entry;
    rig.apply(|run, now| run.report_attempt(entry, AttemptReport { acted: true, ..failure().into() }, now));
    assert_eq!(rig.reasons(), [Reason::InDoubt]);
    rig.command(answer("a", Choice::Abort)).unwrap();
    rig.command(Command::Retry(Attribution::new("test", None).unwrap())).unwrap();
    rig.restart(WorkerLoss::None);
    rig.jobs.clear();
    rig.request(step("a", options(Effect::None)));
    rig.report_blocked();
    assert_eq!((rig.reasons(), rig.jobs.len()), (vec![Reason::InDoubt], 0));
}

#[test]
fn an_undo_follows_any_attempt_that_may_have_acted_but_does_not_overtake_one() {
    for (lingering, approvals) in [(false, 0), (true, 1)] {
        let mut rig = Rig::default();
        rig.request(Request {
            undo: Some(Undo(options(Effect::Idempotent).into())),
            ..step("a", options(Effect::Idempotent))
        });
        rig.end(failure());
        rig.wait();
        rig.command(Command::Cancel(Attribution::new("test", None).unwrap())).unwrap();
        rig.end(if lingering {
            AttemptOutcome::Interrupted { lingering }
        } else {
            AttemptOutcome::Refused("a bad key".into())
        });
        assert_eq!((rig.inbox.len(), rig.jobs.len()), (approvals, 1 - approvals));
    }
}

#[test]
fn reconcile_is_not_believed_while_a_frozen_worker_may_still_act() {
    for (loss, reruns) in [(WorkerLoss::Died, true), (WorkerLoss::Froze, false)] {
        let (mut rig, pay) =
            (Rig::default(), step("a", StepOptions { reconciles: true, ..options(Effect::AtMostOnce) }));
        rig.request(pay.clone());
        rig.restart(loss);
        rig.request(pay);
        assert!(rig.end(AttemptOutcome::Refused(String::new())).reconcile);
        assert_eq!((rig.jobs.len(), rig.inbox.len()), (usize::from(reruns), usize::from(!reruns)));
    }
}

#[test]
fn a_step_or_code_that_kills_its_worker_ends_up_with_a_person() {
    let mut rig = Rig::default();
    for _ in 0..5 {
        rig.request(step("a", options(Effect::None)));
        assert_eq!(rig.jobs.len(), 1);
        rig.restart(WorkerLoss::Died);
    }
    assert_eq!(rig.reasons(), [Reason::Failed]);

    let mut rig = Rig::default();
    (0..20).for_each(|_| rig.restart(WorkerLoss::Died));
    assert_eq!((rig.reasons(), rig.run.is_executing()), (vec![Reason::Parked], false));
}

#[test]
fn deadlines_never_undo_without_approval_and_the_error_says_what_stands() {
    let mut rig = Rig::new(RunOptions { answer_within: Some(HOUR), ..RunOptions::default() });
    rig.complete(Request {
        undo: Some(Undo(options(Effect::Idempotent).into())),
        ..step("pay", options(Effect::AtMostOnce))
    });
    rig.request(step("ship", options(Effect::AtMostOnce)));
    rig.end(failure());
    assert_eq!(rig.wait(), HOUR);
    assert_eq!(rig.reasons(), [Reason::UndoApproval]);
    rig.wait();
    let Some(Outcome::Failed(error)) = rig.run.outcome() else { panic!() };
    assert_eq!(error, r#"aborted at "ship" by deadline: no luck; not undone: pay, ship"#);
    assert!(rig.jobs.is_empty() && rig.inbox.is_empty());
}

#[test]
fn cancelling_interrupts_a_read_at_once_and_an_effect_only_after_a_grace() {
    let mut rig = Rig::default();
    rig.request(step("read", options(Effect::None)));
    rig.request(step("pay", options(Effect::AtMostOnce)));
    rig.command(Command::Cancel(Attribution::new("test", None).unwrap())).unwrap();
    let read = rig.end(AttemptOutcome::Interrupted { lingering: false });
    assert_eq!(rig.interrupted, [read.entry]);
    assert_eq!((rig.run.state(), rig.wait(), rig.interrupted.len()), (State::Compensating, 30.0, 2));
    rig.end(AttemptOutcome::Interrupted { lingering: false });
    assert_eq!(rig.reasons(), [Reason::InDoubt]);
    rig.command(answer("pay", Choice::Retry)).unwrap();
    assert_eq!((rig.run.state(), rig.jobs.len()), (State::Cancelled, 0));
}

#[test]
fn an_answer_is_for_one_item_even_if_its_step_gets_another() {
    let mut rig = Rig::default();
    rig.request(step("pay", options(Effect::AtMostOnce)));
    rig.end(failure());
    let Command::Answer(retry) = answer("pay", Choice::Retry) else { panic!() };
    let retry = Command::Answer(Answer { entry: Some(rig.inbox["pay"].entry), ..retry });
    rig.command(retry.clone()).unwrap();
    rig.end(failure());
    assert!(rig.command(retry).is_err() && rig.jobs.is_empty());
}
