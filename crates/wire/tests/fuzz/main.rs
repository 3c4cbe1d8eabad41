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

#[test]
fn the_corpus_passes() {
    corpus().iter().for_each(|input| checks::all(input));
}

#[test]
fn mutations_of_the_corpus_pass() {
    let (corpus, mut random) = (corpus(), fastrand::Rng::with_seed(1));
    for _ in 0..2000 {
        let mut input = random.choice(&corpus).unwrap().clone();
        for _ in 0..random.u8(1..4) {
            mutate::mutate(&mut input, &mut random);
        }
        checks::all(&input);
    }
}
