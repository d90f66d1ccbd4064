//! A polite client and a flooder meet the real binary, between two namespaces.

use std::{
    net::Ipv4Addr,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use limiter_tests::{
    figures::grouped,
    instance::Instance,
    interrupt,
    network::{CLIENT_V4, DEVICE, Network},
    traffic::{Sender, Sink},
};

const PORT: u16 = 9000;
const FLOODER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 66);
/// The packets of a second go out in this many even parts.
const STEPS: u32 = 500;
const BAR_WIDTH: u64 = 25;

pub fn show() -> Result<()> {
    let network = Network::new()?;
    network.add_client(FLOODER.into())?;
    let limiter = Instance::new(&network.server)?;
    let traffic = Traffic {
        polite: Client::new(&network, CLIENT_V4, 500)?,
        flooder: Client::new(&network, FLOODER, 50_000)?,
        server: Sink::new(&network.server, PORT)?,
    };

    println!("Two clients send UDP to a server across a veth. Each line is one second.\n");
    println!("    polite client            flooder");
    println!("    sent  arrived      sent  arrived");
    traffic.show(2)?;

    let flags = format!("{DEVICE} --rate 1000/s --burst 50");
    println!("\n$ limiter run {flags}");
    let _daemon = limiter.start(&flags)?;
    traffic.show(3)?;

    let change = "set default --rate 10k/s --burst 500";
    println!("\n$ limiter {change}");
    limiter.cli(change)?;
    traffic.show(3)?;

    println!("\n$ limiter status");
    print!("{}", limiter.cli("status")?);
    Ok(())
}

struct Client {
    address: Ipv4Addr,
    sender: Sender,
    per_second: u64,
}

impl Client {
    fn new(network: &Network, address: Ipv4Addr, per_second: u64) -> Result<Self> {
        Ok(Self { address, sender: Sender::new(&network.client, address, PORT)?, per_second })
    }
}

#[derive(Default)]
struct Tally {
    sent: u64,
    arrived: u64,
}

struct Traffic {
    polite: Client,
    flooder: Client,
    server: Sink,
}

impl Traffic {
    fn show(&self, seconds: u32) -> Result<()> {
        for _ in 0..seconds {
            let [polite, flooder] = self.one_second()?;
            let bar = (flooder.arrived * BAR_WIDTH).div_ceil(self.flooder.per_second);
            println!(
                "{:>8} {:>8}  {:>8} {:>8}  {}",
                grouped(polite.sent),
                grouped(polite.arrived),
                grouped(flooder.sent),
                grouped(flooder.arrived),
                "█".repeat(bar as usize),
            );
        }
        Ok(())
    }

    /// A machine that cannot keep up sends less; the second is no longer for it.
    fn one_second(&self) -> Result<[Tally; 2]> {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let clients = [&self.polite, &self.flooder];
        let mut tallies = <[Tally; 2]>::default();
        for step in (1..=STEPS).take_while(|_| start.elapsed() < second) {
            interrupt::check()?;
            for (client, tally) in clients.iter().zip(&mut tallies) {
                let packets = client.per_second / u64::from(STEPS);
                client.sender.send(packets, 64)?;
                tally.sent += packets;
            }
            while let Some((source, _)) = self.server.try_receive()? {
                tallies[usize::from(source == self.flooder.address)].arrived += 1;
            }
            thread::sleep((second * step / STEPS).saturating_sub(start.elapsed()));
        }
        Ok(tallies)
    }
}
