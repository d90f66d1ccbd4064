use limiter_ebpf::abi::policy::Bank;

use crate::{
    compile::{self, Target},
    config::{Config, Traffic},
    types::{addresses::AddressRange, units::Rate},
};

use crate::testing::rules;

/// What `check` says of a file that it refuses.
fn refusal(text: &str) -> String {
    let problem = Config::parse(text).and_then(|config| compile::alone(&config, &Target::default())).unwrap_err();
    problem.in_file("f.toml", text).to_string()
}

#[test]
fn rates_are_read_as_other_tools_spell_them() {
    let spellings: [(&str, &[&str]); 9] = [
        (
            "1000/s",
            &[
                "1000/second",
                "1000/sec",
                "1000 pps",
                "1k/s",
                "1K/S",
                "1,000/s",
                "1_000 / s",
                "1000r/s",
                "1kpps",
                "1000 packets per second",
            ],
        ),
        ("100/min", &["100/m", "100r/m", "100/1m", "100/minute", "100/60s"]),
        ("5/10s", &["5/10 s", "5 per 10 seconds"]),
        ("1/day", &["1/d", "1/24h"]),
        ("1100/s", &["1.1k/s"]),
        ("1/2s", &["0.5/s"]),
        ("10Mbit/s", &["10Mbit/s", "10 Mbps", "10mbit", "10,000 kbit/second"]),
        ("1250kB/s", &["1.25MB/s", "1250 kbytes/second"]),
        ("1048576B/s", &["1MiB/s"]),
    ];
    for (canonical, others) in spellings {
        for text in others.iter().chain([&canonical]) {
            assert_eq!(Rate::parse(text).map(|rate| rate.to_string()).as_deref(), Ok(canonical), "{text}");
        }
    }
}

