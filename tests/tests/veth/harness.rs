//! The other tests mean something only if, with no limiter, everything that they send arrives.

use std::net::IpAddr;

use anyhow::Result;
use limiter_tests::{
    network::{CLIENT_V4, CLIENT_V6, DEVICE, Network},
    packet::{Extension::*, Packet},
    traffic::{Sender, Sink, Wire},
};

#[test]
fn with_no_limiter_every_form_of_packet_arrives() -> Result<()> {
    let network = Network::new()?;
    let sink = Sink::new(&network.server, 9000)?;
    let wire = Wire::out_of(&network.client, DEVICE)?;
    let tun = Wire::tun(&network.server, "tun0")?;
    for source in [IpAddr::from(CLIENT_V4), CLIENT_V6.into()] {
        Sender::new(&network.client, source, 9000)?.send(100, 10)?;
        assert_eq!(sink.count()?, 100);

        let plain = Packet::udp(source, 9000).payload(33);
        let dressed = match source {
            IpAddr::V4(_) => plain.clone().options(10),
            IpAddr::V6(_) => plain.clone().extensions(&[HopByHop, Routing, Fragment, DestinationOptions]),
        };
        for packet in [plain.clone(), plain.clone().vlans(1), plain.clone().vlans(2), dressed] {
            wire.send(&packet.bytes(), 1)?;
            assert_eq!(sink.receive()?, Some((source, 33)), "{packet:?}");
        }
        tun.send(&plain.no_ethernet().bytes(), 1)?;
        assert_eq!(sink.receive()?, Some((source, 33)));
    }
    Ok(())
}
