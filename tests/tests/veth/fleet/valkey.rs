//! Valkey in place of Redis. `LIMITER_STORE=valkey` runs every other test of the fleet against it too.

use anyhow::Result;
use limiter_tests::{network::CLIENT_V4, redis::Redis};

use super::{Fleet, access::client_certificates_work};
use crate::lab::rule;

#[test]
fn blocks_rules_and_shares_cross_valkey_and_come_back_after_it_restarts() -> Result<()> {
    let mut fleet = Fleet::around(Redis::valkey()?, "")?;
    assert!(fleet.store.call(&["INFO", "server"])?.contains("valkey_version"));
    fleet.hosts[0].limiter.cli("block 198.51.100.1")?;
    fleet.await_listed(&["block 198.51.100.1"])?;
    fleet.hosts[1]
        .limiter
        .write("rules.toml", &(rule("main", "udp/9000", "90/day") + "per = 'total'\nscope = 'fleet'"))?;
    fleet.hosts[1].limiter.cli("fleet apply rules.toml")?;
    fleet.await_all("version", 1)?;
    let passed = fleet.hosts.iter().map(|host| host.send(CLIENT_V4, 100)).sum::<Result<u64>>()?;
    assert!((45..=90).contains(&passed), "{passed}");

    fleet.store.start("")?;
    fleet.add("")?;
    fleet.await_all("version", 1)?;
    fleet.await_listed(&["block 198.51.100.1"])
}

#[test]
fn valkey_takes_a_client_certificate() -> Result<()> {
    client_certificates_work(Redis::valkey()?)
}
