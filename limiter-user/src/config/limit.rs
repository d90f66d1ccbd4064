//! How much a rule admits, and of what.

use super::key;
use std::{fmt, time::Duration};

use limiter_ebpf::algorithms::window::{MAX_CELLS, MAX_LIMIT};
use serde::Serialize;

use super::{
    Problem,
    section::{Section, keyword},
};
use crate::types::{
    text::grouped,
    units::{self, DAY, Quantity, Rate, Unit},
};

/// The largest IP packet on a standard Ethernet.
pub const FULL_PACKET: u64 = 1500;

/// The longest `max_delay`, and the most packets or bytes that it may let wait for one key.
pub const MAX_DELAY: Duration = Duration::from_secs(5);
const MOST_WAITING: [(u64, &str); 2] = [(1 << 16, "packets"), (64 << 20, "bytes")];

/// Everything that gives a rule's state its meaning.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Limit {
    pub rate: Rate,
    pub algorithm: Algorithm,
    pub per: Per,
    /// What counts as one source: the IPv4 and IPv6 prefix lengths.
    pub prefixes: [u8; 2],
    /// Only what opens a connection counts.
    pub connections: bool,
    /// Only a limit that sources share has this.
    pub shed: Option<ShedMode>,
    pub warmup: Option<WarmupTerms>,
    /// The user asked for the fine clock.
    pub fine_clock: bool,
    /// The hosts of a fleet hold it together.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fleet: bool,
    /// The longest that the excess waits, if it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_delay: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Algorithm {
    TokenBucket { burst: u64 },
    LeakyBucket { burst: u64 },
    FixedWindow,
    SlidingWindow { cells: u32 },
}

const ALGORITHMS: [(&str, Algorithm); 4] = [
    ("token-bucket", Algorithm::TokenBucket { burst: 0 }),
    ("sliding-window", Algorithm::SlidingWindow { cells: 0 }),
    ("fixed-window", Algorithm::FixedWindow),
    ("leaky-bucket", Algorithm::LeakyBucket { burst: 0 }),
];

impl Algorithm {
    pub fn name(self) -> &'static str {
        let same = |other: &Self| std::mem::discriminant(other) == std::mem::discriminant(&self);
        ALGORITHMS.iter().find(|(_, other)| same(other)).map_or("", |(name, _)| name)
    }

    pub fn burst(self) -> Option<u64> {
        match self {
            Self::TokenBucket { burst } | Self::LeakyBucket { burst } => Some(burst),
            Self::FixedWindow | Self::SlidingWindow { .. } => None,
        }
    }
}

/// What has an allowance of its own. Nothing set means the total.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Per {
    pub source: bool,
    pub subnet: bool,
    pub destination: bool,
    pub port: bool,
    pub source_port: bool,
}

impl Per {
    pub fn is_total(self) -> bool {
        self == Self::default()
    }

