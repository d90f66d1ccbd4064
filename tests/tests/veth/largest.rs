//! The largest policy, with every feature on, under the real daemon. This also runs on old kernels in QEMU.

use anyhow::{Context, Result};
use limiter_ebpf::abi::verdict::RuleId;
use limiter_tests::{
    instance::CONFIG,
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    packet::Packet,
    page,
    process::{Process, wait_for},
    traffic::Wire,
};

use crate::{
    calls::{dependency, service},
    lab::{Lab, PORT, ip, rule, spoofed},
};
use limiter_ebpf::net::tunnel::MAX_PEERS;

/// The verifier's limit is a million.
const MAX_VERIFIED: u32 = 750_000;
/// With the rule that is counted, and those that are plain, as many as one packet may meet.
const FEATURES: [&str; 8] = [
    "per = 'source, source_port'\nunless = [{ payload = 'ff ?? 54', from = '@home' }, { ttl = 1, length = '<60', to = '@home' }]",
    "action = 'reject'\nexcept = '10.0.0.2'\nclock = 'fine'\nreplies = true\nstate = 'new'",
    "per = 'subnet'\nalgorithm = 'sliding-window'\ncells = 100\nwarmup = '5s'\nto = '192.0.2.0/24'",
    "per = 'total'",
    "per = 'subnet, destination'\nscope = 'fleet'",
    "per = 'total'\nshed = 'random'",
    "per = 'destination, port'\nalgorithm = 'fixed-window'",
    "per = 'source, port'\nalgorithm = 'leaky-bucket'\naction = 'observe'\nipv6_prefix = 128",
];

/// `keys` are those of one total.
fn policy(keys: &str) -> String {
    let peers = Vec::from_iter((1..=MAX_PEERS).map(|n| format!("3fff:9::{n}")));
    let mut text = format!(
        "tunnel_peers = {peers:?}\ninterfaces = ['{DEVICE}', 'tun0']\nmetrics = '127.0.0.1:9640'\nallow = '203.0.113.7'\nblock_files = 'list'\n\
         [[list]]\nname = 'home'\nfile = 'list'\n[degrade]\npackets = '1G/s'\n[fleet]\nurl = 'unix:///absent'\n"
    );
    text += &(rule("main", "udp/9000", "10/day") + "ban = { after = 30, within = '1h', for = '1h' }\n");
    for (number, keys) in FEATURES.into_iter().chain([""; 7]).enumerate() {
        text += &(rule(&format!("wide{number}"), "udp/9000", "200k/s") + keys + "\n");
    }
    text += &(service("api", "tcp/8080") + "max_connections = 9\nmax_connections_per_source = 2\nbreaker = {}\n");
    text += &dependency("db", &[(CLIENT_V4, 5432).into()]);
    text += &(rule("reflections", "udp", "0/s") + "source_port = '123,389'\nunless = { fragment = true, ttl = 255 }\n");
    text += &(rule("total", "udp/8999", "100/s") + "per = 'total'\n" + keys + "\n");
    text.extend((19..RuleId::COUNT).map(|n| rule(&format!("port{n}"), &format!("udp/{}", 10_000 + n), "1/s")));
    text
}

#[test]
fn the_largest_policy_limits_blocks_and_bans_within_three_quarters_of_the_verifier_s_limit() -> Result<()> {
    limits_blocks_and_bans("")
}

#[test]
fn so_it_does_with_a_delay_and_thus_at_the_tc_hook_too() -> Result<()> {
    limits_blocks_and_bans("action = 'delay'")
}

fn limits_blocks_and_bans(keys: &str) -> Result<()> {
    let lab = Lab::new()?;
    let tun = Wire::tun(&lab.network.server, "tun0")?;
    lab.limiter.write("list", &(0..20_000).map(|n| format!("{}\n", spoofed(2 * n))).collect::<String>())?;
    lab.limiter.write(CONFIG, &policy(keys))?;
    // Tracing and `top` each add to the program.
    let daemon = lab.limiter.restart_after("export LIMITER_LOG=limiter=trace")?;
    let verified = || {
        let log = daemon.log()?;
        let counts = log.lines().filter_map(|line| line.split_once("the verifier followed ")?.1.split_once(' '));
        anyhow::Ok(counts.map(|(count, _)| count.parse()).collect::<Result<Vec<u32>, _>>()?)
    };
    lab.limiter.cli("block 198.51.100.1 --for 1h")?;
    let loads = verified()?.len();
    let _top = Process::spawn(&mut lab.limiter.command("top --json --for 10min"))?;
    wait_for("the program that samples", || Ok((verified()?.len() > loads).then_some(())))?;
    assert_eq!(lab.limiter.status()?.rules.len(), RuleId::COUNT as usize - 1);

    assert_eq!((lab.send(CLIENT_V4, 30)?, lab.send(CLIENT_V6, 30)?), (10, 10));
    assert_eq!(lab.probe("100.64.0.2 100.64.0.3 198.51.100.1")?, "DPD");
    assert_eq!(lab.inject(&Packet::udp(ip("203.0.113.7"), PORT), 30)?, 30);
    tun.send(&Packet::udp(ip("198.51.100.2"), PORT).no_ethernet().bytes(), 50)?;
    assert_eq!(lab.sink.count()?, 10);
    wait_for("a ban", || Ok((lab.limiter.status()?.lists.bans == 1).then_some(())))?;
    assert!(page::get(&lab.network.server, 9640, "/metrics")?.1.contains("limiter_list_entries{list=\"ban\"} 1"));

    let most = verified()?.into_iter().max().context("no program was verified")?;
    assert!(most < MAX_VERIFIED, "the verifier followed {most} instructions");
    Ok(())
}
