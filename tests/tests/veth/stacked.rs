//! Bridges, bonds, VLANs and WireGuard. Not every kernel has the last three, so their tests run in the guest.

use std::net::SocketAddr;

use anyhow::Result;
use limiter_tests::{
    instance::Instance,
    namespace::Namespace,
    process::{run, wait_for},
    tcp::{self, Attempt},
};

use crate::{
    calls::{dependency, outcomes},
    lab::{Lab, PORT, ip, rule},
};

/// The veth at the bottom of each stack, and the device at its top, at both ends.
const PORT_DEVICE: &str = "port0";
const TOP: &str = "top0";
const SERVERS: [&str; 2] = ["198.51.100.1", "3fff::1"];
const CLIENTS: [&str; 2] = ["198.51.100.2", "3fff::2"];

const BRIDGE: &str = "ip link add top0 type bridge; ip link set port0 master top0";
const BOND: &str = "ip link add top0 type bond mode active-backup; ip link set port0 down master top0";
/// Both ends put the tag in the frame, as a NIC does that has been told not to strip it.
const VLAN: &str = "ethtool -K port0 txvlan off; ip link add link port0 name top0 type vlan id 7";
const VLAN_ON_BOND: &str = "ethtool -K port0 txvlan off; ip link add bond0 up type bond mode active-backup
    ip link set port0 down master bond0; ip link add link bond0 name top0 type vlan id 7";

fn shell(side: &Namespace, script: &str) -> Result<String> {
    run(side.command("sh").args(["-ec", script]))?.success()
}

fn endpoints(addresses: [&str; 2]) -> [SocketAddr; 2] {
    addresses.map(|address| (ip(address), PORT).into())
}

/// Runs a script at each end, which makes [`TOP`], and gives that its addresses.
fn stack([at_server, at_client]: [&str; 2]) -> Result<Lab> {
    let lab = Lab::new()?;
    lab.network.add_veth(PORT_DEVICE)?;
    let sides = [(&lab.network.server, at_server, SERVERS), (&lab.network.client, at_client, CLIENTS)];
    for (side, script, [v4, v6]) in sides {
        shell(side, &format!("{script}\nip link set {PORT_DEVICE} up; ip link set {TOP} up"))?;
        shell(side, &format!("ip address add {v4}/24 dev {TOP}; ip address add {v6}/64 dev {TOP} nodad"))?;
    }
    for address in CLIENTS {
        wait_for("the stack to work", || Ok(shell(&lab.network.server, &format!("ping -c1 -W1 {address}")).ok()))?;
    }
    Ok(lab)
}

/// One SYN passes, and the next gets a reset at the first try.
fn assert_resets_arrive(lab: &Lab, devices: &[&str]) -> Result<()> {
    let _listener = lab.listen(PORT)?;
    let rules = rule("main", "tcp/9000", "1/day") + "count = 'connections'\naction = 'reject'";
    for device in devices {
        let daemon = lab.limiter.start_with(&format!("interfaces = ['{device}']\n{rules}"))?;
        assert_eq!(outcomes(&lab.network.client, &endpoints(SERVERS).repeat(2))?, "PPDD", "on {device}");
        assert_eq!(lab.limiter.status()?.rule("main").packets(), (2, 2), "on {device}");
        lab.limiter.cli("detach")?;
        daemon.wait()?;
    }
    Ok(())
}

/// A dependency that has recovered closes its breaker with just its probes, and an open one refuses at once.
fn assert_each_call_takes_one_probe(lab: &Lab, device: &str) -> Result<()> {
    let (server, db) = (&lab.network.server, endpoints(CLIENTS));
    let terms = "breaker = { min_calls = 3, probes = 3, open = '1s', window = '1h' }";
    let daemon = lab.limiter.start_with(&format!("interfaces = ['{device}']\n{}{terms}", dependency("db", &db)))?;
    assert_eq!(outcomes(server, &db.repeat(3))?, "D".repeat(6));
    let _db = tcp::listen(&lab.network.client, PORT, 16)?;
    wait_for("both to be half open", || Ok((daemon.log()?.matches("is half-open").count() == 2).then_some(())))?;
    assert_eq!(outcomes(server, &db.repeat(3))?, "P".repeat(6));
    wait_for("both to close", || Ok((daemon.log()?.matches("is closed").count() == 2).then_some(())))?;

    lab.limiter.cli("breaker db open")?;
    assert_eq!(outcomes(server, &db)?, "DD");
    assert_eq!(lab.limiter.status()?.breaker("db").refused, 2);
    lab.limiter.cli("detach")?;
    daemon.wait().map(drop)
}

