//! Runs a capture through the packet path at its recorded times.

mod copies;
mod file;
mod link;
mod one_way;
mod ports;
mod protect;
mod rates;
mod report;

use std::{
    cell::Cell,
    io::{Read, Write},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use limiter_ebpf::{
    abi::{
        bans::{Ban, BanIndex},
        features::Features,
        policy::Bank,
        verdict::{Reason, RuleId},
    },
    base::time::Nanos,
    collections::{expiring::Time, hash::Secret},
    env::{Context as _, Env},
    net::{
        address::Address,
        flow::Flow,
        packet::{FlowState, ICMP, ICMPV6, Packet, Part, Selector},
        tunnel::Direction,
    },
    stages::limits::RuleView,
};
use smallvec::SmallVec;

use self::{
    copies::{Copies, Seen},
    file::PacketRecord,
    link::{Captured, Decoded, Watched},
    one_way::OneWayFlows,
    protect::Protection,
    rates::Rates,
};
use super::{
    heavy::{Heavy, Source},
    simulator::{HostFrame, Simulator},
    why,
};
use crate::{
    api::status::{ListStatus, Reading, Status},
    bans::{BanOutcome, Bans},
    compile::{self, ListInput, Target},
    config::{Config, Rule, RuleAction},
    files::pcapng::{Pcapng, Record},
    lists::{configured::ConfiguredLists, entries::Kind},
    protect::HEADERS,
    state::{
        growth::{Growth, Needs, REVIEW},
        layout::Layout,
        totals::Totals,
    },
    types::{addresses::AddressRange, random, units::DAY},
};

pub use self::report::{CaptureSummary, ReplayReport, RuleRates, SourceReport};

/// The day of the first packet is moved to this long after the clocks' zero, as on a host that has been up a while.
const UPTIME: Duration = Duration::from_secs(200 * DAY.as_secs());
/// A packet that claims to be later than this after the first is taken to come then.
const LONGEST: Duration = Duration::from_secs(100 * 365 * DAY.as_secs());
/// The keys that all rules together, and that any one, keep count of in a window. The latter stay in the cache.
const KEYS: usize = 1 << 22;
const KEYS_OF_A_RULE: usize = 14_000;
/// This is how much of two packets is compared: an IPv6 header, and a TCP header with its checksum.
const COMPARED: usize = 60;
/// What the file of passed packets says of its interface. The length is the most that tcpdump keeps.
const INTERFACE: &str = "passed";
const SNAPLEN: u32 = 1 << 18;

struct Tracked<'a> {
    rule: &'a Rule,
    name: Arc<str>,
    rates: Rates,
}

pub struct Replay<'a> {
    config: &'a Config,
    /// If there are any, only these destinations are judged.
    destinations: &'a [AddressRange],
    simulator: Simulator,
    /// What the policy is compiled from, again whenever a table grows.
    source: (Config, ListInput),
    growth: Growth,
    next_review: Nanos,
    /// The rules, by number.
    rules: Vec<Tracked<'a>>,
    bans: Bans,
    secret: Secret,
    lists: ListStatus,
    sources: Heavy<Option<(Reason, Option<RuleId>)>>,
    capture: CaptureSummary,
    copies: Copies,
    /// The capture has shown a packet that the host sent, so flows can be followed.
    has_both_directions: bool,
    protection: Option<Protection>,
    one_way: OneWayFlows,
    /// This takes the packets that pass.
    passed: Option<Pcapng<&'a mut dyn Write>>,
    /// The times of the first packet and of the latest, and the midnight before the first.
    span: Option<[Duration; 3]>,
}

