//! Replies to what this host starts pass, and nobody else's packets pass for one.

use std::{
    io::{Read, Write},
    net::{IpAddr, Ipv6Addr, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use limiter_tests::{
    namespace::Namespace,
    network::{CLIENT_V4, CLIENT_V6},
    packet::{SERVER_V4, SERVER_V6},
    process::{run, wait_for},
    tcp,
};

use crate::lab::{Lab, PORT, config};

/// All traffic has ten packets a day, and a ban soon after.
pub const TIGHT: &str = "[[rule]]\nname = 'all'\nrate = '10/day'\nban = { after = 20, within = '1h', for = '1h' }\n";

/// Connects from a namespace to a server on the client's side, and gives the near end and the far one.
pub fn dial(lab: &Lab, from: &Namespace, to: impl Into<IpAddr>) -> Result<(TcpStream, TcpStream)> {
    let listener = tcp::listen(&lab.network.client, 0, 8)?;
    let near = tcp::connect(from, (to.into(), listener.local_addr()?.port()))?.context("it was refused")?;
    Ok((near, listener.accept()?.0))
}

/// Sends a megabyte from the second end to the first.
pub fn download((near, far): &(TcpStream, TcpStream)) -> Result<()> {
    thread::scope(|scope| {
        scope.spawn(|| (&*far).write_all(&vec![0; 1 << 20]));
        Ok((&*near).read_exact(&mut vec![0; 1 << 20])?)
    })
}

/// Has `asker` send until `server` gets nothing or `asker` no answer, and counts the answers.
pub fn ask(asker: &UdpSocket, server: &UdpSocket, at: impl Into<IpAddr>, times: usize) -> Result<usize> {
    let to = (at.into(), server.local_addr()?.port());
    [asker, server].iter().try_for_each(|socket| socket.set_read_timeout(Some(Duration::from_millis(500))))?;
    let exchange = || {
        asker.send_to(b"?", to)?;
        server.send_to(b"!", server.recv_from(&mut [0; 8])?.1)?;
        asker.recv(&mut [0; 8])
    };
    Ok((0..times).take_while(|_| exchange().is_ok()).count())
}

#[test]
fn downloads_queries_and_pings_meet_no_rule_and_earn_no_ban() -> Result<()> {
    let (lab, _daemon) = Lab::running(TIGHT)?;
    let (host, far) = (&lab.network.server, lab.network.client.udp(Ipv6Addr::UNSPECIFIED, 0)?);
    for (own, peer) in [(IpAddr::from(SERVER_V4), IpAddr::from(CLIENT_V4)), (SERVER_V6.into(), CLIENT_V6.into())] {
        download(&dial(&lab, host, peer)?)?;
        assert_eq!(ask(&host.udp(own, 0)?, &far, peer, 200)?, 200);
        let pings = run(host.command("ping").args(["-c", "30", "-i", "0.002", "-q", &peer.to_string()]))?.success()?;
        assert!(pings.contains("30 received"), "{pings}");
        // A closed port is an error for a connected socket.
        let socket = host.udp(own, 0)?;
        socket.connect((peer, 9))?;
        wait_for("the error", || Ok(socket.send(b"?").err()))?;
    }
    let status = lab.limiter.status()?;
    assert_eq!((status.dropped.packets, status.lists.bans), (0, 0));
    Ok(())
}

#[test]
fn a_flooder_that_is_answered_is_still_held_and_its_ban_spares_this_host_s_own_calls() -> Result<()> {
    let lab = Lab::new()?;
    // By their ports, the server looks like the client.
    let (server, flooder) = (lab.network.server.udp(SERVER_V4, 45_000)?, lab.network.client.udp(CLIENT_V4, 53)?);
    let _daemon = lab.limiter.start_with(&config(TIGHT))?;
    assert_eq!(ask(&flooder, &server, SERVER_V4, 100)?, 10);
    (0..40).try_for_each(|_| flooder.send_to(b"?", (SERVER_V4, 45_000)).map(drop))?;
    lab.await_listed(&["ban 192.0.2.2"])?;
    assert!(lab.limiter.cli("list")?.contains("spoofable") && lab.limiter.cli("why 192.0.2.2")?.contains("spoofable"));
    download(&dial(&lab, &lab.network.server, CLIENT_V4)?)?;

    let listener = lab.listen(PORT)?;
    let mut stream = lab.connect(SERVER_V6, PORT)??;
    let _accepted = listener.accept()?;
    stream.set_nodelay(true)?;
    wait_for("a ban for the connection", || {
        stream.write_all(&[0; 3000])?;
        Ok(lab.limiter.cli("list")?.contains("for proven connections").then_some(()))
    })
}

#[test]
fn flows_from_before_the_start_and_from_before_a_restart_are_known() -> Result<()> {
    let lab = Lab::new()?;
    let (host, far) = (&lab.network.server, lab.network.client.udp(CLIENT_V4, 5353)?);
    let (older, asker) = (dial(&lab, host, CLIENT_V4)?, host.udp(SERVER_V4, 0)?);
    let (server, flooder) = (host.udp(SERVER_V6, 27_015)?, lab.network.client.udp(CLIENT_V6, 0)?);
    let daemon = lab.limiter.start_with(&config(TIGHT))?;
    // The server answers what it was asked before the start.
    server.send_to(b"!", flooder.local_addr()?)?;
    flooder.recv(&mut [0; 8])?;
    assert_eq!(ask(&flooder, &server, SERVER_V6, 50)?, 10);
    download(&older)?;
    assert_eq!(ask(&asker, &far, CLIENT_V4, 50)?, 50);

    let before = dial(&lab, host, CLIENT_V4)?;
    daemon.kill()?;
    let meanwhile = dial(&lab, host, CLIENT_V4)?;
    let _daemon = lab.limiter.restart()?;
    [older, before, meanwhile].iter().try_for_each(download)?;
    assert_eq!(lab.limiter.status()?.dropped.packets, 1);
    Ok(())
}
