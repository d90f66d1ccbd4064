//! The daemon over a [`Fake`] kernel.

use std::{collections::BTreeSet, fs, net::Ipv4Addr, rc::Rc, time::Duration};

use anyhow::Result;
use limiter_ebpf::{
    abi::{
        bans::Offence,
        verdict::{Reason, RuleId},
    },
    net::address::Family,
};
use tempfile::TempDir;
use tokio::{runtime::Runtime, sync::mpsc};

use super::{
    Daemon, Origin, Setup,
    fake::Fake,
    inputs::{Channels, Input},
    rules::Running,
    scrapes::MetricsServer,
};
use crate::{
    api::{
        protocol::{Addition, Done},
        status::ListStatus,
    },
    breakers::breaker::{BreakerState, Calls},
    compile::lists::FOR_EVER,
    config::edit::Keys,
    linux::bpf::Datapath,
    lists::entries::{Edit, Kind, MAX_RECENT, Owner, Terms},
    types::addresses::AddressRange,
};

/// No interface has that name, so the daemon only waits for it.
const CONFIG: &str = "interfaces = ['absent0']\nmemory = '1MB'\nmanagement = []\nblock_files = 'list'\n\
    [[service]]\nname = 'api'\nmatch = 'tcp/8080'\nmax_connections = 10\nbreaker = { min_calls = 2, open = '5s' }\n\
    [[rule]]\nname = 'dns'\nmatch = 'udp/53'\nrate = '1000/s'\nban = { after = 5, for = '1min' }\n";
const SOURCES: [&str; 4] = ["100.64.0.1", "100.64.0.2", "100.64.0.3", "100.65.0.1"];

/// A configuration file, a list file and a store.
struct Host {
    folder: TempDir,
    runtime: Rc<Runtime>,
}

impl Host {
    fn new() -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let host = Self { folder: tempfile::tempdir().unwrap(), runtime: runtime.into() };
        host.write("limiter.toml", CONFIG);
        host.write("list", "100.66.0.1\n");
        host
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    fn start(&self) -> Daemon<Fake> {
        let _context = self.runtime.enter();
        let origin = Origin { file: Some(self.folder.path().join("limiter.toml")), ..Origin::default() };
        let setup = Setup { instance: "test".parse().unwrap(), store: self.folder.path().join("store"), mode: None };
        let ((sender, scrapes), (_, calls)) = (mpsc::channel(1), mpsc::channel(1));
        let channels = Channels { runtime: self.runtime.clone(), calls, scrapes };
        Daemon::start(setup, Fake::new(), Running::load(origin).unwrap(), MetricsServer::new(sender), channels).unwrap()
    }
}

/// What the kernel enforces, and what the daemon says of it.
#[derive(Debug, PartialEq)]
struct View {
    verdicts: [Reason; 4],
    costs: Vec<u64>,
    rates: Vec<String>,
    lists: ListStatus,
}

fn view(daemon: &mut Daemon<Fake>) -> View {
    let (status, kernel) = (daemon.status().unwrap(), &daemon.core.kernel);
    let costs = kernel.simulator.compiled().rules.iter().map(|rule| rule.meter.bucket.cost);
    View {
        verdicts: SOURCES.map(|source| kernel.judge(source)),
        costs: costs.filter(|&cost| cost != 0).collect(),
        rates: status.rules.into_iter().map(|rule| rule.rate).collect(),
        lists: status.lists,
    }
}

fn range(text: &str) -> Vec<AddressRange> {
    vec![text.parse().unwrap()]
}

/// Gives too many addresses for anything but the bulk list, from 100.65.0.1 up.
fn many() -> impl Iterator<Item = std::net::IpAddr> {
    (0..=MAX_RECENT as u32).map(|number| Ipv4Addr::from_bits(0x6441_0001 + 2 * number).into())
}

fn add(daemon: &mut Daemon<Fake>, kind: Kind, ranges: Vec<AddressRange>) -> Result<Done> {
    let (timed, ssh_clients) = (Vec::new(), Vec::new());
    daemon.add(Addition {
        kind,
        ranges,
        lists: Vec::new(),
        timed,
        duration: None,
        owner: None,
        reason: None,
        force: false,
        ssh_clients,
    })
}

fn offend(daemon: &mut Daemon<Fake>, source: &str) {
    let rule = RuleId::new(daemon.core.kernel.layout().rules["dns"].id, 0);
    let source = source.parse::<std::net::IpAddr>().unwrap().into();
    daemon.core.kernel.offences.push_back(Offence { source, family: Family::V4, rule, is_proven: 0 });
    daemon.serve(Input::Offences);
}

