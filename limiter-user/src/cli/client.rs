//! The CLI's end of the control socket.

use std::{
    io::{BufRead, BufReader, ErrorKind, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;

use crate::{
    instance::Instance,
    kernel,
    protocol::{Request, Response},
};

/// Several times what the largest list takes to load.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
pub struct Client<'a>(pub &'a Instance);

impl Client<'_> {
    pub fn call<T: DeserializeOwned>(self, request: &Request) -> Result<T> {
        self.try_call(request)?.ok_or_else(|| {
            let (instance, command) = (self.0, self.0.command());
            if kernel::in_force(&instance.pins()).is_ok_and(|interfaces| interfaces > 0) {
                anyhow!(
                    "the daemon of instance {instance} is not running, but its limits are still in force\n  \
                     fix: take them over with `{command} run`\n   or: remove them with `{command} detach`"
                )
            } else {
                anyhow!("no daemon is running for instance {instance}\n  fix: sudo {command} run eth0 --rate 1000/s")
            }
        })
    }

    /// `None` if no daemon listens.
    pub fn try_call<T: DeserializeOwned>(self, request: &Request) -> Result<Option<T>> {
        let socket = self.0.socket();
        let mut stream = match UnixStream::connect(&socket) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                return Ok(None);
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("permission denied: only root may talk to the daemon\n  fix: run it with sudo")
            }
            stream => stream.with_context(|| format!("cannot connect to {}", socket.display()))?,
        };
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        // A daemon that refuses the caller says so without reading, so its answer counts for more than this error.
        _ = stream.write_all(&line);
        line.clear();
        _ = BufReader::new(stream).read_until(b'\n', &mut line);
        if !line.ends_with(b"\n") {
            bail!(
                "the daemon did not answer, so a change may or may not have been made\n  fix: look at `{} status`",
                self.0.command()
            );
        }
        match serde_json::from_slice(&line).context("cannot understand the daemon; after an upgrade, restart it")? {
            Response::Ok(answer) => Ok(Some(answer)),
            Response::Error(message) => Err(anyhow!(message)),
        }
    }
}
