//! The pipeline at the traffic-control hook, as on a device that has someone else's XDP program.

use std::{io::ErrorKind, os::fd::AsRawFd};

use anyhow::Result;
use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type::BPF_XDP};
use limiter_tests::{
    bpf::{BYSTANDER, attach_constant},
    instance::CONFIG,
    network::{CLIENT_V4, DEVICE},
    packet::{Packet, SERVER_V4, SERVER_V6},
    process::{Signal, run},
    traffic::Wire,
};

use crate::{
    cookies,
    lab::{Lab, PORT, TEN_A_DAY, config, rule, ten_a_day},
    states::{converse, no_strays},
};

const XDP_PASS: u8 = 2;

fn modes(lab: &Lab) -> Result<Vec<String>> {
    Ok(lab.limiter.status()?.interfaces.into_iter().map(|interface| interface.mode).collect())
}

#[test]
fn another_xdp_program_is_left_alone_and_both_hooks_share_one_allowance() -> Result<()> {
    for mode in [XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE] {
        let lab = Lab::new()?;
        let server = &lab.network.server;
        lab.network.add_veth("veth1")?;
        let _link = attach_constant(server, DEVICE, BPF_XDP, mode, XDP_PASS)?;
        let bystander = server.xdp_program(DEVICE)?;
        assert!(bystander.is_some());

        let outcome = lab.limiter.attempt(&format!("run veth1 {DEVICE} {TEN_A_DAY} --mode native"))?;
        outcome.assert_fails(1, &[DEVICE, BYSTANDER, "--mode tc"]);
        assert_eq!(server.xdp_program("veth1")?, None);

        let daemon = lab.limiter.start(&format!("veth1 {DEVICE} {TEN_A_DAY}"))?;
        daemon.assert_logged(&["fell back to tc mode", BYSTANDER]);
        assert_eq!(modes(&lab)?, ["native", "tc"]);
        Wire::out_of(&lab.network.client, "veth1")?.send(&Packet::udp(CLIENT_V4, PORT).bytes(), 4)?;
        lab.sink.count()?;
        assert_eq!(lab.send(CLIENT_V4, 20)?, 6);
        assert_eq!(lab.limiter.status()?.rule("default").packets(), (10, 14));

        daemon.stop(Signal::TERM)?;
        assert_eq!((lab.send(CLIENT_V4, 20)?, server.xdp_program(DEVICE)?), (20, bystander));
    }
    Ok(())
}

#[test]
fn it_goes_on_through_a_crash_and_through_changes() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write(CONFIG, &config(&ten_a_day()))?;
    lab.limiter.start(&format!("--config {CONFIG} --mode tc"))?.kill()?;
    assert_eq!((lab.send(CLIENT_V4, 7)?, lab.is_attached()?), (7, false));
    let daemon = lab.limiter.restart()?;
    assert_eq!((modes(&lab)?, lab.send(CLIENT_V4, 7)?), (vec!["tc".into()], 3));
    lab.limiter.cli("block 203.0.113.7")?;
    assert_eq!(lab.probe("203.0.113.7 203.0.113.8 192.0.2.2")?, "DPD");
    lab.limiter.cli("set main --rate 1000/s")?;
    assert_eq!(lab.send(CLIENT_V4, 20)?, 20);
    daemon.kill()?;
    lab.limiter.cli("detach")?;
    assert_eq!(lab.probe("203.0.113.7")?, "P");
    Ok(())
}

#[test]
fn merged_datagrams_count_as_their_segments() -> Result<()> {
    let lab = Lab::new()?;
    let _daemon = lab.limiter.start(&format!("{DEVICE} --match udp/9000 --length 128 --rate 25/day --mode tc"))?;
    let (socket, size) = (lab.network.client.udp(CLIENT_V4, 0)?, 100_i32);
    // SAFETY: the kernel reads just the integer.
    let set =
        unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_UDP, libc::UDP_SEGMENT, (&raw const size).cast(), 4) };
    assert_eq!(set, 0);
    (0..3).try_for_each(|_| socket.send_to(&[0; 950], (SERVER_V4, PORT)).map(drop))?;
    assert_eq!(lab.sink.count()?, 20);
    let status = lab.limiter.status()?;
    assert_eq!((status.rule("default").packets(), status.dropped.bytes), ((20, 10), 950 + 10 * 28));
    Ok(())
}

#[test]
fn resets_and_cookies_reach_their_clients() -> Result<()> {
    let lab = Lab::new()?;
    let closed = rule("closed", "tcp/9001", "0/s") + "action = 'reject'\n";
    lab.limiter.write(CONFIG, &config(&(cookies::always() + &closed + &no_strays())))?;
    let _daemon = lab.limiter.start(&format!("--config {CONFIG} --mode tc"))?;
    let (_guarded, listener) = (lab.listen(9001)?, cookies::flooded(&lab)?);
    let challenged = || anyhow::Ok(lab.limiter.status()?.reasons["challenged"].packets);
    let before = challenged()?;
    for to in [std::net::IpAddr::from(SERVER_V4), SERVER_V6.into()] {
        converse(lab.connect(to, PORT)??, &listener)?;
        assert_eq!(lab.connect(to, 9001)?.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    assert_eq!((challenged()? - before, lab.limiter.status()?.rule("stray").limited.packets), (2, 0));
    Ok(())
}

#[test]
fn beside_xdp_filter_each_drops_its_own() -> Result<()> {
    let lab = Lab::new()?;
    // Its pins go to a file system of their own, and its program stays without them.
    let script = format!(
        "mount -t bpf bpf /sys/fs/bpf && mount -t tmpfs tmpfs /run
         xdp-filter load --features ipv4 {DEVICE} && xdp-filter ip --mode src 203.0.113.7"
    );
    run(lab.network.server.command("unshare").args(["--mount", "sh", "-ec", &script]))?.success()?;
    let _daemon = lab.limiter.start_with(&config(&format!("block = '203.0.113.8'\n{}", ten_a_day())))?;
    assert_eq!((modes(&lab)?, lab.probe("203.0.113.7 203.0.113.8 203.0.113.9")?), (vec!["tc".into()], "DDP".into()));
    assert_eq!((lab.send(CLIENT_V4, 20)?, lab.limiter.dropped()?), (10, 11));
    Ok(())
}
