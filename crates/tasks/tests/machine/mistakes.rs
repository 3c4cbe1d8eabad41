//! Programming errors, wrong answers and edited code harm nothing.

use serde_json::json as value;
use tidegate_tasks::*;

use crate::rig::*;

fn booked() -> Rig {
    let mut rig = Rig::new(RunOptions { answer_within: Some(HOUR), ..RunOptions::default() });
    rig.complete(book());
    rig
}

fn book() -> Request {
    Request { undo: Some(Undo(options(Effect::Idempotent).into())), ..step("book", options(Effect::Idempotent)) }
}

fn question(schema: serde_json::Value) -> Request {
    call("ask", Kind::Question { within: None, answer: Some(AnswerSchema::new(schema)) })
}

fn answer_with(text: &str) -> Command {
    let Command::Answer(answer) = answer("ask", Choice::Answer) else { panic!() };
    Command::Answer(Answer { value: Some(json(text)), ..answer })
}

#[test]
fn a_programming_error_has_no_deadline_and_its_item_follows_the_latest_code() {
    let mut rig = booked();
    for message in ["a typo", "a typo", "another typo"] {
        rig.apply(|run, now| run.park_for_bug(message.into(), Some("line 7".into()), now));
        assert_eq!((&*rig.inbox[""].message, rig.run.next_timer()), (message, None));
        assert_eq!(rig.inbox[""].traceback.as_deref(), Some("line 7"));
        rig.restart(WorkerLoss::None);
        rig.request(book());
    }
    assert_eq!(rig.lines.iter().filter(|(line, _)| line.contains(r#""type":"parked""#)).count(), 2);
    rig.apply(|run, now| run.finish(Err("refused on purpose".into()), now));
    assert_eq!((rig.inbox.len(), &*rig.jobs[0].step), (0, "book:undo"));
}

#[test]
fn a_steps_programming_error_goes_to_a_person_although_the_step_raises() {
    for (effect, report) in [
        (Effect::None, AttemptReport::from_bug("a typo".into(), None)),
        (Effect::AtMostOnce, AttemptOutcome::NotStarted("no such function".into()).into()),
    ] {
        let mut rig = booked();
        rig.request(step("a", StepOptions { raises: true, ..options(effect) }));
        let entry = rig.jobs[0].entry;
        rig.apply(|run, now| run.report_attempt(entry, report, now));
        assert_eq!((rig.reasons(), rig.run.next_timer()), (vec![Reason::Failed], None));
        assert_eq!(rig.names_resolved(), ["book"]);
    }
}

#[test]
fn a_disagreement_is_not_recorded_while_another_worker_may_agree() {
    let mut rig = booked();
    rig.restart(WorkerLoss::None);
    rig.run.set_other_workers(true);
    let before = rig.lines.len();
    rig.request(Request { input: json("5"), ..book() });
    assert_eq!((rig.run.code_cannot_continue(), rig.run.is_executing(), rig.lines.len()), (true, false, before));
    rig.apply(|run, _| run.park_after_all_workers_tried());
    assert_eq!(rig.inbox[""].diff.as_deref(), Some("- 1\n+ 5"));
}

#[test]
fn an_edited_prompt_is_shown_and_a_conversation_is_stored_once() {
    let turns = |last: &str| -> Vec<Request> {
        let messages: Vec<String> =
            (0..99).map(|turn| format!("{turn} {}", "tide ".repeat(200))).chain([last.into()]).collect();
        let request = |turn: usize| Request {
            input: Json::of(&messages[..turn]).unwrap(),
            ..step(&turn.to_string(), options(Effect::None))
        };
        (1..=100).map(request).collect()
    };
    let mut rig = Rig::default();
    turns("Be terse.").into_iter().for_each(|request| rig.complete(request));
    assert!(rig.lines.iter().map(|(line, _)| line.len()).sum::<usize>() < 200_000);
    rig.restart(WorkerLoss::None);
    turns("Be kind.").into_iter().for_each(|request| rig.request(request));
    let diff = rig.inbox[""].diff.clone().unwrap();
    let (old, new) = diff.split_once('\n').unwrap();
    assert!(old.ends_with(r#""Be terse."]"#) && new.ends_with(r#""Be kind."]"#), "{diff}");
    assert_eq!(rig.inbox[""].risk_of(Choice::Skip), None);
}

#[test]
fn a_question_takes_only_its_type_and_one_without_a_type_takes_anything() {
    let mut rig = Rig::default();
    rig.command(answer_with(r#""no""#)).unwrap();
    rig.request(question(value!({"type": "boolean"})));
    assert!(rig.inbox["ask"].message.contains("early answer"));
    for wrong in [r#""no""#, r#"{"approved": false}"#, "1", "null"] {
        assert!(rig.command(answer_with(wrong)).unwrap_err().to_string().contains("true or false"));
    }
    rig.restart(WorkerLoss::None);
    rig.request(question(
        value!({"type": "object", "required": ["when"], "properties": {"when": {"format": "date-time"}}}),
    ));
    assert_eq!(rig.inbox["ask"].choices, [Choice::Answer, Choice::Abort]);
    assert!(rig.command(answer_with("{}")).unwrap_err().to_string().contains("when"));
    assert!(rig.command(answer_with(r#"{"when": "soon"}"#)).unwrap_err().to_string().contains("/when"));
    rig.command(answer_with(r#"{"when": "2027-01-07T09:00:00"}"#)).unwrap();
    rig.restart(WorkerLoss::None);
    rig.request(question(value!({"type": "boolean"})));
    assert_eq!((rig.reasons(), rig.resolved.len()), (vec![Reason::Parked], 0));

    let mut rig = Rig::default();
    rig.request(call("ask", Kind::Question { within: None, answer: None }));
    rig.restart(WorkerLoss::None);
    rig.request(question(value!({"type": "boolean"})));
    rig.command(answer_with(r#""blue""#)).unwrap();
    assert_eq!(rig.resolved[0].1, Outcome::Done(json(r#""blue""#)));
}

#[test]
fn only_a_paid_or_unrepeatable_result_waits_for_its_commit() {
    for (effect, calls, syncs) in [(Effect::AtMostOnce, 0, 1), (Effect::None, 1, 1), (Effect::Idempotent, 0, 0)] {
        let mut rig = Rig::default();
        rig.request(step("a", options(effect)));
        let entry = rig.jobs[0].entry;
        rig.apply(|run, now| {
            run.report_attempt(entry, AttemptReport { calls, ..AttemptOutcome::Done(json("1")).into() }, now)
        });
        assert_eq!(rig.syncs, syncs);
    }
}
