//! More sources than a table starts with.

use std::time::{Duration, Instant};

use anyhow::Result;
use limiter_tests::{packet::Packet, process::wait_for};

use crate::lab::{Lab, PORT, rule, spoofed};

/// Sends a packet from each source, at no more than 50,000 a second.
fn round(lab: &Lab, sources: u32) -> Result<()> {
    let start = Instant::now();
    (0..sources).try_for_each(|n| {
        if n % 500 == 0 {
            std::thread::sleep((Duration::from_micros(20) * n).saturating_sub(start.elapsed()));
        }
        lab.wire.send(&Packet::udp(spoofed(n), PORT).bytes(), 1)
    })
}

#[test]
fn a_table_among_idle_rules_grows_under_traffic_and_keeps_its_size_across_a_restart() -> Result<()> {
    let idle = (0..999).map(|n| rule(&format!("idle{n}"), &format!("tcp/{}", 1000 + n), "1/min"));
    let (lab, daemon) = Lab::running(&(rule("main", "udp/9000", "1/day") + &idle.collect::<String>()))?;
    round(&lab, 20_000)?;
    daemon.await_logged("the table of rule \"main\" now has")?;
    let passed = || anyhow::Ok(lab.limiter.status()?.rule("main").packets().0);
    // What was forgotten before it grew passes once more, and then nothing does.
    let held = || {
        let before = passed()?;
        round(&lab, 20_000)?;
        Ok((passed()? < before + 20).then_some(()))
    };
    wait_for("every source to be held", held)?;
    daemon.kill()?;
    let _daemon = lab.limiter.restart()?;
    assert!(held()?.is_some());
    Ok(())
}

#[test]
fn a_table_that_cannot_grow_says_so() -> Result<()> {
    let (lab, daemon) = Lab::running(&("memory = '1MB'\n".to_owned() + &rule("main", "udp/9000", "1/day")))?;
    round(&lab, 60_000)?;
    daemon.await_logged("no memory to grow into")?;
    assert!(lab.limiter.cli("status")?.contains("main: table full"));
    Ok(())
}
