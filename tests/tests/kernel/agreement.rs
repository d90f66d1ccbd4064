//! The loaded program and the host build are one source, and must give one verdict.

use std::time::Duration;

use limiter::{
    compile::{
        self, ListInput, Target, Words,
        lists::{BulkList, Listed},
    },
    config::Config,
    sim::simulator::{HostFrame, Simulator},
    state::layout::Layout,
};
use limiter_ebpf::abi::{
    policy::{Bank, Listing},
    verdict::Reason,
};
use limiter_ebpf::env::Env;

use crate::{
    Engine,
    cases::{
        random::mutant,
        rig::{Fate, Rig, from, rules},
    },
};
use limiter_tests::cpus;

/// Every feature, and as many rules on one packet as there may be.
fn largest_policy() -> String {
    let features = [
        "rate = '40/s'; action = 'reject'; ban = { after = 50 }; except = '10.0.0.2'",
        "rate = '90/s'; per = 'subnet'; algorithm = 'sliding-window'; cells = 100; warmup = '5s'; to = '192.0.2.0/24'",
        "rate = '10M/s'; per = 'total'",
        "rate = '70/s'; per = 'source, source_port'; payload = 'ff ?? 54'; from = '@a'; unless = { ttl = 1, length = '<60' }",
        "rate = '900/s'; per = 'destination, port'; algorithm = 'fixed-window'",
        "rate = '20kB/s'; per = 'source, port'; algorithm = 'leaky-bucket'; action = 'observe'; ipv6_prefix = 128",
        "rate = '400/s'; per = 'subnet, destination'; scope = 'fleet'",
    ];
    let drops =
        ["rate = '0/s'; tcp_flags = 'rst'; source_port = 0", "rate = '0/s'; icmp_type = 0; fragment = true; to = '@a'"];
    // No packet here goes to their port, since only the kernel has sockets to count.
    let service = |n| {
        format!("[[service]]\nname = {n}\nmatch = 'tcp/8080'\nmax_connections = 9\nmax_connections_per_source = 2\n")
    };
    rules(&features.into_iter().chain(["rate = '500/s'"; 9]).chain(drops).collect::<Vec<_>>())
        + "[[list]]\nname = 'a'\naddresses = '10.0.0.0/24'\n"
        + &(0..4).map(service).collect::<String>()
        + "[fleet]\nurl = 'redis://store'"
}

const SECRET: [u64; 2] = [0x243f_6a88_85a3_08d3, 0x1319_8a2e_0370_7345];

#[test]
fn mutated_frames_meet_the_same_fate_under_the_largest_policy() {
    let frames = std::env::var("LIMITER_MUTANTS").map_or(30_000, |count| count.parse().unwrap());
    let listed = |range: &str, kind| Listed::permanent(range.parse().unwrap(), kind);
    // Ranges that part at every third bit, for the deepest trie that there can be.
    let deep = (0..43).map(|step| format!("{}", std::net::Ipv6Addr::from_bits(1 << (3 * step))));
    let deep: Vec<_> = deep.map(|address| listed(&address, Listing::BLOCK)).collect();
    let bulk = BulkList::new(
        [&deep[..], &[listed("10.9.0.0/16", Listing::BLOCK), listed("10.0.0.0/24", Listing::KINDS)]]
            .into_iter()
            .flatten()
            .copied()
            .collect(),
        &["a".into()],
    );
    let lists = ListInput {
        bulk: bulk.index,
        recent: [&deep[..], &[listed("2001:db8:9::/48", Listing::ALLOW)]].concat(),
        protected: vec!["10.9.0.9".parse().unwrap()],
        ban_lengths: [[32, 24, 16].into(), [64, 48, 32].into(), [128, 120, 112].into()],
        ..ListInput::default()
    };
    let target = Target {
        tick: Duration::from_millis(4),
        manual_clock: true,
        diagnostics: true,
        sampling: true,
        ..Target::default()
    };
    let config = Config::parse(&largest_policy()).unwrap();
    let compiled = compile::compile(&config, &lists, &target, &Layout::default(), Bank::FIRST).unwrap();
    let mut engine = Engine::new();
    engine.apply(|_, _| compiled.clone(), Some(Words::clone(&bulk.words)));
    let simulator = Simulator::new(compiled, bulk.words);
    // Fragments that collide in one table must do so in the other.
    engine.kernel.key_fragments(SECRET).unwrap();
    simulator.fragments().unwrap().initialise(SECRET);

    // One CPU, since each has its own lease.
    cpus::pin(cpus::choose(1).unwrap()[0]).unwrap();
    let mut random = fastrand::Rng::with_seed(2);
    for step in 0..frames {
        let (frame, time) = (mutant(&mut random), Rig::clock(Duration::from_millis(step / 8 * 4)));
        engine.set_time(time);
        let mut bytes = frame.clone();
        let mut host = HostFrame::ethernet(&mut bytes);
        let expected = match simulator.judge(time, &mut host).reason {
            Reason::Rejected => Fate::Answer(host.bytes[..host.length].to_vec()),
            reason if reason.passes() => Fate::Pass,
            _ => Fate::Drop,
        };
        assert_eq!(engine.judge(&frame), expected, "step {step}: {frame:02x?}");
    }
    let (kernel, host) = (engine.totals(), simulator.totals());
    for &reason in Reason::ALL {
        assert_eq!(kernel.reason(reason), host.reason(reason), "{reason:?}");
    }
    assert_eq!(kernel.reason(Reason::InternalError).packets, 0);
    assert!((0..22).all(|rule| kernel.rule(rule) == host.rule(rule)));
    assert!(
        [Reason::Rejected, Reason::Malformed, Reason::Blocked, Reason::Allowed]
            .iter()
            .all(|&reason| host.reason(reason).packets > 0)
    );
}

#[test]
fn a_jumbo_frame_in_several_buffers_counts_whole() {
    let (mut rig, jumbo) = (Rig::new(&["rate = '20kB/s'"]), from(1).payload(9000 - 28));
    assert_eq!(rig.burst(&jumbo, 3), 2);
    assert_eq!(rig.rule("a").passed.bytes, 18_000);
    assert_eq!(rig.fate(&jumbo.bytes()[..8000]), Fate::Drop);
    assert_eq!(rig.counted("malformed"), 1);
}