    pub fn names(self) -> Vec<&'static str> {
        let parts = [
            ("source", self.source),
            ("subnet", self.subnet),
            ("destination", self.destination),
            ("port", self.port),
            ("source_port", self.source_port),
            ("total", self.is_total()),
        ];
        parts.into_iter().filter_map(|(name, on)| on.then_some(name)).collect()
    }

    fn read(section: &Section) -> Result<Self, Problem> {
        let names = ["source", "subnet", "destination", "port", "source-port", "total"].map(|name| (name, name));
        let parts = section.words(key::PER, keyword(&names))?;
        let has = |name| parts.contains(&name);
        if has("total") && parts.iter().any(|&part| part != "total") {
            return Err(section.problem(key::PER, "`total` is one allowance for everything, so it stands alone"));
        }
        if has("source") && has("subnet") {
            return Err(section.problem(key::PER, "choose `source` or `subnet`; to limit both, write two rules"));
        }
        let source = has("source") || parts.is_empty();
        let [subnet, destination, port, source_port] = ["subnet", "destination", "port", "source-port"].map(has);
        Ok(Self { source, subnet, destination, port, source_port })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum ShedMode {
    Fair,
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct WarmupTerms {
    pub length: Duration,
    pub cold_factor: f64,
}

/// The prefix lengths of one host: a whole IPv4 address, and the /64 in which an IPv6 host may pick any.
pub const HOST_PREFIXES: [u8; 2] = [32, 64];
pub const SUBNET_PREFIXES: [u8; 2] = [24, 48];

/// The keys that shape an allowance.
pub const OF_AN_ALLOWANCE: [&str; 5] = [key::ALGORITHM, key::BURST, key::CELLS, key::WARMUP, key::COLD_FACTOR];

impl Limit {
    pub(super) fn read(section: &Section, delays: bool) -> Result<Self, Problem> {
        let rate = section.require(key::RATE, "\"1000/s\"", Rate::parse_or_zero)?;
        let per = Per::read(section)?;
        let defaults = if per.subnet { SUBNET_PREFIXES } else { HOST_PREFIXES };
        let prefix = |key, bits, default| {
            let length = section.get(key, |text| units::count(0..=bits)(text.trim_start_matches('/')))?;
            Ok::<_, Problem>(length.map_or(default, |length| length as u8))
        };
        let connections = section.get(key::COUNT, keyword(&[("packets", false), ("connections", true)]))? == Some(true);
        if connections && rate.unit == Unit::Bytes {
            return Err(section.problem(key::COUNT, "connections cannot be counted in bytes; give a rate like 100/s"));
        }
        let shed = section.get(key::SHED, keyword(&[("fair", ShedMode::Fair), ("random", ShedMode::Random)]))?;
        if let Some(key) = OF_AN_ALLOWANCE.iter().find(|key| rate == Rate::ZERO && section.has(key)) {
            return Err(section.problem(key, "a rate of zero admits nothing, and so has no use for it"));
        }
        let algorithm = algorithm(section, rate, delays)?;
        Ok(Self {
            rate,
            algorithm,
            max_delay: max_delay(section, rate, algorithm, delays)?,
            per,
            prefixes: [prefix(key::IPV4_PREFIX, 32, defaults[0])?, prefix(key::IPV6_PREFIX, 128, defaults[1])?],
            connections,
            shed: (!per.source && rate != Rate::ZERO).then(|| shed.unwrap_or(ShedMode::Fair)),
            warmup: warmup(section, rate)?,
            fine_clock: section.get(key::CLOCK, keyword(&[("auto", false), ("fine", true)]))? == Some(true),
            fleet: section.get(key::SCOPE, keyword(&[("host", false), ("fleet", true)]))? == Some(true)
                && rate != Rate::ZERO,
        })
    }

    /// Gives the limit on what is let in: its burst has room for all that may wait.
    #[must_use]
    pub fn admitting(self) -> Self {
        let Some((burst, delay)) = self.algorithm.burst().zip(self.max_delay) else { return self };
        Self {
            algorithm: Algorithm::LeakyBucket { burst: burst + waiting(self.rate, delay) },
            fine_clock: true,
            ..self
        }
    }

    pub fn is_zero(&self) -> bool {
        self.rate == Rate::ZERO
    }
}

/// Shows it for people, like `100/s per source, burst 20`. Defaults go unsaid.
impl fmt::Display for Limit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let what = if self.connections { " connections" } else { "" };
        if self.is_zero() {
            return write!(formatter, "{}{what}", self.rate);
        }
        let per = if self.per.is_total() { "in total".into() } else { format!("per {}", self.per.names().join("+")) };
        let across = if self.fleet { " across the fleet" } else { "" };
        write!(formatter, "{}{what} {per}{across}", self.rate)?;
        match self.algorithm {
            Algorithm::TokenBucket { burst } if burst == self.rate.count => Ok(()),
            Algorithm::TokenBucket { burst } => write!(formatter, ", burst {burst}"),
            other => write!(formatter, ", {}", other.name()),
        }
    }
}

/// Gives the packets or bytes that go on in this time.
fn waiting(rate: Rate, delay: Duration) -> u64 {
    (u128::from(rate.count) * delay.as_nanos() / rate.period.as_nanos()) as u64
}

fn max_delay(section: &Section, rate: Rate, algorithm: Algorithm, delays: bool) -> Result<Option<Duration>, Problem> {
    let given = section.get(key::MAX_DELAY, units::duration(Duration::from_millis(1)..=MAX_DELAY))?;
    if !delays {
        return given.map_or(Ok(None), |_| Err(section.problem(key::MAX_DELAY, "it needs action = \"delay\"")));
    }
    if rate == Rate::ZERO || algorithm.burst().is_none() {
        return Err(
            section.problem(key::ACTION, "only a bucket with a rate above zero lets packets out at an even pace")
        );
    }
    let (delay, is_bytes) = (given.unwrap_or(Duration::from_millis(500)), rate.unit == Unit::Bytes);
    let (key, (most, unit)) = (given.map_or(key::ACTION, |_| key::MAX_DELAY), MOST_WAITING[usize::from(is_bytes)]);
    let shown = humantime::format_duration(delay);
    match waiting(rate, delay) {
        0 => Err(section.problem(key, format!("at this rate no packet's turn comes within {shown}; raise max_delay"))),
        count if count > most => {
            let (count, most) = (grouped(count), grouped(most));
            Err(section.problem(key, format!("in {shown}, {count} {unit} would wait, and {most} can; lower max_delay")))
        }
        _ => Ok(Some(delay)),
    }
}

