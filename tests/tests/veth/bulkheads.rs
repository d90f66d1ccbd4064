//! Caps on a service's open connections.

use std::{
    io::{ErrorKind, Read, Write},
    net::{IpAddr, Shutdown, TcpListener, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result};
use limiter_tests::{
    http::{self, OK, Server},
    instance::CONFIG,
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    packet::{ACK, FIN, Packet, RST, SERVER_V4, SERVER_V6},
    process::wait_for,
    tcp::{self, Attempt},
};

use crate::{
    calls::service,
    lab::{Lab, PORT, config, ip, spoofed},
};

fn api(keys: &str) -> String {
    service("api", "tcp/9000") + keys
}

fn call_from(lab: &Lab, from: IpAddr) -> Result<Option<TcpStream>> {
    let server: IpAddr = if from.is_ipv4() { SERVER_V4.into() } else { SERVER_V6.into() };
    Attempt::start(&lab.network.client, Some(from), (server, PORT))?.finish()
}

/// The client's and the server's end of a connection that must be let in.
fn hold(lab: &Lab, listener: &TcpListener, from: impl Into<IpAddr>) -> Result<(TcpStream, TcpStream)> {
    Ok((call_from(lab, from.into())?.context("it was refused")?, listener.accept()?.0))
}

#[test]
fn a_source_with_one_place_gets_it_back_when_its_connection_closes() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&api("max_connections_per_source = 1"))?;
    let (listener, other) = (lab.listen(PORT)?, ip("192.0.2.3"));
    lab.network.add_client(other)?;
    let _other = hold(&lab, &listener, other)?;
    for source in [IpAddr::from(CLIENT_V4), CLIENT_V6.into()] {
        let first = hold(&lab, &listener, source)?;
        assert!(call_from(&lab, source)?.is_none());
        drop(first);
        let _second = (wait_for("the place", || call_from(&lab, source))?, listener.accept()?);
        assert!(call_from(&lab, source)?.is_none());
    }
    Ok(())
}

#[test]
fn the_total_counts_what_the_server_holds_however_connections_end() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&api("max_connections = 2"))?;
    let listener = lab.listen(PORT)?;
    let _other = hold(&lab, &listener, CLIENT_V6)?;
    /// Ends a connection from one side, and gives the end that stays open.
    type Ending = fn(TcpStream, TcpStream) -> Result<Option<TcpStream>>;
    let endings: [Ending; 3] = [
        |client, server| tcp::abort(server).map(|()| Some(client)),
        |client, server| tcp::abort(client).map(|()| Some(server)),
        |client, _server| Ok(Some(client)),
    ];
    let mut kept = Vec::new();
    for end in endings {
        let (client, (server, _)) = (lab.await_place()?, listener.accept()?);
        assert!(lab.call()?.is_none());
        kept.push(end(client, server)?);
    }

    // A connection that only the client has closed still costs the server a thread.
    let (client, (mut server, _)) = (lab.await_place()?, listener.accept()?);
    client.shutdown(Shutdown::Write)?;
    assert_eq!(server.read(&mut [0])?, 0);
    assert!(lab.call()?.is_none());
    assert_eq!(lab.limiter.status()?.breaker("api").state, "closed");
    Ok(())
}

#[test]
fn spoofed_fins_and_resets_free_no_place() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&api("max_connections = 1"))?;
    let (mut client, mut server) = hold(&lab, &lab.listen(PORT)?, CLIENT_V4)?;
    let _listener = lab.listen(PORT)?;
    for flags in [FIN, FIN | ACK, RST, RST | ACK] {
        lab.wire
            .send(&Packet::tcp(CLIENT_V4, PORT).source_port(client.local_addr()?.port()).flags(flags).bytes(), 3)?;
        assert!(lab.call()?.is_none());
    }
    client.write_all(b"still here")?;
    server.read_exact(&mut [0; 10])?;
    Ok(())
}

#[test]
fn handshakes_that_never_finish_and_stray_segments_take_no_place() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&api("max_connections = 2\nmax_connections_per_source = 2"))?;
    let listener = lab.listen(PORT)?;
    // The answers go to a router that is not there, so the server keeps each handshake.
    lab.network.server.ip(&format!("neighbour replace 192.0.2.77 lladdr 02:00:00:00:00:77 dev {DEVICE}"))?;
    lab.network.server.ip("route add 100.64.0.0/10 via 192.0.2.77")?;
    for n in 0..100 {
        lab.wire.send(&Packet::syn(spoofed(n), PORT).bytes(), 1)?;
        lab.wire.send(&Packet::tcp(spoofed(n), PORT).bytes(), 1)?;
        lab.wire.send(&Packet::tcp(CLIENT_V4, PORT).source_port(2000 + n as u16).bytes(), 1)?;
    }
    let _held = [(lab.await_place()?, listener.accept()?), (lab.await_place()?, listener.accept()?)];
    assert!(lab.call()?.is_none());
    Ok(())
}

