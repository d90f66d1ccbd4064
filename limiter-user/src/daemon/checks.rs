//! One health check.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::{Duration, Instant},
};

use limiter_ebpf::{
    gate::{Gate, check_bit},
    word::Word,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpSocket, lookup_host},
    time::timeout,
};

use crate::config::Check;

/// The most of an answer that is read.
const MAX_ANSWER: u64 = 64 << 10;

/// Lets a local port through every gate, until it is dropped. Only the daemon's one thread writes these words.
struct Pass<'a>(&'a Word, u64);

impl<'a> Pass<'a> {
    fn new(gates: &'a [Gate], port: u16) -> Self {
        let (gate, bit) = check_bit(port);
        let word = &gates[gate as usize].check_ports;
        word.set(word.get() | bit);
        Self(word, bit)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() & !self.1);
    }
}

/// How long a healthy answer took, or `None`. Without a `target`, each address of the check's host is tried in turn.
pub async fn run(check: &Check, target: Option<SocketAddr>, gates: &[Gate]) -> Option<Duration> {
    let started = Instant::now();
    let attempt = async {
        let targets = match target {
            Some(target) => vec![target],
            None => lookup_host((check.host.as_str(), check.port)).await.ok()?.collect(),
        };
        for target in targets {
            if let Ok(healthy) = ask(check, target, gates).await {
                return healthy.then(|| started.elapsed());
            }
        }
        None
    };
    timeout(check.timeout, attempt).await.ok()?
}

async fn ask(check: &Check, target: SocketAddr, gates: &[Gate]) -> io::Result<bool> {
    let (socket, any) = match target {
        SocketAddr::V4(_) => (TcpSocket::new_v4()?, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
        SocketAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into()),
    };
    socket.bind(SocketAddr::new(any, 0))?;
    let _pass = Pass::new(gates, socket.local_addr()?.port());
    let mut stream = socket.connect(target).await?;
    let Some(path) = &check.path else { return Ok(true) };

    let host = if check.host.parse::<IpAddr>().is_ok() {
        target.to_string()
    } else {
        format!("{}:{}", check.host, target.port())
    };
    stream
        .write_all(
            format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: limiter\r\nConnection: close\r\n\r\n")
                .as_bytes(),
        )
        .await?;
    let (mut answer, mut line) = (BufReader::new(stream.take(MAX_ANSWER)), String::new());
    answer.read_line(&mut line).await?;
    // To hang up on the rest would put an error in the server's log.
    let patience = check.timeout;
    tokio::spawn(async move { timeout(patience, tokio::io::copy(&mut answer, &mut tokio::io::sink())).await });
    let status = line.strip_prefix("HTTP/").and_then(|rest| rest.split_whitespace().nth(1)?.parse::<u16>().ok());
    Ok(status.is_some_and(|status| (200..400).contains(&status)))
}
