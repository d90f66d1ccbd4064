//! `limiter doctor`.

use anyhow::Result;
use limiter_tests::process::run;
use serde_json::Value;

use crate::lab::{Lab, TEN_A_DAY, ten_a_day};

#[test]
fn doctor_passes_a_sound_host_and_knows_its_own_program() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    let report: Value = serde_json::from_str(&lab.limiter.cli("doctor --json")?)?;
    let checks = report["checks"].as_array().expect("a list");
    assert!(checks.len() == 11 && checks.iter().all(|check| check["level"] == "ok"), "{report}");
    let text = lab.limiter.cli("doctor veth0")?;
    assert!(text.contains("veth has native XDP") && text.contains("limiter is attached"), "{text}");
    lab.limiter.attempt("doctor veth9")?.assert_fails(1, &["veth0"]);
    Ok(())
}

#[test]
fn doctor_and_a_failed_attach_give_the_same_fix() -> Result<()> {
    let lab = Lab::new()?;
    lab.network.server.ip("link add br0 type bridge")?;
    let fix = "fix: name its ports instead; see `ip link show master br0`";
    assert!(lab.limiter.cli("doctor br0")?.contains(fix));
    lab.limiter.attempt(&format!("run br0 --mode native {TEN_A_DAY}"))?.assert_fails(1, &[fix]);
    Ok(())
}

#[test]
fn doctor_names_missing_privileges_and_a_missing_file_system() -> Result<()> {
    let lab = Lab::new()?;
    let script = "mount -t tmpfs none /sys/fs/bpf; exec setpriv --bounding-set=-all \"$@\"";
    let outcome = run(&mut lab.limiter.script(script, "doctor veth0"))?;
    outcome.assert_fails(1, &["1 check failed"]);
    assert!(
        ["fix: run it with sudo", "fix: sudo mount -t bpf"].iter().all(|fix| outcome.stdout.contains(fix)),
        "{outcome}"
    );
    Ok(())
}

#[test]
fn doctor_names_a_kernel_without_btf() -> Result<()> {
    let lab = Lab::new()?;
    let outcome = run(&mut lab.limiter.script("mount -t tmpfs none /sys/kernel/btf; exec \"$@\"", "doctor veth0"))?;
    outcome.assert_fails(1, &["1 check failed"]);
    assert!(outcome.stdout.contains("CONFIG_DEBUG_INFO_BTF"), "{outcome}");
    Ok(())
}