fn algorithm(section: &Section, rate: Rate, delays: bool) -> Result<Algorithm, Problem> {
    let bytes = rate.unit == Unit::Bytes;
    let burst = section.get(key::BURST, |text| match Quantity::parse(text)? {
        Quantity { unit: Some(unit), .. } if unit != rate.unit => {
            Err(format!("the rate counts {}, so the burst must too", if bytes { "bytes" } else { "packets" }))
        }
        quantity => quantity.whole(1..=Rate::MAX_COUNT),
    })?;
    let cells = section.get(key::CELLS, units::count(1..=MAX_CELLS.into()))?;
    let default = if delays && rate != Rate::ZERO {
        Algorithm::LeakyBucket { burst: 0 }
    } else {
        Algorithm::TokenBucket { burst: 0 }
    };
    let algorithm = match section.get(key::ALGORITHM, keyword(&ALGORITHMS))?.unwrap_or(default) {
        Algorithm::TokenBucket { .. } => Algorithm::TokenBucket { burst: burst.unwrap_or(rate.count) },
        Algorithm::LeakyBucket { .. } => {
            Algorithm::LeakyBucket { burst: burst.unwrap_or(if bytes { FULL_PACKET } else { 1 }) }
        }
        Algorithm::FixedWindow => Algorithm::FixedWindow,
        Algorithm::SlidingWindow { .. } => Algorithm::SlidingWindow { cells: cells.unwrap_or(10) as u32 },
    };

    let name = algorithm.name();
    if burst.is_some() && algorithm.burst().is_none() {
        return Err(section.problem(key::BURST, format!("a {name} has none, as it admits its whole count at once")));
    }
    if cells.is_some() && !matches!(algorithm, Algorithm::SlidingWindow { .. }) {
        return Err(section.problem(key::CELLS, format!("a {name} has none; set algorithm to sliding-window")));
    }
    let (most, key) = (algorithm.burst().unwrap_or(rate.count), if burst.is_some() { key::BURST } else { key::RATE });
    if bytes && most < FULL_PACKET {
        let fix = if algorithm.burst().is_some() { "give a burst of at least that" } else { "use a longer period" };
        let why = format!("{most} bytes at a time could never admit a full-size packet of {FULL_PACKET}; {fix}");
        return Err(section.problem(key, why));
    }
    if algorithm.burst().is_none() && most > MAX_LIMIT {
        let why = format!("a window counts up to {}; use a shorter period or a bucket", grouped(MAX_LIMIT));
        return Err(section.problem(key, why));
    }
    if rate.nanos_for(most) > 366e6 * DAY.as_nanos() as f64 {
        return Err(section.problem(key, "at this rate the bucket would take more than a million years to fill"));
    }
    Ok(algorithm)
}

fn warmup(section: &Section, rate: Rate) -> Result<Option<WarmupTerms>, Problem> {
    let cold_factor = section.get(key::COLD_FACTOR, |text| {
        let factor = text.parse().ok().filter(|factor| (1.0..=100.0).contains(factor));
        factor.ok_or_else(|| "expected a number from 1 to 100".to_owned())
    })?;
    let Some(length) = section.get(key::WARMUP, units::duration(Duration::from_millis(10)..=DAY))? else {
        return cold_factor.map_or(Ok(None), |_| Err(section.problem(key::COLD_FACTOR, "it needs a `warmup`")));
    };
    let packet = if rate.unit == Unit::Bytes { FULL_PACKET } else { 1 };
    if rate.nanos_for(packet) > DAY.as_nanos() as f64 {
        return Err(section.problem(key::WARMUP, "a rate below one packet a day cannot warm up"));
    }
    Ok(Some(WarmupTerms { length, cold_factor: cold_factor.unwrap_or(3.0) }))
}
