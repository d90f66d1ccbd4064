use std::time::Duration;

use limiter::compile::Target;

use super::rig::{Rig, from, ms, rules};

#[test]
fn a_bucket_of_100_admits_100_of_150_at_once() {
    let mut rig = Rig::new(&["rate = '100/s'"]);
    assert_eq!(rig.burst(&from(1), 150), 100);
    assert_eq!(rig.burst(&from(2), 150), 100, "each source has its own");
    let (rule, length) = (rig.rule("a"), from(1).ip_len() as u64);
    assert_eq!((rule.passed.packets, rule.limited.packets), (200, 100));
    assert_eq!((rule.passed.bytes, rule.limited.bytes), (200 * length, 100 * length));
    assert_eq!((rig.status().passed, rig.status().dropped), (rule.passed, rule.limited));
}

#[test]
fn a_bucket_refills_at_its_rate_and_holds_no_more_than_its_burst() {
    let mut rig = Rig::new(&["rate = '2/s'; burst = 2"]);
    assert_eq!(rig.trace(&from(1), &[0, 1, 2, 1002, 1003, 1004]), "PPDPPD");
    rig.change(&rules(&["rate = '5/s'; burst = 5"]));
    assert_eq!(rig.at(ms(2000)).burst(&from(1), 6), 5);
    assert_eq!(rig.at(ms(4000)).burst(&from(1), 6), 5);
}

#[test]
fn a_packet_must_fit_every_rule_and_a_refused_one_uses_up_nothing() {
    let mut rig = Rig::new(&["rate = '1000/s'; burst = 1", "rate = '1/min'; burst = 1"]);
    assert_eq!(rig.trace(&from(1), &[0, 100]), "PD");

    let mut seconds = 1..;
    for (slow, fast) in [("a", "b"), ("b", "a")] {
        for algorithm in ["token-bucket", "fixed-window", "sliding-window"] {
            let rule = |name, keys: &str| format!("[[rule]]\nname = '{name}'\n{keys}\n");
            let daily = rule(slow, &format!("rate = '10/day'\nalgorithm = '{algorithm}'"));
            rig.change("");
            rig.change(&(daily + &rule(fast, "rate = '2/s'")));
            let passed: Vec<_> =
                seconds.by_ref().take(7).map(|second| rig.at(ms(1000 * second)).burst(&from(2), 50)).collect();
            assert_eq!(passed, [2, 2, 2, 2, 2, 0, 0], "{algorithm}");
        }
    }
}

#[test]
fn extreme_rates_are_exact() {
    const DAY: u64 = 24 * 3600 * 1000;
    let mut rig = Rig::new(&["rate = '1/day'"]);
    assert_eq!(rig.trace(&from(1), &[0, 1, DAY - 1, DAY, DAY + 1]), "PDDPD");

    rig.change(&rules(&["rate = '1/day'; burst = 8000"]));
    assert_eq!([0, DAY - 1, DAY].map(|time| rig.at(ms(time)).burst(&from(1), 8001)), [8000, 0, 1]);

    // Offered twice as fast as they refill, for 2,000 tokens' time.
    for (keys, interval, burst) in
        [("rate = '25000/s'; burst = 20", 40_000, 20), ("rate = '10M/s'; burst = 50", 100, 50)]
    {
        rig.change(&rules(&[keys]));
        let passed = (0..=4000).filter(|step| rig.at(Duration::from_nanos(step * interval / 2)).passes(&from(1)));
        assert_eq!(passed.count(), burst + 2000, "{keys}");
    }

    let mut rig = Rig::new(&["rate = '3/s'"]);
    assert_eq!([0, 1000, 2000].map(|time| rig.at(ms(time)).burst(&from(1), 5)), [3; 3], "a third is not rounded");
}

#[test]
fn a_leaky_bucket_spaces_what_it_admits_whatever_the_tick() {
    let target = Target { tick: ms(4), ..Target::default() };
    let mut rig = Rig::with(&rules(&["rate = '100/s'; algorithm = 'leaky-bucket'"]), target);
    let passes: Vec<_> = (0..1000).filter(|&time| rig.at(ms(time)).passes(&from(1))).collect();
    assert_eq!(passes, Vec::from_iter((0..1000).step_by(10)));
}

#[test]
fn bytes_count_by_ip_length() {
    let mut rig = Rig::new(&["rate = '80kbit/s'"]);
    let packet = from(1).payload(1000 - 28);
    assert_eq!(rig.burst(&packet.clone().vlans(1), 20), 10);
    assert_eq!(rig.at(ms(500)).burst(&packet, 20), 5);
    assert_eq!(
        rig.at(ms(550)).burst(&from(1).payload(100 - 28), 20),
        5,
        "smaller packets fit where a large one would not"
    );
}

#[test]
fn a_dry_run_counts_the_excess_and_passes_it() {
    let mut rig = Rig::new(&["rate = '1/min'; action = 'observe'"]);
    assert_eq!(rig.burst(&from(1), 5), 5);
    assert_eq!((rig.rule("a").passed.packets, rig.rule("a").limited.packets), (1, 4));
    assert_eq!((rig.status().passed.packets, rig.status().dropped.packets), (5, 0));
}

#[test]
fn sixteen_rules_can_match_one_packet_among_four_thousand() {
    let rule = |name: usize, port: usize, count: usize| {
        format!("[[rule]]\nname = {name}\nmatch = 'udp/{port}'\nrate = '{count}/min'\n")
    };
    let text: String = (0..4096).map(|n| if n < 16 { rule(n, 53, 40 - n) } else { rule(n, 10_000 + n, 1) }).collect();
    let mut rig = Rig::with(&text, Target::default());
    assert_eq!(rig.burst(&from(1), 50), 25);
    assert_eq!(rig.burst(&limiter_tests::packet::Packet::udp(super::rig::source(1), 14_095), 3), 1);
    let counts =
        ["0", "15", "16", "4095"].map(|name| rig.rule(name)).map(|rule| (rule.passed.packets, rule.limited.packets));
    assert_eq!(counts, [(25, 0), (25, 25), (0, 0), (1, 2)]);
}
