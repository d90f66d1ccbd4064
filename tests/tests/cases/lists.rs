use std::{collections::BTreeSet, time::Duration};

use limiter::{
    compile::lists::{BulkList, FOR_EVER, Listed},
    types::addresses::AddressRange,
};
use limiter_ebpf::{
    abi::{
        bans::{Ban, BanIndex},
        policy::Listing,
    },
    base::time::Nanos,
    net::address::{Address, Family},
};
use limiter_tests::packet::Packet;

use super::rig::{Fate, Rig, from, ip, ms, source};

fn deadline(time: Duration) -> Nanos {
    Nanos(0).after(Rig::clock(time))
}

fn listed(range: &str, kind: u32) -> Listed {
    Listed::permanent(range.parse().unwrap(), kind)
}

#[test]
fn an_allow_wins_and_a_block_covers_every_protocol_but_spares_the_gateway() {
    let mut rig = Rig::new(&["rate = '1/min'; action = 'reject'"]);
    rig.lists.recent = vec![
        listed("192.0.2.10", Listing::ALLOW),
        listed("192.0.2.0/24", Listing::BLOCK),
        listed("192.0.2.253", Listing::FORCED_BLOCK),
    ];
    rig.lists.protected = vec!["192.0.2.253-192.0.2.254".parse().unwrap()];
    rig.apply(None);
    let udp = |address| Packet::udp(ip(address), 53);
    assert_eq!(
        ["192.0.2.10", "192.0.2.11", "192.0.2.253", "192.0.2.254"].map(|address| rig.burst(&udp(address), 3)),
        [3, 0, 0, 1]
    );
    let blocked = ip("192.0.2.11");
    for packet in [
        Packet::syn(blocked, 22),
        Packet::icmp(blocked, 3, 4),
        Packet::other(blocked, 47),
        udp("192.0.2.11").payload(8).later_fragment(),
    ] {
        assert_eq!(rig.fate(&packet.bytes()), Fate::Drop);
    }
    assert_eq!((rig.counted("allowed"), rig.counted("blocked")), (3, 10));
}

/// Ranges that crowd around a few places, so that they nest and touch, and addresses at and beside their ends.
fn crowd(random: &mut fastrand::Rng, count: usize) -> (Vec<Listed>, Vec<(Family, u128)>) {
    let places: Vec<u128> = (0..count / 20).map(|_| random.u128(..)).chain([0, u128::MAX]).collect();
    let (mut entries, mut probes) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let (family, bits) = if random.bool() { (Family::V4, 32) } else { (Family::V6, 128) };
        let spread = random.u32(bits * 5 / 8..bits);
        let mut near = || Address::from_bits(places[random.usize(..places.len())] ^ random.u128(..) >> spread);
        let centre = near();
        let mut range = AddressRange::prefix(family, centre, random.u32(spread..=bits) as u8);
        if random.u32(..4) == 0 {
            let other = Address::from_bits(centre.bits() ^ random.u128(..) >> spread);
            let other = AddressRange::prefix(family, other, bits as u8);
            range = AddressRange { family, first: range.first.min(other.first), last: range.last.max(other.last) };
        }
        let until = if random.bool() { FOR_EVER } else { deadline(ms(random.u64(1..4) * 1000)) };
        entries.push(Listed { range, kind: random.u32(..Listing::KINDS), until });
        let (first, last) = (range.first.bits(), range.last.bits());
        probes.extend(
            [first.wrapping_sub(1), first, last, last.wrapping_add(1), first ^ 1 << random.u32(..128)]
                .map(|at| (family, at)),
        );
    }
    (entries, probes)
}

#[test]
fn nested_entries_with_deadlines_agree_with_a_plain_search() {
    let (mut random, mut rig) = (fastrand::Rng::with_seed(11), Rig::new(&[]));
    for count in [1, 3, 40, 600, 70_000.min(crate::SPOOFED as usize / 10)] {
        let (entries, mut probes) = crowd(&mut random, count);
        let (recent, bulk) = entries.split_at(count.min(300) / 2);
        let bulk = BulkList::new(bulk.iter().copied().collect(), &[]);
        (rig.lists.recent, rig.lists.bulk) = (recent.to_vec(), bulk.index);
        rig.apply(Some(bulk.words));
        random.shuffle(&mut probes);
        for &(family, bits) in probes.iter().take(1500) {
            let (address, time) = (Address::from_bits(bits).ip(family), ms(random.u64(..4000)));
            let covering =
                entries.iter().filter(|entry| entry.range.contains(&address.into()) && entry.until > deadline(time));
            let kinds: BTreeSet<_> = covering.map(|entry| entry.kind).collect();
            let expected = kinds.is_empty() || kinds.contains(&Listing::ALLOW);
            assert_eq!(rig.at(time).passes(&Packet::udp(address, 53)), expected, "{address} at {time:?} among {count}");
        }
    }
}

