//! The host's interfaces and addresses change under a running daemon.

use anyhow::Result;
use limiter_tests::{
    namespace::Namespace,
    network::{CLIENT_V4, DEVICE},
    packet::Packet,
    process::wait_for,
    traffic::Wire,
};

use crate::lab::{Lab, PORT, config, ip, ten_a_day};

/// A second veth. The first has the server's addresses, and so stays.
const SPARE: &str = "veth1";

fn with_spare() -> Result<Lab> {
    let lab = Lab::new()?;
    lab.network.add_veth(SPARE)?;
    lab.limiter.write("limiter.toml", &config(&ten_a_day()).replace(DEVICE, &format!("{DEVICE}\", \"{SPARE}")))?;
    Ok(lab)
}

/// How many of `count` packets arrive that leave the client by `device`.
fn send_by(lab: &Lab, device: &str, count: u64) -> Result<u64> {
    Wire::out_of(&lab.network.client, device)?.send(&Packet::udp(CLIENT_V4, PORT).bytes(), count)?;
    lab.sink.count()
}

/// Waits for `status` to give the last interface this name and mode.
fn await_mode(lab: &Lab, name: &str, mode: &str) -> Result<()> {
    wait_for(&format!("{name} to be {mode}"), || {
        Ok(lab.limiter.status()?.interfaces.pop().filter(|last| last.name == name && last.mode == mode).map(drop))
    })
}

fn bring_up(lab: &Lab, name: &str, peer: &str) -> Result<()> {
    lab.network.server.ip(&format!("link set {name} up"))?;
    [(&lab.network.server, name), (&lab.network.client, peer)].into_iter().try_for_each(|(side, name)| {
        wait_for("the veth to come up", || {
            Ok(side.ip(&format!("link show {name}"))?.contains("state UP").then_some(()))
        })
    })
}

#[test]
fn an_interface_that_goes_down_takes_changes_and_comes_up_limited() -> Result<()> {
    let lab = with_spare()?;
    let daemon = lab.limiter.restart()?;
    assert_eq!(send_by(&lab, SPARE, 4)?, 4);
    lab.network.server.ip(&format!("link set {SPARE} down"))?;
    lab.limiter.cli("set other --match tcp --rate 1/s --algorithm sliding-window")?;
    daemon.kill()?;
    let _daemon = lab.limiter.restart()?;
    bring_up(&lab, SPARE, SPARE)?;
    assert_eq!(send_by(&lab, SPARE, 30)?, 6);
    Ok(())
}

#[test]
fn a_renamed_interface_stays_limited_until_another_takes_its_name() -> Result<()> {
    let lab = with_spare()?;
    let _daemon = lab.limiter.restart()?;
    assert_eq!(send_by(&lab, SPARE, 4)?, 4);
    for side in [&lab.network.server, &lab.network.client] {
        side.ip(&format!("link set {SPARE} down"))?;
        side.ip(&format!("link set {SPARE} name wan0"))?;
        side.ip("link set wan0 up")?;
    }
    bring_up(&lab, "wan0", "wan0")?;
    await_mode(&lab, "wan0", "native")?;
    lab.limiter.cli("reload")?;
    assert_eq!(send_by(&lab, "wan0", 3)?, 3);

    lab.network.add_veth(SPARE)?;
    await_mode(&lab, SPARE, "native")?;
    assert_eq!((send_by(&lab, SPARE, 30)?, send_by(&lab, "wan0", 30)?), (3, 30));
    Ok(())
}

#[test]
fn a_deleted_interface_holds_up_no_change_and_is_limited_again_with_its_state() -> Result<()> {
    let lab = with_spare()?;
    let daemon = lab.limiter.restart()?;
    for round in 1..=3 {
        assert_eq!(send_by(&lab, SPARE, 2)?, 2);
        lab.network.server.ip(&format!("link delete {SPARE}"))?;
        await_mode(&lab, SPARE, "detached")?;
        lab.limiter.cli(&format!("block 198.51.100.{round}"))?;
        lab.limiter.cli("reload")?;
        lab.network.add_veth(SPARE)?;
        await_mode(&lab, SPARE, "native")?;
    }
    assert_eq!(send_by(&lab, SPARE, 30)?, 4);
    daemon.assert_logged(&["veth1 is gone", "limiting veth1"]);
    let links = std::fs::read_dir(lab.limiter.pins())?.flatten();
    assert_eq!(links.filter(|pin| pin.file_name().to_string_lossy().starts_with("link-")).count(), 2);
    Ok(())
}

#[test]
fn an_interface_that_comes_back_unfit_says_why_and_holds_up_no_change() -> Result<()> {
    let lab = with_spare()?;
    let daemon = lab.limiter.start("--config limiter.toml --mode native")?;
    lab.network.server.ip(&format!("link delete {SPARE}"))?;
    lab.network.server.ip(&format!("link add {SPARE} type bridge"))?;
    daemon.await_logged("veth1 cannot run XDP in native mode")?;
    lab.limiter.cli("block 198.51.100.1")?;
    lab.limiter.cli("reload")?;
    assert_eq!(lab.probe("198.51.100.1 198.51.100.2")?, "DP");
    assert!(lab.limiter.cli("status")?.contains("cannot run XDP in native mode"));

    lab.network.server.ip(&format!("link delete {SPARE}"))?;
    lab.network.add_veth(SPARE)?;
    await_mode(&lab, SPARE, "native")?;
    assert_eq!(send_by(&lab, SPARE, 30)?, 10);
    Ok(())
}

