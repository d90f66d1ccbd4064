//! An HTTP server with a fixed pool of threads, and its client.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::Result;
use rustix::net::{Shutdown, shutdown};

use crate::{namespace::Namespace, tcp};

pub const OK: u16 = 200;
pub const UNAVAILABLE: u16 = 503;

/// Each thread serves one request at a time, and the rest wait in the accept queue. Dropping it stops the listening.
pub struct Server(Arc<TcpListener>);

impl Server {
    /// `respond` turns a path into a status. It runs in the namespace.
    pub fn start(
        namespace: &Namespace,
        port: u16,
        threads: usize,
        respond: impl Fn(&str) -> u16 + Send + Sync + 'static,
    ) -> Result<Self> {
        let (listener, respond) = (Arc::new(tcp::listen(namespace, port, 1024)?), Arc::new(respond));
        namespace.enter(|| {
            for _ in 0..threads {
                let (listener, respond) = (listener.clone(), respond.clone());
                thread::spawn(move || {
                    let is_shut = |error: &io::Error| error.kind() == ErrorKind::InvalidInput;
                    for stream in listener.incoming().take_while(|next| !next.as_ref().is_err_and(is_shut)).flatten() {
                        // The client may have given up.
                        _ = serve(&stream, &*respond);
                    }
                });
            }
            Ok(())
        })?;
        Ok(Self(listener))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = shutdown(&self.0, Shutdown::Both);
    }
}

fn serve(mut stream: &TcpStream, respond: impl Fn(&str) -> u16) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let answer = format!("HTTP/1.1 {} \r\nContent-Length: 0\r\nConnection: close\r\n\r\n", respond(path));
    stream.write_all(answer.as_bytes())
}

/// Whether a request from this thread's namespace gets a 200, and the server then closes the connection.
pub fn get(server: impl Into<SocketAddr>, path: &str, limit: Duration) -> bool {
    let (server, mut answer) = (server.into(), String::new());
    let asked = TcpStream::connect_timeout(&server, limit).and_then(|mut stream| {
        stream.set_read_timeout(Some(limit))?;
        stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: {server}\r\n\r\n").as_bytes())?;
        stream.read_to_string(&mut answer)
    });
    asked.is_ok() && answer.starts_with("HTTP/1.1 200")
}
