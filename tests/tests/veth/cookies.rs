//! SYN cookies from XDP, for an ordinary listener with no sysctl set.

use std::{
    io::ErrorKind,
    net::{IpAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
};

use anyhow::Result;
use limiter_tests::{
    packet::{Packet, SERVER_V4, SERVER_V6},
    process::wait_for,
    tcp,
};

use crate::{
    lab::{Lab, PORT, rule, spoofed},
    states::{converse, counter, no_strays},
};

/// Every SYN is challenged.
pub fn always() -> String {
    rule("syns", "tcp/9000", "0/s") + "count = 'connections'\naction = 'challenge'\n"
}

/// Listens, and fills the queue of handshakes with spoofed ones.
pub fn flooded(lab: &Lab) -> Result<TcpListener> {
    lab.network.add_internet()?;
    let listener = tcp::listen(&lab.network.server, PORT, 8)?;
    (0..100).try_for_each(|n| lab.wire.send(&Packet::syn(spoofed(n), PORT).bytes(), 1))?;
    Ok(listener)
}

/// Gives the flags of the TCP options that were agreed.
fn options(stream: &TcpStream) -> u8 {
    let (mut info, mut length) = ([0u8; 8], 8);
    // SAFETY: the kernel writes at most `length` bytes.
    unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut length)
    };
    info[5] & 7
}

#[test]
fn a_client_connects_by_a_cookie_in_both_families_and_keeps_its_options_without_a_flood() -> Result<()> {
    let (lab, _daemon, _peer) = Lab::refusing(&(always() + &no_strays()))?;
    let quiet = lab.listen(PORT)?;
    assert_eq!(options(&lab.connect(SERVER_V4, PORT)??), 7);
    drop(quiet);

    let listener = flooded(&lab)?;
    let challenged = || Ok::<_, anyhow::Error>(lab.limiter.status()?.reasons["challenged"].packets);
    let before = challenged()?;
    assert!(before >= 90, "{before}");
    for to in [IpAddr::from(SERVER_V4), SERVER_V6.into()] {
        converse(lab.connect(to, PORT)??, &listener)?;
    }
    assert_eq!((challenged()? - before, counter(&lab.network.server, "SyncookiesRecv")?), (2, 2));
    assert_eq!(lab.limiter.status()?.rule("stray").limited.packets, 0);
    Ok(())
}

#[test]
fn where_cookies_would_be_lost_the_kernel_gets_the_syns() -> Result<()> {
    let (lab, daemon) = Lab::running(&always())?;
    let listener = flooded(&lab)?;
    daemon.await_logged("SYN cookies are left to the kernel")?;
    let before = lab.limiter.status()?.dropped.packets;
    converse(lab.connect(SERVER_V4, PORT)??, &listener)?;
    assert_eq!(lab.limiter.status()?.dropped.packets, before);
    Ok(())
}

#[test]
fn a_shared_limit_counts_real_connections_and_no_spoofed_syn() -> Result<()> {
    let total = rule("total", "tcp/9000", "5/day") + "count = 'connections'\nper = 'total'\nshed = 'random'\n";
    let (lab, _daemon, _peer) = Lab::refusing(&(total + &always()))?;
    let listener = flooded(&lab)?;
    (0..5).try_for_each(|_| converse(lab.connect(SERVER_V4, PORT)??, &listener))?;
    let _sixth = lab.connect(SERVER_V4, PORT)??;
    wait_for("its refusal", || Ok((lab.limiter.status()?.rule("total").limited.packets > 0).then_some(())))?;
    listener.set_nonblocking(true)?;
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    Ok(())
}
