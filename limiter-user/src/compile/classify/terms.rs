//! Turns a scope into the selectors that it takes in, and the terms that must hold for each.

use std::{collections::BTreeMap, ops::RangeInclusive};

use limiter_ebpf::{
    abi::classifier::Field,
    net::{
        address::Family,
        packet::{self, FlowState, Selector},
    },
};

use super::values::{Key, Values};
use crate::{
    compile::classes::ListClasses,
    config::{Addresses, Conditions, Payload, Protocol, Scope, State, Traffic, numbers::Numbers},
};

pub type Selectors = RangeInclusive<Selector>;
/// It holds for a packet whose every key has one of the values.
pub type Tests = BTreeMap<Key, Values>;

pub const EVERYTHING: Selectors = Selector(0)..=Selector(Selector::COUNT - 1);

pub fn portless(protocol: u8) -> Selectors {
    Selector::portless(protocol)..=Selector::portless(protocol)
}

pub fn selectors(traffic: &Traffic) -> Vec<Selectors> {
    let (first, last) = traffic.ports.clone().unwrap_or(0..=u16::MAX).into_inner();
    let ports = |selector: fn(u16) -> Selector| selector(first)..=selector(last);
    let only = |selector| vec![selector..=selector];
    let (mut ranges, protocol) = match traffic.protocol {
        Protocol::Udp => (vec![ports(Selector::udp)], packet::UDP),
        Protocol::Tcp => (vec![ports(Selector::tcp), ports(Selector::syn)], packet::TCP),
        Protocol::Icmp => return Family::BOTH.map(|family| selectors(&icmp(family))).concat(),
        Protocol::Other(packet::ICMP) => (only(Selector::TOO_BIG_V4), packet::ICMP),
        Protocol::Other(packet::ICMPV6) => (only(Selector::TOO_BIG_V6), packet::ICMPV6),
        Protocol::Other(packet::VRRP) => (only(Selector::VRRP_ON_LINK), packet::VRRP),
        Protocol::Other(protocol) => (Vec::new(), protocol),
    };
    ranges.extend(traffic.ports.is_none().then(|| portless(protocol)));
    ranges
}

fn icmp(family: Family) -> Traffic {
    Traffic { protocol: Protocol::Other(if family == Family::V4 { packet::ICMP } else { packet::ICMPV6 }), ports: None }
}

/// Gives the selectors that are in both.
pub fn common(ours: &[Selectors], theirs: &[Selectors]) -> Vec<Selectors> {
    let pairs = ours.iter().flat_map(|our| theirs.iter().map(move |their| (our, their)));
    let clipped = pairs.map(|(our, their)| *our.start().max(their.start())..=*our.end().min(their.end()));
    clipped.filter(|range| !range.is_empty()).collect()
}

/// Whether a scope is a rule's own, or one of its exceptions. What cannot be known never causes a drop, so it fails
/// the first kind and meets the second. That is the case for a list that has not been loaded, and for the ports and the
/// payload of a later fragment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Own,
    Exception,
}

/// Gives a scope's selectors, in parts that each have their own tests on all but the addresses.
pub fn by_selector(scope: &Scope, role: Role) -> Vec<(Vec<Selectors>, Tests)> {
    let Scope { traffic, conditions, .. } = scope;
    let named: Vec<_> =
        if traffic.is_empty() { vec![EVERYTHING] } else { traffic.iter().flat_map(selectors).collect() };
    let mut parts = Vec::new();
    if !conditions.icmp_types.is_empty() {
        for family in Family::BOTH {
            let types = conditions.icmp_types.iter().filter_map(|kind| kind.number(family)).map(u32::from);
            let types = types.chain((role == Role::Exception).then_some(Field::NO_ICMP_TYPE));
            let mut tests = of_any_packet(conditions, role);
            tests.insert(Field::IcmpType.into(), Values::numbers(types.map(|kind| kind..=kind)));
            parts.push((common(&named, &selectors(&icmp(family))), tests));
        }
        return parts;
    }
    let first = if conditions.tcp_flags.is_some() { Selector::tcp(0) } else { Selector::udp(0) };
    let possible = if conditions.need_header() { first..=Selector::syn(u16::MAX) } else { EVERYTHING };
    parts.push((
        common(&named, &[possible]),
        of_any_packet(conditions, role).into_iter().chain(of_transport(conditions)).collect(),
    ));
    for (protocol, number) in [(Protocol::Tcp, packet::TCP), (Protocol::Udp, packet::UDP)] {
        let is_named = traffic.is_empty() || traffic.iter().any(|own| own.protocol == protocol);
        if role == Role::Exception && is_named && conditions.suit(protocol) {
            parts.push((vec![portless(number)], of_any_packet(conditions, role)));
        }
    }
    parts
}