#[test]
fn a_list_large_enough_for_a_filter_holds_just_its_entries() {
    let mut rig = Rig::new(&[]);
    let bulk =
        BulkList::new((0..40_000).map(|n| Listed::permanent(source(n * 97).into(), Listing::BLOCK)).collect(), &[]);
    assert_ne!(bulk.index.trie.filters[0].0, 0);
    rig.lists.bulk = bulk.index;
    rig.apply(Some(bulk.words));
    for n in (0..3000).chain(40_000 * 97 - 300..40_000 * 97 + 300) {
        assert_eq!(rig.passes(&from(n)), n % 97 != 0 || n >= 40_000 * 97, "source {n}");
    }
}

#[test]
fn an_offender_is_reported_at_its_threshold_and_not_before() {
    let mut rig = Rig::new(&["rate = '1/day'; ban = { after = 100, within = '10s' }"]);
    rig.burst(&from(1), 100);
    rig.at(ms(10_000)).burst(&from(1), 60);
    rig.at(ms(18_000)).burst(&from(1), 39);
    assert!(rig.engine.offences().is_empty());
    rig.burst(&from(1), 1000);
    let offenders: Vec<_> = rig.engine.offences().iter().map(|offence| offence.source.ip(offence.family)).collect();
    assert_eq!(offenders, [source(1)]);
}

#[test]
fn spoofed_sources_are_never_reported_and_do_not_hide_an_offender() {
    let mut rig = Rig::with(
        "memory = '1MB'\n[rule]\nname = 'a'\nrate = '1/day'\nper = 'total'\nban = { after = 50 }",
        Default::default(),
    );
    for n in 0..20_000 {
        rig.passes(&from(if n % 300 == 1 { 0 } else { 1 + n }));
    }
    assert_eq!(rig.engine.offences().iter().map(|offence| offence.source).collect::<Vec<_>>(), [source(0).into()]);
}

#[test]
fn a_ban_spares_management_and_the_gateway_and_ends_by_itself() {
    let mut rig = Rig::new(&["match = 'udp/9'; rate = '1/s'; per = 'subnet'; ban = { after = 2 }"]);
    rig.lists.protected = vec![source(254).into()];
    rig.apply(None);
    let key = |n| BanIndex::key_of(&rig.lists.ban_secret, Family::V4, source(n).into(), 24);
    let keys = [key(0), key(256)];
    rig.engine.set_ban(keys[0], Some(Ban::new(deadline(ms(5000)), 0)));
    rig.engine.set_ban(keys[1], Some(Ban::new(deadline(ms(5000)), 1 << 1)));
    let ssh = |n| Packet::syn(source(n), 22);
    let packets = [from(1), ssh(1), from(254), from(257), ssh(257), from(513)];
    assert_eq!(packets.each_ref().map(|packet| rig.passes(packet)), [false, true, true, false, false, true]);
    rig.engine.set_ban(keys[1], None);
    assert!(rig.passes(&from(257)));
    assert_eq!(rig.trace(&from(1), &[4999, 5000]), "DP");
}

#[test]
fn what_keeps_the_link_alive_passes_a_file_s_block_and_no_deliberate_one() {
    let from_link = [
        Packet::udp(ip("0.0.0.0"), 67).to(ip("255.255.255.255")),
        Packet::udp(ip("10.2.0.1"), 68),
        Packet::udp(ip("fe80::1"), 546),
        Packet::other(ip("10.2.0.1"), 112).ttl(255),
        Packet::other(ip("fe80::1"), 112).ttl(255),
        Packet::other(ip("0.0.0.0"), 2).to(ip("224.0.0.1")),
        Packet::icmp(ip("10.2.0.1"), 3, 4),
        Packet::icmp(ip("2001:db8:9::1"), 2, 0),
    ];
    let others = [
        Packet::udp(ip("198.51.100.1"), 68),
        Packet::udp(ip("2001:db8:9::1"), 546),
        Packet::udp(ip("10.2.0.1"), 53),
        Packet::other(ip("10.2.0.1"), 112).ttl(254),
        Packet::icmp(ip("10.2.0.1"), 3, 3),
    ];
    let mut rig = Rig::new(&[]);
    for kind in [Listing::BLOCK, Listing::FILE_BLOCK] {
        rig.lists.recent = vec![listed("0.0.0.0/0", kind), listed("::/0", kind)];
        rig.apply(None);
        assert_eq!(from_link.each_ref().map(|packet| rig.passes(packet)), [kind == Listing::FILE_BLOCK; 8]);
        assert_eq!(others.each_ref().map(|packet| rig.passes(packet)), [false; 5]);
    }
    assert_eq!(rig.burst(&from_link[6], 200), 98, "the allowance is small");
}
