//! A store that evicts keys, hosts from one disk image, and hosts of other releases.

use anyhow::Result;
use limiter_tests::{
    instance::CONFIG,
    process::{run, wait_for},
};

use super::{Fleet, await_status, roster, section};
use crate::lab::{Lab, config, rule};

fn key(name: &str) -> String {
    format!("limiter:{{edge}}:{name}")
}

fn publish(fleet: &Fleet) -> Result<()> {
    fleet.hosts[0]
        .limiter
        .write("rules.toml", &(rule("main", "udp/9000", "90/day") + "per = 'total'\nscope = 'fleet'"))?;
    fleet.hosts[0].limiter.cli("fleet apply rules.toml")?;
    fleet.await_all("version", 1)
}

#[test]
fn whichever_keys_the_store_evicts_the_hosts_write_them_back() -> Result<()> {
    let mut fleet = Fleet::new("")?;
    publish(&fleet)?;
    fleet.hosts[1].limiter.cli("block 198.51.100.1")?;
    fleet.await_listed(&["block 198.51.100.1"])?;
    let has = |fleet: &Fleet, words: &[&str], text: &str| {
        wait_for(&format!("{words:?}"), || Ok(fleet.store.call(words)?.contains(text).then_some(())))
    };
    for names in
        ["records", "rules", "rules-time", "changes", "epoch", "reports", "grants", "plan", "records rules log"]
    {
        let keys: Vec<_> = names.split(' ').map(key).collect();
        fleet.store.call(&["DEL"].into_iter().chain(keys.iter().map(String::as_str)).collect::<Vec<_>>())?;
        has(&fleet, &["EXISTS", &keys[0]], "1")?;
        has(&fleet, &["ZRANGE", &key("records"), "0", "-1"], "198.51.100.1")?;
        has(&fleet, &["HLEN", &key("grants")], "3")?;
    }
    fleet.add("")?;
    fleet.await_listed(&["block 198.51.100.1"])?;
    fleet.await_all("version", 1)?;
    fleet.await_all("size", 4)
}

#[test]
fn hosts_from_one_disk_image_become_separate_members() -> Result<()> {
    let mut fleet = Fleet::new("")?;
    publish(&fleet)?;
    while let Some(daemon) = fleet.daemons.pop() {
        daemon.stop(limiter_tests::process::Signal::TERM)?.success()?;
    }
    let image = fleet.hosts[0].limiter.store();
    for (number, host) in fleet.hosts.iter().enumerate().skip(1) {
        let store = host.limiter.store();
        run(&mut host.limiter.script(&format!("rm -r {0}; cp -a {1} {0}", store.display(), image.display()), ""))?
            .success()?;
        host.limiter.write(CONFIG, &(config("") + &section(number).replace(&format!("h{number}"), "h0")))?;
    }
    fleet.daemons = fleet.hosts.iter().map(|host| host.limiter.restart()).collect::<Result<_>>()?;
    wait_for("three members that share one limit", || {
        let hosts = roster(&fleet.hosts[0])?["hosts"].take();
        let shares: Vec<_> =
            hosts.as_array().into_iter().flatten().filter_map(|host| host["shares"]["fleet/main"].as_f64()).collect();
        Ok((shares.len() == 3 && shares.iter().all(|share| (0.3..0.34).contains(share))).then_some(()))
    })?;
    fleet.await_all("size", 3)
}

#[test]
fn what_a_later_release_has_written_is_left_alone() -> Result<()> {
    let fleet = Fleet::new("")?;
    let later = r#"{"format":2,"shape":"unknown"}"#;
    for name in ["reports", "grants"] {
        fleet.store.call(&["HSET", &key(name), "newer", later])?;
    }
    fleet.store.call(&["ZADD", &key("records"), "+inf", later])?;
    publish(&fleet)?;
    fleet.store.call(&["SET", &key("rules"), later])?;
    fleet.store.call(&["DEL", &key("rules-time")])?;
    fleet.hosts[0].limiter.attempt("fleet apply rules.toml")?.assert_fails(1, &["later limiter"]);
    fleet.hosts[1].limiter.cli("block 198.51.100.1")?;
    fleet.await_listed(&["block 198.51.100.1"])?;
    fleet.hosts.iter().try_for_each(|host: &Lab| await_status(host, "connected", true))?;

    for words in [
        &["HGET", "reports", "newer"][..],
        &["HGET", "grants", "newer"],
        &["GET", "rules"],
        &["ZRANGE", "records", "0", "-1"],
    ] {
        let name = key(words[1]);
        assert!(fleet.store.call(&[&[words[0], &name], &words[2..]].concat())?.contains(later), "{words:?}");
    }
    assert!(fleet.store.call(&["GET", &key("plan")])?.contains(r#""format":1"#));
    Ok(())
}
