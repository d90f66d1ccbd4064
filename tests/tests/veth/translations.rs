//! Each row of the manual's table of matches drops the same packets in nftables, in iptables and in limiter.

use std::net::IpAddr;

use anyhow::Result;
use limiter_tests::{
    network::DEVICE,
    packet::{ACK, FIN, Packet, RST, SYN},
    process::{field, run, wait_for},
};

use crate::lab::{Lab, ip};

const RECIPES: &str = include_str!("../../../docs/recipes.md");

/// Packets on both sides of every row's conditions.
fn packets(source: IpAddr) -> Vec<Packet> {
    let udp = |port| Packet::udp(source, port);
    let mut all = Vec::from([0, 19, 122, 123, 389, 11_211].map(|port| udp(9).source_port(port)));
    all.extend([0, 4, 5, 900].map(|length| udp(27_015).payload(length)));
    all.extend([1, 4, 5, 255].map(|ttl| udp(53).ttl(ttl)));
    all.extend([0, SYN, SYN | ACK, SYN | FIN, ACK, RST | ACK, 0xff].map(|flags| Packet::tcp(source, 443).flags(flags)));
    all.extend([0, 8, 13, 128, 129].map(|kind| Packet::icmp(source, kind, 0)));
    all.extend(
        [&b"\xff\xff\xff\xffT"[..], b"\xff\xff\xff\xffU", b"\xff\xff\xff\xff", b"\0\xff\xff\xff\xffT"]
            .map(|data| udp(27_015).data(data)),
    );
    all.extend([udp(53).payload(64).first_fragment(), Packet::icmp(source, 8, 0).payload(64).later_fragment()]);
    all.extend([47, 50].map(|protocol| Packet::other(source, protocol).payload(16)));
    all.extend([Packet::syn(source, 22), Packet::syn(source, 80), Packet::tcp(source, 123).source_port(123), udp(54)]);
    all
}

/// Sends the packets, and says of each whether `drops` has counted it. Packet `n` of a group is sent 2^n times, so the
/// sum for the group tells which of them were dropped.
fn dropped(lab: &Lab, packets: &[Packet], drops: impl Fn() -> Result<u64>) -> Result<Vec<bool>> {
    let (mut all, mut before) = (Vec::new(), drops()?);
    for group in packets.chunks(10) {
        (0..).zip(group).try_for_each(|(n, packet)| lab.wire.send(&packet.bytes(), 1 << n))?;
        // A veth hands frames on in order, so the others have been judged once this has arrived.
        let marker = Packet::udp(ip("203.0.113.9"), crate::lab::PORT).payload(99).bytes();
        wait_for("the marker", || lab.wire.send(&marker, 1).and_then(|()| lab.sink.receive()))?;
        let count = drops()? - before;
        before += count;
        all.extend((0..group.len()).map(|n| count >> n & 1 != 0));
    }
    Ok(all)
}

#[test]
fn each_match_drops_the_same_packets_as_in_nftables_and_iptables() -> Result<()> {
    let table = RECIPES.split("### Matches").nth(1).expect("the manual has the table");
    let cell = |cell: &str| cell.trim().trim_matches('`').replace("\\|", "|");
    let rows: Vec<Vec<_>> = table
        .lines()
        .filter(|line| line.starts_with("| `"))
        .map(|line| line.trim_matches('|').split(" | ").map(cell).collect())
        .collect();
    assert!(rows.len() >= 10);

    let (theirs, (ours, _daemon)) =
        (Lab::new()?, Lab::running("[[list]]\nname = 'home'\naddresses = '198.51.100.0/24'")?);
    let shell = |script: &str| run(&mut theirs.limiter.script(script, ""))?.success();
    let (v4, v6) = ([ip("198.51.100.1"), ip("100.64.0.1")].map(packets).concat(), packets(ip("2001:db8:1::1")));
    for row in rows {
        let [nftables, iptables, flags] = &row[..] else { panic!("{row:?}") };
        // What nftables says of `ip` and `icmp` is about IPv4 alone.
        let packets =
            if nftables.contains("ip ") || nftables.contains("icmp ") { v4.clone() } else { [&v4[..], &v6].concat() };
        run(&mut ours.limiter.script(&format!("\"$@\" {flags} --rate 0/s"), "set row"))?.success()?;
        let by_limiter = dropped(&ours, &packets, || Ok(ours.limiter.status()?.rule("row").limited.packets))?;
        ours.limiter.cli("unset row")?;
        assert!(by_limiter.contains(&true) && by_limiter.contains(&false), "{flags}");

        let set = "set home { type ipv4_addr; flags interval; elements = { 198.51.100.0/24 }; }";
        let chain =
            format!("chain c {{ type filter hook ingress device {DEVICE} priority 0; {nftables} counter drop; }}");
        shell(&format!("nft 'table netdev t {{ {set}; {chain}; }}'"))?;
        let counter = || {
            Ok(field(&shell("nft list chain netdev t c")?.replace("counter packets", "\npackets:"), "packets")
                .expect("a counter"))
        };
        assert_eq!(dropped(&theirs, &packets, counter)?, by_limiter, "{nftables}");

        shell(&format!("nft flush ruleset; iptables-legacy -t raw -A PREROUTING {iptables} -j DROP"))?;
        let counter = || {
            Ok(shell("iptables-legacy -t raw -xnvL PREROUTING 1")?
                .split_whitespace()
                .next()
                .expect("a counter")
                .parse()?)
        };
        assert_eq!(dropped(&theirs, &v4, counter)?, by_limiter[..v4.len()], "{iptables}");
        shell("iptables-legacy -t raw -F")?;
    }
    Ok(())
}
