//! Services behind DNAT, and containers that call out.

use std::{
    net::{Ipv4Addr, Shutdown, TcpListener},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use limiter_tests::{
    instance::Instance,
    network::{CLIENT_V4, DEVICE},
    packet::{Packet, RST, SERVER_V4},
    process::{run, wait_for},
    tcp::{self, Attempt},
};

use crate::{
    calls::service,
    cookies::always,
    lab::{Lab, PORT, config, rule, spoofed},
    replies::{TIGHT, ask, dial, download},
    states::{converse, counter, no_strays},
};

#[test]
fn a_container_s_replies_pass_also_on_connections_from_before_the_start() -> Result<()> {
    let lab = Lab::new()?;
    let container = lab.network.add_container(PORT, 80)?;
    let older = dial(&lab, &container, CLIENT_V4)?;
    let _daemon = lab.limiter.start_with(&config(TIGHT))?;
    [older, dial(&lab, &container, CLIENT_V4)?].iter().try_for_each(download)?;
    let asker = container.udp(Ipv4Addr::UNSPECIFIED, 0)?;
    assert_eq!(ask(&asker, &lab.network.client.udp(CLIENT_V4, 53)?, CLIENT_V4, 100)?, 100);
    assert_eq!(lab.limiter.status()?.dropped.packets, 0);
    Ok(())
}

#[test]
fn forwarded_connections_are_valid_and_counted_through_a_flood_beside_a_proxy_s_listener() -> Result<()> {
    let lab = Lab::new()?;
    let _peer = Instance::receiving_resets(&lab.network.client)?;
    lab.network.add_internet()?;
    let (container, _proxy) = (lab.network.add_container(PORT, 80)?, lab.listen(PORT)?);
    lab.network.server.set("ipv4/tcp_syncookies", "2")?;
    let listener = tcp::listen(&container, 80, 8)?;
    let older = lab.connect(SERVER_V4, PORT)??;
    let total = rule("total", "tcp/9000", "100/day") + "count = 'connections'\nper = 'total'\n";
    let _daemon = lab.limiter.start_with(&config(&(total + &no_strays())))?;
    converse(older, &listener)?;
    converse(lab.connect(SERVER_V4, PORT)??, &listener)?;
    lab.limiter.cli("set syns --match tcp/9000 --count connections --rate 0/s --action challenge")?;
    (0..100).try_for_each(|n| lab.wire.send(&Packet::syn(spoofed(n), PORT).bytes(), 1))?;
    (0..3).try_for_each(|_| converse(lab.connect(SERVER_V4, PORT)??, &listener))?;
    let status = lab.limiter.status()?;
    assert_eq!((status.rule("total").passed.packets, status.rule("stray").limited.packets), (4, 0));
    Ok(())
}

#[test]
fn a_client_reaches_a_flooded_container_by_a_cookie_from_xdp() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&(always() + &no_strays()))?;
    lab.network.add_internet()?;
    let (container, proxy) = (lab.network.add_container(PORT, 80)?, lab.listen(PORT)?);
    let (listener, mut sources) = (tcp::listen(&container, 80, 8)?, (0..).map(spoofed));
    converse(lab.connect(SERVER_V4, PORT)??, &listener)?;
    let challenged = || Ok::<_, anyhow::Error>(lab.limiter.status()?.reasons["challenged"].packets);
    wait_for("a cookie", || {
        sources.by_ref().take(20).try_for_each(|source| lab.wire.send(&Packet::syn(source, PORT).bytes(), 1))?;
        Ok((challenged()? > 0).then_some(()))
    })?;
    let before = challenged()?;
    (0..3).try_for_each(|_| converse(lab.connect(SERVER_V4, PORT)??, &listener))?;
    assert_eq!((challenged()? - before, counter(&container, "SyncookiesRecv")?), (3, 3));
    assert_eq!(lab.limiter.status()?.rule("stray").limited.packets, 0);

    // Once the port is no longer forwarded, the cookies are those of the listener that has it then.
    run(lab.network.server.command("nft").arg("flush chain ip nat in"))?.success()?;
    drop(proxy);
    let own = tcp::listen(&lab.network.server, PORT, 8)?;
    wait_for("a cookie of its own", || {
        sources.by_ref().take(20).try_for_each(|source| lab.wire.send(&Packet::syn(source, PORT).bytes(), 1))?;
        let (before, _client) = (counter(&lab.network.server, "SyncookiesRecv")?, lab.connect(SERVER_V4, PORT)?);
        Ok((counter(&lab.network.server, "SyncookiesRecv")? > before).then_some(()))
    })?;
    Ok(own.accept().map(drop)?)
}

