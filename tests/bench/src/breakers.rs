//! How quickly breakers and caps act, as a program with real sockets sees it.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use limiter_tests::{
    figures::{Summary, grouped},
    http::{OK, Server, UNAVAILABLE},
    instance::Instance,
    interrupt,
    network::{CLIENT_V4, Network},
    packet::SERVER_V4,
    tcp,
};

use crate::{
    Options,
    workloads::{PORT, config},
};

/// No wait lasts longer.
const LONGEST: Duration = Duration::from_secs(30);

pub fn report(options: &Options) -> Result<()> {
    println!("\nBreakers and caps, with real sockets across a veth.\n");
    println!("| Measurement | Median | Worst |\n|---|--:|--:|");
    dependency(options)?;
    checked_service(options)?;
    caps(options)
}

/// Prints a row of times, in units of which a second has `scale`.
fn row(name: &str, scale: f64, rounds: u32, mut measure: impl FnMut() -> Result<Duration>) -> Result<()> {
    let round = |_| interrupt::check().and_then(|()| Ok(measure()?.as_secs_f64() * scale));
    let times = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    println!("| {name} | {} | {:.1} |", Summary::of(times.iter().copied()), times.iter().copied().fold(0.0, f64::max));
    Ok(())
}

fn time_until(mut is_done: impl FnMut() -> Result<bool>) -> Result<Duration> {
    let start = Instant::now();
    while !is_done()? {
        interrupt::check()?;
        ensure!(start.elapsed() < LONGEST, "nothing happened for {LONGEST:?}");
        thread::sleep(Duration::from_millis(1));
    }
    Ok(start.elapsed())
}

fn is_refused(address: impl Into<SocketAddr>) -> bool {
    TcpStream::connect(address.into()).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// Empties a breaker's window, and waits a random while so that rounds fall anywhere in the daemon's own periods.
fn reset(instance: &Instance, name: &str) -> Result<()> {
    ["close", "auto"].iter().try_for_each(|position| instance.cli(&format!("breaker {name} {position}")).map(drop))?;
    thread::sleep(Duration::from_millis(fastrand::u64(..100)));
    Ok(())
}

fn dependency(options: &Options) -> Result<()> {
    let (network, db) = (Network::new()?, (CLIENT_V4, PORT));
    let instance = Instance::new(&network.server)?;
    let _daemon =
        instance.start_with(&config(&format!("[[dependency]]\nname = 'db'\naddresses = '{CLIENT_V4}:{PORT}'")))?;
    network.server.enter(|| {
        row("From 5 refused handshakes to open (ms)", 1e3, options.rounds.get(), || {
            reset(&instance, "db")?;
            ensure!((0..5).all(|_| is_refused(db)), "something listens");
            time_until(|| Ok(instance.status()?.breaker("db").state == "open"))
        })?;
        let _listener = tcp::listen(&network.client, PORT, 8)?;
        instance.cli("breaker db open")?;
        row("`connect()` to an open dependency (µs)", 1e6, 1000, || {
            let start = Instant::now();
            ensure!(is_refused(db), "a call got through");
            Ok(start.elapsed())
        })
    })
}

fn checked_service(options: &Options) -> Result<()> {
    let network = Network::new()?;
    let (instance, _peer) = (Instance::new(&network.server)?, Instance::receiving_resets(&network.client)?);
    let failing = Arc::new(AtomicBool::new(false));
    let fails = failing.clone();
    let respond = move |_: &str| if fails.load(Ordering::Relaxed) { UNAVAILABLE } else { OK };
    let _server = Server::start(&network.server, PORT, 2, respond)?;
    let _daemon = instance.start_with(&config(&format!(
        "[[service]]\nname = 'api'\nmatch = 'tcp/{PORT}'\n\
         check = {{ url = 'http://127.0.0.1:{PORT}/', every = '100ms' }}\nbreaker = {{ window = '1s' }}"
    )))?;
    let name = "From a service's failure to its first reset, checked every 100 ms with a window of 1 s (ms)";
    row(name, 1e3, options.rounds.get(), || {
        failing.store(false, Ordering::Relaxed);
        reset(&instance, "api")?;
        // Good checks fill the window.
        thread::sleep(Duration::from_secs(1));
        failing.store(true, Ordering::Relaxed);
        network.client.enter(|| time_until(|| Ok(is_refused((SERVER_V4, PORT)))))
    })
}

fn caps(options: &Options) -> Result<()> {
    let (network, api) = (Network::new()?, (SERVER_V4, PORT));
    let (instance, _peer) = (Instance::new(&network.server)?, Instance::receiving_resets(&network.client)?);
    let table = format!("[[service]]\nname = 'api'\nmatch = 'tcp/{PORT}'\nmax_connections = 100");
    let _daemon = instance.start_with(&config(&table))?;
    network.client.enter(|| {
        let listener = tcp::listen(&network.server, PORT, 128)?;
        let open = |_| Ok((TcpStream::connect(api)?, listener.accept()?.0));
        let mut held = (0..100).map(open).collect::<Result<Vec<_>>>()?;
        row("From a close to a connection in its place, at a full cap of 100 (ms)", 1e3, options.rounds.get(), || {
            ensure!(is_refused(api), "the cap is not full");
            held.swap_remove(fastrand::usize(..100));
            time_until(|| Ok(open(0).map(|pair| held.push(pair)).is_ok()))
        })
    })?;

    // The sweep that found the cap full is followed by a pause.
    thread::sleep(Duration::from_millis(100));
    let before = instance.status()?.breaker("api").refused;
    short_connections(options, &network, "through a cap of 100")?;
    let refused = instance.status()?.breaker("api").refused - before;
    ensure!(refused == 0, "the cap refused {refused} short connections");
    instance.cli("detach")?;
    short_connections(options, &network, "with no limiter")
}

/// One thread plays both ends, so that no wake-up is part of the time.
pub fn connections_per_second(network: &Network, port: u16) -> Result<f64> {
    const CONNECTIONS: u32 = 2000;
    let listener = tcp::listen(&network.server, port, 128)?;
    network.client.enter(|| {
        let start = Instant::now();
        for _ in 0..CONNECTIONS {
            let mut client = TcpStream::connect((SERVER_V4, port))?;
            listener.accept()?.0.write_all(b"hello")?;
            client.read_to_end(&mut Vec::new())?;
        }
        interrupt::check().map(|()| f64::from(CONNECTIONS) / start.elapsed().as_secs_f64())
    })
}

fn short_connections(options: &Options, network: &Network, setting: &str) -> Result<()> {
    let rates = (0..options.rounds.get()).map(|_| connections_per_second(network, PORT)).collect::<Result<Vec<_>>>()?;
    let (worst, median) = (rates.iter().copied().fold(f64::MAX, f64::min), Summary::of(rates).median);
    let [median, worst] = [median, worst].map(|rate| grouped(rate as u64));
    println!("| Short connections a second {setting} | {median} | {worst} |");
    Ok(())
}
