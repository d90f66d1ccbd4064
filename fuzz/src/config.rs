//! The configuration file. The lists and the files that it names are not opened.

use std::{io::Write, time::Duration};

use limiter::{
    compile::{self, Words},
    config::{Config, ListSource, Traffic, edit::Keys, fleet::published},
    daemon::{Origin, rules::Running},
    sim::simulator::{HostFrame, Simulator},
    types::{addresses::AddressRange, text::is_disruptive, units::Rate},
};
use limiter_ebpf::abi::verdict::Reason;
use tempfile::NamedTempFile;

use crate::{Target, assert_one_safe_line, packet::shapes, text};

pub const TARGET: Target = Target { name: "config", seeds, check };

pub const RULES: &str = include_str!("../seeds/rules.toml");
pub const SERVICES: &str = include_str!("../seeds/services.toml");
const CONDITIONS: &str = include_str!("../seeds/conditions.toml");
/// Larger tables take too long to fill with zeroes.
const MOST_LINES: u32 = 1 << 14;

fn seeds() -> Vec<Vec<u8>> {
    let least = "[rule]\r\nname = 'a'\r\nrate = '1,000/min'\r\n";
    let delayed = "tunnel_peers = ['192.0.2.0/30', '3fff::1']\n[protect]\nthreshold = '20k/s'\n\
        [[rule]]\nname = 'a'\nrate = '100/s'\nper = 'total'\naction = 'delay'\nmax_delay = '300ms'\nburst = 5\n";
    [RULES, SERVICES, CONDITIONS, least, delayed].map(Vec::from).into()
}

fn check(input: &[u8]) -> bool {
    let text = text(input);
    let config = match Config::parse(&text).and_then(|config| sends_packets(&config).map(|()| config)) {
        Ok(config) => config,
        Err(problem) => {
            assert_one_safe_line(&problem.message);
            let shown = problem.in_file("file", &text).to_string();
            assert!(shown.lines().count() <= 3 && !shown.replace('\n', "").contains(is_disruptive), "{shown:?}");
            return false;
        }
    };
    reads_what_it_prints(&config);
    if config.check_fleet().is_err() {
        // No daemon runs on it, so it must be fit to publish.
        assert_eq!(published(&text).unwrap().len(), config.rules.len());
        return true;
    }

    if text.contains("include") {
        return true;
    }

    let (running, _file) = load(input);
    prints_itself(&running);
    // A rule that comes and goes leaves the others as they were.
    let keys = [("rate", "1/s"), ("match", "all")].map(|(key, value)| (key.into(), vec![value.into()]));
    let (name, keys) = ("a name that no seed has", Keys(keys.into()));
    if config.rules.iter().all(|rule| rule.name != name) {
        let (added, _) = running.edited(name, Some(&keys), None).unwrap();
        assert_eq!(added.config.rules.len(), config.rules.len() + 1);
        assert_eq!(meaning(&added.edited(name, None, None).unwrap().0.config), meaning(&config));
    }
    true
}

/// As the daemon does. The file lasts until it is dropped.
pub(crate) fn load(contents: &[u8]) -> (Running, NamedTempFile) {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents).unwrap();
    (Running::load(Origin { file: Some(file.path().into()), ..Origin::default() }).unwrap(), file)
}

/// All but where things stand in the text.
pub(crate) fn meaning(config: &Config) -> String {
    format!("{:?}", config.without_spans())
}

pub(crate) fn prints_itself(running: &Running) {
    let mut expected = running.config.clone();
    expected.fleet.iter_mut().for_each(|fleet| fleet.files = fleet.files.relative_to(running.folder()));
    for path in expected.allow_files.iter_mut().chain(&mut expected.block_files) {
        *path = running.folder().join(&path);
    }
    for list in &mut expected.lists {
        if let ListSource::File(path) | ListSource::Url { ca: Some(path), .. } = &mut list.source {
            *path = running.folder().join(&path);
        }
    }
    let services = expected.services.iter_mut().map(|service| &mut service.health);
    let checks = services.chain(expected.dependencies.iter_mut().map(|dependency| &mut dependency.health));
    for path in checks.filter_map(|health| health.check.as_mut()?.path.as_mut()) {
        *path = limiter::config::redact::without_tokens(&format!("http://host{path}")).replacen("http://host", "", 1);
    }
    let printed = running.printed().unwrap();
    assert_eq!(meaning(&Config::parse(&printed).unwrap()), meaning(&expected), "{printed}");
}

fn reads_what_it_prints(config: &Config) {
    for rule in &config.rules {
        assert_one_safe_line(&format!("{} {} {}", rule.name, rule.scope.summary(), rule.limit));
        assert_eq!(Rate::parse_or_zero(&rule.limit.rate.to_string()), Ok(rule.limit.rate));
        for traffic in &rule.scope.traffic {
            assert_eq!(Traffic::parse(&traffic.to_string()), Ok(vec![traffic.clone()]));
        }
    }
    for range in config.allow.ranges.iter().chain(&config.block.ranges) {
        assert_eq!(range.to_string().parse::<AddressRange>(), Ok(*range));
    }
    let services = config.services.iter().map(|service| (&service.name, &service.health));
    for (name, health) in services.chain(config.dependencies.iter().map(|own| (&own.name, &own.health))) {
        assert_one_safe_line(name);
        // These go into an HTTP request as they are.
        for check in health.check.iter() {
            assert_one_safe_line(&format!("{}{}", check.host, check.path.as_deref().unwrap_or("")));
        }
    }
}

/// The policy compiles or is refused, and then counts each packet once, with no overflow on the way.
pub(crate) fn sends_packets(config: &Config) -> Result<(), limiter::config::Problem> {
    let target = compile::Target { tick: Duration::from_millis(4), cpus: 2, ..compile::Target::default() };
    let compiled = compile::alone(config, &target)?;
    if compiled.layout.lines > MOST_LINES {
        return Ok(());
    }
    let (simulator, shapes) = (Simulator::new(compiled, Words::default()), shapes());
    for (step, shape) in (0..).zip(&shapes) {
        simulator.judge(Duration::from_secs(1000 + step / 8), &mut HostFrame::ethernet(&mut shape.bytes()));
    }
    let totals = simulator.totals();
    assert_eq!(totals.reason(Reason::InternalError).packets, 0);
    assert_eq!(totals.passed().packets + totals.dropped().packets, shapes.len() as u64);
    Ok(())
}
