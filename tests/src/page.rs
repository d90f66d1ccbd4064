//! The least that asks an HTTP server on a namespace's loopback for a page.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, TcpStream},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::namespace::Namespace;

pub fn connect(namespace: &Namespace, port: u16) -> Result<TcpStream> {
    let stream = namespace.enter(|| Ok(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?))?;
    stream.set_read_timeout(Some(Duration::from_secs(60)))?;
    Ok(stream)
}

/// The status code and the body.
pub fn get(namespace: &Namespace, port: u16, path: &str) -> Result<(u16, String)> {
    let (mut stream, mut response) = (connect(namespace, port)?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").context("the response has no head")?;
    Ok((head.split(' ').nth(1).context("the response has no status")?.parse()?, body.into()))
}
