//! `limiter detach`.

use std::{thread::sleep, time::Duration};

use anyhow::{Result, bail};

use super::client::Client;
use crate::{
    host::requirements,
    kernel,
    protocol::{Done, Request},
};

pub fn run(client: Client) -> Result<Done> {
    requirements::privileges()?;
    let instance = client.0;
    // A daemon that holds the lock and does not listen is starting or stopping.
    for _ in 0..300 {
        if let Some(_lock) = instance.lock()? {
            let attached = kernel::in_force(&instance.pins())?;
            kernel::detach(&instance.pins())?;
            return Ok(Done::new(if attached == 0 { "nothing was attached" } else { "detached" }));
        }
        if let Some(done) = client.try_call(&Request::Detach)? {
            return Ok(done);
        }
        sleep(Duration::from_millis(100));
    }
    bail!("the daemon of instance {instance} does not answer\n  fix: kill it, and run `detach` again")
}
