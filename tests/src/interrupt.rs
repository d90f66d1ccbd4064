//! Ctrl-C as an error, so that a program unwinds and removes what it made.

use std::{
    process::ExitCode,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Runs the body of a program, which calls `check` now and then.
pub fn main(body: impl FnOnce() -> Result<()>) -> ExitCode {
    let listen = |signal| signal_hook::flag::register(signal, INTERRUPTED.clone()).map(drop);
    let listening = [SIGHUP, SIGINT, SIGTERM].into_iter().try_for_each(listen);
    match listening.map_err(Into::into).and_then(|()| body()) {
        Ok(()) => ExitCode::SUCCESS,
        // The terminal signals the children too, so any error may be the interruption's.
        Err(_) if check().is_err() => ExitCode::from(130),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

pub fn check() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}
