//! Forms of packet, judged by what the host's own stack then accepts.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use limiter_tests::{
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    packet::{Extension::*, Packet, SERVER_V4, SERVER_V6},
    process::wait_for,
    traffic::{Sender, Sink},
};

use crate::lab::{Lab, PORT, TEN_A_DAY, ip, spoofed, ten_a_day};

const CLIENTS: [IpAddr; 2] = [IpAddr::V4(CLIENT_V4), IpAddr::V6(CLIENT_V6)];

#[test]
fn tags_options_and_extension_headers_share_the_plain_bucket() -> Result<()> {
    let (v4, v6) = (Packet::udp(CLIENT_V4, PORT), Packet::udp(CLIENT_V6, PORT));
    let families = [
        [v4.clone().vlans(1), v4.clone().vlans(2), v4.clone().options(10), v4],
        [
            v6.clone().vlans(2),
            v6.clone().extensions(&[HopByHop, DestinationOptions]),
            v6.clone().extensions(&[Routing, Fragment]),
            v6,
        ],
    ];
    for mode in ["native", "generic"] {
        let lab = Lab::new()?;
        let _daemon = lab.limiter.start(&format!("{DEVICE} {TEN_A_DAY} --mode {mode}"))?;
        for forms in &families {
            let arrivals = forms.iter().map(|form| lab.inject(form, 3));
            assert_eq!(arrivals.collect::<Result<Vec<_>>>()?, [3, 3, 3, 1], "{mode} {forms:?}");
            forms.iter().try_for_each(|form| lab.wire.send(&form.bytes(), 3))?;
            assert_eq!(lab.sink.count()?, 0, "{mode} {forms:?}");
        }
    }
    Ok(())
}

#[test]
fn a_fragmented_datagram_to_a_port_with_no_rule_is_delivered() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    let other = Sink::new(&lab.network.server, PORT + 1)?;
    for source in CLIENTS {
        assert_eq!(lab.send(source, 20)?, 10);
        Sender::new(&lab.network.client, source, PORT + 1)?.send(20, 4000)?;
        assert_eq!(other.receive()?, Some((source, 4000)));
        assert_eq!(other.count()?, 19);
    }
    Ok(())
}

#[test]
fn a_fragmented_datagram_passes_or_is_dropped_whole_and_each_fragment_counts() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    for source in CLIENTS {
        Sender::new(&lab.network.client, source, PORT)?.send(15, 4000)?;
        assert_eq!(lab.sink.count()?, 3);
    }
    assert_eq!(lab.limiter.status()?.rule("main").packets(), (18, 72));
    Ok(())
}

#[test]
fn neither_a_flooder_nor_orphans_cost_another_client_its_fragmented_datagrams() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    let other = Sink::new(&lab.network.server, PORT + 1)?;
    let pools: [fn(u32) -> IpAddr; 2] = [|n| spoofed(n).into(), |n| ip(&format!("2001:db8:{n:x}::1"))];
    for (source, spoofed) in CLIENTS.into_iter().zip(pools) {
        let datagram = |id| Packet::udp(source, PORT + 1).payload(8000).id(id);
        let reversed = |id| datagram(id).fragments().iter().rev().try_for_each(|part| lab.wire.send(&part.bytes(), 1));
        reversed(0)?;
        for n in 1..=3000 {
            let flood = Packet::udp(spoofed(1), PORT).payload(8000).id(n as u16).fragments();
            let orphan = Packet::udp(spoofed(n), PORT).payload(1400).later_fragment();
            flood.iter().chain([&orphan]).try_for_each(|part| lab.wire.send(&part.bytes(), 1))?;
        }
        (1..=20).try_for_each(reversed)?;
        Sender::new(&lab.network.client, source, PORT + 1)?.send(20, 8000)?;
        assert_eq!(other.count()?, 41);
    }
    Ok(())
}

#[test]
fn a_neighbour_over_its_limit_still_finds_the_host() -> Result<()> {
    let lab = Lab::new()?;
    let _daemon = lab.limiter.start(&format!("{DEVICE} --rate 10/day"))?;
    for (source, server) in CLIENTS.into_iter().zip([IpAddr::V4(SERVER_V4), SERVER_V6.into()]) {
        assert_eq!(lab.send(source, 20)?, 10);
        lab.network.client.ip(&format!("neighbour delete {server} dev {DEVICE}"))?;
        assert_eq!(lab.send(source, 1)?, 0);
        wait_for("the host to answer its neighbour", || {
            let entry = lab.network.client.ip(&format!("neighbour show {server}"))?;
            ensure!(!entry.contains("FAILED"), "{entry}");
            Ok(entry.contains("lladdr").then_some(()))
        })?;
    }
    Ok(())
}

#[test]
fn a_packet_that_is_cut_short_is_dropped_under_its_own_reason() -> Result<()> {
    let (lab, _daemon) = Lab::running(&ten_a_day())?;
    let frame = Packet::udp(CLIENT_V4, PORT).bytes();
    lab.wire.send(&frame[..14 + 20 + 2], 777)?;
    assert_eq!(lab.sink.count()?, 0);
    let status = lab.limiter.status()?;
    assert_eq!((status.dropped.packets, status.rule("main").packets()), (777, (0, 0)));
    assert!(status.reasons.values().any(|count| count.packets == 777), "{status:?}");
    Ok(())
}
