//! Kinds of device, and the modes of attaching to them.

use std::net::IpAddr;

use anyhow::Result;
use limiter_tests::{
    daemon::Daemon,
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    packet::Packet,
    traffic::{Sender, Wire},
};

use crate::lab::{Lab, PORT, TEN_A_DAY};

/// Asserts the mode in `status` and in the kernel, for the daemon's only device.
#[track_caller]
fn assert_mode(lab: &Lab, device: &str, mode: &str) -> Result<()> {
    let status = lab.limiter.status()?;
    let modes: Vec<_> = status.interfaces.iter().map(|it| (&*it.name, &*it.mode)).collect();
    assert_eq!(modes, [(device, mode)]);
    let link = lab.network.server.ip(&format!("link show {device}"))?;
    assert!(link.contains(if mode == "native" { " xdp " } else { " xdpgeneric " }), "{link}");
    Ok(())
}

fn assert_fell_back(lab: &Lab, daemon: &Daemon, device: &str) -> Result<()> {
    let log = daemon.log()?;
    assert!(log.contains(device) && log.contains("generic"), "{log}");
    assert_mode(lab, device, "generic")
}

/// Puts the server's end of a second veth into a bridge, `br0`, and returns the wire to it.
fn bridge(lab: &Lab) -> Result<Wire> {
    lab.network.add_veth("port0")?;
    lab.network.server.ip("link add br0 up type bridge")?;
    // The bridge takes the address of its only port, so built frames are for the bridge itself.
    lab.network.server.ip("link set port0 master br0")?;
    Wire::out_of(&lab.network.client, "port0")
}

#[test]
fn each_mode_can_be_asked_for() -> Result<()> {
    for (asked, mode) in [("auto", "native"), ("native", "native"), ("generic", "generic")] {
        let lab = Lab::new()?;
        let _daemon = lab.limiter.start(&format!("{DEVICE} {TEN_A_DAY} --mode {asked}"))?;
        assert_mode(&lab, DEVICE, mode)?;
        assert_eq!((lab.send(CLIENT_V4, 30)?, lab.send(CLIENT_V6, 30)?), (10, 10));
    }
    Ok(())
}

#[test]
fn a_jumbo_mtu_attaches_natively_and_counts_whole_frames() -> Result<()> {
    let lab = Lab::new()?;
    for side in [&lab.network.client, &lab.network.server] {
        side.ip(&format!("link set {DEVICE} mtu 9000"))?;
    }
    let _daemon = lab.limiter.start(&format!("{DEVICE} {TEN_A_DAY}"))?;
    assert_mode(&lab, DEVICE, "native")?;
    for source in [CLIENT_V4.into(), IpAddr::from(CLIENT_V6)] {
        Sender::new(&lab.network.client, source, PORT)?.send(30, 8900)?;
        assert_eq!(lab.sink.receive()?, Some((source, 8900)));
        assert_eq!(lab.sink.count()?, 9);
    }
    assert_eq!(lab.limiter.status()?.rule("default").passed.bytes, 10 * (8928 + 8948));
    Ok(())
}

#[test]
fn a_bridge_falls_back_to_generic_mode_and_says_so() -> Result<()> {
    let lab = Lab::new()?;
    let wire = bridge(&lab)?;
    let daemon = lab.limiter.start(&format!("br0 {TEN_A_DAY}"))?;
    assert_fell_back(&lab, &daemon, "br0")?;
    wire.send(&Packet::udp(CLIENT_V4, PORT).bytes(), 30)?;
    assert_eq!(lab.sink.count()?, 10);
    Ok(())
}

#[test]
fn a_tun_device_falls_back_to_generic_mode_and_says_so() -> Result<()> {
    let lab = Lab::new()?;
    let tun = Wire::tun(&lab.network.server, "tun0")?;
    let daemon = lab.limiter.start(&format!("tun0 {TEN_A_DAY}"))?;
    assert_fell_back(&lab, &daemon, "tun0")?;
    for packet in [Packet::udp(CLIENT_V4, PORT), Packet::udp(CLIENT_V6, PORT)] {
        tun.send(&packet.no_ethernet().bytes(), 30)?;
        assert_eq!(lab.sink.count()?, 10);
    }
    Ok(())
}

#[test]
fn native_mode_fails_with_the_reason_where_there_is_none() -> Result<()> {
    let lab = Lab::new()?;
    let _wires = (bridge(&lab)?, Wire::tun(&lab.network.server, "tun0")?);
    for device in ["br0", "tun0"] {
        let outcome = lab.limiter.attempt(&format!("run {device} {TEN_A_DAY} --mode native"))?;
        outcome.assert_fails(1, &[device, "native", "--mode generic"]);
        assert_eq!(lab.network.server.xdp_program(device)?, None);
    }
    Ok(())
}

#[test]
fn a_source_has_one_allowance_across_devices_with_and_without_ethernet() -> Result<()> {
    let lab = Lab::new()?;
    lab.network.add_veth("veth1")?;
    let second = Wire::out_of(&lab.network.client, "veth1")?;
    let tun = Wire::tun(&lab.network.server, "tun0")?;
    let _daemon = lab.limiter.start(&format!("{DEVICE} veth1 tun0 {TEN_A_DAY}"))?;
    for packet in [Packet::udp(CLIENT_V4, PORT), Packet::udp(CLIENT_V6, PORT)] {
        assert_eq!(lab.inject(&packet, 3)?, 3);
        second.send(&packet.bytes(), 3)?;
        assert_eq!(lab.sink.count()?, 3);
        tun.send(&packet.clone().no_ethernet().bytes(), 30)?;
        assert_eq!(lab.sink.count()?, 4);
        assert_eq!(lab.inject(&packet, 3)?, 0);
    }
    Ok(())
}
