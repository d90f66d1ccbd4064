//! No valid segment is `invalid`.

use std::{
    io::{Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream},
};

use anyhow::{Context, Result};
use limiter_tests::{
    namespace::Namespace,
    network::CLIENT_V4,
    packet::{ACK, Packet, RST, SERVER_V4, SERVER_V6, SYN},
    process::wait_for,
    tcp,
};
use rustix::net::{self, AddressFamily, SendFlags, SocketType, ipproto};

use crate::{
    lab::{Lab, PORT, config, rule},
    replies::download,
};

pub fn no_strays() -> String {
    rule("stray", "tcp", "0/s") + "state = 'invalid'\n"
}

/// Sends a byte each way and closes, the server first, which leaves that in TIME-WAIT.
pub fn converse(mut client: TcpStream, listener: &TcpListener) -> Result<()> {
    client.write_all(b"?")?;
    let mut server = listener.accept()?.0;
    server.read_exact(&mut [0])?;
    server.write_all(b"!")?;
    server.shutdown(Shutdown::Write)?;
    client.read_to_end(&mut Vec::new())?;
    drop(client);
    Ok(server.read_to_end(&mut Vec::new()).map(drop)?)
}

/// Reads one of a namespace's counters of TCP.
pub fn counter(namespace: &Namespace, name: &str) -> Result<u64> {
    let text = namespace.enter(|| Ok(std::fs::read_to_string("/proc/thread-self/net/netstat")?))?;
    let lines: Vec<_> = text.lines().collect();
    let mut pairs = lines.chunks(2).flat_map(|pair| pair[0].split(' ').zip(pair[1].split(' ')));
    Ok(pairs.find(|(key, _)| *key == name).context("there is no such counter")?.1.parse()?)
}

#[test]
fn cookies_time_wait_fast_open_and_older_connections_are_valid_and_strays_are_not() -> Result<()> {
    let lab = Lab::new()?;
    let (client, server) = (&lab.network.client, &lab.network.server);
    // Fast Open for both ends, with no socket option and no cookie.
    [client, server].iter().try_for_each(|side| side.set("ipv4/tcp_fastopen", "0x607"))?;
    let listener = tcp::listen(server, PORT, 16)?;
    let older = lab.connect(SERVER_V4, PORT)??;
    let _daemon = lab.limiter.start_with(&config(&no_strays()))?;
    converse(older, &listener)?;
    let cases = ["1", "2"].into_iter().flat_map(|mode| [(mode, IpAddr::from(SERVER_V4)), (mode, SERVER_V6.into())]);
    for (port, (cookies, to)) in (20_000..).zip(cases) {
        // With one port, each connection follows the last one's TIME-WAIT.
        client.set("ipv4/ip_local_port_range", &format!("{port} {port}"))?;
        server.set("ipv4/tcp_syncookies", cookies)?;
        (0..3).try_for_each(|_| converse(lab.connect(to, PORT)??, &listener))?;
    }
    server.set("ipv4/tcp_syncookies", "1")?;
    let eager = client.enter(|| Ok(net::socket(AddressFamily::INET, SocketType::STREAM, None)?))?;
    net::sendto(
        &eager,
        b"?",
        SendFlags::from_bits_retain(libc::MSG_FASTOPEN as u32),
        &SocketAddr::from((SERVER_V4, PORT)),
    )?;
    converse(eager.into(), &listener)?;
    assert!(counter(server, "SyncookiesRecv")? > 0);
    assert_eq!(counter(server, "TCPFastOpenPassive")?, 1);
    assert_eq!(lab.limiter.status()?.dropped.packets, 0);

    for flags in [ACK, RST, SYN | ACK] {
        lab.wire.send(&Packet::tcp(CLIENT_V4, PORT).source_port(9).flags(flags).bytes(), 10)?;
    }
    assert_eq!(lab.limiter.status()?.dropped.packets, 30);
    Ok(())
}

#[test]
fn a_further_subflow_of_multipath_tcp_is_valid() -> Result<()> {
    let (lab, _daemon) = Lab::running(&no_strays())?;
    let (client, server, address) = (&lab.network.client, &lab.network.server, SocketAddr::from((SERVER_V4, PORT)));
    lab.network.add_client("192.0.2.3".parse()?)?;
    [client, server].iter().try_for_each(|side| side.set("mptcp/enabled", "1"))?;
    client.ip("mptcp endpoint add 192.0.2.3 subflow")?;
    let socket = |side: &Namespace| {
        side.enter(|| Ok(net::socket(AddressFamily::INET, SocketType::STREAM, Some(ipproto::MPTCP))?))
    };
    let (listener, near) = (socket(server)?, socket(client)?);
    net::bind(&listener, &address)?;
    net::listen(&listener, 8)?;
    net::connect(&near, &address)?;
    let ends = (TcpListener::from(listener.try_clone()?).accept()?.0, TcpStream::from(near));
    wait_for("a second subflow", || {
        download(&ends)?;
        Ok((counter(server, "MPJoinAckRx")? > 0).then_some(()))
    })?;
    download(&ends)?;
    assert_eq!(lab.limiter.status()?.dropped.packets, 0);
    Ok(())
}
