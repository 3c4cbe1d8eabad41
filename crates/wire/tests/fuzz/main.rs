//! Runs the fuzz checks on the corpus (seeds and past findings), and on seeded mutations of it.

mod checks;
mod mutate;

fn corpus() -> Vec<Vec<u8>> {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz/corpus")).unwrap();
    let mut inputs: Vec<_> = files.map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
    inputs.sort();
    assert!(!inputs.is_empty());
    inputs
}

fn assert_all_pass(inputs: impl IntoIterator<Item = Vec<u8>>) {
    for input in inputs {
        assert!(std::panic::catch_unwind(|| checks::all(&input)).is_ok(), "the input was: {}", input.escape_ascii());
    }
}

#[test]
fn the_corpus_passes() {
    assert_all_pass(corpus());
}

#[test]
fn mutations_of_the_corpus_pass() {
    let (corpus, mut random) = (corpus(), fastrand::Rng::with_seed(1));
    assert_all_pass((0..1000).map(|_| {
        let mut input = random.choice(&corpus).unwrap().clone();
        for _ in 0..random.u8(1..4) {
            mutate::mutate(&mut input, &mut random);
        }
        input
    }));
}