/// The last number that can be written stands for all above it too, which a merged packet's length can be.
fn numbers(field: Field, ranges: &[Numbers]) -> Option<(Key, Values)> {
    let most = if field == Field::Length { u32::MAX } else { u16::MAX.into() };
    let wide = |range: &Numbers| {
        u32::from(*range.start())..=if *range.end() == u16::MAX { most } else { u32::from(*range.end()) }
    };
    (!ranges.is_empty()).then(|| (field.into(), Values::numbers(ranges.iter().map(wide))))
}

/// Gives the tests that need no transport header.
fn of_any_packet(conditions: &Conditions, role: Role) -> Tests {
    let states = conditions.states.iter().flat_map(|state| match state {
        State::New => &[FlowState::NEW, FlowState::CONNECTING][..],
        State::Established => &[FlowState::COMPLETING, FlowState::ESTABLISHED, FlowState::OFFENDING, FlowState::REPLY],
        State::Invalid => &[FlowState::INVALID],
    });
    let states = Values::states(states.copied().chain((role == Role::Exception).then_some(FlowState::UNKNOWN)));
    let state = (!conditions.states.is_empty()).then(|| (Field::State.into(), states));
    let fragment = Vec::from_iter(conditions.fragment.map(|is| is.into()..=is.into()));
    let all = [(Field::Length, &conditions.lengths), (Field::Ttl, &conditions.ttls), (Field::Fragment, &fragment)];
    all.into_iter().filter_map(|(field, ranges)| numbers(field, ranges)).chain(state).collect()
}

fn of_transport(conditions: &Conditions) -> Tests {
    let flags = (0..=u8::MAX).filter(|&flags| conditions.tcp_flags.is_some_and(|wanted| wanted.hold(flags)));
    let flags: Vec<_> = flags.map(|flags| flags.into()..=flags.into()).collect();
    let all = [(Field::SourcePort, &conditions.source_ports), (Field::TcpFlags, &flags)];
    let header = all.into_iter().filter_map(|(field, ranges)| numbers(field, ranges));
    header.chain(conditions.payload.iter().flat_map(of_payload)).collect()
}

/// Cuts the bytes into aligned words. The wildcards at the end of a word make a range of it, so that patterns of
/// different lengths share one lookup.
fn of_payload(payload: &Payload) -> Tests {
    let lead = payload.offset % 8;
    let bytes: Vec<_> = std::iter::repeat_n(None, lead.into()).chain(payload.bytes.iter().copied()).collect();
    let mut tests = Tests::new();
    for (offset, word) in (payload.offset - lead..).step_by(8).zip(bytes.chunks(8)) {
        let gather = |byte: fn(u8) -> u8| {
            u64::from_be_bytes(std::array::from_fn(|at| word.get(at).copied().flatten().map_or(0, byte)))
        };
        let (known, value) = (gather(|_| u8::MAX), gather(|byte| byte));
        if known != 0 {
            let rest = (1 << known.trailing_zeros()) - 1;
            tests.insert(Key { field: Field::Payload, offset, mask: known | rest }, Values::words(value, value | rest));
        }
    }
    // A payload that is too short reads as zeroes, which only such a last byte would match.
    if payload.bytes.last().is_some_and(|last| last.unwrap_or(0) == 0) {
        tests.insert(Field::PayloadLength.into(), Values::numbers([payload.end().into()..=u32::MAX]));
    }
    tests
}

/// The tests on a scope's addresses.
pub struct AddressTests {
    /// For each of `from` and `to` that is given, the one or two tests of which either will do.
    pub sides: Vec<Vec<(Key, Values)>>,
    /// No packet may pass any of these.
    pub except: Vec<(Key, Values)>,
}

pub fn of_addresses(scope: &Scope, role: Role, classes: &ListClasses) -> AddressTests {
    const SOURCE: [Field; 2] = [Field::Source, Field::SourceLists];
    let side = |addresses: &Addresses, [by_address, by_class]: [Field; 2], unknown_holds: bool| {
        let of_list = |name: &String| classes.of(name).unwrap_or(if unknown_holds { &[0..=u32::MAX] } else { &[] });
        let lists = (!addresses.lists.is_empty())
            .then(|| (by_class.into(), Values::numbers(addresses.lists.iter().flat_map(of_list).cloned())));
        let ranges = (!addresses.ranges.is_empty()).then(|| (by_address.into(), Values::addresses(&addresses.ranges)));
        Vec::from_iter(ranges.into_iter().chain(lists))
    };
    let sides = [(&scope.from, SOURCE), (&scope.to, [Field::Destination, Field::DestinationLists])];
    let sides = sides.map(|(addresses, fields)| side(addresses, fields, role == Role::Exception));
    AddressTests {
        sides: sides.into_iter().filter(|tests| !tests.is_empty()).collect(),
        except: side(&scope.except, SOURCE, role == Role::Own),
    }
}
