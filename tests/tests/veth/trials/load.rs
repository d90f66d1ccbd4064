//! Traffic whose fate is known, and the books that it must balance.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::{
    daemon::Daemon,
    network::DEVICE,
    packet::Packet,
    process::wait_for,
    traffic::{Sink, Wire},
};

use crate::lab::{Lab, PORT, spoofed};

/// What each spender may ever send.
pub const ALLOWANCE: u64 = 300;
/// A second's worth is also the burst.
pub const STEADY_RATE: u64 = 200;
/// The allowance of each hasty source. One follows another, and sends twice that without a pause.
pub const HASTY_BURST: u64 = 10;
pub const BAN_AFTER: u64 = 5;

/// Far under its limit.
const POLITE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);
/// Always over a limit that refills.
const STEADY: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
/// These get one packet through, or none.
const SPENT: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 3);
const BLOCKED: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 4);
const BANNED: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);
/// No rule names it.
const MARKER: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 5);
const HASTY: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);
/// The flood, which has one entry in the books.
const CROWD: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 0);

const PAUSE: Duration = Duration::from_micros(700);
/// About a day of them.
const MOST_ROUNDS: u32 = 100_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    sent: u64,
    arrived: u64,
}

struct Link {
    wire: Wire,
    sink: Sink,
    books: HashMap<Ipv4Addr, Tally>,
    /// A new source for a bucket and one for a window, which spend their allowances while a change is made.
    spenders: Vec<Ipv4Addr>,
    /// Sources that send once, and others that earn short bans.
    flood: bool,
}

impl Link {
    fn tally(&mut self, source: Ipv4Addr) -> &mut Tally {
        self.books.entry(if source.octets()[0] == CROWD.octets()[0] { CROWD } else { source }).or_default()
    }

    fn send(&mut self, source: Ipv4Addr, times: u64) -> Result<()> {
        self.tally(source).sent += times;
        self.wire.send(&Packet::udp(source, PORT).bytes(), times)
    }

    fn collect(&mut self) -> Result<()> {
        while let Some((IpAddr::V4(source), _)) = self.sink.try_receive()? {
            self.tally(source).arrived += 1;
        }
        Ok(())
    }

    fn round(&mut self, number: u32) -> Result<()> {
        [POLITE, STEADY, SPENT, BLOCKED, BANNED].into_iter().try_for_each(|source| self.send(source, 1))?;
        for source in self.spenders.clone() {
            if self.tally(source).sent < ALLOWANCE {
                self.send(source, 1)?;
            }
        }
        self.send(Ipv4Addr::from_bits(HASTY.to_bits() + number / (2 * HASTY_BURST as u32)), 1)?;
        if self.flood {
            (0..4).try_for_each(|n| self.send(spoofed(65_536 + (4 * number + n) % 2_000_000), 1))?;
            self.send(spoofed(number / 5 % 65_536), 4)?;
        }
        self.collect()
    }

    /// Waits for all that was sent to be judged. The veth has one queue, so it keeps the order.
    fn settle(&mut self) -> Result<()> {
        self.send(MARKER, 1)?;
        wait_for("a packet that no rule names", || {
            self.collect()?;
            let Tally { sent, arrived } = *self.tally(MARKER);
            Ok((sent == arrived).then_some(()))
        })
    }
}

/// Flows until it is audited or dropped.
pub struct Load {
    link: Arc<Mutex<Link>>,
    traffic: thread::JoinHandle<Result<()>>,
    started: Instant,
    spenders: u16,
}

impl Load {
    /// Starts a daemon on the file as it now is, and then the traffic, which takes over the lab's port.
    pub fn start(lab: &mut Lab, flood: bool) -> Result<(Daemon, Self)> {
        // The client would otherwise add neighbour discovery to the counters.
        lab.network.client.set("ipv6/conf/all/disable_ipv6", "1")?;
        let daemon = lab.limiter.restart()?;
        let sink = std::mem::replace(&mut lab.sink, Sink::new(&lab.network.server, PORT + 1)?);
        let wire = Wire::out_of(&lab.network.client, DEVICE)?;
        let mut link = Link { wire, sink, books: HashMap::new(), spenders: Vec::new(), flood };
        lab.limiter.cli(&format!("block {BLOCKED}"))?;
        link.send(BANNED, 1 + BAN_AFTER)?;
        lab.await_listed(&[&format!("ban {BANNED}"), &format!("block {BLOCKED}")])?;

        let (link, started) = (Arc::new(Mutex::new(link)), Instant::now());
        let shared = Arc::downgrade(&link);
        let traffic = thread::spawn(move || {
            for number in 0..MOST_ROUNDS {
                let Some(link) = shared.upgrade() else { break };
                link.lock().expect("no holder panics").round(number)?;
                drop(link);
                thread::sleep(PAUSE);
            }
            Ok(())
        });
        Ok((daemon, Self { link, traffic, started, spenders: 0 }))
    }

    fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock().expect("no holder panics")
    }

    /// Has two new sources spend their allowances during `change`, and try for as much again after it. Gives how
    /// many packets they got beyond their allowances, and asserts that they got no fewer.
    pub fn excess_across(&mut self, change: impl FnOnce() -> Result<()>) -> Result<u64> {
        self.spenders += 1;
        let [high, low] = self.spenders.to_be_bytes();
        let spenders = [18, 19].map(|net| Ipv4Addr::new(198, net, high, low));
        self.link().spenders = spenders.into();
        change()?;
        let mut link = self.link();
        spenders.into_iter().try_for_each(|source| link.send(source, ALLOWANCE))?;
        link.settle()?;
        let arrived = spenders.map(|source| link.tally(source).arrived);
        assert!(arrived.iter().all(|&count| count >= ALLOWANCE), "{spenders:?} got only {arrived:?} through");
        Ok(arrived.iter().sum::<u64>() - 2 * ALLOWANCE)
    }

    /// Ends the traffic, and asserts what became of each source and that the counters agree. For `forgiven`, the
    /// steady flooder may have had its rate twice.
    pub fn audit(self, lab: &Lab, forgiven: Duration) -> Result<()> {
        // What the last change let the steady flooder borrow is paid back from its next tokens.
        thread::sleep(Duration::from_millis(500));
        let mut shared = Some(self.link);
        let link = wait_for("the traffic to pause", || {
            Ok(Arc::try_unwrap(shared.take().expect("put back")).map_err(|link| shared = Some(link)).ok())
        })?;
        self.traffic.join().expect("the traffic does not panic")?;
        let mut link = link.into_inner().expect("no holder panics");
        link.settle()?;
        let elapsed = self.started.elapsed();
        let status = lab.limiter.status()?;

        let sum = |wanted: &dyn Fn(&Ipv4Addr) -> bool| {
            let tallies = link.books.iter().filter(|(source, _)| wanted(source)).map(|(_, tally)| tally);
            tallies.fold((0, 0), |(passed, lost), tally| (passed + tally.arrived, lost + tally.sent - tally.arrived))
        };
        let of = |source| sum(&|other| *other == source);
        let (all, steady) = (sum(&|_| true), of(STEADY).0);
        // The burst, and a few ticks of the coarse clock.
        let most = (STEADY_RATE as f64 * (1.05 + (elapsed + forgiven).as_secs_f64())) as u64;
        println!(
            "{elapsed:.1?}: {} packets sent, {} arrived; the polite source lost {} of {}; \
             the steady flooder got {steady} of at most {most}",
            all.0 + all.1,
            all.0,
            of(POLITE).1,
            of(POLITE).0 + of(POLITE).1,
        );
        assert!(of(POLITE).0 > 0 && of(POLITE).1 == 0);
        assert_eq!([SPENT, BLOCKED, BANNED].map(|source| of(source).0), [1, 0, 1]);
        assert!(steady <= most);

        // Some of these run out just as their table is replaced.
        let hasty: Vec<_> = link.books.iter().filter(|(source, _)| source.octets()[0] == HASTY.octets()[0]).collect();
        let wrong = hasty.iter().filter(|(_, tally)| tally.arrived != tally.sent.min(HASTY_BURST)).count();
        println!("{wrong} of {} hasty sources got other than their allowance", hasty.len());
        assert_eq!(wrong, 0);

        assert_eq!((status.passed.packets, status.dropped.packets), all);
        let length = Packet::udp(POLITE, PORT).ip_len() as u64;
        assert_eq!((status.passed.bytes, status.dropped.bytes), (all.0 * length, all.1 * length));
        for (name, source) in [("polite", POLITE), ("steady", STEADY), ("spent", SPENT)] {
            assert_eq!(status.rule(name).packets(), of(source), "{name}");
        }
        for (name, net) in [("bucket", [198, 18]), ("window", [198, 19])] {
            assert_eq!(status.rule(name).packets(), sum(&|source| source.octets().starts_with(&net)), "{name}");
        }
        assert_eq!(status.rule("crowd").passed.packets, of(CROWD).0);
        assert_eq!(status.rule("strict").packets(), (1, BAN_AFTER), "a packet got past the ban");
        Ok(())
    }
}
