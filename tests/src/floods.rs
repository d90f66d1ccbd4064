//! Floods at an even rate, from sources that [`crate::network::Network::add_internet`] routes to the client.

use std::{
    net::Ipv4Addr,
    sync::atomic::{AtomicBool, Ordering},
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
        let (done, start) = (AtomicBool::new(false), Instant::now());
        thread::scope(|scope| {
            let flood = scope.spawn(|| {
                let mut sent = 0;
                while !done.load(Ordering::Relaxed) && start.elapsed() < LONGEST {
                    let due = ((start.elapsed().as_secs_f64() * rate) as u64).min(sent + 1000);
                    (sent..due).try_for_each(|number| wire.send(&frames[number as usize % frames.len()], 1))?;
                    thread::sleep(Duration::from_micros(if due < sent + 100 { 500 } else { 0 }));
                    sent = due;
                }
                anyhow::Ok(sent)
            });
            thread::sleep(Duration::from_millis(500));
            let result = work();
            done.store(true, Ordering::Relaxed);
            Ok((result?, flood.join().expect("it does not panic")?))
        })
    }
}
