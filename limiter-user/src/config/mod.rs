//! Text to a validated policy. Nothing here knows of maps or programs.

mod addresses;
mod changes;
mod conditions;
pub mod edit;
pub mod fleet;
pub mod key;
mod limit;
pub mod list;
pub mod numbers;
mod print;
mod problem;
mod protect;
pub mod redact;
mod rule;
mod scope;
pub mod section;
mod service;
#[cfg(test)]
mod tests;
mod texts;
mod traffic;

use std::{collections::HashSet, net::SocketAddr, ops::Range, path::PathBuf};

use limiter_ebpf::{
    abi::{classifier::Step, settings::MAX_INTERFACES, verdict::RuleId},
    net::tunnel::{MAX_PEERS, Peers},
};
use toml_edit::Document;

use self::section::{Section, label, path};
use crate::types::{Parsed, addresses::AddressRange, text::quoted, units};

pub use self::{
    addresses::{AddressOrList, Addresses},
    changes::{Changes, ConfigChanges},
    conditions::{Conditions, IcmpType, Payload, State, TcpFlags},
    limit::{Algorithm, FULL_PACKET, HOST_PREFIXES, Limit, MAX_DELAY, Per, SUBNET_PREFIXES, ShedMode, WarmupTerms},
    list::{ListSelection, ListSource, ListTerms},
    print::printed,
    problem::Problem,
    protect::{Protect, ProtectMode},
    rule::{BanTerms, Rule, RuleAction},
    scope::{ListMembers, Scope},
    service::{BreakerTerms, Dependency, Health, HealthCheck, Priority, Service, Triggers},
    texts::{Text, Texts},
    traffic::{Protocol, Traffic},
};

pub const DEFAULT_FILE: &str = "/etc/limiter/limiter.toml";
pub const MAX_FILE_BYTES: u64 = 16 << 20;
/// An IPv4 /6 is within it, and a /5 is not. No country has a wider block.
pub const DEFAULT_MAX_COVERAGE: f64 = 0.02;
const FORMAT_VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub interfaces: Vec<String>,
    /// The most bytes that the rules' tables take together.
    pub memory: Option<u64>,
    /// This is where `/metrics` is served.
    pub metrics: Option<SocketAddr>,
    pub allow: Addresses,
    pub block: Addresses,
    /// The paths are as written, relative to the configuration file.
    pub allow_files: Vec<PathBuf>,
    pub block_files: Vec<PathBuf>,
    /// This is how much of the Internet one entry of a file may cover, up to 1.
    pub max_coverage: f64,
    /// What bans spare.
    pub management: Vec<Traffic>,
    /// The file does not say, so the ports of sshd are added.
    pub finds_management: bool,
    /// The prefixes whose GRE and IP-in-IP packets count by the inner header.
    pub tunnel_peers: Vec<AddressRange>,
    pub lists: Vec<ListTerms>,
    pub rules: Vec<Rule>,
    pub services: Vec<Service>,
    pub dependencies: Vec<Dependency>,
    pub degrade: Triggers,
    pub fleet: Option<fleet::Fleet>,
    pub protect: Option<Protect>,
}

impl Config {
    /// Reads a configuration that is in one text.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        Self::read(&Texts::of(text))
    }

    pub fn read(texts: &Texts) -> Result<Self, Problem> {
        Self::read_unresolved(texts).and_then(|config| config.check_lists().map(|()| config))
    }

    /// Reads a configuration whose rules may name lists that it lacks.
    pub fn read_unresolved(texts: &Texts) -> Result<Self, Problem> {
        let parse = |(file, base, _): (&'_ Text, usize, _)| {
            Document::parse(file.text.clone()).map_err(|error| Problem::from(error).shifted(base))
        };
        let documents = texts.placed().map(parse).collect::<Result<Vec<_>, _>>()?;
        let (mut files, mut lists) = (Vec::new(), Vec::new());
        for (document, (_, base, folder)) in documents.iter().zip(texts.placed()) {
            let file =
                Section::file(document.as_table(), base, if base == 0 { key::OF_FILE } else { key::OF_INCLUDED })?;
            if file.get(key::VERSION, units::count(1..=u32::MAX.into()))? > Some(FORMAT_VERSION) {
                return Err(
                    file.problem(key::VERSION, format!("this limiter reads version {FORMAT_VERSION}; upgrade it"))
                );
            }
            lists.extend(file.sections(key::LIST, "list", key::OF_LIST)?.into_iter().map(|list| (list, folder)));
            files.push(file);
        }
        let (file, document) = (&files[0], &documents[0]);
        let lists = named("list", &lists, list::MAX_LISTS, |(list, folder)| {
            ListTerms::read(list, folder).map(|terms| (list, terms.name.clone(), terms))
        })?;
        let rules = sections(&files, key::RULE, key::OF_RULE)?;
        let rules = named("rule", &rules, RuleId::COUNT as usize, |section| {
            Rule::read(section).map(|rule| (section, rule.name.clone(), rule))
        })?;
        let (services, dependencies) = service::read(&files, &rules)?;
        let degrade = file.section(key::DEGRADE, key::OF_DEGRADE)?;
        let config = Self {
            interfaces: interfaces(file)?,
            memory: file.get(key::MEMORY, units::size(1_000_000..=4 << 30))?,
            metrics: file.get(key::METRICS, listener)?,
            allow: Addresses::read(file, key::ALLOW)?,
            block: Addresses::read(file, key::BLOCK)?,
            allow_files: file.each(key::ALLOW_FILES, path)?,
            block_files: file.each(key::BLOCK_FILES, path)?,
            max_coverage: file.get(key::MAX_COVERAGE, service::share)?.unwrap_or(DEFAULT_MAX_COVERAGE),
            management: management(file)?,
            finds_management: !file.has(key::MANAGEMENT),
            tunnel_peers: tunnel_peers(file)?,
            lists,
            rules,
            services,
            dependencies,
            degrade: degrade.as_ref().map(Triggers::read).transpose()?.unwrap_or_default(),
            fleet: file.section(key::FLEET, key::OF_FLEET)?.as_ref().map(fleet::Fleet::read).transpose()?,
            protect: file.section(key::PROTECT, key::OF_PROTECT)?.as_ref().map(Protect::read).transpose()?,
        };
        // A file of rules alone may be meant for `fleet apply`.
        if document.iter().any(|(key, _)| !key::OF_PUBLISHED.contains(&key)) {
            config.check_fleet()?;
        }
        Ok(config)
    }

    /// Gives the scope of each rule and service, and where that starts.
    fn scopes(&self) -> impl Iterator<Item = (&Scope, &Option<Range<usize>>)> {
        let rules = self.rules.iter().map(|rule| (&rule.scope, &rule.span));
        rules.chain(self.services.iter().map(|service| (&service.scope, &service.span)))
    }

    pub fn peers(&self) -> Peers {
        Peers::new(self.tunnel_peers.iter().map(|peer| (peer.family, peer.first, peer.last)))
    }

    pub fn add_ssh_ports(&mut self, ports: &[u16]) {
        for &port in ports.iter().filter(|_| self.finds_management) {
            let traffic = Traffic { protocol: Protocol::Tcp, ports: Some(port..=port) };
            if !self.management.contains(&traffic) && self.management.len() < Step::MANAGEMENT_RANGES {
                self.management.push(traffic);
            }
        }
    }
}