#[test]
fn a_burst_of_handshakes_in_flight_cannot_overshoot_with_or_without_cookies() -> Result<()> {
    const BURST: u64 = 40;
    for (cap, cookies) in [("max_connections", "1"), ("max_connections_per_source", "1"), ("max_connections", "2")] {
        let (lab, _daemon, _peer) = Lab::refusing(&api(&format!("{cap} = 5")))?;
        let (listener, client, server) = (lab.listen(PORT)?, &lab.network.client, &lab.network.server);
        server.set("ipv4/tcp_syncookies", cookies)?;
        // The server's answers queue up until it learns where the client is, so every SYN finds the service empty.
        client.set("ipv4/conf/all/arp_ignore", "8")?;
        server.ip(&format!("neighbour delete {CLIENT_V4} dev {DEVICE}"))?;
        let attempts =
            (0..BURST).map(|_| Attempt::start(client, None, (SERVER_V4, PORT))).collect::<Result<Vec<_>>>()?;
        wait_for("the SYNs", || Ok((lab.limiter.status()?.passed.packets >= BURST).then_some(())))?;
        server.ip(&format!("neighbour replace {CLIENT_V4} lladdr 02:00:00:00:00:02 dev {DEVICE}"))?;

        let streams = attempts.into_iter().map(Attempt::finish).collect::<Result<Vec<_>>>()?;
        let accepted = (0..5).map(|_| Ok(listener.accept()?.0)).collect::<Result<Vec<_>>>()?;
        accepted.iter().try_for_each(|mut stream| stream.write_all(b"!"))?;
        let mut served = 0;
        for mut stream in streams.iter().flatten() {
            match stream.read(&mut [0]) {
                Ok(length) => served += length,
                Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{cap}, cookies {cookies}"),
            }
        }
        listener.set_nonblocking(true)?;
        assert!(served == 5 && listener.accept().is_err(), "{served} served under {cap}, cookies {cookies}");
    }
    Ok(())
}

#[test]
fn the_count_takes_in_older_connections_and_outlives_the_daemon() -> Result<()> {
    let (lab, daemon, _peer) = Lab::refusing("")?;
    let listener = lab.listen(PORT)?;
    let mut held = vec![hold(&lab, &listener, CLIENT_V4)?, hold(&lab, &listener, CLIENT_V6)?];
    for cap in [3, 4] {
        lab.limiter.write(CONFIG, &config(&api(&format!("max_connections = {cap}"))))?;
        lab.limiter.cli("reload")?;
        held.push(hold(&lab, &listener, CLIENT_V4)?);
        assert!(lab.call()?.is_none());
    }

    daemon.kill()?;
    assert!(lab.call()?.is_none());
    held.swap_remove(0);
    held.push((lab.await_place()?, listener.accept()?.0));
    let _daemon = lab.limiter.restart()?;
    assert!(lab.call()?.is_none());
    held.swap_remove(1);
    let _last = (lab.await_place()?, listener.accept()?);
    assert!(lab.call()?.is_none());
    Ok(())
}

#[test]
fn thousands_of_short_connections_pass_a_cap_of_a_hundred() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&api("max_connections = 100\nmax_connections_per_source = 100"))?;
    let _server = Server::start(&lab.network.server, PORT, 2, |_| OK)?;
    let get = |_: &u32| http::get((SERVER_V4, PORT), "/", Duration::from_secs(30));
    assert_eq!(lab.network.client.enter(|| Ok((0..5000).take_while(get).count()))?, 5000);
    assert_eq!(lab.limiter.status()?.breaker("api").refused, 0);
    Ok(())
}

#[test]
fn a_source_with_no_connection_takes_a_slot_of_one_with_many() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&api("max_connections = 100"))?;
    lab.network.add_internet()?;
    let (listener, source) = (lab.listen(PORT)?, |n: u32| ip(&format!("198.18.0.{n}")));
    let held = (0..100).map(|n| hold(&lab, &listener, source(1 + n % 50))).collect::<Result<Vec<_>>>()?;
    let visit = |n| Ok::<_, anyhow::Error>((wait_for("a slot", || call_from(&lab, source(n)))?, listener.accept()?));
    let _visitors = (100..120).map(visit).collect::<Result<Vec<_>>>()?;
    assert!(call_from(&lab, source(1))?.is_none());
    let closed = || held.iter().filter(|(_, server)| server.peer_addr().is_err()).count();
    wait_for("twenty connections to make room", || Ok((closed() == 20).then_some(())))?;
    assert!((0..50).all(|n| held[n].1.peer_addr().is_ok() || held[n + 50].1.peer_addr().is_ok()));
    Ok(())
}

#[test]
fn a_handshake_cannot_be_completed_in_fragments_or_kept_by_half_closing() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&api("max_connections = 1"))?;
    lab.network.add_internet()?;
    let listener = lab.listen(PORT)?;
    lab.wire.send(&Packet::syn(spoofed(1), PORT).bytes(), 1)?;
    lab.wire.send(&Packet::tcp(spoofed(1), PORT).payload(4).first_fragment().bytes(), 1)?;
    assert_eq!(lab.limiter.status()?.breaker("api").refused, 1);

    let (mut client, server) = hold(&lab, &listener, CLIENT_V4)?;
    server.shutdown(Shutdown::Write)?;
    assert_eq!(client.read(&mut [0])?, 0);
    assert!((0..50).all(|_| lab.limiter.status().is_ok() && lab.call().is_ok_and(|call| call.is_none())));
    Ok(())
}
