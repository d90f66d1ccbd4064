//! Three hosts and a real redis-server, each in a namespace.

mod access;
mod entries;
mod healing;
mod limits;
mod released;
mod rules;
mod valkey;

use anyhow::Result;
use limiter_tests::{daemon::Daemon, process::wait_for, redis::Redis};
use serde_json::Value;

use crate::lab::{Lab, config};

struct Fleet {
    /// Before the hosts, so that they end first.
    daemons: Vec<Daemon>,
    hosts: Vec<Lab>,
    store: Redis,
}

fn section(number: usize) -> String {
    format!("\n[fleet]\nurl = 'redis://{}'\nname = 'edge'\nhost = 'h{number}'\n", Redis::address(number))
}

fn roster(host: &Lab) -> Result<Value> {
    Ok(serde_json::from_str(&host.limiter.cli("fleet status --json")?)?)
}

/// Waits for the `fleet` of a host's status to have this value.
fn await_status(host: &Lab, key: &str, value: impl Into<Value>) -> Result<()> {
    let value = value.into();
    wait_for(&format!("the fleet's {key} to be {value}"), || {
        let status: Value = serde_json::from_str(&host.limiter.cli("status --json")?)?;
        Ok((status["fleet"][key] == value).then_some(()))
    })
}

impl Fleet {
    /// Hosts that run `config(rest)`, and know of each other.
    fn new(rest: &str) -> Result<Self> {
        Self::around(Redis::new()?, rest)
    }

    fn around(store: Redis, rest: &str) -> Result<Self> {
        let mut fleet = Self { daemons: Vec::new(), hosts: Vec::new(), store };
        fleet.store.start("")?;
        (0..3).try_for_each(|_| fleet.add(rest))?;
        fleet.await_all("size", 3)?;
        Ok(fleet)
    }

    fn add(&mut self, rest: &str) -> Result<()> {
        let (host, number) = (Lab::new()?, self.hosts.len());
        self.store.wire(number, &host.network.server)?;
        self.daemons.push(host.limiter.start_with(&(config(rest) + &section(number)))?);
        self.hosts.push(host);
        Ok(())
    }

    fn await_all(&self, key: &str, value: impl Into<Value> + Copy) -> Result<()> {
        self.hosts.iter().try_for_each(|host| await_status(host, key, value))
    }

    fn await_listed(&self, rows: &[&str]) -> Result<()> {
        self.hosts.iter().try_for_each(|host| host.await_listed(rows))
    }

    /// Stops a host's daemon as a reboot would, and starts it again.
    fn reboot(&mut self, number: usize) -> Result<()> {
        self.daemons.remove(number).kill()?;
        self.hosts[number].limiter.cli("detach")?;
        self.daemons.insert(number, self.hosts[number].limiter.restart()?);
        Ok(())
    }
}
