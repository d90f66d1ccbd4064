//! One health check.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use limiter_ebpf::{
    abi::gate::{Gate, check_bit},
    base::word::Word,
};
use rustix::process::{Resource, getrlimit};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, lookup_host},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::config::HealthCheck;

/// The most of an answer that is read.
const MAX_ANSWER: u64 = 64 << 10;

/// Checks take at most half of the free descriptors, and wait their turn for those, so commands always find one.
static SOCKETS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| {
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
    let free = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).saturating_sub(open);
    Semaphore::new((free / 2).clamp(1, 1 << 20) as usize).into()
});

#[derive(Debug)]
pub enum Outcome {
    Healthy(Duration),
    Failed,
    TimedOut,
    /// This host could not make the check, which says nothing of the service.
    NotMade(io::Error),
}

/// Lets a local port through every gate, until it is dropped. Only the daemon's one thread writes these words.
struct Exemption<'a>(&'a Word, u64);

impl<'a> Exemption<'a> {
    fn new(gates: &'a [Gate], port: u16) -> Self {
        let (gate, bit) = check_bit(port);
        let word = &gates[gate as usize].check_ports;
        word.set(word.get() | bit);
        Self(word, bit)
    }
}

impl Drop for Exemption<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() & !self.1);
    }
}

/// Gives when the check began. Without a `target`, each address of the check's host is tried in turn.
pub async fn run(check: &HealthCheck, target: Option<SocketAddr>, gates: &[Gate]) -> (Instant, Outcome) {
    let turn = Arc::new(SOCKETS.clone().acquire_owned().await.expect("it is never closed"));
    let targets = match target {
        Some(target) => Ok(vec![target]),
        None => lookup_host((check.host.as_str(), check.port)).await.map(Vec::from_iter),
    };
    let started = Instant::now();
    let attempt = async {
        let mut shortage = None;
        for target in targets? {
            match ask(check, target, gates, turn.clone()).await {
                Ok(true) => return Ok(Outcome::Healthy(started.elapsed())),
                Ok(false) => return Ok(Outcome::Failed),
                Err(error) => shortage = shortage.or(Some(error).filter(is_shortage)),
            }
        }
        shortage.map_or(Ok(Outcome::Failed), Err)
    };
    let outcome = timeout(check.timeout, attempt).await.unwrap_or(Ok(Outcome::TimedOut));
    (started, outcome.unwrap_or_else(Outcome::NotMade))
}

/// Says whether the daemon has run out of descriptors, memory or local ports.
fn is_shortage(error: &io::Error) -> bool {
    use libc::{EADDRINUSE, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
    matches!(error.raw_os_error(), Some(EMFILE | ENFILE | ENOMEM | ENOBUFS | ENOSPC | EADDRINUSE))
}

async fn ask(
    check: &HealthCheck,
    target: SocketAddr,
    gates: &[Gate],
    turn: Arc<OwnedSemaphorePermit>,
) -> io::Result<bool> {
    let (socket, any) = match target {
        SocketAddr::V4(_) => (TcpSocket::new_v4()?, IpAddr::from(Ipv4Addr::UNSPECIFIED)),
        SocketAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into()),
    };
    socket.bind(SocketAddr::new(any, 0))?;
    let _exemption = Exemption::new(gates, socket.local_addr()?.port());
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
    let mut answer = stream.take(MAX_ANSWER);
    let status = final_status(&mut answer).await?;
    // To hang up on the rest would put an error in the server's log.
    let limit = check.timeout;
    tokio::spawn(async move {
        _ = timeout(limit, tokio::io::copy(&mut answer, &mut tokio::io::sink())).await;
        drop(turn);
    });
    Ok(status.is_some_and(|status| (200..400).contains(&status)))
}

/// Gives the first status that is not an interim one, such as 103 Early Hints. `None` for what is not HTTP.
async fn final_status(answer: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<u16>> {
    let mut head = Vec::new();
    loop {
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut response = httparse::Response::new(&mut headers);
        match (response.parse(&head), response.code) {
            (_, Some(status @ (101 | 200..))) => return Ok(Some(status)),
            (Ok(httparse::Status::Complete(length)), _) => _ = head.drain(..length),
            (Ok(httparse::Status::Partial), _) if answer.read_buf(&mut head).await? > 0 => {}
            _ => return Ok(None),
        }
    }
}
