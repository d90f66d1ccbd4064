//! Which packets a rule matches, by a plain reading of the manual, and the classifier against that.

use std::net::IpAddr;

use limiter::config::{Addresses, Conditions, Config, ListSource, Protocol, Rule, Scope};
use limiter_ebpf::net::address::Family;

use super::{
    random::{self, Arrival, Kind},
    rig::Rig,
};

fn holds(config: &Config, addresses: &Addresses, address: IpAddr) -> bool {
    let in_list = |name: &String| match &config.lists.iter().find(|list| list.name == *name).unwrap().source {
        ListSource::Addresses(addresses) => holds(config, addresses, address),
        _ => unreachable!(),
    };
    addresses.ranges.iter().any(|range| range.contains(&address.into())) || addresses.lists.iter().any(in_list)
}

/// A later fragment has no ports and no payload. It meets what an exception says of those, and not what a rule does.
fn is_in(config: &Config, scope: &Scope, arrival: &Arrival, is_exception: bool) -> bool {
    let Conditions { source_ports, lengths, ttls, tcp_flags, icmp_types, fragment, payload, .. } = &scope.conditions;
    let protocol = match arrival.kind {
        Kind::Udp | Kind::UdpTail => Protocol::Udp,
        Kind::Tcp | Kind::Syn => Protocol::Tcp,
        Kind::Icmp => Protocol::Icmp,
    };
    let by_header = |holds: bool| arrival.port.map_or(is_exception && protocol == Protocol::Udp, |_| holds);
    let among =
        |ranges: &[std::ops::RangeInclusive<u16>], value: u16| ranges.iter().any(|range| range.contains(&value));
    let named = scope.traffic.iter().any(|traffic| {
        traffic.protocol == protocol
            && traffic.ports.as_ref().is_none_or(|ports| by_header(ports.contains(&arrival.port.unwrap_or(0))))
    });
    let has_bytes = payload.iter().all(|payload| {
        let is_there =
            |(at, byte): (usize, &Option<u8>)| arrival.payload.get(at).is_some_and(|&own| byte.unwrap_or(own) == own);
        by_header((payload.offset.into()..).zip(&payload.bytes).all(is_there))
    });
    let is_of_type = icmp_types.iter().any(|kind| kind.number(Family::of(arrival.source)) == Some(arrival.flags));
    (named || scope.traffic.is_empty())
        && (scope.from.is_empty() || holds(config, &scope.from, arrival.source))
        && (scope.to.is_empty() || holds(config, &scope.to, arrival.destination))
        && !holds(config, &scope.except, arrival.source)
        && (source_ports.is_empty() || by_header(among(source_ports, arrival.source_port)))
        && (lengths.is_empty() || among(lengths, arrival.packet.ip_len() as u16))
        && (ttls.is_empty() || among(ttls, arrival.ttl.into()))
        && tcp_flags.is_none_or(|flags| {
            protocol == Protocol::Tcp && arrival.flags & flags.set == flags.set && arrival.flags & flags.clear == 0
        })
        && (icmp_types.is_empty() || protocol == Protocol::Icmp && is_of_type)
        && fragment.is_none_or(|fragment| fragment == arrival.is_fragment)
        && has_bytes
        && !scope.unless.iter().any(|exception| is_in(config, exception, arrival, true))
}

pub fn matches(config: &Config, rule: &Rule, arrival: &Arrival) -> bool {
    // No datagram is ever answered here, so each is of a new flow.
    let opens =
        arrival.kind == Kind::Syn && !rule.counts_handshakes() || arrival.kind == Kind::Udp && rule.scope.names_udp();
    is_in(config, &rule.scope, arrival, false) && (!rule.limit.connections || opens)
}

#[test]
fn each_packet_meets_just_the_rules_whose_conditions_it_meets() {
    let (mut rig, mut met) = (Rig::new(&[]), 0);
    for seed in 0..crate::SEEDS / 4 {
        let mut random = fastrand::Rng::with_seed(seed);
        // With their exceptions these are often more than one group holds.
        let rule = |n| {
            let rate = if n < 16 { "rate = '1G/s'" } else { "rate = '0/s'; ttl = 1" };
            let keys = |random: &mut fastrand::Rng| {
                let keys = random::conditions(random, 5).into_iter().chain(random::exceptions(random));
                keys.fold(rate.to_owned(), |all, key| format!("{all};{key}"))
            };
            format!("[[rule]]\nname = '{seed}-{n}'\n{}\n", random::valid(&mut random, keys).replace(';', "\n"))
        };
        let text =
            format!("memory = '1MB'\n{}{}", random::LISTS, (0..16 + seed % 4 * 12).map(rule).collect::<String>());
        rig.change(&text);
        let mut expected = [0; 16];
        for step in 0..300 {
            let arrival = random::arrival(&mut random);
            let matched: Vec<_> = rig.config.rules.iter().map(|rule| matches(&rig.config, rule, &arrival)).collect();
            let passes = !matched[16..].contains(&true);
            assert_eq!(arrival.fits(&mut rig), passes, "seed {seed}, step {step}: {arrival:?} under\n{text}");
            expected.iter_mut().zip(matched).for_each(|(count, is_met)| *count += u64::from(is_met && passes));
        }
        let counted: Vec<_> = rig.status().rules[..16].iter().map(|rule| rule.passed.packets).collect();
        assert_eq!(counted, expected, "seed {seed} under\n{text}");
        met += expected.iter().sum::<u64>();
    }
    assert!(met > 50 * crate::SEEDS && rig.counted("internal_error") == 0, "{met}");
}
