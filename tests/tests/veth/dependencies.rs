//! The breakers on this host's own calls. The limiter's host is the caller here, and the client's namespace serves.

use std::{
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::Result;
use limiter_tests::{
    http::{OK, Server, UNAVAILABLE},
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    packet::{SERVER_MAC, SERVER_V4},
    process::wait_for,
    tcp::{self, Attempt},
};

use crate::{
    calls::{dependency, outcomes, watch},
    lab::{Lab, PORT, config},
};

const DB: SocketAddr = SocketAddr::new(IpAddr::V4(CLIENT_V4), PORT);

fn call(lab: &Lab, addresses: &[SocketAddr]) -> Result<String> {
    outcomes(&lab.network.server, addresses)
}

#[test]
fn connect_is_refused_while_open_and_established_calls_go_on() -> Result<()> {
    let addresses =
        [DB, (CLIENT_V6, PORT).into(), (Ipv4Addr::LOCALHOST, PORT).into(), (Ipv6Addr::LOCALHOST, PORT).into()];
    let (lab, _daemon) = Lab::running(&dependency("db", &addresses))?;
    let (far, _near) = (tcp::listen(&lab.network.client, PORT, 16)?, lab.listen(PORT)?);
    let _other = tcp::listen(&lab.network.client, PORT + 1, 16)?;
    let mut established = tcp::connect(&lab.network.server, DB)?.expect("it is closed");
    assert_eq!(call(&lab, &addresses)?, "PPPP");

    lab.limiter.cli("breaker db open")?;
    assert_eq!([call(&lab, &addresses)?, call(&lab, &[(CLIENT_V4, PORT + 1).into()])?], ["DDDD", "P"]);
    // One SYN each: no caller had to try again.
    assert_eq!(lab.limiter.status()?.breaker("db").refused, 4);
    established.write_all(b"query")?;
    assert_eq!(far.accept()?.0.peek(&mut [0; 8])?, 5);

    lab.limiter.cli(&format!("breaker {} auto", addresses[1]))?;
    assert_eq!(call(&lab, &addresses)?, "DPDD");
    Ok(())
}

#[test]
fn refused_handshakes_open_only_that_address_with_no_check_and_no_terms() -> Result<()> {
    let spare = (CLIENT_V4, PORT + 1).into();
    let (lab, daemon) = Lab::running(&dependency("db", &[DB, spare]))?;
    let _spare = tcp::listen(&lab.network.client, PORT + 1, 16)?;
    assert_eq!(call(&lab, &[DB, spare].repeat(5))?, "DP".repeat(5));
    let db = wait_for("the first address to open", || {
        Ok(Some(lab.limiter.status()?.breaker("db").clone()).filter(|db| db.addresses[0].state != "closed"))
    })?;
    assert_eq!([&db.state, &db.addresses[1].state], ["closed"; 2]);
    assert_eq!(call(&lab, &[spare])?, "P");
    daemon.assert_logged(&["at 192.0.2.2:9000 is open, retry in 5", "5 of 5 handshakes failed"]);
    Ok(())
}

#[test]
fn unanswered_handshakes_open_it() -> Result<()> {
    let silent = "192.0.2.77:9000".parse()?;
    let (lab, _daemon) = Lab::running(&(dependency("db", &[silent]) + "breaker = { min_calls = 3, open = '1h' }"))?;
    lab.network.server.ip(&format!("neighbour replace 192.0.2.77 lladdr 02:00:00:00:00:77 dev {DEVICE}"))?;
    let attempts = (0..3).map(|_| Attempt::start(&lab.network.server, None, silent)).collect::<Result<Vec<_>>>()?;
    assert_eq!(lab.limiter.await_breaker("db", "open")?.cause, "3 of 3 handshakes failed");
    assert_eq!(call(&lab, &[silent])?, "D");
    // Those that were waiting are refused when they send their SYNs again.
    for attempt in attempts {
        assert!(attempt.finish()?.is_none());
    }
    Ok(())
}

#[test]
fn its_own_refusals_never_count_so_good_probes_close_it() -> Result<()> {
    let terms = "breaker = { min_calls = 2, probes = 2, open = '500ms', window = '1h' }";
    let (lab, daemon) = Lab::running(&(dependency("db", &[DB]) + terms))?;
    assert_eq!(call(&lab, &[DB; 2])?, "DD");
    let _db = tcp::listen(&lab.network.client, PORT, 1024)?;
    wait_for("a refusal", || Ok(daemon.log()?.contains("is open").then_some(())))?;
    wait_for("it to close", || Ok(call(&lab, &[DB; 4]).and(daemon.log())?.contains("is closed").then_some(())))?;
    assert!(lab.limiter.status()?.breaker("db").refused > 0);
    assert_eq!(daemon.log()?.matches("is open").count(), 1);
    daemon.assert_logged(&["2 of 2 handshakes failed", "is half-open", "is closed: 0 of 2 handshakes failed"]);
    Ok(())
}

#[test]
fn a_failing_check_opens_it_although_handshakes_succeed() -> Result<()> {
    let lab = Lab::new()?;
    let status = Arc::new(AtomicU16::new(UNAVAILABLE));
    let answer = status.clone();
    let _db = Server::start(&lab.network.client, PORT, 2, move |_| answer.load(Ordering::Relaxed))?;
    let daemon = lab.limiter.start_with(&config(&(dependency("db", &[DB]) + &watch("http://192.0.2.2:9000/"))))?;
    wait_for("it to open again", || {
        call(&lab, &[DB; 4])?;
        Ok((daemon.log()?.matches("is open").count() >= 3).then_some(()))
    })?;
    assert!(!daemon.log()?.contains("is closed"), "{}", daemon.log()?);

    status.store(OK, Ordering::Relaxed);
    assert!(lab.limiter.await_breaker("db", "closed")?.cause.contains("checks"));
    assert_eq!(call(&lab, &[DB; 4])?, "PPPP");
    Ok(())
}

#[test]
fn slow_handshakes_open_it() -> Result<()> {
    let terms = "breaker = { slow = '200ms', min_calls = 6, open = '1h', window = '1h' }";
    let (lab, _daemon) = Lab::running(&(dependency("db", &[DB]) + terms))?;
    let (caller, callee) = (&lab.network.server, &lab.network.client);
    let _db = tcp::listen(callee, PORT, 16)?;
    assert_eq!(call(&lab, &[DB; 3])?, "PPP");

    // The callee holds its answers for as long as it cannot find the caller's link address.
    caller.set("ipv4/conf/all/arp_ignore", "8")?;
    callee.ip(&format!("neighbour delete {SERVER_V4} dev {DEVICE}"))?;
    let attempts = (0..3).map(|_| Attempt::start(caller, None, DB)).collect::<Result<Vec<_>>>()?;
    thread::sleep(Duration::from_millis(250));
    let address = SERVER_MAC.map(|byte| format!("{byte:02x}")).join(":");
    callee.ip(&format!("neighbour replace {SERVER_V4} lladdr {address} dev {DEVICE}"))?;
    for attempt in attempts {
        attempt.finish()?;
    }
    let cause = lab.limiter.await_breaker("db", "open")?.cause;
    assert!(cause.contains(" of 6 handshakes"), "{cause}");
    assert_eq!(call(&lab, &[DB])?, "D");
    Ok(())
}