impl<'a> Replay<'a> {
    pub fn new(config: &'a Config, lists: &ConfiguredLists, destinations: &'a [AddressRange]) -> Result<Self> {
        let bulk = lists.bulk(config, Nanos(0).after(UPTIME + DAY))?;
        let input = ListInput { bulk: bulk.index, ban_secret: Secret::new(random::secret()), ..ListInput::default() };
        // A capture shows neither a service's health nor its sockets.
        let rules_alone = Config { services: Vec::new(), ..config.clone() };
        let compiled = compile::compile(&rules_alone, &input, &Target::default(), &Layout::default(), Bank::FIRST)?;
        let room = (KEYS / config.rules.len().max(1)).min(KEYS_OF_A_RULE);
        let track = |rule: &'a Rule| Tracked {
            rule,
            name: rule.name.as_str().into(),
            rates: Rates::new(window(rule).as_nanos() as u64, room),
        };
        let mut rules: Vec<_> = config.rules.iter().map(track).collect();
        // A first layout numbers its rules from zero.
        rules.sort_by_key(|tracked| compiled.layout.rules[&*tracked.name].id);
        let [allows, blocks] = Kind::BOTH.map(|kind| lists.len(kind));
        Ok(Self {
            config,
            destinations,
            simulator: Simulator::new(compiled, bulk.words),
            rules,
            bans: Bans::default(),
            secret: input.ban_secret,
            source: (rules_alone, input),
            growth: Growth::default(),
            next_review: Nanos(0),
            lists: ListStatus { allows, blocks, ..ListStatus::default() },
            sources: Heavy::default(),
            capture: CaptureSummary::default(),
            copies: Copies::default(),
            has_both_directions: false,
            protection: config.protect.map(Protection::new),
            one_way: OneWayFlows::default(),
            passed: None,
            span: None,
        })
    }

    pub fn write_passed(&mut self, output: &'a mut dyn Write) -> Result<()> {
        self.passed.insert(Pcapng::new(output, SNAPLEN)?).describe(INTERFACE).map(drop)
    }

    /// Reads a whole capture, and reports on up to `most_sources`.
    pub fn run(mut self, input: impl Read, most_sources: usize) -> Result<ReplayReport> {
        let mut scratch = Vec::new();
        self.capture.damage = file::read(input, |record| self.take(&record, &mut scratch))?;
        Ok(self.report(most_sources))
    }

    fn take(&mut self, record: &PacketRecord, scratch: &mut Vec<u8>) -> Result<()> {
        let midnight = || Duration::from_secs(record.time.as_secs() / DAY.as_secs() * DAY.as_secs());
        let [_, latest, midnight] = self.span.get_or_insert_with(|| [record.time, record.time, midnight()]);
        self.capture.packets += 1;
        self.capture.out_of_order += u64::from(latest.saturating_sub(record.time).as_secs() > 0);
        *latest = record.time.max(*latest);
        let time = UPTIME + (*latest - *midnight).min(LONGEST);
        let latest = *latest;
        if let Some(rules) =
            self.protection.as_mut().map(|protection| protection.advance(latest)).transpose()?.flatten()
        {
            self.source.0.rules.clone_from(&self.config.rules);
            self.source.0.add_attack_rules(&rules);
            self.simulator.shared().attack_rules_until.set(u64::MAX);
            self.recompile(Needs::new())?;
        }
        match link::frame(record, scratch)? {
            Decoded::Frame(mut captured) => {
                if self.judge(time, &mut captured)
                    && let Some(file) = &mut self.passed
                {
                    let Captured { frame: HostFrame { bytes, length, bare }, kept, .. } = captured;
                    let (bytes, length) = (&bytes[..kept], length as u32);
                    file.add(Record { interface: INTERFACE, time: record.time, bytes, length, bare, comment: None })?;
                }
            }
            Decoded::Outgoing(frame) => {
                self.capture.outgoing += 1;
                self.transmit(time, &frame);
            }
            Decoded::Clipped => self.capture.clipped += 1,
        }
        self.grow_tables()
    }

    /// Does so as the daemon does.
    fn grow_tables(&mut self) -> Result<()> {
        let (simulator, now) = (&self.simulator, self.simulator.now());
        if simulator.shared().has_evicted.get() == 0 || now.coarse < self.next_review {
            return Ok(());
        }
        simulator.shared().has_evicted.set(0);
        self.next_review = now.coarse.after(REVIEW);
        let (layout, memory) = (&simulator.compiled().layout, simulator.memory());
        let needs = self.growth.review(layout, simulator.totals(), now, || anyhow::Ok(&memory))?;
        needs.map_or(Ok(()), |needs| self.recompile(needs))
    }

    fn recompile(&mut self, needs: Needs) -> Result<()> {
        let ((config, lists), target) = (&self.source, Target { needs, ..Target::default() });
        let compiled = compile::compile(config, lists, &target, &self.simulator.compiled().layout, Bank::FIRST)?;
        self.simulator.change(compiled, None);
        Ok(())
    }

    fn transmit(&mut self, time: Duration, frame: &HostFrame) {
        let mut packet = Packet::blank();
        self.has_both_directions = true;
        if frame.parse_inner(&self.simulator.settings().tunnel_peers, Direction::Outgoing, &mut packet).is_ok() {
            self.simulator.tracker().transmit(frame, &packet, false, Time::of(Nanos(0).after(time)));
        }
    }

    /// With one direction alone, each SYN stands for a handshake, and a datagram that passes is taken to be answered.
    /// Any other segment is of an open connection, unless the finder needs to know better.
    fn state(&mut self, frame: &HostFrame, packet: &Packet, time: Duration) -> FlowState {
        let (tracker, now) = (self.simulator.tracker(), Time::of(Nanos(0).after(time)));
        match self.has_both_directions {
            false if packet.selector.is_tcp() && self.protection.is_some() => {
                self.one_way.state(tracker.key(Flow::by_ports(packet)).hash, packet, time)
            }
            false if packet.selector.is_syn() => FlowState::CONNECTING,
            false if packet.selector.is_tcp() => FlowState::ESTABLISHED,
            true if packet.selector.is_syn() => FlowState::of_syn(packet.flags),
            _ if !self.needs_state() => FlowState::NEW,
            _ => tracker.state(frame, packet, now),
        }
    }

    fn needs_state(&self) -> bool {
        self.simulator.has(Features::STATE) || self.protection.is_some()
    }

    /// Says whether to take a datagram to this port for answered, where the capture has no answers.
    fn is_answered(&self, port: u16) -> bool {
        self.protection.as_ref().map_or(self.needs_state(), |protection| protection.is_open(port))
    }

    /// Says whether the packet is judged, and passes.
    fn judge(&mut self, time: Duration, &mut Captured { ref mut frame, kept, device }: &mut Captured) -> bool {
        let mut packet = Packet::blank();
        let parsed = frame.parse_inner(&self.simulator.settings().tunnel_peers, Direction::Incoming, &mut packet);
        // VLAN tags and padding differ from one device to the next.
        let ip = parsed.map_or(0, |()| usize::from(packet.network));
        let start = frame.bytes[..kept].get(ip..).unwrap_or_default();
        match self.copies.see(device, time, &start[..start.len().min(packet.length as usize).min(COMPARED)]) {
            Seen::First => {}
            Seen::Perhaps => self.capture.possible_copies += 1,
            Seen::OnAnotherDevice => {
                self.capture.copies += 1;
                return false;
            }
        }
        let clipped = kept < frame.length
            && match parsed {
                Ok(()) => {
                    kept < usize::from(packet.transport) + needed(&packet) || self.reads_past(kept, frame, packet)
                }
                Err(unparsed) => !Reason::from(unparsed).passes(),
            };
        if clipped {
            self.capture.clipped += 1;
            return false;
        }
        let is_own =
            |address: Address| self.destinations.iter().any(|own| own.contains(&address.ip(packet.family).into()));
        if !self.destinations.is_empty() && !is_own(packet.destination) {
            self.capture.elsewhere += 1;
            if is_own(packet.source) {
                self.transmit(time, frame);
            }
            return false;
        }

        let flow_time = Time::of(Nanos(0).after(time));
        let state = self.state(frame, &packet, time);
        self.simulator.assumed_state.set(Some(state));
        // An answer would overwrite the payload.
        let matched: SmallVec<_, 16> = why::matches(&self.simulator, frame, packet).collect();
        let start: SmallVec<_, { HEADERS as usize }> =
            frame.bytes[..kept].iter().copied().take(self.protection.as_ref().map_or(0, |_| HEADERS.into())).collect();
        let (verdict, judged) = self.simulator.examine(time, frame);
        if parsed.is_err() {
            return verdict.reason.passes();
        }
        let dropped = !verdict.reason.passes();
        if !dropped && self.has_both_directions {
            self.simulator.tracker().receive(frame, &packet, flow_time);
        } else if !dropped && packet.selector.is_udp() && self.is_answered(packet.selector.port()) {
            self.simulator.tracker().adopt(Flow::by_ports(&packet), false, flow_time);
        }
        let last = self.sources.count(Source::new(packet.family, packet.source), dropped, 1);
        if dropped {
            *last = Some((verdict.reason, verdict.refuser()));
        }
        let now = self.simulator.fine_now();
        if let Some(protection) = &mut self.protection {
            let (layout, rules) = (&self.simulator.compiled().layout, &self.source.0.rules[self.config.rules.len()..]);
            let attack = |id: RuleId| rules.iter().find(|rule| layout.rules[&rule.name].id == id.number())?.attack;
            // A later fragment has its ports only now.
            let state = if judged.part == Part::FOLLOWING { FlowState::NEW } else { state };
            protection.offer(now, Packet { state, ..judged }, &start, verdict, attack);
        }
        // What the lists decide is no guide to a limit.
        if !matches!(verdict.reason, Reason::Allowed | Reason::Blocked | Reason::Reply | Reason::Unmatched) {
            for id in matched {
                let Some((rule, limit)) = self.simulator.rule(id).zip(RuleView::new(&self.simulator, id)) else {
                    continue;
                };
                if let Some(tracked) = self.rules.get_mut(id.number() as usize) {
                    tracked.rates.count(now.0, limit.key(&packet), rule.amount(&packet));
                }
            }
        }
        if self.simulator.has(Features::STRIKES) {
            self.ban_offenders(now);
        }
        !dropped
    }

    /// Says whether a packet's rules depend on bytes of its payload that were not captured.
    fn reads_past(&self, kept: usize, frame: &HostFrame, packet: Packet) -> bool {
        let watched = Watched { frame, furthest: Cell::new(0) };
        _ = why::matches(&self.simulator, &watched, packet);
        watched.furthest.get() > kept
    }

    /// Bans as the daemon does, but with no delay.
    fn ban_offenders(&mut self, now: Nanos) {
        let key = |range: AddressRange| {
            BanIndex::key_of(&self.secret, range.family, range.first, range.length().unwrap_or(0))
        };
        for offence in self.simulator.offences() {
            while let Some(range) = self.bans.release(now) {
                self.simulator.set_ban(key(range), None);
            }
            let Tracked { rule, name, .. } = &self.rules[offence.rule.number() as usize];
            let Some(terms) = rule.ban.filter(|_| rule.action != RuleAction::Observe) else { continue };
            let range = AddressRange::source(offence.family, offence.source, rule.limit.prefixes);
            if let BanOutcome::Banned(record, displaced) =
                self.bans.ban(range, name, &terms, offence.is_proven == 0, now)
            {
                displaced.inspect(|&other| self.simulator.set_ban(key(other), None));
                let ban = Ban::new(record.until, rule.scope.named(&self.config.management));
                self.simulator.set_ban(key(range), Some(ban.on_replies(rule.replies).spoofable(record.is_spoofable)));
                self.lists.bans += 1;
            }
        }
    }

    fn report(self, most_sources: usize) -> ReplayReport {
        let elapsed = self.span.map(|[first, latest, _]| latest - first).unwrap_or_default();
        let reading = Reading { now: &self.simulator.totals(), before: &Totals::default(), elapsed };
        let status = Status {
            lists: self.lists,
            attacks: self.protection.iter().flat_map(Protection::reports).collect(),
            ..Status::new(self.config, &self.simulator.compiled().layout, reading)
        };
        let top = self.sources.top(most_sources, |tally| (tally.dropped, tally.passed));
        let sources = top.into_iter().map(|(source, tally)| SourceReport {
            address: source.range(),
            passed: tally.passed,
            dropped: tally.dropped,
            dropped_by: tally.more.map(|(reason, refuser)| match refuser {
                Some(id) => {
                    self.rules.get(id.number() as usize).map_or("protect".into(), |own| format!("rule {}", own.name))
                }
                None => reason.name().into(),
            }),
            estimated: tally.slack > 0,
        });
        let sources = sources.collect();
        let mut rules = self.rules;
        rules.sort_by_key(|tracked| tracked.rule.span.as_ref().map(|span| span.start));
        let rates = rules.into_iter().map(|Tracked { rule, rates, .. }| {
            let rates::Summary { peak, p99, estimated } = rates.finish();
            let (window_seconds, unit) = (window(rule).as_secs_f64(), why::unit(&rule.limit));
            RuleRates { rule: rule.name.clone(), window_seconds, unit, peak, p99, estimated }
        });
        let capture = CaptureSummary { seconds: elapsed.as_secs_f64(), ..self.capture };
        ReplayReport { status, capture, rates: rates.collect(), sources }
    }
}

fn window(rule: &Rule) -> Duration {
    rule.limit.rate.period.max(Duration::from_secs(1))
}

/// Says how much of its transport header decides a packet's fate: up to the port of UDP, the flags of TCP, or the type
/// of ICMP.
fn needed(packet: &Packet) -> usize {
    match packet.selector {
        selector if selector < Selector::tcp(0) => 4,
        selector if selector.is_tcp() => 14,
        selector => [ICMP, ICMPV6].map(Selector::portless).contains(&selector).into(),
    }
}
