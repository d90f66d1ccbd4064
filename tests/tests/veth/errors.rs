//! Exit statuses, and errors that name the fix.

use anyhow::Result;
use limiter_tests::network::DEVICE;

use crate::lab::{Lab, TEN_A_DAY};

#[test]
fn wrong_usage_exits_with_2() -> Result<()> {
    let lab = Lab::new()?;
    let wrong = [
        ("frobnicate", "frobnicate"),
        ("status --frobnicate", "--frobnicate"),
        ("set", "name"),
        ("unset", "name"),
        ("run veth0 --rate 1/s --mode sideways", "generic"),
    ];
    for (words, hint) in wrong {
        lab.limiter.attempt(words)?.assert_fails(2, &[hint]);
    }
    assert!(lab.limiter.cli("--help")?.contains("detach"));
    Ok(())
}

#[test]
fn an_unknown_interface_is_named_beside_those_that_exist() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.attempt(&format!("run veth9 {TEN_A_DAY}"))?.assert_fails(1, &["veth9", DEVICE]);
    Ok(())
}

#[test]
fn a_start_that_fails_leaves_nothing_behind() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.attempt(&format!("run {DEVICE} absent0 {TEN_A_DAY}"))?.assert_fails(1, &["absent0"]);
    lab.limiter.attempt("run --config absent.toml")?.assert_fails(1, &["absent.toml"]);
    assert!(!lab.is_attached()?);
    assert!(!lab.limiter.pins().exists() && !lab.limiter.socket().exists());
    Ok(())
}

#[test]
fn with_no_daemon_commands_say_how_to_start_one() -> Result<()> {
    let lab = Lab::new()?;
    for words in ["status", "config", "reload", "set main --rate 1/s", "unset main"] {
        lab.limiter.attempt(words)?.assert_fails(1, &["limiter", " run"]);
    }
    Ok(())
}
