//! Loading and running the real model, which the first run downloads.

use std::fs;
use std::sync::LazyLock;
use std::time::Instant;

use tidegate_embed::{DEFAULT_MODEL, EmbedError, LocalModel};
use tidegate_policy::similarity;

static MODEL: LazyLock<LocalModel> = LazyLock::new(|| LocalModel::load(DEFAULT_MODEL).unwrap());

fn vector(text: &str) -> Vec<f32> {
    MODEL.embed(text).unwrap().unwrap()
}

#[test]
fn vectors_have_unit_length_and_follow_meaning() {
    let cat = vector("The cat sleeps on the sofa.");
    assert_eq!(cat.len(), 384);
    assert!((cat.iter().map(|x| x * x).sum::<f32>() - 1.0).abs() < 1e-4);
    assert!(similarity(&cat, &vector("A cat is asleep on the couch.")) > 0.7);
    assert!(similarity(&cat, &vector("Interest rates rose in March.")) < 0.2);
    assert!(vector("").iter().all(|x| x.is_finite()));
}

#[test]
fn a_folder_and_the_short_name_give_the_same_model() {
    let expected = vector("low tide");
    let (owner, name) = DEFAULT_MODEL.split_once('/').unwrap();
    let cached = dirs::cache_dir().unwrap().join(format!("tidegate/models/{owner}--{name}"));
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        fs::copy(cached.join(file), folder.path().join(file)).unwrap();
    }
    for source in [folder.path().to_str().unwrap(), name] {
        let started = Instant::now();
        let model = LocalModel::load(source).unwrap();
        println!("loaded {source} in {:?}", started.elapsed());
        assert!(similarity(&model.embed("low tide").unwrap().unwrap(), &expected) > 0.9999);
    }
}

#[test]
fn load_error_names_the_bad_file() {
    let folder = tempfile::tempdir().unwrap();
    let config = folder.path().join("config.json");
    let load_error = || LocalModel::load(folder.path().to_str().unwrap()).err().unwrap().to_string();
    assert!(load_error().contains(config.to_str().unwrap()));
    fs::write(&config, "{}").unwrap();
    assert!(load_error().contains("config.json: missing field"));
}

#[test]
fn a_missing_folder_is_not_taken_for_a_name_to_download() {
    for path in ["/no/such/folder", "./missing", "../missing", "missing", ""] {
        assert!(matches!(LocalModel::load(path), Err(EmbedError::NoSuchModel(_))), "{path}");
    }
}

#[test]
fn long_text_is_rejected_instead_of_truncated() {
    // With the start and end tokens, 510 words fill the model's 512 positions.
    let filler = "word ".repeat(509);
    let ending_in_yes = vector(&format!("{filler}yes"));
    let started = Instant::now();
    assert_ne!(ending_in_yes, vector(&format!("{filler}no")));
    println!("embedded 512 tokens in {:?}", started.elapsed());
    assert_eq!(MODEL.embed(&format!("{filler}one more")).unwrap(), None);
    assert_eq!(MODEL.embed(&"x".repeat(1 << 20)).unwrap(), None);
}
