//! Lets a command finish tidily when it is told to stop.

use std::sync::atomic::{AtomicBool, Ordering};

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

extern "C" fn note(signal: libc::c_int) {
    INTERRUPTED.store(true, Ordering::Relaxed);
    // SAFETY: a handler may call `signal`, and the default action is valid for any.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Gives a test of whether SIGINT or SIGTERM has come. The second of either ends the process at once.
pub fn catch() -> impl Fn() -> bool {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler does only what a handler may.
        unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
    }
    || INTERRUPTED.load(Ordering::Relaxed)
}
