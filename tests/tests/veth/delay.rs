//! Packets that wait their turn in the kernel's queues.

use std::{
    net::{IpAddr, Ipv4Addr, UdpSocket},
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::{
    network::DEVICE,
    packet::{Packet, SERVER_V4},
    process::{run, wait_for},
    tcp::Attempt,
};

use crate::lab::{Lab, PORT, rule};

/// The port whose datagrams are delayed.
const SLOW: u16 = 9001;
const SOURCE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 7);

fn delaying(traffic: &str, rate: &str, max_delay: &str, keys: &str) -> String {
    rule("slow", traffic, rate) + &format!("action = 'delay'\nmax_delay = '{max_delay}'\n{keys}\n")
}

struct Arrival {
    source: IpAddr,
    number: u8,
    /// In milliseconds, when the kernel gave it to the socket.
    time: f64,
}

/// Sends numbered datagrams of this length at once from each source, and gives those that arrive until all is quiet.
fn burst(lab: &Lab, sources: &[Ipv4Addr], count: u8, length: usize) -> Result<Vec<Arrival>> {
    let socket = lab.network.server.udp(SERVER_V4, SLOW)?;
    socket.set_read_timeout(Some(Duration::from_millis(700)))?;
    stamp(&socket);
    let frame = |source, number| Packet::udp(source, SLOW).data(&vec![number; length - 28]).bytes();
    let frames = Vec::from_iter((0..count).flat_map(|number| sources.iter().map(move |&source| frame(source, number))));
    frames.iter().try_for_each(|frame| lab.wire.send(frame, 1))?;
    let (mut arrivals, mut number) = (Vec::new(), [0]);
    while let Ok((_, from)) = socket.recv_from(&mut number) {
        arrivals.push(Arrival { source: from.ip(), number: number[0], time: stamp(&socket) });
    }
    Ok(arrivals)
}

/// Gives the time of the last datagram that was read. The first call turns such times on.
fn stamp(socket: &UdpSocket) -> f64 {
    const SIOCGSTAMP: libc::Ioctl = 0x8906;
    let mut time = libc::timeval { tv_sec: 0, tv_usec: 0 };
    // SAFETY: the kernel writes just that struct.
    unsafe { libc::ioctl(socket.as_raw_fd(), SIOCGSTAMP, &raw mut time) };
    time.tv_sec as f64 * 1e3 + time.tv_usec as f64 / 1e3
}

/// A busy machine sends the burst more slowly, so that a few more get in, and makes some gaps uneven.
fn assert_paced<'a>(arrivals: impl IntoIterator<Item = &'a Arrival>, count: usize, gap: f64) {
    let arrivals = Vec::from_iter(arrivals);
    let mut gaps = Vec::from_iter(arrivals.windows(2).map(|pair| pair[1].time - pair[0].time));
    assert!(
        (count..count + count / 2 + 2).contains(&arrivals.len()),
        "{} arrived, after gaps of {gaps:.1?}",
        arrivals.len()
    );
    assert!(arrivals.is_sorted_by_key(|arrival| arrival.number), "they were reordered");
    gaps.sort_by(f64::total_cmp);
    assert!((gaps[gaps.len() / 2] / gap - 1.0).abs() < 0.1, "{gaps:.1?}");
}

/// Gives the server's devices and qdiscs.
fn plumbing(lab: &Lab) -> Result<String> {
    run(lab.network.server.command("sh").args(["-c", "ip -brief link | cut -d' ' -f1; tc qdisc"]))?.success()
}

#[test]
fn a_total_lets_a_burst_out_evenly_also_with_the_daemon_dead_and_leaves_nothing_behind() -> Result<()> {
    let lab = Lab::new()?;
    let before = plumbing(&lab)?;
    let daemon =
        lab.limiter.start_with(&crate::lab::config(&delaying("udp/9001", "100/s", "300ms", "per = 'total'")))?;
    let arrivals = burst(&lab, &[SOURCE], 100, 64)?;
    assert_paced(&arrivals, 31, 10.0);
    let (status, passed) = (lab.limiter.status()?, arrivals.len() as u64);
    assert_eq!(
        (status.rule("slow").packets(), status.reasons["delayed"].packets),
        ((passed, 100 - passed), passed - 1)
    );

    // Other traffic takes no detour.
    assert_eq!(lab.inject(&Packet::udp(SOURCE, PORT), 50)?, 50);
    let queue = run(lab.network.server.command("sh").args(["-c", "tc -s qdisc | grep -A1 'qdisc tbf'"]))?.success()?;
    assert!(queue.contains(&format!(" {passed} pkt")), "{queue}");

    daemon.kill()?;
    assert_paced(&burst(&lab, &[SOURCE], 100, 64)?, 31, 10.0);
    lab.limiter.cli("detach")?;
    assert_eq!((plumbing(&lab)?, burst(&lab, &[SOURCE], 100, 64)?.len()), (before, 100));
    Ok(())
}

