//! libFuzzer's entry point. `cargo xtask fuzz` names the target and its corpus in the environment.

#![no_main]

use std::{env, fs, path::PathBuf, sync::LazyLock};

use limiter_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = env::var("LIMITER_FUZZ_TARGET").expect("LIMITER_FUZZ_TARGET is set");
    TARGETS.into_iter().find(|target| target.name == name).expect("LIMITER_FUZZ_TARGET names a target")
});

fn sow() {
    let Some(corpus) = env::var_os("LIMITER_FUZZ_CORPUS").map(PathBuf::from) else { return };
    for (number, seed) in (TARGET.seeds)().into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).expect("the corpus is writable");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| {
    (TARGET.check)(input);
});
