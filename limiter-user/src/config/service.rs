//! `[[service]]`, `[[dependency]]` and `[degrade]`.

use super::key;
use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
    ops::Range,
    time::Duration,
};

use limiter_ebpf::abi::{gate::MAX_ENDPOINTS, verdict::RuleId};

use super::{
    Problem, Rule, Scope,
    section::{Section, keyword, label},
    sections,
};
use crate::types::{
    Parsed,
    text::quoted,
    units::{self, DAY, Rate, Unit},
};

const MAX_CONNECTIONS: u64 = 1_000_000;
/// Each SYN looks at about four times this many slots.
const MAX_PER_SOURCE: u64 = 2000;

/// Something that this host serves.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: String,
    pub scope: Scope,
    pub priority: Priority,
    pub max_connections: Option<u32>,
    pub max_per_source: Option<u32>,
    pub health: Health,
    pub span: Option<Range<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Low,
    Normal,
    Critical,
}

/// Something that this host calls.
#[derive(Clone, Debug, PartialEq)]
pub struct Dependency {
    pub name: String,
    pub addresses: Vec<SocketAddr>,
    pub health: Health,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    pub check: Option<HealthCheck>,
    pub breaker: BreakerTerms,
    /// Either key is written, so the user wants the breaker to open by itself.
    pub watched: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    /// A name, or an address with no brackets.
    pub host: String,
    pub port: u16,
    /// The path to ask for, unless the check only connects.
    pub path: Option<String>,
    pub every: Duration,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BreakerTerms {
    /// The share of failed and slow calls that opens it, from 0 to 1.
    pub failures: f64,
    pub slow: Duration,
    pub min_calls: u64,
    pub window: Duration,
    pub open: Duration,
    pub max_open: Duration,
    pub probes: u64,
}

impl Default for BreakerTerms {
    fn default() -> Self {
        let [slow, window, open, max_open] = [1, 10, 5, 300].map(Duration::from_secs);
        Self { failures: 0.5, slow, min_calls: 5, window, open, max_open, probes: 3 }
    }
}

/// Any one of these starts shedding.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Triggers {
    /// The share of the CPUs' time, from 0 to 1.
    pub cpu: Option<f64>,
    pub latency: Option<Duration>,
    /// A second.
    pub packets: Option<f64>,
}

fn time(least_millis: u64) -> impl Fn(&str) -> Parsed<Duration> {
    units::duration(Duration::from_millis(least_millis)..=DAY)
}

pub(super) fn share(text: &str) -> Parsed<f64> {
    let Some(number) = text.strip_suffix('%') else {
        return Err(format!(
            "{} could be a percentage or a fraction; write it with a sign, like \"50%\"",
            quoted(text)
        ));
    };
    let percent = number.trim().parse().ok().filter(|&percent: &f64| percent > 0.0 && percent <= 100.0);
    percent.map(|percent| percent / 100.0).ok_or_else(|| "expected more than 0% and up to 100%".into())
}

/// A breaker goes by its name, or a dependency's by its address, so neither may stand twice.
pub(super) fn read(files: &[Section], rules: &[Rule]) -> Result<(Vec<Service>, Vec<Dependency>), Problem> {
    let (mut services, mut dependencies) = (Vec::new(), Vec::new());
    let (mut names, mut addresses) = (HashSet::new(), HashSet::new());
    let taken = |name: &str| format!("another service or dependency is already named {}", quoted(name));
    for section in sections(files, key::SERVICE, key::OF_SERVICE)? {
        let service = Service::read(&section)?;
        let key = service.key();
        if !names.insert(service.name.clone()) || rules.iter().any(|rule| rule.name == key) {
            return Err(section.problem(key::NAME, taken(&service.name)));
        }
        services.push(service);
        if rules.len() + services.len() > RuleId::COUNT as usize {
            return Err(Problem::new(
                section.span(),
                format!("the limit is {} rules and services together", RuleId::COUNT),
            ));
        }
    }
    for section in sections(files, key::DEPENDENCY, key::OF_DEPENDENCY)? {
        let dependency = Dependency::read(&section)?;
        if !names.insert(dependency.name.clone()) {
            return Err(section.problem(key::NAME, taken(&dependency.name)));
        }
        if let Some(twice) = dependency.addresses.iter().find(|&&address| !addresses.insert(address)) {
            return Err(
                section.problem(key::ADDRESSES, format!("{twice} stands twice, and an address has one breaker"))
            );
        }
        if addresses.len() > MAX_ENDPOINTS as usize {
            return Err(section.problem(key::ADDRESSES, format!("all dependencies together can have {MAX_ENDPOINTS}")));
        }
        dependencies.push(dependency);
    }
    Ok((services, dependencies))
}

impl Service {
    /// Gives its name among the rules, with which it shares counters and memory.
    pub fn key(&self) -> String {
        format!("{} (service)", self.name)
    }

    fn read(section: &Section) -> Result<Self, Problem> {
        let priorities = [("low", Priority::Low), ("normal", Priority::Normal), ("critical", Priority::Critical)];
        let cap = |key, most| Ok::<_, Problem>(section.get(key, units::count(1..=most))?.map(|cap| cap as u32));
        let service = Self {
            name: section.require(key::NAME, "\"api\"", label(64))?,
            scope: Scope::read(section)?,
            priority: section.get(key::PRIORITY, keyword(&priorities))?.unwrap_or(Priority::Normal),
            max_connections: cap(key::MAX_CONNECTIONS, MAX_CONNECTIONS)?,
            max_per_source: cap(key::MAX_CONNECTIONS_PER_SOURCE, MAX_PER_SOURCE)?,
            health: Health::read(section)?,
            span: section.span(),
        };
        if service.scope.traffic.is_empty() {
            return Err(Problem::new(section.span(), "a service needs `match`, such as \"tcp/8080\""));
        }
        if service.is_capped() && !service.scope.has_tcp() {
            return Err(
                section.problem(key::MATCH, "only TCP has connections to cap; for UDP, limit the rate with a rule")
            );
        }
        Ok(service)
    }

