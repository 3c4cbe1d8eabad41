//! Measures cache hits on paraphrases and wrong hits on near misses, with the real model and the wording check.
//! `--nocapture` shows the figures.

use std::sync::LazyLock;
use std::time::Instant;

use tidegate_embed::{DEFAULT_MODEL, LocalModel};
use tidegate_policy::{DEFAULT_SIMILARITY, may_mean_the_same, similarity};

static MODEL: LazyLock<LocalModel> = LazyLock::new(|| LocalModel::load(DEFAULT_MODEL).unwrap());

#[derive(Default)]
struct HitCounts {
    pairs: usize,
    similar: usize,
    served: usize,
}

impl HitCounts {
    fn percent(&self, count: usize) -> f64 {
        100.0 * count as f64 / self.pairs as f64
    }

    fn print(&self, title: &str) {
        let Self { pairs, similar, served } = *self;
        let (similar_pct, served_pct) = (self.percent(similar), self.percent(served));
        println!(
            "{title} of {pairs}: threshold alone {similar} ({similar_pct:.1}%), both checks {served} ({served_pct:.1}%)"
        );
    }
}

fn check_hit_rates(set: &str, table: &str, min_hit_percent: f64) {
    let model = &*MODEL;
    let vector = |text| model.embed(text).unwrap().unwrap();
    let (mut paraphrases, mut near_misses) = (HitCounts::default(), HitCounts::default());
    let started = Instant::now();
    for line in table.lines().filter(|line| !line.starts_with('#')) {
        let [kind, a, b] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("not three columns: {line}") };
        let similar = similarity(&vector(a), &vector(b)) >= DEFAULT_SIMILARITY;
        let served = similar && may_mean_the_same(a, b);
        let counts = if kind == "paraphrase" { &mut paraphrases } else { &mut near_misses };
        counts.pairs += 1;
        counts.similar += usize::from(similar);
        counts.served += usize::from(served);
        if served && kind != "paraphrase" {
            println!("{set}: wrong hit: {line}");
        }
    }
    let texts = 2 * (paraphrases.pairs + near_misses.pairs) as u32;
    println!("{set}: {:?} a text", started.elapsed() / texts);
    paraphrases.print(&format!("{set}: hits on paraphrases"));
    near_misses.print(&format!("{set}: wrong hits on near misses"));
    assert!(near_misses.percent(near_misses.served) <= 1.0);
    assert!(paraphrases.percent(paraphrases.served) >= min_hit_percent);
}

#[test]
fn held_out_pairs() {
    check_hit_rates("held out", include_str!("held_out.tsv"), 30.0);
}

#[test]
fn tuning_pairs() {
    check_hit_rates("tuning", include_str!("tuning.tsv"), 50.0);
}
