//! `limiter detach`.

use anyhow::{Result, bail};

use super::client::{Client, Unanswered};
use crate::{
    api::protocol::{Done, Request},
    linux::{bpf, host::requirements},
    types::error::Hinted,
};

pub fn run(client: Client) -> Result<Done> {
    requirements::privileges()?;
    let instance = client.0;
    for _ in 0..3 {
        if let Some(_lock) = instance.lock()? {
            let attached = bpf::in_force(&instance.pins())?;
            bpf::detach(&instance.pins())?;
            return Ok(Done::new(if attached == 0 { "nothing was attached" } else { "detached" }, attached != 0));
        }
        match client.try_call(&Request::Detach) {
            Ok(Some(done)) => return Ok(done),
            // It was stopping already, perhaps for another `detach`.
            Err(error) if error.downcast_ref::<Unanswered>().is_some_and(|lost| lost.hung_up) => {}
            other => _ = other?,
        }
    }
    bail!(
        Hinted::new(format!("the daemon of instance {instance} does not answer"))
            .fix("kill it, and run `detach` again")
    )
}
