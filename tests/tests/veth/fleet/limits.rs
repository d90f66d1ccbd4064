//! Limits across hosts, under real traffic. How soon they settle is for the tests on a set clock, and the benchmark.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use limiter_tests::{packet::Packet, process::Signal};

use super::Fleet;
use crate::lab::{ip, rule};

const LIMIT: f64 = 1000.0;
/// The limit and the burst, which is a tenth of two seconds' worth, with a margin.
const MOST: f64 = 1.15;
/// With no socket behind it.
const PORT: u16 = 9100;

fn shared(per: &str) -> String {
    rule("main", &format!("udp/{PORT}"), "1000/s") + &format!("per = '{per}'\nscope = 'fleet'\nburst = 200\n")
}

impl Fleet {
    /// Offers each host these multiples of the limit from one source for two seconds. Gives the multiple that passed.
    fn offer(&self, loads: [u64; 3]) -> Result<f64> {
        let frame = Packet::udp(ip("198.51.100.1"), PORT).bytes();
        let passed = || {
            let each = self.hosts.iter().map(|host| Ok(host.limiter.status()?.rule("main").passed.packets));
            each.sum::<Result<u64>>()
        };
        let (before, start, mut sent) = (passed()?, Instant::now(), 0);
        while sent < 2 * LIMIT as u64 {
            let due = (start.elapsed().as_secs_f64() * LIMIT) as u64;
            self.hosts.iter().zip(loads).try_for_each(|(host, load)| host.wire.send(&frame, load * (due - sent)))?;
            sent = due;
            thread::sleep(Duration::from_millis(2));
        }
        Ok((passed()? - before) as f64 / start.elapsed().as_secs_f64() / LIMIT)
    }

    /// Keeps up a load until this multiple passes, give or take 5%. Gives the most that passed from the second try on.
    fn converge(&self, loads: [u64; 3], expected: f64) -> Result<f64> {
        self.offer(loads)?;
        let mut seen = Vec::new();
        for _ in 0..20 {
            let passed = self.offer(loads)?;
            seen.push(passed);
            if (passed - expected).abs() <= 0.05 {
                return Ok(seen.into_iter().fold(0.0, f64::max));
            }
        }
        bail!("{seen:?} under {loads:?}, and never {expected}")
    }

    /// Likewise for a total, which is never over its limit on the way.
    fn settle_at(&self, loads: [u64; 3], expected: f64) -> Result<()> {
        self.converge(loads, expected).map(|most| assert!(most <= MOST, "{most} under {loads:?}"))
    }
}

#[test]
fn a_total_follows_the_load_and_holds_through_every_fault_of_the_store() -> Result<()> {
    let mut fleet = Fleet::new(&shared("total"))?;
    fleet.settle_at([2, 0, 0], 1.0)?;
    assert!(super::roster(&fleet.hosts[1])?["hosts"][0]["shares"]["main"].as_f64().unwrap() > 0.5);
    fleet.store.cut_off(&[0])?;
    fleet.settle_at([2, 2, 2], 1.0)?;
    fleet.store.start("")?;
    fleet.settle_at([0, 2, 0], 2.0 / 3.0)?;
    fleet.store.signal(Signal::STOP)?;
    fleet.settle_at([2, 2, 2], 1.0)?;
    fleet.store.signal(Signal::CONT)?;
    fleet.store.cut_off(&[])?;
    fleet.settle_at([0, 0, 2], 1.0)
}

#[test]
fn a_total_holds_while_the_store_is_slow() -> Result<()> {
    let (fleet, done) = (Fleet::new(&shared("total"))?, AtomicBool::new(false));
    fleet.settle_at([2, 0, 0], 1.0)?;
    thread::scope(|scope| {
        // Each call waits for the pause before it, so the store answers about once a second.
        let pauses = (0..100).take_while(|_| !done.load(Ordering::Relaxed));
        scope.spawn(|| pauses.for_each(|_| _ = fleet.store.call(&["CLIENT", "PAUSE", "900", "ALL"])));
        let passed = [[2, 2, 2], [0, 2, 2], [2, 0, 2], [2, 2, 2]].map(|loads| fleet.offer(loads));
        done.store(true, Ordering::Relaxed);
        passed
            .into_iter()
            .try_for_each(|passed| passed.map(|passed| assert!(passed > 0.0 && passed <= MOST, "{passed}")))
    })?;
    fleet.settle_at([0, 2, 0], 1.0)
}

#[test]
fn a_source_earns_nothing_by_spreading_over_the_hosts() -> Result<()> {
    let mut fleet = Fleet::new(&shared("source"))?;
    fleet.converge([2, 2, 2], 1.0)?;
    let light = Packet::udp(ip("198.51.100.2"), PORT).bytes();
    let before = fleet.hosts[0].limiter.status()?.rule("main").passed.packets;
    fleet.hosts[0].wire.send(&light, 190)?;
    assert_eq!(fleet.hosts[0].limiter.status()?.rule("main").passed.packets - before, 190);
    fleet.store.stop();
    fleet.converge([2, 2, 2], 1.0).map(drop)
}

#[test]
fn a_host_that_starts_without_the_store_takes_only_its_even_part() -> Result<()> {
    let mut fleet = Fleet::new(&(rule("main", "udp/9000", "300/day") + "per = 'total'\nscope = 'fleet'\n"))?;
    fleet.store.stop();
    fleet.reboot(1)?;
    assert!((99..=100).contains(&fleet.hosts[1].send(limiter_tests::network::CLIENT_V4, 400)?));
    Ok(())
}
