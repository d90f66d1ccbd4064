//! A host with a UDP and a TCP service, and real clients that keep using both.

use std::{
    io::{Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::{
    attacks::{Attack, TCP_PORT, UDP_PORT, request},
    floods::send_during,
    instance::Instance,
    interrupt,
    network::{DEVICE, Network},
    packet::SERVER_V4,
    tcp::{self, Attempt},
    traffic::Wire,
};

/// A request counts only if it is answered at the first try, within this time.
const FIRST_TRY: Duration = Duration::from_millis(900);
/// What the UDP service spends on a datagram, whatever is in it.
const WORK: Duration = Duration::from_micros(20);
/// This many regulars and newcomers each make a request over UDP in a round, and one newcomer over TCP.
const REGULARS: usize = 16;
const NEWCOMERS: usize = 4;
pub const ROUND: Duration = Duration::from_millis(80);
/// No site runs for longer.
const LONGEST: Duration = Duration::from_secs(600);

pub struct Site {
    pub limiter: Instance,
    _peer: Instance,
    pub network: Network,
    wire: Wire,
    /// The requests that were not answered, and those that were.
    requests: [AtomicU64; 2],
    /// Each client makes this many requests in a round.
    pub crowd: AtomicU64,
    done: AtomicBool,
}

/// What happened in some time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub asked: u64,
    pub answered: u64,
    pub flood: u64,
    pub dropped: u64,
}

impl Tally {
    pub fn answered_share(self) -> f64 {
        self.answered as f64 / self.asked.max(1) as f64
    }

    pub fn dropped_share(self) -> f64 {
        (self.dropped as f64 / self.flood.max(1) as f64).min(1.0)
    }

    fn combined(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        let (asked, answered) = (by(self.asked, other.asked), by(self.answered, other.answered));
        Self { asked, answered, flood: by(self.flood, other.flood), dropped: by(self.dropped, other.dropped) }
    }
}

fn client(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0xc612_0000 + number % 0xff00).into()
}

impl Site {
    /// Runs the services and their clients while `work` does.
    pub fn run<T>(work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let network = Network::new()?;
        network.add_internet()?;
        let (udp, listener) =
            (network.server.udp(Ipv6Addr::UNSPECIFIED, UDP_PORT)?, tcp::listen(&network.server, TCP_PORT, 128)?);
        udp.set_read_timeout(Some(ROUND))?;
        set_socket_timeout(&listener, Timeout::Recv, Some(ROUND))?;
        let site = Self {
            limiter: Instance::new(&network.server)?,
            _peer: Instance::receiving_resets(&network.client)?,
            wire: Wire::out_of(&network.client, DEVICE)?,
            network,
            requests: Default::default(),
            crowd: 1.into(),
            done: false.into(),
        };
        let started = Instant::now();
        let goes_on = || !site.done.load(Relaxed) && started.elapsed() < LONGEST;
        thread::scope(|scope| {
            scope.spawn(|| std::iter::repeat_with(|| echo(&udp)).take_while(|_| goes_on()).count());
            scope.spawn(|| {
                listener
                    .incoming()
                    .take_while(|_| goes_on())
                    .flatten()
                    .for_each(|mut stream| _ = stream.write(b"hello"))
            });
            let clients = scope.spawn(|| site.network.client.enter(|| site.ask(goes_on)));
            let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&site)));
            site.done.store(true, Relaxed);
            clients
                .join()
                .expect("they do not panic")
                .and(result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    fn ask(&self, goes_on: impl Fn() -> bool) -> Result<()> {
        let (random, mut numbers) = (&mut Rng::with_seed(1), (1..).map(|number| client(number * 257)));
        let open = |address| {
            UdpSocket::bind((address, 0)).and_then(|socket| socket.connect((SERVER_V4, UDP_PORT)).map(|()| socket))
        };
        let regulars = numbers.by_ref().take(REGULARS).map(open).collect::<Result<Vec<_>, _>>()?;
        while goes_on() {
            let (started, crowd) = (Instant::now(), self.crowd.load(Relaxed) as usize);
            let left = || FIRST_TRY.saturating_sub(started.elapsed()).max(Duration::from_micros(1));
            let newcomers = numbers
                .by_ref()
                .take(crowd * (REGULARS + NEWCOMERS) - REGULARS)
                .map(open)
                .collect::<Result<Vec<_>, _>>()?;
            let attempts = numbers
                .by_ref()
                .take(crowd)
                .map(|from| Attempt::start(&self.network.client, Some(from), (SERVER_V4, TCP_PORT)));
            let (attempts, mut outcomes) = (attempts.collect::<Result<Vec<_>>>()?, Vec::new());
            for sockets in Vec::from_iter(regulars.iter().chain(&newcomers)).chunks(REGULARS + NEWCOMERS) {
                sockets.iter().try_for_each(|socket| socket.send(&request(random)).map(drop))?;
                for socket in sockets {
                    socket.set_read_timeout(Some(left()))?;
                    outcomes.push(socket.recv(&mut [0; 128]).is_ok());
                }
            }
            for attempt in attempts {
                outcomes.push(
                    attempt
                        .within(left())?
                        .is_some_and(|mut stream| stream.read(&mut [0; 8]).is_ok_and(|length| length > 0)),
                );
            }
            outcomes
                .into_iter()
                .for_each(|is_answered| _ = self.requests[usize::from(is_answered)].fetch_add(1, Relaxed));
            thread::sleep(ROUND.saturating_sub(started.elapsed()));
        }
        Ok(())
    }

    /// Counts for a while. `sent` counts a flood's packets.
    pub fn measure(&self, time: Duration, sent: &AtomicU64) -> Result<Tally> {
        let read = || {
            // The counters are read at some moment while the command runs.
            let before = sent.load(Relaxed);
            let dropped = self.limiter.socket().exists().then(|| self.limiter.dropped()).transpose()?.unwrap_or(0);
            let [lost, answered] = self.requests.each_ref().map(|count| count.load(Relaxed));
            anyhow::Ok(Tally { asked: lost + answered, answered, flood: before.midpoint(sent.load(Relaxed)), dropped })
        };
        let first = read()?;
        thread::sleep(time);
        interrupt::check()?;
        Ok(read()?.combined(first, u64::wrapping_sub))
    }

    /// Runs `work` under an attack.
    pub fn under<T>(&self, attack: &Attack, work: impl FnOnce(&AtomicU64) -> Result<T>) -> Result<T> {
        send_during(&self.wire, attack.rate, |time, number| attack.frame(time, number), work)
    }

    /// Counts for `time` from three seconds after the start of each phase of an attack.
    pub fn withstand(&self, attack: &Attack, time: Duration) -> Result<Tally> {
        let started = Instant::now();
        self.under(attack, |sent| {
            (0..attack.phases()).try_fold(Tally::default(), |all, phase| {
                thread::sleep(
                    Duration::from_secs_f64(3.0 + Attack::PHASE * phase as f64).saturating_sub(started.elapsed()),
                );
                Ok(all.combined(self.measure(time, sent)?, u64::wrapping_add))
            })
        })
    }
}

fn echo(socket: &UdpSocket) -> std::io::Result<usize> {
    let mut buffer = [0; 128];
    let ((length, from), started) = (socket.recv_from(&mut buffer)?, Instant::now());
    while started.elapsed() < WORK {}
    socket.send_to(&buffer[..length], from)
}