#[test]
fn a_total_in_bytes_follows_a_change_and_a_deleted_queue_comes_back() -> Result<()> {
    let (lab, _daemon) = Lab::running(&delaying("udp/9001", "100kB/s", "200ms", "per = 'total'"))?;
    assert_paced(&burst(&lab, &[SOURCE], 50, 1000)?, 21, 10.0);
    lab.limiter.cli("set slow --rate 50kB/s")?;
    assert_paced(&burst(&lab, &[SOURCE], 50, 1000)?, 11, 20.0);

    let queues =
        || anyhow::Ok(Vec::from_iter(plumbing(&lab)?.lines().filter(|line| line.starts_with("lim")).map(String::from)));
    let queue = wait_for("the old queue to go", || Ok(<[_; 1]>::try_from(queues()?).ok()))?;
    lab.network.server.ip(&format!("link delete {}", queue[0]))?;
    wait_for("the queue to come back", || Ok((queues()? == queue).then_some(())))?;
    lab.limiter.status()?;
    assert_paced(&burst(&lab, &[SOURCE], 50, 1000)?, 11, 20.0);
    Ok(())
}

#[test]
fn a_total_of_connections_lets_each_in_at_its_turn() -> Result<()> {
    let (lab, _daemon) = Lab::running(&delaying("tcp/9000", "20/s", "900ms", "per = 'total'\ncount = 'connections'"))?;
    let (_listener, start) = (lab.listen(PORT)?, Instant::now());
    let attempts = (0..10).map(|_| Attempt::start(&lab.network.client, None, (SERVER_V4, PORT)));
    for attempt in attempts.collect::<Result<Vec<_>>>()? {
        assert!(attempt.finish()?.is_some());
    }
    assert!(start.elapsed() > Duration::from_millis(430), "{:?}", start.elapsed());
    assert_eq!(lab.limiter.status()?.rule("slow").limited.packets, 0);
    Ok(())
}

#[test]
fn a_queue_that_cannot_be_made_is_named_and_changes_nothing() -> Result<()> {
    let lab = Lab::new()?;
    let (server, before) = (&lab.network.server, plumbing(&lab)?);
    let has_fq = run(server.command("sh").args(["-c", "tc qdisc add dev lo root fq && tc qdisc del dev lo root"]))?;
    // On a kernel with fq, another kind of filter takes the place of the one that leads to it.
    let (needed, before) = match has_fq.success() {
        Err(_) => ("this kernel has no fq qdisc", before),
        Ok(_) => {
            let filter = format!("tc filter add dev {DEVICE} ingress prio 65520 u32 match u32 0 0");
            run(server.command("sh").args(["-c", &format!("tc qdisc add dev {DEVICE} clsact && {filter}")]))?
                .success()?;
            ("act_mirred", plumbing(&lab)?)
        }
    };
    let outcome = lab.limiter.attempt(&format!("run {DEVICE} --rate 100/s --action delay"))?;
    outcome.assert_fails(1, &["cannot delay", needed]);
    assert_eq!((plumbing(&lab)?, lab.is_attached()?), (before, false));
    Ok(())
}

mod guest {
    use super::*;

    #[test]
    #[ignore = "it needs fq, so `cargo xtask vm` runs it"]
    fn each_source_waits_its_own_turn_and_longer_while_the_rule_is_cold() -> Result<()> {
        let (lab, _daemon) = Lab::running(&delaying("udp/9001", "5/s", "1s", ""))?;
        let sources = [SOURCE, Ipv4Addr::new(203, 0, 113, 8)];
        let arrivals = burst(&lab, &sources, 20, 64)?;
        for source in sources {
            assert_paced(arrivals.iter().filter(|arrival| arrival.source == source), 6, 200.0);
        }
        lab.limiter.cli("set slow --rate 10/s --warmup 1h --cold-factor 2")?;
        assert_paced(&burst(&lab, &[Ipv4Addr::new(203, 0, 113, 9)], 20, 64)?, 5, 200.0);
        lab.limiter.cli("set slow --rate 5/s --warmup= --cold-factor= --per total")?;
        assert_paced(&burst(&lab, &[SOURCE], 20, 64)?, 6, 200.0);
        Ok(())
    }
}