#[test]
fn an_interface_that_leaves_for_another_namespace_leaves_the_program_behind() -> Result<()> {
    let (lab, elsewhere) = (with_spare()?, Namespace::new()?);
    let daemon = lab.limiter.restart()?;
    lab.network.server.ip(&format!("link set {SPARE} netns {}", elsewhere.path()))?;
    wait_for("the program to go", || Ok(elsewhere.xdp_program(SPARE)?.is_none().then_some(())))?;
    daemon.await_logged("veth1 is gone")?;
    elsewhere.ip(&format!("link set {SPARE} netns {}", lab.network.server.path()))?;
    bring_up(&lab, SPARE, SPARE)?;
    await_mode(&lab, SPARE, "native")?;
    assert_eq!(send_by(&lab, SPARE, 30)?, 10);
    Ok(())
}

#[test]
fn an_interface_that_is_missing_at_the_start_holds_up_no_other_and_is_taken_up_when_it_comes() -> Result<()> {
    let lab = with_spare()?;
    lab.limiter.restart()?.kill()?;
    assert_eq!(lab.send(CLIENT_V4, 4)?, 4);
    lab.network.server.ip(&format!("link delete {SPARE}"))?;
    let daemon = lab.limiter.restart()?;
    daemon.assert_logged(&["warning: there is no interface named \"veth1\" yet, only lo, veth0"]);
    await_mode(&lab, SPARE, "detached")?;
    assert_eq!(lab.send(CLIENT_V4, 3)?, 3);
    lab.network.add_veth(SPARE)?;
    await_mode(&lab, SPARE, "native")?;
    assert_eq!(send_by(&lab, SPARE, 30)?, 3);

    // Whoever reloads is there to see the error.
    lab.limiter.write("limiter.toml", "interfaces = ['veth0', 'veht1']")?;
    lab.limiter.attempt("reload")?.assert_fails(1, &["no interface named \"veht1\"", "fix"]);
    Ok(())
}

#[test]
fn a_daemon_whose_only_interface_and_metrics_address_come_late_waits_for_both() -> Result<()> {
    for address in ["198.51.100.1", "3fff::1"] {
        let (lab, metrics) = (Lab::new()?, std::net::SocketAddr::new(ip(address), 9640));
        let _daemon =
            lab.limiter.start_with(&format!("interfaces = '{SPARE}'\nmetrics = '{metrics}'{}", ten_a_day()))?;
        lab.network.add_veth(SPARE)?;
        lab.network.server.ip(&format!("address add {address} dev lo"))?;
        await_mode(&lab, SPARE, "native")?;
        assert_eq!(send_by(&lab, SPARE, 30)?, 10);
        wait_for("the metrics", || limiter_tests::tcp::connect(&lab.network.server, metrics))?;
    }
    Ok(())
}

#[test]
fn a_new_mtu_changes_no_limit() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    for (mtu, sent, arrived) in [(9000, 4, 4), (1280, 3, 3), (9000, 30, 3)] {
        for side in [&lab.network.client, &lab.network.server] {
            side.ip(&format!("link set {DEVICE} mtu {mtu}"))?;
        }
        lab.limiter
            .cli(&format!("set other --match tcp --rate 1/s --algorithm sliding-window --cells {}", 10 + sent))?;
        assert_eq!(lab.inject(&Packet::udp(CLIENT_V4, PORT).payload(mtu - 28), sent)?, arrived);
    }
    Ok(())
}

#[test]
fn blocks_spare_the_addresses_and_the_gateway_that_the_host_has_now() -> Result<()> {
    let (lab, _daemon) = Lab::running("block = '198.51.100.0/24'")?;
    // The stack drops a packet from its own address, so only the counters show what the limiter did.
    let await_blocked = |sources: [&str; 2], expected: [u64; 2]| {
        let blocked = |source| {
            let before = lab.limiter.status()?.dropped.packets;
            lab.inject(&Packet::udp(ip(source), PORT), 1)?;
            anyhow::Ok(lab.limiter.status()?.dropped.packets - before)
        };
        wait_for(
            "the blocks to follow",
            || Ok(([blocked(sources[0])?, blocked(sources[1])?] == expected).then_some(())),
        )
    };
    let change = |words: &str| lab.network.server.ip(&format!("{words} dev {DEVICE}"));
    change("address add 198.51.100.1/32")?;
    change("route add default via 198.51.100.253 onlink")?;
    await_blocked(["198.51.100.1", "198.51.100.253"], [0, 0])?;
    change("route replace default via 198.51.100.254 onlink")?;
    await_blocked(["198.51.100.253", "198.51.100.254"], [1, 0])?;
    change("address add 198.51.100.2/32")?;
    change("address delete 198.51.100.1/32")?;
    await_blocked(["198.51.100.1", "198.51.100.2"], [1, 0])
}
