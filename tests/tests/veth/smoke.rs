//! The main jobs in brief. These tests also run on old kernels in QEMU.

use anyhow::Result;
use limiter_tests::{
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    packet::{SERVER_V4, SERVER_V6},
    process::Signal,
    tcp,
};

use crate::{
    calls::{dependency, outcomes, service},
    lab::{Lab, PORT, ten_a_day},
};

#[test]
fn it_attaches_limits_changes_survives_a_crash_and_detaches() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    let interface = &lab.limiter.status()?.interfaces[0];
    assert_eq!((&*interface.name, &*interface.mode), (DEVICE, "native"));
    assert_eq!((lab.send(CLIENT_V4, 30)?, lab.send(CLIENT_V6, 30)?), (10, 10));

    lab.limiter.cli("set main --rate 20/day")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 20);

    daemon.kill()?;
    let daemon = lab.limiter.restart()?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 0);
    assert_eq!(lab.limiter.status()?.rule("main").packets(), (40, 80));

    daemon.stop(Signal::TERM)?.success()?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 30);
    Ok(())
}

#[test]
fn it_caps_and_opens_a_service_and_cuts_off_a_dependency() -> Result<()> {
    let (callees, callers) =
        ([(CLIENT_V4, PORT).into(), (CLIENT_V6, PORT).into()], [(SERVER_V4, PORT).into(), (SERVER_V6, PORT).into()]);
    let api = service("api", "tcp/9000") + "max_connections = 2\nmax_connections_per_source = 1\nbreaker = {}";
    let db = dependency("db", &callees) + "breaker = { min_calls = 2, window = '1h', open = '1h' }";
    let (lab, daemon, _peer) = Lab::refusing(&(api + &db))?;
    let (listener, client, server) = (lab.listen(PORT)?, &lab.network.client, &lab.network.server);

    let held = [tcp::connect(client, callers[0])?, tcp::connect(client, callers[1])?];
    let accepted = [listener.accept()?, listener.accept()?];
    assert_eq!(outcomes(client, &callers)?, "DD");
    drop((accepted, held));
    lab.await_place()?;
    let full = lab.limiter.status()?.reasons["too_many_connections"].packets;
    assert!(full >= 2, "{full}");

    lab.limiter.cli("breaker api open")?;
    assert_eq!(outcomes(client, &callers)?, "DD");
    assert_eq!(lab.limiter.status()?.reasons["breaker_open"].packets, 2);

    assert_eq!(outcomes(server, &callees.repeat(2))?, "DDDD");
    lab.limiter.await_breaker("db", "open")?;
    let _db = tcp::listen(client, PORT, 8)?;
    assert_eq!(outcomes(server, &callees)?, "DD");
    daemon.stop(Signal::TERM)?.success()?;
    assert_eq!(outcomes(server, &callees)?, "PP");
    Ok(())
}