fn interfaces(file: &Section) -> Result<Vec<String>, Problem> {
    let mut names = file.words(key::INTERFACES, label(15))?;
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    if names.len() > MAX_INTERFACES {
        return Err(file.problem(key::INTERFACES, format!("one instance takes up to {MAX_INTERFACES}")));
    }
    Ok(names)
}

fn tunnel_peers(file: &Section) -> Result<Vec<AddressRange>, Problem> {
    let peers = file.words(key::TUNNEL_PEERS, |text| match text.parse::<AddressRange>()? {
        range if range.length().is_none() => Err(format!("{} is a range; give addresses or prefixes", quoted(text))),
        range if range.length() == Some(0) => Err("anyone could then choose the address to be counted by".into()),
        range => Ok(range),
    })?;
    if peers.len() > MAX_PEERS {
        return Err(file.problem(key::TUNNEL_PEERS, format!("up to {MAX_PEERS} addresses or prefixes fit")));
    }
    Ok(peers)
}

fn listener(text: &str) -> Parsed<SocketAddr> {
    let address = text.replacen("localhost:", "127.0.0.1:", 1).parse::<SocketAddr>().ok();
    address.filter(|address| address.port() != 0).ok_or_else(|| {
        let choices = "\"127.0.0.1:9640\" for this host alone, or \"[::]:9640\" for anyone";
        format!("{} is not an address and a port; write {choices}", quoted(text))
    })
}

fn management(file: &Section) -> Result<Vec<Traffic>, Problem> {
    if !file.has(key::MANAGEMENT) {
        return Ok(vec![Traffic { protocol: Protocol::Tcp, ports: Some(22..=22) }]);
    }
    let ranges = Traffic::list(file, key::MANAGEMENT)?;
    if ranges.len() > Step::MANAGEMENT_RANGES {
        return Err(file.problem(key::MANAGEMENT, format!("up to {} ports or ranges fit", Step::MANAGEMENT_RANGES)));
    }
    Ok(ranges)
}

/// Gives the tables under `key` in all the files.
fn sections<'a>(files: &[Section<'a>], key: &'static str, known: &[&str]) -> Result<Vec<Section<'a>>, Problem> {
    let all = files.iter().map(|file| file.sections(key, key, known)).collect::<Result<Vec<_>, _>>()?;
    Ok(all.into_iter().flatten().collect())
}

/// Reads up to `most` tables, each of which has a name of its own. `read` gives the section, the name and the value.
fn named<'a, S, T>(
    noun: &str,
    tables: &'a [S],
    most: usize,
    read: impl Fn(&'a S) -> Result<(&'a Section<'a>, String, T), Problem>,
) -> Result<Vec<T>, Problem> {
    let mut names = HashSet::new();
    let read = |table| {
        let (section, name, value) = read(table)?;
        if names.len() == most {
            let hint =
                if noun == key::RULE { "; with `per`, one rule can serve many ports or destinations" } else { "" };
            let why = format!("there are {} {noun}s, and the limit is {most}{hint}", tables.len());
            return Err(Problem::new(section.span(), why));
        }
        if let Some(name) = names.replace(name) {
            return Err(section.problem(key::NAME, format!("another {noun} is already named {}", quoted(&name))));
        }
        Ok(value)
    };
    tables.iter().map(read).collect()
}
