//! A breaker judges only its own service.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpListener},
    thread,
    time::Duration,
};

use anyhow::Result;
use limiter_tests::{
    http::{OK, Server},
    instance::CONFIG,
    packet::SERVER_V4,
    process::wait_for,
    tcp::{self, Attempt},
};

use crate::{
    calls::{service, watch},
    lab::{Lab, PORT, config},
};

#[test]
fn checks_that_hang_and_use_up_the_descriptors_open_no_healthy_service() -> Result<()> {
    let lab = Lab::new()?;
    let (_hung, _healthy) =
        (tcp::listen(&lab.network.server, 8000, 1)?, Server::start(&lab.network.server, PORT, 2, |_| OK)?);
    let terms = |port| {
        format!(
            "check = {{ url = 'http://127.0.0.1:{port}/', every = '10ms', timeout = '2s' }}\nbreaker = {{ min_calls = 1, slow = '2s', open = '1h' }}\n"
        )
    };
    let hung: String =
        (0..64).map(|n| service(&format!("hung{n}"), &format!("tcp/{}", 1000 + n)) + &terms(8000)).collect();
    lab.limiter.write(CONFIG, &config(&(hung + &service("sound", "tcp/9000") + &terms(PORT))))?;
    let daemon = lab.limiter.restart_after("ulimit -n 96")?;
    wait_for("the hung ones to open", || Ok((daemon.log()?.matches("is open").count() >= 64).then_some(())))?;
    assert_eq!(lab.limiter.status()?.breaker("sound").state, "closed");
    assert!(!daemon.log()?.contains("\"sound\" is open"));
    Ok(())
}

#[test]
fn an_interim_status_is_followed_to_the_final_one() -> Result<()> {
    for (status, state) in [(200, "closed"), (503, "open")] {
        let lab = Lab::new()?;
        let listener = lab.listen(PORT)?;
        let terms = watch("http://127.0.0.1:9000/").replace("'500ms'", "'1min'").replace("'2s'", "'1h', slow = '1min'");
        let daemon = lab.limiter.start_with(&config(&(service("api", "tcp/9000") + &terms)))?;
        for mut stream in listener.incoming().take(6).flatten() {
            _ = stream.read(&mut [0; 1024])?;
            stream.write_all(b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\nHTTP/1.1 100 Continue\r\n\r\n")?;
            write!(stream, "HTTP/1.1 {status} \r\nContent-Length: 0\r\n\r\n")?;
        }
        assert_eq!(daemon.log()?.contains("is open"), state == "open", "{}", daemon.log()?);
    }
    Ok(())
}

#[test]
fn another_program_s_full_listener_on_the_same_port_does_not_open_the_service() -> Result<()> {
    let (lab, daemon) = Lab::running(&(service("api", "tcp/9000") + "breaker = { min_calls = 2, open = '1h' }"))?;
    let server = &lab.network.server;
    server.ip("address add 10.9.0.1 dev lo")?;
    let full = |address: Ipv4Addr| {
        let listener = server.enter(|| Ok(TcpListener::bind((address, PORT))?))?;
        rustix::net::listen(&listener, 1)?;
        let waiting = (0..4).map(|_| Attempt::start(server, None, (address, PORT))).collect::<Result<Vec<_>>>()?;
        anyhow::Ok((listener, waiting))
    };
    let _local = full(Ipv4Addr::LOCALHOST)?;
    thread::sleep(Duration::from_secs(1));
    let public = server.enter(|| Ok(TcpListener::bind((SERVER_V4, PORT))?))?;
    let _internal = full(Ipv4Addr::new(10, 9, 0, 1))?;
    thread::sleep(Duration::from_secs(1));
    assert!(!daemon.log()?.contains("is open"));
    drop(public);
    let _public = full(SERVER_V4)?;
    lab.limiter.await_breaker("api", "open").map(drop)
}
