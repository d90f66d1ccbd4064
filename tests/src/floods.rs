//! Floods at an even rate, from sources that [`crate::network::Network::add_internet`] routes to the client.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    dns,
    packet::{ACK, Packet, RST, SYN},
    traffic::Wire,
};

/// No flood lasts longer.
const LONGEST: Duration = Duration::from_secs(60);
/// A real client, whose address some floods use.
pub const CUSTOMER: Ipv4Addr = Ipv4Addr::new(198, 18, 255, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flood {
    None,
    Syns,
    StraySegments,
    Queries,
    SynsAsCustomer,
    QueriesAsCustomer,
}

impl Flood {
    pub const ALL: [Self; 6] =
        [Self::None, Self::Syns, Self::StraySegments, Self::Queries, Self::SynsAsCustomer, Self::QueriesAsCustomer];

    /// Its name, and its packets a second.
    pub fn describe(self) -> (&'static str, u32) {
        match self {
            Self::None => ("none", 0),
            Self::Syns => ("spoofed SYNs", 50_000),
            Self::StraySegments => ("spoofed ACKs, RSTs and SYN-ACKs", 50_000),
            Self::Queries => ("spoofed queries", 100_000),
            Self::SynsAsCustomer => ("SYNs spoofed as the client", 3000),
            Self::QueriesAsCustomer => ("queries spoofed as the client", 100_000),
        }
    }

    pub fn is_as_customer(self) -> bool {
        matches!(self, Self::SynsAsCustomer | Self::QueriesAsCustomer)
    }

    fn packet(self, port: u16, random: &mut fastrand::Rng) -> Packet {
        let source =
            if self.is_as_customer() { CUSTOMER } else { Ipv4Addr::from_bits(0x6440_0000 + random.u32(..1 << 22)) };
        let segment = Packet::syn(source, port).source_port(random.u16(1024..32_768)).seq(random.u32(..));
        match self {
            Self::None | Self::Syns | Self::SynsAsCustomer => segment,
            Self::StraySegments => {
                segment.flags([ACK, RST, SYN | ACK][random.usize(..3)]).acknowledging(random.u32(..))
            }
            Self::Queries | Self::QueriesAsCustomer => Packet::udp(source, port).source_port(20_000).data(dns::QUERY),
        }
    }

    /// Does `work` under the flood, once that has run for half a second, and gives the number of packets too. They are
    /// drawn from a pool of this size.
    pub fn during<T>(self, wire: &Wire, port: u16, pool: u32, work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
        let (rate, mut random) = (f64::from(self.describe().1), fastrand::Rng::with_seed(port.into()));
        let frames: Vec<_> =
            (0..pool.min(4 * self.describe().1)).map(|_| self.packet(port, &mut random).bytes()).collect();
        let measure = |sent: &AtomicU64| {
            thread::sleep(Duration::from_millis(500));
            Ok((work()?, sent.load(Ordering::Relaxed)))
        };
        send_during(wire, rate, |_, number| Some(&frames[number % frames.len()]), measure)
    }
}

/// Sends at an even rate while `work` runs, which is given the count so far. `frame` gives what to send, if anything,
/// by the seconds since the start and by a running number.
pub fn send_during<'a, T>(
    wire: &Wire,
    rate: f64,
    frame: impl Fn(f64, usize) -> Option<&'a Vec<u8>> + Sync,
    work: impl FnOnce(&AtomicU64) -> Result<T>,
) -> Result<T> {
    let (done, sent, start) = (AtomicBool::new(false), AtomicU64::new(0), Instant::now());
    thread::scope(|scope| {
        let flood = scope.spawn(|| {
            let mut turn = 0;
            while !done.load(Ordering::Relaxed) && start.elapsed() < LONGEST {
                let time = start.elapsed().as_secs_f64();
                let due = ((time * rate) as usize).min(turn + 1000);
                for frame in (turn..due).filter_map(|number| frame(time, number)) {
                    wire.send(frame, 1)?;
                    sent.fetch_add(1, Ordering::Relaxed);
                }
                thread::sleep(Duration::from_micros(if due < turn + 100 { 500 } else { 0 }));
                turn = due;
            }
            anyhow::Ok(())
        });
        let result = work(&sent);
        done.store(true, Ordering::Relaxed);
        flood.join().expect("it does not panic").and(result)
    })
}

/// Gives the times of packets that come at random, at this rate.
pub fn poisson(random: &mut fastrand::Rng, rate: f64, start: f64, end: f64) -> Vec<f64> {
    let times = std::iter::successors(Some(start), |time| Some(time - (1.0 - random.f64()).ln() / rate));
    times.skip(1).take_while(|&time| time < end).collect()
}
