//! The CLI's end of the control socket.

use std::{
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;

use crate::{
    api::protocol::{Batch, Request, Response},
    linux::{bpf, instance::Instance},
    types::error::Hinted,
};

/// This is several times what the largest list takes to load.
const TIMEOUT: Duration = Duration::from_secs(120);

const GARBLED: &str = "cannot understand the daemon; after an upgrade, restart it";

fn ended() -> Hinted {
    Hinted::new("the daemon has stopped or restarted").fix("run this again once it is back")
}

#[derive(Debug, thiserror::Error)]
#[error("{hinted}")]
pub struct Unanswered {
    hinted: Hinted,
    /// Otherwise the client timed out.
    pub hung_up: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Client<'a>(pub &'a Instance);

impl Client<'_> {
    pub fn call<T: DeserializeOwned>(self, request: &Request) -> Result<T> {
        self.try_call(request)?.ok_or_else(|| self.absence())
    }

    /// Asks for a stream.
    pub fn follow(self, request: &Request) -> Result<Stream> {
        let ((), reader) = self.open(request)?.ok_or_else(|| self.absence())?;
        reader.get_ref().set_read_timeout(None)?;
        Ok(Stream(reader))
    }

    fn absence(self) -> anyhow::Error {
        let (instance, command) = (self.0, self.0.command());
        if bpf::in_force(&instance.pins()).is_ok_and(|interfaces| interfaces > 0) {
            anyhow!(
                Hinted::new(format!(
                    "the daemon of instance {instance} is not running, but its limits are still in force"
                ))
                .fix(format!("take them over with `{command} run`"))
                .fix(format!("remove them with `{command} detach`"))
            )
        } else {
            anyhow!(
                Hinted::new(format!("no daemon is running for instance {instance}"))
                    .fix(format!("sudo {command} run eth0 --rate 1000/s"))
            )
        }
    }

    /// Gives `None` if no daemon listens.
    pub fn try_call<T: DeserializeOwned>(self, request: &Request) -> Result<Option<T>> {
        Ok(self.open(request)?.map(|(answer, _)| answer))
    }

    fn open<T: DeserializeOwned>(self, request: &Request) -> Result<Option<(T, BufReader<UnixStream>)>> {
        let socket = self.0.socket();
        let mut stream = match UnixStream::connect(&socket) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                return Ok(None);
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!(Hinted::new("permission denied: only root may talk to the daemon").fix("run it with sudo"))
            }
            stream => stream.with_context(|| format!("cannot connect to {}", socket.display()))?,
        };
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.set_write_timeout(Some(TIMEOUT))?;
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        // A daemon that refuses the caller says so without reading, so its answer counts for more than this error.
        _ = stream.write_all(&line);
        line.clear();
        let mut reader = BufReader::new(stream);
        let read = reader.read_until(b'\n', &mut line);
        if !line.ends_with(b"\n") {
            let hung_up = !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            let hinted = Hinted::new("the daemon did not answer, so a change may or may not have been made");
            bail!(Unanswered { hinted: hinted.fix(format!("look at `{} status`", self.0.command())), hung_up });
        }
        match serde_json::from_slice(&line).context(GARBLED)? {
            Response::Ok(answer) => Ok(Some((answer, reader))),
            Response::Error(hinted) => Err(hinted.into()),
        }
    }
}

pub struct Stream(BufReader<UnixStream>);

impl Stream {
    pub fn message<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        _ = self.0.read_until(b'\n', &mut line);
        if !line.ends_with(b"\n") {
            bail!(ended());
        }
        serde_json::from_slice(&line).context(GARBLED)
    }

    /// Waits for the next batch of samples, and its records. One comes twenty times a second.
    pub fn batch(&mut self) -> Result<(Batch, Vec<u8>)> {
        let batch: Batch = self.message()?;
        let mut records = vec![0; batch.bytes];
        self.0.read_exact(&mut records).map_err(|_| ended())?;
        Ok((batch, records))
    }
}
