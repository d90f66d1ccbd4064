//! Finds the rules that match a packet. It pays only for the conditions that rules have on its own port.
//!
//! The packet's selector indexes the first step. See [`crate::abi::classifier`] for what may follow.

use super::{Flow, in_range};
use crate::{
    abi::{
        classifier::{Field, Group, GroupLookup, Lookup, MAX_GROUP_LOOKUPS, MAX_SWITCHES, Step},
        features::Features,
        policy::{ListClass, Policy},
    },
    base::{
        hints::Hint,
        verifier::{counter, in_order},
    },
    collections::trie,
    env::{Env, FrameSubprograms},
    net::{
        address::{Address, Family},
        frame::Frame,
        packet::{Packet, Part},
    },
};

#[inline(always)]
pub fn by_port(env: &impl Env, policy: Policy, packet: &Packet) -> Flow<Step> {
    in_range(Step::first(env, policy, packet.selector))
}

/// Follows the switches and the group, if there are any, to the list of services and rules. `class` is the source's.
///
/// A specialised program gives no list if it has no code for that.
#[inline(always)]
pub fn by_conditions<E: FrameSubprograms<F>, F>(
    env: &E,
    frame: &F,
    packet: &mut Packet,
    port: Step,
    class: ListClass,
) -> Flow<Option<Step>> {
    let mut step = if E::IS_TEMPLATE { port.unmarked() } else { port };
    if env.has(Features::SWITCHES) {
        for _ in counter(0, env.settings().most_switches.min(MAX_SWITCHES)) {
            if !step.is_switch() {
                break;
            }
            let switch = env.specialisation().map_or(Some(step), |own| own.switches.find(step, || Some(step)));
            let Some(switch) = switch else { return Flow::Continue(None) };
            let result = env.look_up(frame, packet, switch.target(), class);
            step = Step(in_range(result.and_then(|at| env.policy(at)))?);
            E::hint(Hint::Step, Hint::ANY);
        }
    }
    if env.has(Features::GROUPS) && step.is_group() {
        let group = env.specialisation().map_or(Some(step), |own| own.groups.find(step, || None));
        let Some(group) = group else { return Flow::Continue(None) };
        step = in_range(env.match_group(frame, packet, group.target(), class))?;
        E::hint(Hint::Step, Hint::ANY);
    }
    Flow::Continue(env.specialisation().map_or(Some(step), |own| own.lists.find(step, || step.alone())))
}

/// Notes in the packet which rules of the group at word `index` it matches, and gives the first.
#[inline(always)]
pub fn match_group<E: FrameSubprograms<F>, F>(
    env: &E,
    frame: &F,
    packet: &mut Packet,
    index: u32,
    class: ListClass,
) -> Option<Step> {
    let group = || env.record::<{ Group::WORDS }>(index).map(bytemuck::cast::<_, Group>);
    let links = index.wrapping_add(Group::WORDS as u32);
    let mut holding = group().map(|group| group.rules | group.exceptions)?;
    for number in counter(0, env.settings().most_group_lookups.min(MAX_GROUP_LOOKUPS)) {
        if number >= group()?.lookups {
            break;
        }
        let at = links.wrapping_add(Group::TERMS + number as u32 * GroupLookup::WORDS as u32);
        let lookup: GroupLookup = bytemuck::cast(env.record::<{ GroupLookup::WORDS }>(at)?);
        if holding & lookup.terms != 0 {
            holding &= !env.policy(env.look_up(frame, packet, lookup.index as u32, class)?)?;
        }
    }
    packet.matched = group()?.matching(holding);
    if packet.matched == 0 { Some(Step::END) } else { Step::lowest(env, links, packet.matched) }
}

/// Carries out the lookup at word `index`, and gives the index of its result.
#[inline(always)]
pub fn look_up(env: &impl Env, frame: &impl Frame, packet: &Packet, index: u32, class: ListClass) -> Option<u32> {
    let lookup = || env.record::<{ Lookup::WORDS }>(index).map(bytemuck::cast::<_, Lookup>);
    let (family, key) = key(env, frame, packet, &lookup()?, class)?;
    let root = if family == Family::V4 { lookup()?.roots[0] } else { lookup()?.roots[1] };
    let offset = trie::find(root, env.settings().lookup_depth as u32, family, &key, |index| env.policy(index))?;
    Some(index.wrapping_add(offset))
}

/// Reads the field that a lookup goes by.
#[inline(always)]
fn key(
    env: &impl Env,
    frame: &impl Frame,
    packet: &Packet,
    lookup: &Lookup,
    class: ListClass,
) -> Option<(Family, Address)> {
    let field = Field::from_repr(lookup.field)?;
    // The compiler would otherwise choose between their places, and so keep the packet in memory.
    let read = |Address { high, low }| Address { high: in_order(high), low: in_order(low) };
    let address = |is_source| {
        let (source, destination) = (read(packet.source), read(packet.destination));
        if is_source { source } else { destination }
    };
    let number = match field {
        Field::SourcePort => packet.source_port.into(),
        _ if field.is_of_address() && !env.has(Features::ADDRESS_LOOKUPS) => return None,
        Field::Source | Field::Destination => return Some((packet.family, address(field == Field::Source))),
        Field::SourceLists if class != ListClass::UNKNOWN => class.0,
        Field::SourceLists | Field::DestinationLists => {
            env.bulk_listing(packet.family, &address(field == Field::SourceLists))?.class().0
        }
        Field::State => packet.state.0.into(),
        Field::Length => packet.length,
        Field::Ttl => packet.ttl.into(),
        Field::IcmpType if packet.part == Part::LATER => Field::NO_ICMP_TYPE,
        Field::TcpFlags | Field::IcmpType => packet.flags.into(),
        Field::Fragment => (packet.part != Part::WHOLE).into(),
        Field::Payload => {
            let high = packet.payload_word(frame, lookup.offset as usize)? & lookup.mask;
            return Some((Family::V6, Address { high, low: 0 }));
        }
        Field::PayloadLength => packet.payload(frame)?.len() as u32,
    };
    Some((Family::V4, Address { high: u64::from(number) << 32, low: 0 }))
}
