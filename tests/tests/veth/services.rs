//! The breaker of a service on this host.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicU64, Ordering},
    },
};

use anyhow::Result;
use limiter_tests::{
    http::{OK, Server, UNAVAILABLE},
    instance::{CONFIG, Instance},
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    packet::{SERVER_V4, SERVER_V6},
    process::wait_for,
    tcp::{self, Attempt},
};

use crate::{
    calls::{dependency, outcomes, service, watch},
    lab::{Lab, PORT, config, rule},
};

fn api(keys: &str) -> String {
    service("api", "tcp/9000 udp/9000") + keys
}

/// Reports each call by itself, `S` for a success and `F` for a failure, and gives the state after the last.
fn report(lab: &Lab, calls: &str) -> Result<String> {
    let flag = |call| if call == 'S' { "--ok" } else { "--failed" };
    let answers = calls.chars().map(|call| lab.limiter.cli(&format!("report api {} 1", flag(call))));
    Ok(answers.collect::<Result<String>>()?.split_whitespace().last().unwrap_or_default().into())
}

#[test]
fn an_open_service_resets_new_connections_drops_udp_and_lets_the_rest_drain() -> Result<()> {
    let lab = Lab::new()?;
    let (_peer, listener) = (Instance::receiving_resets(&lab.network.client)?, lab.listen(PORT)?);
    let _other = lab.listen(PORT + 1)?;
    let addresses = [(SERVER_V4, PORT).into(), (SERVER_V6, PORT).into(), (SERVER_V4, PORT + 1).into()];
    lab.limiter.write(CONFIG, &config(&api("")))?;
    for mode in ["generic", "native"] {
        let daemon = lab.limiter.start(&format!("--config {CONFIG} --mode {mode}"))?;
        let mut established = lab.call()?.expect("it is closed");
        lab.limiter.cli("breaker api open")?;
        assert_eq!(outcomes(&lab.network.client, &addresses)?, "DDP");
        assert_eq!((lab.send(CLIENT_V4, 5)?, lab.send(CLIENT_V6, 5)?), (0, 0));
        established.write_all(&[7; 4000])?;
        listener.accept()?.0.read_exact(&mut [0; 4000])?;

        // One SYN each: neither client had to try again.
        let breaker = lab.limiter.await_breaker("api", "open")?;
        assert_eq!((&*breaker.cause, breaker.refused), ("by command", 12));
        assert!(lab.limiter.cli("status")?.contains("by command"));
        lab.limiter.cli("breaker api auto")?;
        assert_eq!((&*outcomes(&lab.network.client, &addresses)?, lab.send(CLIENT_V4, 5)?), ("PPP", 5));
        (0..2).try_for_each(|_| listener.accept().map(drop))?;
        daemon.assert_logged(&["is open: by command", "is closed: the command has expired"]);
        lab.limiter.cli("detach")?;
    }
    Ok(())
}

#[test]
fn a_half_open_service_lets_its_probes_through_and_is_judged_by_them() -> Result<()> {
    let terms = "breaker = { failures = '50%', min_calls = 5, probes = 4, window = '1h', open = '200ms' }";
    let (lab, daemon, _peer) = Lab::refusing(&api(terms))?;
    let _listener = lab.listen(PORT)?;
    assert_eq!([report(&lab, "SSSFF")?, report(&lab, "F")?], ["closed", "open"]);
    for (calls, state) in [("FFSF", "open"), ("FSSS", "closed")] {
        lab.limiter.await_breaker("api", "half-open")?;
        assert_eq!(lab.call_ports(&[PORT; 5])?, "PPPPD");
        assert_eq!(report(&lab, calls)?, state);
    }
    assert_eq!(lab.call_ports(&[PORT; 6])?, "PPPPPP");
    let causes = ["3 of 6 reported calls failed", "is half-open", "3 of 4 reported calls failed", "is closed: 1 of 4"];
    daemon.assert_logged(&causes);
    Ok(())
}

#[test]
fn reports_are_judged_after_the_batch_and_slow_calls_count() -> Result<()> {
    let hystrix = |name, port| service(name, port) + "breaker = { failures = '40%', min_calls = 1 }";
    let sentinel =
        service("slow", "tcp/3") + "breaker = { failures = '80%', slow = '50ms', min_calls = 10, window = '1h' }";
    let (lab, _daemon) = Lab::running(&(hystrix("half", "tcp/1") + &hystrix("less", "tcp/2") + &sentinel))?;
    for (words, state) in [
        ("half --ok 4 --failed 4", "is open"),
        ("less --ok 5 --failed 3", "is closed"),
        ("slow --slow 7 --ok 3", "is closed"),
        ("slow --slow 6", "is open"),
    ] {
        assert!(lab.limiter.cli(&format!("report {words}"))?.contains(state), "{words}");
    }
    lab.limiter.attempt("report slwo --ok 1")?.assert_fails(1, &["did you mean", "slow"]);
    lab.limiter.attempt("report slow")?.assert_fails(2, &["--failed"]);
    Ok(())
}

