//! Counting connections, and refusing them with a reset.

use std::{
    io::{ErrorKind, Read, Write},
    net::IpAddr,
};

use anyhow::Result;
use limiter_tests::{
    instance::Instance,
    network::DEVICE,
    packet::{Packet, SERVER_V4, SERVER_V6},
};

use crate::lab::{Lab, PORT, ip, rule};

#[test]
fn a_rejected_connection_is_refused_at_once_and_open_ones_go_on() -> Result<()> {
    let lab = Lab::new()?;
    let _peer = Instance::receiving_resets(&lab.network.client)?;
    let listener = lab.listen(PORT)?;
    for mode in ["native", "generic"] {
        let flags = "--match tcp/9000 --rate 2/day --count connections --action reject";
        let _daemon = lab.limiter.start(&format!("{DEVICE} --mode {mode} {flags}"))?;
        for server in [IpAddr::from(SERVER_V4), SERVER_V6.into()] {
            let mut open = [lab.connect(server, PORT)??, lab.connect(server, PORT)??];
            assert_eq!(
                lab.connect(server, PORT)?.map_err(|error| error.kind()).err(),
                Some(ErrorKind::ConnectionRefused)
            );
            open.iter_mut().try_for_each(|stream| stream.write_all(&[7; 4000]))?;
            for _ in &open {
                listener.accept()?.0.read_exact(&mut [0; 4000])?;
            }
        }
        // One SYN each: neither client had to try again.
        let status = lab.limiter.status()?;
        assert_eq!((status.rule("default").packets(), status.reasons["rejected"].packets), ((4, 2), 2));
        lab.limiter.cli("detach")?;
    }
    Ok(())
}

#[test]
fn a_limit_on_connections_passes_every_ack() -> Result<()> {
    let (lab, _daemon) = Lab::running(&(rule("main", "tcp/9000", "5/day") + "count = 'connections'"))?;
    lab.inject(&Packet::syn(ip("198.51.100.1"), PORT), 20)?;
    lab.inject(&Packet::tcp(ip("198.51.100.1"), PORT), 1000)?;
    let status = lab.limiter.status()?;
    assert_eq!((status.rule("main").packets(), status.dropped.packets), ((5, 15), 15));
    Ok(())
}

#[test]
fn a_blocked_source_gets_no_reset() -> Result<()> {
    let reject = rule("main", "tcp/9000", "1/day") + "action = 'reject'";
    let (lab, _daemon) = Lab::running(&format!("block = '198.51.100.1'\n{reject}"))?;
    lab.inject(&Packet::syn(ip("198.51.100.1"), PORT), 5)?;
    let reasons = lab.limiter.status()?.reasons;
    assert_eq!((reasons["blocked"].packets, reasons["rejected"].packets), (5, 0));
    Ok(())
}