fn assert_stack_works(script: &str) -> Result<()> {
    let lab = stack([script; 2])?;
    let peer = Instance::new(&lab.network.client)?;
    peer.start_with(&format!("interfaces = ['{PORT_DEVICE}']"))?.kill()?;
    assert_each_call_takes_one_probe(&lab, PORT_DEVICE)?;
    assert_resets_arrive(&lab, &[PORT_DEVICE, TOP])
}

#[test]
fn breakers_and_resets_work_over_a_bridge() -> Result<()> {
    assert_stack_works(BRIDGE)
}

#[test]
#[ignore = "it needs the bonding driver, so `cargo xtask vm` runs it"]
fn breakers_and_resets_work_over_a_bond() -> Result<()> {
    assert_stack_works(BOND)
}

#[test]
#[ignore = "it needs 802.1Q and the bonding driver, so `cargo xtask vm` runs it"]
fn breakers_and_resets_work_over_a_vlan_and_over_one_on_a_bond() -> Result<()> {
    assert_stack_works(VLAN).and_then(|()| assert_stack_works(VLAN_ON_BOND))
}

#[test]
#[ignore = "it needs 802.1Q, so `cargo xtask vm` runs it"]
fn where_tags_are_stripped_the_settings_that_are_named_bring_resets_back() -> Result<()> {
    let lab = stack(["ip link add link port0 name top0 type vlan id 7"; 2])?;
    let rules = rule("main", "tcp/9000", "1/day") + "count = 'connections'\naction = 'reject'";
    let (_listener, to) = (lab.listen(PORT)?, endpoints(SERVERS)[0]);
    let daemon = lab.limiter.start_with(&format!("interfaces = ['{PORT_DEVICE}']\n{rules}"))?;
    assert_eq!(outcomes(&lab.network.client, &[to])?, "P");
    let waiting = Attempt::start(&lab.network.client, None, to)?;
    wait_for("the SYN to be sent again", || Ok((lab.limiter.status()?.reasons["rejected"].packets > 1).then_some(())))?;

    let fix = "ethtool -K PEER gro on txvlan off";
    daemon.assert_logged(&[fix]);
    assert!(lab.limiter.cli(&format!("doctor {PORT_DEVICE}"))?.contains(fix));
    shell(&lab.network.client, &fix.replace("PEER", PORT_DEVICE))?;
    assert!(waiting.finish()?.is_none());
    Ok(())
}

#[test]
#[ignore = "it needs WireGuard, so `cargo xtask vm` runs it"]
fn breakers_and_resets_work_over_wireguard() -> Result<()> {
    let nowhere = Namespace::new()?;
    let keys = [shell(&nowhere, "wg genkey")?, shell(&nowhere, "wg genkey")?].map(|key| key.trim().to_owned());
    let script = |own: &str, other: &str, endpoint| {
        format!(
            "ip link add {TOP} type wireguard
            echo {own} | wg set {TOP} private-key /dev/stdin listen-port 51820 \
            peer $(echo {other} | wg pubkey) endpoint {endpoint}:51820 allowed-ips 0.0.0.0/0,::/0"
        )
    };
    let lab = stack([&script(&keys[0], &keys[1], "192.0.2.2"), &script(&keys[1], &keys[0], "192.0.2.1")])?;
    assert_each_call_takes_one_probe(&lab, TOP)?;
    // Generic XDP looks at bytes 12 and 13, and in these they differ from the server's.
    let strangers = ["203.0.113.9", "3fff:0:9::9"];
    for address in strangers {
        lab.network.client.ip(&format!("address add {address} dev {TOP}"))?;
        lab.network.server.ip(&format!("route add {address} dev {TOP}"))?;
    }
    let (_listener, client) = (lab.listen(PORT)?, &lab.network.client);
    let _daemon = lab.limiter.start(&format!("{TOP} --match tcp --count connections --rate 1/day --action reject"))?;
    for (from, to) in strangers.into_iter().zip(endpoints(SERVERS)) {
        let connects = || anyhow::Ok(Attempt::start(client, Some(ip(from)), to)?.finish()?.is_some());
        assert_eq!([connects()?, connects()?], [true, false]);
    }
    assert_eq!(lab.limiter.status()?.rule("default").packets(), (2, 2));
    Ok(())
}
