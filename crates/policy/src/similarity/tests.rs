use proptest::prelude::*;

use super::*;

fn assert_match_is(expected: bool, pairs: &[(&str, &str)]) {
    for (a, b) in pairs {
        assert_eq!((may_mean_the_same(a, b), may_mean_the_same(b, a)), (expected, expected), "{a} | {b}");
    }
}

#[test]
fn similarity_is_the_cosine_or_zero() {
    assert!((similarity(&[3.0, 4.0], &[8.0, 6.0]) - 0.96).abs() < 1e-6);
    assert_eq!(similarity(&[1.0, 0.0], &[-2.0, 0.0]), -1.0);
    assert_eq!(similarity(&[1.0], &[1.0, 0.0]), 0.0);
    assert_eq!(similarity(&[0.0], &[1.0]), 0.0);
    assert_eq!(similarity(&[f32::NAN], &[1.0]), 0.0);
    assert_eq!(similarity(&[], &[]), 0.0);
}

#[test]
fn phrasing_may_differ() {
    let pairs = [
        ("Hi, how do I delete a branch? Thanks!", "how can i remove the branch"),
        ("Could you please tell me why the sky is blue?", "Why is the sky blue?"),
        ("In Python, how do I sort?", "How to sort in Python"),
        ("What's Kenya's capital?", "Tell me the capital of Kenya."),
        ("How does a sail work?", "Explain how a sail works."),
        ("Please summarize this: Tides rise.", "Summarise this: Tides rise."),
    ];
    assert_match_is(true, &pairs);
}

#[test]
fn content_and_word_order_must_match() {
    let pairs = [
        ("Why does it boot?", "Why doesn't it boot?"),
        ("Is the moon waxing?", "Is the moon waning?"),
        ("what did robert write", "what did roberts write"),
        ("What is 3 mW in dBm?", "What is 3 MW in dBm?"),
        ("what is 8 mb in bits", "what is 8 Mb in bits"),
        ("What is 6!", "What is 6?"),
        ("Did the dog bite the man?", "Did the man bite the dog?"),
        ("Which firms are acquired?", "Which firms acquired?"),
        ("Tell me about Turkey.", "Tell me about turkey."),
    ];
    assert_match_is(false, &pairs);
}

#[test]
fn a_rewrite_applies_only_where_it_keeps_the_meaning() {
    let pairs = [
        ("what is vitamin a deficiency", "what is vitamin deficiency"),
        ("What is a third of them?", "What is the third of them?"),
        ("What does remove do?", "What does delete do?"),
        ("What is the time?", "What is time?"),
        ("How do you look?", "How do I look?"),
        ("Tell me a joke.", "What is a joke?"),
        ("Explain my bill.", "What is my bill?"),
        ("No, cancel the order.", "No cancel the order."),
        ("Translate how do I pay", "Translate how can I pay"),
    ];
    assert_match_is(false, &pairs);
}

#[test]
fn code_and_quotations_must_match_exactly() {
    let pairs = [
        ("Explain `a  b`", "Explain `a b`"),
        ("Fix this\nif x:\n    y\n    z", "Fix this\nif x:\n    y\nz"),
        ("Who wrote \"The Road\"?", "Who wrote \"A Road\"?"),
        ("Check this: I can't go", "Check this: I cannot go"),
        ("What does cd .. do?", "What does cd . do?"),
        ("What is x + y?", "What is x - y?"),
    ];
    assert_match_is(false, &pairs);
}

#[test]
fn other_languages_are_not_rephrased() {
    assert_match_is(true, &[("Où est la gare ?", "où est  la gare"), ("駅はどこ?", "駅はどこ")]);
    assert_match_is(false, &[("Denk an Paul", "Denk a Paul"), ("猫が犬を追う", "犬が猫を追う")]);
}

#[test]
fn long_texts_that_differ_in_one_word_do_not_match() {
    let filler = "Please check the ledger, and the stock. ".repeat(2_000);
    assert!(!may_mean_the_same(&format!("{filler}Credit it. {filler}"), &format!("{filler}Debit it. {filler}")));
}

proptest! {
    #[test]
    fn matching_is_reflexive_and_symmetric(a in text(), b in text()) {
        prop_assert!(may_mean_the_same(&a, &a));
        prop_assert_eq!(may_mean_the_same(&a, &b), may_mean_the_same(&b, &a));
    }
}

fn text() -> impl Strategy<Value = String> {
    "((please|explain|what|is|the|a|to|me|hi|thanks|in|x's|\\PC{1,3})[,.?!]? ){0,8}"
}
