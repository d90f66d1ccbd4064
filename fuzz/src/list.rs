//! Lists of addresses, in every form that is read.

use std::{path::Path, time::Duration};

use limiter::{
    compile::{
        self, ListInput,
        lists::{BulkList, Listed},
    },
    config::{Config, ListSelection},
    lists::file::List,
    sim::simulator::{HostFrame, Simulator},
    state::layout::Layout,
    types::addresses::AddressRange,
};
use limiter_ebpf::{
    abi::{
        policy::{Bank, Listing},
        verdict::Reason,
    },
    net::address::Address,
};
use limiter_tests::{mmdb, packet::Packet};

use crate::{Target, assert_one_safe_line, text};

pub const TARGET: Target = Target { name: "list", seeds, check };

fn seeds() -> Vec<Vec<u8>> {
    let feeds = [
        "# feed\n\n10.1.0.0/16   # scanner\n2001:DB8::7/128\n[::1]\n::ffff:10.0.0.0/104\n10.2.0.0/255.255.0.0\n",
        "; list\r\n10.1.0.0/16 ; A1\r\n2001:db8::7 ; A2\r\n",
        "10.1.0.0 - 10.1.255.254 - spam\r2001:db8::7–2001:db8::9\t3\r",
        "{\"cidr\":\"10.1.0.0/16\",\"sblid\":\"A1\"}\n{\"ip\":\"2001:db8::7\"}\n{\"type\":\"metadata\"}\n",
        "create x hash:net family inet\nadd x 10.1.0.0/16 comment \"old\"\nadd x6 2001:db8::7\n",
        "Export of May\n\n\"Note\";\"IP Address\"\n\"x\ny\";10.1.0.0/16\n;2001:db8::7\n",
        "address,reason\r\n10.1.0.0-10.1.255.255,\"a, b\"\r\n,\r\n\r\n2001:db8::7,\r\n",
        "{\n \"prefixes\": [\n  {\"ip_prefix\": \"10.1.0.0/16\", \"cc\": \"DE\"}],\n \"ipv6_prefixes\": [\"2001:db8::7\"]}\n",
        "table inet t {\n set s {\n  type ipv4_addr\n  elements = { 10.1.0.0/16 timeout 1h expires 9m,\n 10.2.0.1-10.2.0.9 }\n }\n}\n",
        "# ASN | cc | address\n64500 | DE | 10.1.0.0/16\n",
        "2|test|1|2|0|0|0\ntest|DE|ipv4|10.1.0.0|768|2010|allocated|A\ntest|DE|ipv6|2001:db8::|32|2010|assigned|A\n",
    ];
    let utf16 = "\u{feff}10.0.0.1\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    feeds
        .into_iter()
        .map(Vec::from)
        .chain([utf16, mmdb::build(&[("10.1.0.0/16", "DE", 1), ("2001:db8::/32", "FR", 2)])])
        .collect()
}

fn check(input: &[u8]) -> bool {
    let text = text(input);
    let of_a_country = ListSelection { countries: vec!["DE".into()], ..ListSelection::default() };
    let read = |selection| List::read_from(Path::new("feed"), input, selection);
    let list = match read(&of_a_country).or_else(|_| List::parse(Path::new("feed"), &text)) {
        Ok(list) => list,
        Err(error) => {
            let message = error.to_string();
            assert!(message.starts_with("feed: line ") || message == "cannot read feed", "{message}");
            assert_one_safe_line(&message);
            return false;
        }
    };
    let lines: Vec<_> = list.entries().map(|item| item.line as usize).collect();
    assert!(lines.iter().all(|line| (0..=text.split(['\r', '\n']).count()).contains(line)));
    list.entries().for_each(|item| assert_one_safe_line(item.remark));

    let ranges: Vec<_> = list.ranges().collect();
    let printed: String = ranges.iter().map(|range| format!("{range}\n")).collect();
    assert_eq!(Vec::from_iter(List::parse(Path::new("printed"), &printed).unwrap().ranges()), ranges);
    if !ranges.is_empty() {
        blocks_just_these(&ranges);
    }
    !ranges.is_empty()
}

/// On both sides of both ends of each range, the packet path agrees with a plain search.
fn blocks_just_these(ranges: &[AddressRange]) {
    let bulk = BulkList::new(ranges.iter().map(|&range| Listed::permanent(range, Listing::BLOCK)).collect(), &[]);
    let (config, lists) = (Config::parse("").unwrap(), ListInput { bulk: bulk.index, ..ListInput::default() });
    let compiled = compile::compile(&config, &lists, &compile::Target::default(), &Layout::default(), Bank::FIRST);
    let simulator = Simulator::new(compiled.unwrap(), bulk.words);
    for range in ranges {
        let (first, last) = (range.first.bits(), range.last.bits());
        for bits in [first.wrapping_sub(1), first, last, last.wrapping_add(1)] {
            let source = Address::from_bits(bits).ip(range.family);
            let verdict =
                simulator.judge(Duration::from_secs(1), &mut HostFrame::ethernet(&mut Packet::udp(source, 9).bytes()));
            let listed = ranges.iter().any(|range| range.contains(&source.into()));
            assert_eq!(verdict.reason == Reason::Blocked, listed, "{source}");
        }
    }
}