#[test]
fn traffic_and_addresses_are_read_as_people_type_them() {
    let traffic = |text| Traffic::parse(text).unwrap().iter().map(Traffic::to_string).collect::<Vec<_>>().join(" ");
    for text in ["UDP/53", "53/udp", "udp 53", "udp:53", "udp / 53"] {
        assert_eq!(traffic(text), "udp/53");
    }
    assert_eq!(traffic("tcp/80, 443,udp/1:3, icmp"), "tcp/80 tcp/443 udp/1-3 icmp");
    for (text, canonical) in [
        ("10.1.2.3/8", "10.0.0.0/8"),
        ("10.0.0.0/255.255.0.0", "10.0.0.0/16"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("[2001:DB8::1]", "2001:db8::1"),
        ("192.0.2.0 - 192.0.2.255", "192.0.2.0/24"),
        ("192.0.2.1-192.0.2.6", "192.0.2.1-192.0.2.6"),
        ("0.0.0.0/0", "0.0.0.0/0"),
    ] {
        assert_eq!(text.parse::<AddressRange>().unwrap().to_string(), canonical);
    }
}

#[test]
fn a_refusal_says_what_is_wrong_and_what_to_write() {
    let cases: [(&str, &[&str]); 22] = [
        ("rate = 1000", &["line 3, column 8", "1000/s", "1000/min"]),
        ("rate = '10mb/s'", &["10Mbit", "10MB"]),
        ("rate = '1.000/s'", &["1 or 1000"]),
        ("rate = '1,5k/s'", &["1.5"]),
        ("rate = '0/s'; burst = 5", &["no use for it"]),
        ("rate = '-1/s'", &["positive"]),
        ("rate = '1e30/s'", &["unit"]),
        ("rate = '99999G/s'", &["10G/s"]),
        ("rate = '1000B/s'", &["1500", "burst"]),
        ("rate = '1/s'; brust = 1", &["line 4", "`burst`"]),
        ("rate = '1/s'; allow = '10.0.0.1'", &["top of the file"]),
        ("rate = '1/s'; match = '53'", &["udp/53", "tcp/53"]),
        ("rate = '1/s'; match = 'udp/70000'", &["65535"]),
        ("rate = '1/s'; from = []", &["empty"]),
        ("rate = '1/s'; from = ['10.0.0.1',; '010.0.0.2']", &["line 5", "leading zeros"]),
        ("rate = '1/s'; warmup = 10", &["10s", "10min"]),
        ("rate = '1/s'; algorithm = 'fixed-window'; burst = 3", &["fixed-window has none"]),
        ("rate = '1/s'; match = 'icmp'; count = 'connections'", &["matches neither"]),
        ("rate = '1/s'; match = 'udp'; state = 'invalid'", &["never invalid"]),
        ("rate = '1/s'; ban = { after = 1 }", &["spoofed"]),
        ("match = 'udp'", &["line 1", "needs `rate`"]),
        ("rate = '1/s", &["line 3"]),
    ];
    for (keys, words) in cases {
        let message = refusal(&rules(&[keys]));
        assert!(words.iter().all(|word| message.contains(word)), "{keys}: {message}");
    }
}

#[test]
fn conditions_are_read_as_people_type_them() {
    let spellings: [(&str, &[&str]); _] = [
        (
            "all source_port 19,53,1000-2000",
            &["source_port = [19, 53, '1000:2000']", "source_port = '19, 53 1000 - 2000'"],
        ),
        ("all length 0-32", &["length = '<= 32'", "length = '<33'", "length = '0-32'"]),
        ("all tcp_flags ack,!syn", &["tcp_flags = 'ACK, ! SYN'", "tcp_flags = ['!syn', 'ack']"]),
        (
            "icmp icmp_type echo-request,3",
            &["match = 'icmp'; icmp_type = ['ping', 3]", "match = 'ICMP'; icmp_type = 'ECHO_REQUEST 3'"],
        ),
        ("all fragment true", &["fragment = true", "fragment = 'yes'"]),
        (
            "all payload ffff??54",
            &[
                "payload = 'FF ff ?? 54'",
                "payload = '0xffff ??54'",
                "payload = '|ff:ff:??:54|'",
                r"payload = '\xff\xff??\x54'",
            ],
        ),
        ("gre,ip/4,tcp", &["match = 'ip/47,4,6'", "match = ['gre', 'IP/4', 'ip/6']"]),
        (
            "all unless (tcp/22),(icmp)",
            &[
                "unless = [{ match = 'tcp/22' }, { match = 'icmp' }]",
                "[[rule.unless]]; match = 'tcp/22'; [[rule.unless]]; match = 'icmp'",
            ],
        ),
    ];
    for (summary, keys) in spellings.into_iter().flat_map(|(summary, all)| all.iter().map(move |keys| (summary, keys)))
    {
        let config = Config::parse(&rules(&[&format!("rate = '0/s'; {keys}")])).unwrap();
        assert_eq!(config.rules[0].scope.summary(), summary);
    }
}

#[test]
fn a_condition_that_can_never_hold_is_refused() {
    let cases = [
        ("match = 'udp'; tcp_flags = 'syn'", "only TCP"),
        ("match = 'icmp'; source_port = 53", "only TCP and UDP"),
        ("match = 'gre'; payload = '00'", "only TCP and UDP"),
        ("icmp_type = 8; source_port = 53", "only ICMP"),
        ("match = 'ip/1'; icmp_type = 'packet-too-big'", "never hold"),
        ("tcp_flags = 'syn,!syn'", "both set and clear"),
        ("tcp_flags = 'ack'; count = 'connections'", "no SYN"),
        ("length = '1,500'", "none is 1"),
        ("match = 'tcp'; length = '0-32'", "shorter than 40"),
        ("payload = 'ff ff'; payload_offset = 10; length = 39", "shorter than 40"),
        ("ttl = 256", "0 to 255"),
        ("source_port = []", "empty"),
        ("payload = 'f ff'", "whole bytes"),
        ("payload = 0xffff", "in quotes"),
        ("payload_offset = 4", "needs a `payload`"),
        ("icmp_type = 'echo-requests'", "echo-request?"),
        ("ttl = 1; from = '10.0.0.1'; to = '::1'", "another family"),
        ("ttl = 1; from = '10.0.0.1'; except = '10.0.0.0/8'", "never hold"),
        ("match = 'udp/53'; unless = { match = 'udp' }", "never hold"),
        ("ttl = '1-9'; unless = [{ ttl = '1-4' }, { ttl = '5-64' }]", "never hold"),
        ("match = 'udp'; unless = { match = 'tcp/443' }", "that exception can never hold"),
        ("unless = {}", "no condition"),
        ("unless = { rate = '1/s' }", "belongs to the rule"),
        ("match = 'ip/51'", "protocol inside"),
        ("from = '@home'", "no list named @home"),
    ];
    for (keys, words) in cases {
        let message = refusal(&rules(&[&format!("rate = '1/s'; {keys}")]));
        assert!(message.contains(words) && message.contains("line"), "{keys}: {message}");
    }
}

#[test]
fn a_list_that_cannot_work_is_refused() {
    let cases = [
        ("", "needs one of"),
        ("file = 'a'; url = 'https://a.example/'", "needs one of"),
        ("url = 'http://a.example/'", "use https://"),
        ("url = 'file:///a'", "use `file`"),
        ("addresses = '10.0.0.1'; country = 'DE'", "no use for it"),
        ("file = 'a'; country = 'UK'", "GB"),
        ("file = 'a'; country = 'Germany'", "two letters"),
        ("file = 'a'; where = 'CLOUDFRONT'", "service=CLOUDFRONT"),
        ("addresses = '@hme'", "did you mean @home?"),
        ("file = 'a'; [[list]]; name = 'home'; file = 'b'", "already named"),
    ];
    for (keys, words) in cases {
        let message = refusal(&format!("[[list]]\nname = 'home'\n{}", keys.replace(';', "\n")));
        assert!(message.contains(words), "{keys}: {message}");
    }
}

#[test]
fn only_rules_that_can_overlap_count_against_the_limit() {
    let policy = |count, keys: fn(u32) -> String| -> String {
        (0..count).map(|n| format!("[[rule]]\nname = {n}\nrate = '1/s'\n{}\n", keys(n).replace(';', "\n"))).collect()
    };
    // Four kinds of eight, of which one packet can meet one each.
    let apart = |n: u32| {
        ["source_port = ", "length = 10", "ttl = ", "payload = 'ff0"][n as usize % 4].to_owned()
            + &(n / 4).to_string()
            + ["", "", "", "'"][n as usize % 4]
    };
    assert!(compile::alone(&Config::parse(&policy(32, apart)).unwrap(), &Target::default()).is_ok());
    assert!(refusal(&policy(17, |n| format!("length = '>{n}'; ttl = '<{}'", 99 - n))).contains("17 rules can match"));
    assert!(refusal(&policy(17, |n| format!("payload = 'ff'; payload_offset = {n}"))).contains("17 rules can match"));
}

#[test]
fn the_classifier_grows_with_the_number_of_rules() {
    let forms: [fn(u32) -> String; 3] = [
        |n| format!("match = 'udp/{n}'; from = '10.{}.{}.0/24'; to = '10.0.{0}.{1}'", n / 256, n % 256),
        |n| format!("match = 'udp/53'; from = '10.{}.{}.0/24'; to = '10.0.{0}.{1}'; ttl = {1}", n / 256, n % 256),
        |n| format!("match = 'udp/{}'; payload = '{n:04x}'; source_port = '{n},{}'; length = '>{n}'", n / 64, 9 * n),
    ];
    for keys in forms {
        let words = |count| {
            let rule = |n| format!("[[rule]]\nname = {n}\nrate = '1/s'\n{}\n", keys(n).replace(';', "\n"));
            let compiled =
                compile::alone(&Config::parse(&(0..count).map(rule).collect::<String>()).unwrap(), &Target::default());
            compiled.unwrap().policy.words.len() - Bank::HEADER as usize
        };
        assert!(words(4000) < 12 * words(400) && words(4000) < 4000 * 120, "{} and {}", words(400), words(4000));
    }
}

#[test]
fn past_the_limits_the_refusal_says_which() {
    assert!(refusal(&rules(&["rate = '1/s'"; 17])).contains("17 rules can match one packet, and the limit is 16"));
    let many = |count| {
        (0..count).map(|n| format!("[[rule]]\nname = {n}\nmatch = 'udp/{n}'\nrate = '1/s'\n")).collect::<String>()
    };
    assert!(refusal(&many(4097)).contains("the limit is 4096"));
    assert!(refusal(&format!("memory = '1MB'\n{}", many(4000))).contains("need more memory"));
    assert!(refusal(&rules(&["rate = '1/s'"]).repeat(2)).contains("already named"));
    assert!(refusal("version = 2").contains("upgrade"));
}

#[test]
fn control_characters_stay_out_of_names_and_messages() {
    let message = refusal("[[rule]]\nname = \"a\\u001b[2J\" # \u{202e}\nrate = '1/s'");
    assert!(message.contains("control character") && !message.contains(['\x1b', '\u{202e}']), "{message}");
}

#[test]
fn a_service_or_a_dependency_that_cannot_work_is_refused() {
    let (service, dependency) = ("[[service]]\nname = 'a'\nmatch = 'tcp/80'\n", "[[dependency]]\nname = 'b'\n");
    let cases = [
        ("[[service]]\nname = 'a'".to_owned(), "needs `match`"),
        (service.replace("tcp", "udp") + "max_connections = 5", "only TCP"),
        (format!("{service}breaker = {{ failures = 50 }}"), "percentage or a fraction"),
        (format!("{service}breaker = {{ open = '9s', max_open = '1s' }}"), "shorter"),
        (format!("{service}check = {{ url = 'https://a/' }}"), "TLS"),
        (format!("{service}check = {{ url = 'tcp://a' }}"), "tcp://127.0.0.1:5432"),
        (format!("{service}check = {{ url = 'http://a:99999/' }}"), "expected the form"),
        (format!("{service}max_connections = '1M'"), "need more memory"),
        (service.repeat(2), "already named"),
        ((0..5).map(|n| service.replace("'a'", &n.to_string())).collect(), "5 services can match"),
        (format!("{dependency}addresses = 'db:5432'"), "10.0.0.5:5432"),
        (format!("{dependency}addresses = ['10.0.0.1:1', '10.0.0.1:1']"), "twice"),
        ("[degrade]\ncpu = '120%'".to_owned(), "up to 100%"),
    ];
    for (text, words) in cases {
        assert!(refusal(&text).contains(words), "{text}: {}", refusal(&text));
    }
}

#[test]
fn a_name_that_was_pasted_with_a_direction_mark_is_the_name_without_it() {
    let config = Config::parse("[[rule]]\nname = '\u{200f}dns\u{200e}'\nrate = '1/s'").unwrap();
    assert_eq!(config.rules[0].name, "dns");
}

/// Every later release must open this.
#[test]
fn format_1_opens_whole() {
    let config = Config::parse(include_str!("released.toml")).unwrap();
    compile::alone(&config, &Target::default()).unwrap();
    let limits: Vec<_> = config.rules.iter().map(|rule| (rule.name.as_str(), rule.limit.rate.count)).collect();
    assert_eq!(limits, [("dns", 1000), ("opens", 100), ("total", 1_250_000)]);
    let lengths = [config.allow.len(), config.block.len(), config.allow_files.len(), config.block_files.len()];
    assert_eq!((lengths, config.services.len(), config.dependencies.len()), ([2, 2, 1, 1], 1, 1));
    assert_eq!(Vec::from_iter(config.management.iter().map(ToString::to_string)), ["tcp/2222"]);
    assert_eq!((config.rules[0].ban.unwrap().after, config.fleet.unwrap().name.as_str()), (5000, "edge"));
}

#[test]
fn a_delay_or_a_tunnel_peer_that_cannot_work_is_refused() {
    for (keys, words) in [
        ("rate = '10/s'\nmax_delay = '1s'", "action = \"delay\""),
        ("rate = '0/s'\naction = 'delay'", "only a bucket"),
        ("rate = '10/s'\naction = 'delay'\nalgorithm = 'fixed-window'", "only a bucket"),
        ("rate = '1/s'\naction = 'delay'", "within 500ms"),
        ("rate = '1M/s'\naction = 'delay'", "500,000 packets would wait"),
    ] {
        assert!(refusal(&rules(&[keys])).contains(words), "{}", refusal(&rules(&[keys])));
    }
    assert!(refusal("tunnel_peers = '192.0.2.1-192.0.2.9'").contains("is a range"));
    assert!(refusal("tunnel_peers = '0.0.0.0/0'").contains("anyone"));
}
