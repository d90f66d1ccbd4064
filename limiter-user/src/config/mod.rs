//! Text to a validated policy. Nothing here knows of maps or programs.

pub mod edit;
pub mod fleet;
pub mod key;
mod limit;
mod problem;
pub mod redact;
mod rule;
mod scope;
pub mod section;
mod service;
#[cfg(test)]
mod tests;
mod traffic;

use std::{collections::HashSet, net::SocketAddr, path::PathBuf};

use limiter_ebpf::abi::{policy::Step, settings::MAX_INTERFACES, verdict::RuleId};
use toml_edit::Document;

use self::section::{Section, label, path};
use crate::types::{Parsed, addresses::AddressRange, text::quoted, units};

pub use self::{
    limit::{Algorithm, FULL_PACKET, HOST_PREFIXES, Limit, Per, ShedMode, WarmupTerms},
    problem::Problem,
    rule::{BanTerms, Rule, RuleAction},
    scope::Scope,
    service::{BreakerTerms, Dependency, Health, HealthCheck, Priority, Service, Triggers},
    traffic::{Protocol, Traffic},
};

pub const DEFAULT_FILE: &str = "/etc/limiter/limiter.toml";
pub const MAX_FILE_BYTES: u64 = 16 << 20;
/// An IPv4 /6 is within it, and a /5 is not. No country has a wider block.
pub const DEFAULT_MAX_COVERAGE: f64 = 0.02;
const FORMAT_VERSION: u64 = 1;
const DEFAULT_MEMORY: u64 = 64 << 20;

#[derive(Clone, Debug)]
pub struct Config {
    pub interfaces: Vec<String>,
    /// The most bytes that the rules' tables take together.
    pub memory: u64,
    /// This is where `/metrics` is served.
    pub metrics: Option<SocketAddr>,
    pub allow: Vec<AddressRange>,
    pub block: Vec<AddressRange>,
    /// The paths are as written, relative to the configuration file.
    pub allow_files: Vec<PathBuf>,
    pub block_files: Vec<PathBuf>,
    /// This is how much of the Internet one entry of a file may cover, up to 1.
    pub max_coverage: f64,
    /// What bans spare.
    pub management: Vec<Traffic>,
    /// The file does not say, so the ports of sshd are added.
    pub finds_management: bool,
    pub rules: Vec<Rule>,
    pub services: Vec<Service>,
    pub dependencies: Vec<Dependency>,
    pub degrade: Triggers,
    pub fleet: Option<fleet::Fleet>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let document = Document::parse(text)?;
        let file = Section::new(document.as_table(), None, "file", key::OF_FILE)?;
        if file.get(key::VERSION, units::count(1..=u32::MAX.into()))?.is_some_and(|version| version > FORMAT_VERSION) {
            return Err(file.problem(key::VERSION, format!("this limiter reads version {FORMAT_VERSION}; upgrade it")));
        }
        let rules = rules(&file)?;
        let (services, dependencies) = service::read(&file, &rules)?;
        let degrade = file.section(key::DEGRADE, key::OF_DEGRADE)?;
        let config = Self {
            interfaces: interfaces(&file)?,
            memory: file.get(key::MEMORY, units::size(1_000_000..=4 << 30))?.unwrap_or(DEFAULT_MEMORY),
            metrics: file.get(key::METRICS, listener)?,
            allow: file.words(key::ALLOW, str::parse)?,
            block: file.words(key::BLOCK, str::parse)?,
            allow_files: file.each(key::ALLOW_FILES, path)?,
            block_files: file.each(key::BLOCK_FILES, path)?,
            max_coverage: file.get(key::MAX_COVERAGE, service::share)?.unwrap_or(DEFAULT_MAX_COVERAGE),
            management: management(&file)?,
            finds_management: !file.has(key::MANAGEMENT),
            rules,
            services,
            dependencies,
            degrade: degrade.as_ref().map(Triggers::read).transpose()?.unwrap_or_default(),
            fleet: file.section(key::FLEET, key::OF_FLEET)?.as_ref().map(fleet::Fleet::read).transpose()?,
        };
        // A file of rules alone may be meant for `fleet apply`.
        if document.iter().any(|(key, _)| !key::OF_PUBLISHED.contains(&key)) {
            config.check_fleet()?;
        }
        Ok(config)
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

fn rules(file: &Section) -> Result<Vec<Rule>, Problem> {
    let sections = file.sections(key::RULE, "rule", key::OF_RULE)?;
    if let Some(extra) = sections.get(RuleId::COUNT as usize) {
        let why = format!("there are {} rules, and the limit is {}", sections.len(), RuleId::COUNT);
        return Err(Problem::new(extra.span(), why + "; with `per`, one rule can serve many ports or destinations"));
    }
    let mut names = HashSet::new();
    let read = |section: &Section| {
        let rule = Rule::read(section)?;
        if !names.insert(rule.name.clone()) {
            return Err(section.problem(key::NAME, format!("another rule is already named {}", quoted(&rule.name))));
        }
        Ok(rule)
    };
    sections.iter().map(read).collect()
}
