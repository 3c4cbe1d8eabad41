//! The libFuzzer target for `scripts/fuzz`. In a normal build, it runs the checks on the files given as arguments.

#![cfg_attr(fuzzing, no_main)]

#[path = "../tests/fuzz/checks/mod.rs"]
mod checks;
#[cfg(fuzzing)]
#[path = "../tests/fuzz/mutate.rs"]
mod mutate;

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| checks::all(input));

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let (mut json, mut random) = (data[..size].to_vec(), fastrand::Rng::with_seed(seed.into()));
    if random.u8(..4) == 0 || mutate::mutate(&mut json, &mut random).is_none() || json.len() > most {
        return libfuzzer_sys::fuzzer_mutate(data, size, most);
    }
    data[..json.len()].copy_from_slice(&json);
    json.len()
});

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    std::env::args_os().skip(1).try_for_each(|path| std::fs::read(path).map(|input| checks::all(&input)))
}
