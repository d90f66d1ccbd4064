//! Reloads of every kind.

use std::time::Duration;

use anyhow::Result;

use super::{
    footprint::{Footprint, Objects, tables},
    load::Load,
    parameter,
    policy::Policy,
    random,
};
use crate::lab::Lab;

#[test]
fn reloads_let_nothing_extra_through_drop_nothing_extra_and_leak_nothing() -> Result<()> {
    let (reloads, mut random) = (parameter("LIMITER_RELOADS", 30)?, random()?);
    let mut lab = Lab::new()?;
    let mut policy = Policy::new(&lab.limiter)?;
    let (daemon, mut load) = Load::start(&mut lab, false)?;
    let (footprint, mut objects) = (Footprint::of(&lab.limiter, &daemon)?, Objects::default());

    let (mut excess, mut memories, mut resized) = (0, 0, 0);
    let mut before = tables(&lab.limiter)?;
    for _ in 0..reloads {
        objects.note(&daemon)?;
        policy.vary(&mut random);
        policy.write(&lab.limiter)?;
        excess += load.excess_across(|| lab.limiter.cli("reload").map(drop))?;
        let after = tables(&lab.limiter)?;
        memories += u64::from(after.0 != before.0);
        resized += u64::from(after.1 != before.1);
        before = after;
    }
    let programs = objects.count("prog_id") as u64;
    println!(
        "{reloads} reloads: {programs} programs, {memories} new state maps, {resized} with tables resized; {excess} packets in excess"
    );
    load.audit(&lab, Duration::ZERO)?;
    assert_eq!(excess, 0);
    assert!(
        memories > 0 && resized > 0 && (memories + 1..reloads).contains(&programs),
        "some kind of reload was not tried"
    );

    Policy::new(&lab.limiter)?;
    lab.limiter.cli("reload")?;
    footprint.await_again(&lab.limiter, &daemon)?;
    objects.await_freed(Some(&daemon))?;
    objects.note(&daemon)?;
    lab.limiter.cli("detach")?;
    objects.await_freed(None)
}