    pub fn is_capped(&self) -> bool {
        self.max_connections.or(self.max_per_source).is_some()
    }
}

impl Dependency {
    fn read(section: &Section) -> Result<Self, Problem> {
        let name = section.require(key::NAME, "\"db\"", label(64))?;
        let addresses = section.words(key::ADDRESSES, |text| {
            let address: SocketAddr = text.parse().map_err(|_| {
                format!("{} is not an address and a port, like 10.0.0.5:5432 or [2001:db8::5]:5432", quoted(text))
            })?;
            Ok(SocketAddr::new(address.ip().to_canonical(), address.port()))
        })?;
        if addresses.is_empty() {
            return Err(section.problem(key::ADDRESSES, "a dependency needs some, such as [\"10.0.0.5:5432\"]"));
        }
        Ok(Self { name, addresses, health: Health::read(section)? })
    }

    /// Says where to check one of the addresses. A URL that names a host, or any one of the addresses, stands for each
    /// of them in turn. One with another address is checked as it is, on behalf of all.
    pub fn check_target(&self, check: &HealthCheck, address: SocketAddr) -> SocketAddr {
        let named = check.host.parse::<IpAddr>().ok();
        match named.filter(|named| self.addresses.iter().all(|own| own.ip() != *named)) {
            Some(other) => SocketAddr::new(other, check.port),
            None if self.addresses.iter().any(|own| own.port() == check.port) => address,
            None => SocketAddr::new(address.ip(), check.port),
        }
    }
}

impl Health {
    fn read(section: &Section) -> Result<Self, Problem> {
        let breaker = section.section(key::BREAKER, key::OF_BREAKER)?;
        let check = section.section(key::CHECK, key::OF_CHECK)?;
        Ok(Self {
            watched: breaker.is_some() || check.is_some(),
            check: check.as_ref().map(HealthCheck::read).transpose()?,
            breaker: breaker.as_ref().map(BreakerTerms::read).transpose()?.unwrap_or_default(),
        })
    }
}

impl HealthCheck {
    fn read(section: &Section) -> Result<Self, Problem> {
        let (host, port, path) = section.require(key::URL, "\"http://127.0.0.1:8080/health\"", |text| {
            let wrong =
                || "expected the form http://127.0.0.1:8080/health or tcp://127.0.0.1:5432, with no user".to_owned();
            let url: http::Uri = text.parse().map_err(|_| wrong())?;
            let host =
                url.host().filter(|host| !host.is_empty()).ok_or_else(wrong)?.trim_matches(['[', ']']).to_owned();
            let authority = url.authority().map_or("", |authority| authority.as_str());
            if authority.contains('@') || url.port().is_none() && authority != url.host().unwrap_or("") {
                return Err(wrong());
            }
            match (url.scheme_str().map(str::to_lowercase).as_deref(), url.port_u16()) {
                (Some("http"), port) => {
                    let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
                    Ok((host, port.unwrap_or(80), Some(format!("{}{query}", url.path()))))
                }
                (Some("tcp"), Some(port)) => Ok((host, port, None)),
                (Some("https"), _) => Err("checks do not speak TLS; use an http:// or a tcp:// URL".into()),
                _ => Err(wrong()),
            }
        })?;
        let second = Duration::from_secs(1);
        let (every, timeout) = (section.get(key::EVERY, time(10))?, section.get(key::TIMEOUT, time(1))?);
        Ok(Self { host, port, path, every: every.unwrap_or(second), timeout: timeout.unwrap_or(second) })
    }
}

impl BreakerTerms {
    fn read(section: &Section) -> Result<Self, Problem> {
        let default = Self::default();
        let calls = |key| section.get(key, units::count(1..=1_000_000_000));
        let open = section.get(key::OPEN, time(10))?.unwrap_or(default.open);
        let terms = Self {
            failures: section.get(key::FAILURES, share)?.unwrap_or(default.failures),
            slow: section.get(key::SLOW, time(1))?.unwrap_or(default.slow),
            min_calls: calls(key::MIN_CALLS)?.unwrap_or(default.min_calls),
            window: section.get(key::WINDOW, time(100))?.unwrap_or(default.window),
            open,
            max_open: section.get(key::MAX_OPEN, time(10))?.unwrap_or(default.max_open.max(open)),
            probes: calls(key::PROBES)?.unwrap_or(default.probes),
        };
        if terms.max_open < open {
            return Err(section.problem(key::MAX_OPEN, "it is shorter than `open`"));
        }
        Ok(terms)
    }
}

impl Triggers {
    pub(super) fn read(section: &Section) -> Result<Self, Problem> {
        let packets = |text: &str| match Rate::parse(text)? {
            rate if rate.unit == Unit::Packets => Ok(rate.per_second()),
            _ => Err("expected packets, like 500k/s".to_owned()),
        };
        Ok(Self {
            cpu: section.get(key::CPU, share)?,
            latency: section.get(key::LATENCY, time(1))?,
            packets: section.get(key::PACKETS, packets)?,
        })
    }
}