#[test]
fn a_container_s_cap_counts_older_connections_heeds_no_false_reset_and_still_serves_a_newcomer() -> Result<()> {
    let lab = Lab::new()?;
    let _peer = Instance::receiving_resets(&lab.network.client)?;
    let listener = tcp::listen(&lab.network.add_container(PORT, 80)?, 80, 8)?;
    let _older = (lab.connect(SERVER_V4, PORT)??, listener.accept()?);
    let _daemon = lab.limiter.start_with(&config(&capped()))?;
    let second = (lab.call()?.context("it was refused")?, listener.accept()?);
    assert!(lab.call()?.is_none());

    let port = second.0.local_addr()?.port();
    lab.wire.send(&Packet::tcp(CLIENT_V4, PORT).source_port(port).flags(RST).bytes(), 1)?;
    thread::sleep(Duration::from_millis(100));
    assert!(lab.call()?.is_none());

    let newcomer = Ipv4Addr::new(192, 0, 2, 77).into();
    lab.network.add_client(newcomer)?;
    let attempt =
        || Attempt::start(&lab.network.client, Some(newcomer), (SERVER_V4, PORT))?.within(Duration::from_secs(1));
    converse(wait_for("a loan", || Ok(attempt().unwrap_or(None)))?, &listener)
}

/// Shows that a cap of two holds, also against a server that half-closes, and gives a slot back.
fn holds_two(lab: &Lab, listener: &TcpListener) -> Result<()> {
    let hold = || Ok::<_, anyhow::Error>((lab.call()?.context("it was refused")?, listener.accept()?.0));
    let (first, second) = (hold()?, hold()?);
    assert!(lab.call()?.is_none());
    second.1.shutdown(Shutdown::Write)?;
    thread::sleep(Duration::from_millis(100));
    assert!(lab.call()?.is_none());
    drop(first);
    let _third = (wait_for("the slot", || lab.call())?, listener.accept()?);
    assert!(lab.call()?.is_none());
    Ok(())
}

fn capped() -> String {
    service("api", "tcp/9000") + "max_connections = 2\n"
}

#[test]
fn a_cap_and_a_breaker_hold_for_a_container() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&capped())?;
    let listener = tcp::listen(&lab.network.add_container(PORT, 80)?, 80, 8)?;
    holds_two(&lab, &listener)?;
    let _held = lab.await_place()?;
    lab.limiter.cli("breaker api open")?;
    assert!(lab.call()?.is_none() && lab.limiter.status()?.reasons["breaker_open"].packets == 1);
    Ok(())
}

#[test]
fn a_cap_holds_for_a_port_that_is_redirected_and_for_a_socket_that_is_bound_to_the_device() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&capped())?;
    let rules = "table ip nat { chain in { type nat hook prerouting priority -100; tcp dport 9000 redirect to 80; }; }";
    run(lab.network.server.command("nft").arg(rules))?.success()?;
    holds_two(&lab, &lab.listen(80)?)?;

    let (lab, _daemon, _peer) = Lab::refusing(&capped())?;
    holds_two(&lab, &tcp::listen_on(&lab.network.server, PORT, 8, DEVICE)?)
}