#[test]
fn a_command_outranks_the_outcomes_until_its_time_is_over() -> Result<()> {
    let (lab, daemon, _peer) = Lab::refusing(&api(""))?;
    let _listener = lab.listen(PORT)?;
    lab.limiter.cli("breaker api close")?;
    assert_eq!(report(&lab, "FFFFFF")?, "closed");
    lab.limiter.cli("breaker api open")?;
    lab.limiter.cli("reload")?;
    assert_eq!(lab.call_ports(&[PORT])?, "D");
    lab.limiter.cli("breaker api open --for 200ms")?;
    assert_eq!(lab.limiter.await_breaker("api", "closed")?.cause, "the command has expired");
    assert_eq!(lab.call_ports(&[PORT])?, "P");
    daemon.assert_logged(&["is closed: by command", "is open: by command", "is closed: the command has expired"]);
    Ok(())
}

#[test]
fn an_http_check_opens_and_closes_it_and_is_never_refused_even_on_loopback() -> Result<()> {
    let lab = Lab::new()?;
    let (status, checks) = (Arc::new(AtomicU16::new(OK)), Arc::new(AtomicU64::new(0)));
    let (answer, count) = (status.clone(), checks.clone());
    let _server = Server::start(&lab.network.server, PORT, 2, move |path| {
        count.fetch_add(u64::from(path == "/health?deep=1"), Ordering::Relaxed);
        answer.load(Ordering::Relaxed)
    })?;
    let service = api(&watch("http://127.0.0.1:9000/health?deep=1"));
    let daemon = lab.limiter.start_with(&format!("interfaces = ['{DEVICE}', 'lo']\n{service}"))?;

    status.store(UNAVAILABLE, Ordering::Relaxed);
    assert!(lab.limiter.await_breaker("api", "open")?.cause.contains("checks failed"));
    status.store(OK, Ordering::Relaxed);
    lab.limiter.await_breaker("api", "closed")?;
    daemon.assert_logged(&["is open", "checks failed", "is half-open", "is closed"]);

    lab.limiter.cli("breaker api open")?;
    let before = checks.load(Ordering::Relaxed);
    wait_for("more checks", || Ok((checks.load(Ordering::Relaxed) >= before + 5).then_some(())))?;
    assert_eq!(lab.limiter.status()?.breaker("api").refused, 0);
    assert_eq!(outcomes(&lab.network.server, &[SocketAddr::from((Ipv4Addr::LOCALHOST, PORT))])?, "D");
    Ok(())
}

#[test]
fn a_check_passes_the_other_breakers_in_its_way() -> Result<()> {
    let lab = Lab::new()?;
    let others = service("all", "tcp") + &dependency("itself", &[(Ipv4Addr::LOCALHOST, PORT).into()]);
    let api = api(&watch("http://127.0.0.1:9000/"));
    let _daemon = lab.limiter.start_with(&format!("interfaces = ['lo']\n{api}{others}"))?;
    lab.limiter.await_breaker("api", "open")?;
    lab.limiter.cli("breaker all open")?;
    lab.limiter.cli("breaker itself open")?;
    let _server = Server::start(&lab.network.server, PORT, 1, |_| OK)?;
    lab.limiter.await_breaker("api", "closed")?;
    assert_eq!(lab.limiter.status()?.breaker("itself").refused, 0);
    Ok(())
}

#[test]
fn a_tcp_check_follows_the_listener() -> Result<()> {
    let (lab, _daemon) = Lab::running(&api(&watch("tcp://[::1]:9000")))?;
    assert!(lab.limiter.await_breaker("api", "open")?.cause.contains("checks failed"));
    let _server = Server::start(&lab.network.server, PORT, 1, |_| OK)?;
    lab.limiter.await_breaker("api", "closed")?;
    assert_eq!(lab.send(CLIENT_V4, 5)?, 5);
    Ok(())
}

#[test]
fn a_full_accept_queue_opens_it_until_the_server_accepts_again() -> Result<()> {
    let terms = "breaker = { min_calls = 2, probes = 1, open = '300ms', max_open = '300ms' }";
    let (lab, daemon, _peer) = Lab::refusing(&api(terms))?;
    let listener = tcp::listen(&lab.network.server, PORT, 1)?;
    let start = |_| Attempt::start(&lab.network.client, None, (SERVER_V4, PORT))?.finish();
    let _queued = (0..2).map(start).collect::<Result<Vec<_>>>()?;
    assert!(lab.limiter.await_breaker("api", "open")?.cause.contains("accept queue"));
    let _accepted = [listener.accept()?, listener.accept()?];
    lab.limiter.await_breaker("api", "closed")?;
    assert_eq!(lab.call_ports(&[PORT])?, "P");
    daemon.assert_logged(&["the accept queue was full", "is closed"]);
    Ok(())
}

#[test]
fn a_rule_with_a_warm_up_starts_cold_when_the_breaker_closes() -> Result<()> {
    let warming = rule("main", "udp/9000", "100/s") + "per = 'total'\nwarmup = '3s'\ncold_factor = 10\n";
    let (lab, _daemon) = Lab::running(&(warming + &api("")))?;
    // Each round ends with the sink's wait for quiet, so a warm rule passes at least 10, and a cold one about 1.
    let round = || lab.send(CLIENT_V4, 200);
    round()?;
    wait_for("the rule to be warm", || Ok((round()?.min(round()?).min(round()?) >= 9).then_some(())))?;
    lab.limiter.cli("breaker api open")?;
    lab.limiter.cli("breaker api auto")?;
    let rounds = [round()?, round()?, round()?, round()?];
    assert!(rounds.iter().any(|&passed| passed <= 4) && rounds.iter().sum::<u64>() > 0, "{rounds:?}");
    Ok(())
}
