//! The HTTP listener for `/metrics`. Each connection has a task of its own, and gets one answer.

use std::{
    io,
    net::{self, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Semaphore, mpsc, oneshot},
    task::JoinHandle,
    time::{sleep, timeout},
};

use crate::{
    api::{metrics, status::Status},
    types::error::Hinted,
};

const MAX_CONNECTIONS: usize = 128;
const MAX_HEAD_BYTES: usize = 8192;
const TIME_TO_ASK: Duration = Duration::from_secs(3);
const TIME_TO_READ: Duration = Duration::from_secs(10);

/// A scrape that waits for the status.
pub type Scrape = oneshot::Sender<Status>;

pub struct MetricsServer {
    scrapes: mpsc::Sender<Scrape>,
    serving: Option<(SocketAddr, JoinHandle<()>)>,
    /// Until the first configuration is in force, its address may still be on its way, as at boot.
    starting: bool,
    /// The address that could not be taken then, which is tried again.
    awaited: Option<SocketAddr>,
}

impl MetricsServer {
    pub fn new(scrapes: mpsc::Sender<Scrape>) -> Self {
        Self { scrapes, serving: None, starting: true, awaited: None }
    }

    /// Takes a new address without serving on it yet, so that a change can still be called off.
    pub fn bind(&self, address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
        let current = self.serving.as_ref().map(|(address, _)| *address);
        let Some(address) = address.filter(|_| address != current && address != self.awaited) else { return Ok(None) };
        let listener = listen(address).map_err(|error| {
            let fix = if current.is_some_and(|current| current.port() == address.port()) {
                "to move it to another address on the same port, restart the daemon"
            } else {
                "set `metrics` to an address of this host and a free port (see `ss -ltnp`)"
            };
            Hinted::new(format!("cannot serve metrics at {address}: {error}")).fix(fix)
        });
        match listener {
            Err(error) if self.starting => {
                Ok(None).inspect(|_| log::warn!("{}", error.fix("wait; it is tried each second")))
            }
            listener => Ok(Some(listener?)),
        }
    }

    /// Tries again for an address that was missing or taken at the start.
    pub fn retry(&mut self) {
        if let Some(Ok(listener)) = self.awaited.map(listen) {
            self.serve(self.awaited, Some(listener));
        }
    }

    /// Goes over to what [`Self::bind`] gave for `address`.
    pub fn serve(&mut self, address: Option<SocketAddr>, listener: Option<TcpListener>) {
        self.starting = false;
        if let Some((_, task)) = self.serving.take_if(|(current, _)| Some(*current) != address) {
            task.abort();
        }
        if let Some((address, listener)) = address.zip(listener) {
            log::info!("serving metrics at http://{address}/metrics");
            self.serving = Some((address, tokio::spawn(accept(listener, self.scrapes.clone()))));
        }
        self.awaited = address.filter(|_| self.serving.is_none());
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = net::TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

async fn accept(listener: TcpListener, scrapes: mpsc::Sender<Scrape>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let scrapes = scrapes.clone();
        tokio::spawn(async move {
            respond(stream, scrapes).await;
            drop(place);
        });
    }
}

async fn respond(mut stream: TcpStream, scrapes: mpsc::Sender<Scrape>) -> Option<()> {
    let request = timeout(TIME_TO_ASK, read(&mut stream)).await.ok()?;
    let request = request.as_ref().map(|(method, path)| (method.as_str(), path.as_str()));
    let (code, body) = match request {
        Some(("GET" | "HEAD", "/metrics")) => {
            let (scrape, status) = oneshot::channel();
            scrapes.send(scrape).await.ok()?;
            match status.await {
                Ok(status) => ("200 OK", metrics::render(&status)),
                Err(_) => ("500 Internal Server Error", "cannot read the counters; see the daemon's log\n".into()),
            }
        }
        Some(("GET" | "HEAD", _)) => ("404 Not Found", "the metrics are at /metrics\n".into()),
        Some(_) => ("405 Method Not Allowed", "use GET\n".into()),
        None => ("400 Bad Request", "expected an HTTP request\n".into()),
    };
    let mut response = format!(
        "HTTP/1.1 {code}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if !matches!(request, Some(("HEAD", _))) {
        response += &body;
    }
    timeout(TIME_TO_READ, stream.write_all(response.as_bytes())).await.ok()?.ok()
}

/// Reads the method, and the path without its query.
async fn read(stream: &mut TcpStream) -> Option<(String, String)> {
    let (mut head, mut length) = (vec![0; MAX_HEAD_BYTES], 0);
    loop {
        length += stream.read(&mut head[length..]).await.ok().filter(|&read| read > 0)?;
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&head[..length]).ok()?.is_complete() {
            return Some((request.method?.into(), request.path?.split('?').next()?.into()));
        }
    }
}