/// Runs a command with each of the kernel's steps failing in turn, on a host with one block and one ban.
///
/// A command that fails changes nothing, now or after a restart. One that succeeds is in force, now and after a
/// restart.
fn fail_at_each_step(edit_files: impl Fn(&Host), command: impl Fn(&mut Daemon<Fake>) -> Result<Done>) {
    let run = |fails_after| {
        let host = Host::new();
        let (mut daemon, _context) = (host.start(), host.runtime.enter());
        add(&mut daemon, Kind::Block, range(SOURCES[0])).unwrap();
        offend(&mut daemon, SOURCES[1]);
        let before = view(&mut daemon);
        edit_files(&host);
        let on_disk = view(&mut host.start());

        daemon.core.kernel.fails_after.set(fails_after);
        let outcome = command(&mut daemon);
        daemon.core.kernel.fails_after.set(None);
        let (now, failed) = (view(&mut daemon), daemon.core.kernel.failed.take());
        daemon.tick().unwrap();
        assert!(daemon.unfinished.is_none() && view(&mut daemon) == now, "a tick catches up after {failed:?}");
        let restarted = view(&mut host.start());
        match outcome {
            Ok(_) => assert!(now != before && restarted == now, "{failed:?}: {before:?} {now:?} {restarted:?}"),
            Err(_) => assert_eq!((&now, restarted), (&before, on_disk), "{failed:?}"),
        }
        (failed, outcome.is_ok().then_some(now))
    };
    let expected = run(None).1.expect("it succeeds when nothing fails");
    let outcomes = (0..).map(|step| run(Some(step))).map_while(|(failed, now)| Some((failed?, now)));
    let (mut refused, mut survived) = (BTreeSet::new(), BTreeSet::new());
    for (step, now) in outcomes {
        assert!(now.as_ref().is_none_or(|now| *now == expected), "{step}");
        if now.is_some() { &mut survived } else { &mut refused }.insert(step);
    }
    assert!(refused.contains("prepare") && refused.contains("commit"), "{refused:?}");
    assert!(survived.contains("set the callees"), "what follows the commit cannot fail it: {survived:?}");
}

#[test]
fn a_set_is_made_whole_or_not_at_all() {
    let keys = Keys(vec![("rate".into(), vec!["500/s".into()])]);
    fail_at_each_step(|_| (), |daemon| daemon.edit("dns", Some(&keys), None));
    fail_at_each_step(|_| (), |daemon| daemon.edit("dns", None, None));
}

#[test]
fn a_block_or_an_allow_is_made_whole_or_not_at_all() {
    fail_at_each_step(|_| (), |daemon| add(daemon, Kind::Block, range(SOURCES[2])));
    fail_at_each_step(|_| (), |daemon| add(daemon, Kind::Allow, range(SOURCES[1])));
    fail_at_each_step(|_| (), |daemon| add(daemon, Kind::Block, many().map(Into::into).collect()));
}

#[test]
fn an_unblock_of_a_block_and_a_ban_is_made_whole_or_not_at_all() {
    let both = || [range(SOURCES[0]), range(SOURCES[1])].concat();
    fail_at_each_step(|_| (), |daemon| daemon.remove(Kind::Block, both(), &[], None));
}

#[test]
fn a_reload_is_made_whole_or_not_at_all() {
    let edit_files = |host: &Host| {
        host.write("limiter.toml", &CONFIG.replace("1000/s", "200/s").replace("= 10\n", "= 20\n"));
        host.write("list", &many().map(|address| format!("{address}\n")).collect::<String>());
    };
    fail_at_each_step(edit_files, Daemon::reload);
}

#[test]
fn blocks_from_the_fleet_are_counted_once_they_are_in_force_whichever_change_brings_them() {
    let host = Host::new();
    let (mut daemon, _context) = (host.start(), host.runtime.enter());
    let terms = Terms { until: FOR_EVER, reason: None, forced: false, owner: Owner::default() };
    let edit = Edit::Put(terms.into());
    daemon.lists.edit(Kind::Block, many().map(|address| (address.into(), edit.clone())).collect(), daemon.core.now());
    daemon.core.kernel.fails_after.set(Some(0));
    assert!(daemon.enforce_lists().is_err());
    let behind = view(&mut daemon);
    assert_eq!((behind.verdicts[3], behind.lists.blocks), (Reason::WithinLimits, 1));

    daemon.edit("dns", None, Some(Duration::from_secs(60))).unwrap();
    let after = view(&mut daemon);
    assert_eq!((after.verdicts[3], after.lists.blocks), (Reason::Blocked, 2 + MAX_RECENT));
    assert!(!daemon.lists.is_ahead());
}

#[test]
fn a_ban_that_the_kernel_refuses_is_counted_and_one_that_it_takes_ends_on_time() {
    let host = Host::new();
    let (mut daemon, _context) = (host.start(), host.runtime.enter());
    daemon.core.kernel.fails_after.set(Some(0));
    offend(&mut daemon, SOURCES[0]);
    offend(&mut daemon, SOURCES[1]);
    let banned = view(&mut daemon);
    assert_eq!(banned.verdicts[..2], [Reason::WithinLimits, Reason::Banned]);
    assert_eq!((banned.lists.bans, banned.lists.bans_refused), (1, 1));

    daemon.core.kernel.time = daemon.core.now().after(Duration::from_secs(61));
    daemon.serve(Input::Second);
    let ended = view(&mut daemon);
    assert_eq!((ended.verdicts[1], ended.lists.bans), (Reason::WithinLimits, 0));
}

#[test]
fn a_breaker_shuts_its_gate_on_a_lease_and_then_lets_probes_through() {
    let host = Host::new();
    let (mut daemon, _context) = (host.start(), host.runtime.enter());
    let (gates, number) =
        (daemon.core.kernel.gates(), daemon.core.kernel.layout().rules.values().map(|it| it.id).min());
    let (gate, opened) = (&gates[number.unwrap() as usize], daemon.core.now());
    daemon.health.report(&mut daemon.core, "api", Calls { failed: 2, ..Calls::default() }).unwrap();
    assert!(!gate.admits(opened) && gate.admits(opened.after(Duration::from_secs(3))), "a dead daemon leaves it open");

    daemon.core.kernel.time = opened.after(Duration::from_secs(7));
    daemon.health.update(&mut daemon.core).unwrap();
    assert_eq!(daemon.status().unwrap().services[0].state, BreakerState::HalfOpen);
    let probes = (0..100).filter(|_| gate.admits(daemon.core.now())).count();
    assert_eq!(probes as u64, daemon.core.running.config.services[0].health.breaker.probes);
}
