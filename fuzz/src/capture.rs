//! `replay`, on pcap and pcapng.

use std::{sync::LazyLock, time::Duration};

use limiter::{config::Config, lists::configured::ConfiguredLists, sim::replay::Replay};
use limiter_tests::pcap::{ETHERNET, Pcap};
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::InterfaceDescriptionBlock,
        },
    },
};

use crate::{Target, packet::shapes};

pub const TARGET: Target = Target { name: "capture", seeds, check };

const POLICY: &str = "memory = '1MB'
rule = [
    { name = 'a', rate = '2/s', action = 'reject', ban = { after = 2, for = '1s' } },
    { name = 'b', rate = '2kB/s', per = 'total', warmup = '1s' },
    { name = 'c', rate = '3/min', per = 'port', algorithm = 'sliding-window', action = 'observe' },
]";
/// The header of a record in pcap. Those of pcapng are longer.
const LEAST_RECORD: usize = 16;

fn seeds() -> Vec<Vec<u8>> {
    let frames: Vec<_> = shapes().iter().step_by(3).map(|shape| shape.bytes()).collect();
    let timed = || (0..).map(|step| Duration::from_millis(100 * step)).zip(&frames);
    // The link type, and how many bytes stand before and after the protocol in its header.
    let links = [(ETHERNET, Some([12, 0])), (113, Some([14, 0])), (276, Some([0, 18])), (0, Some([2, 0])), (101, None)];
    let pcaps = links.map(|(link, header)| {
        let mut file = Pcap::new(link, 80);
        for (time, frame) in timed() {
            let header = header.map(|[before, after]| [&vec![0; before], &frame[12..14], &vec![0; after]].concat());
            file.add(time, &[&header.unwrap_or_default(), &frame[14..]].concat());
        }
        file.bytes
    });

    let mut pcapng = PcapNgWriter::new(Vec::new()).unwrap();
    pcapng.write_pcapng_block(InterfaceDescriptionBlock::new(DataLink::ETHERNET, 0)).unwrap();
    for (timestamp, frame) in timed() {
        let (original_len, options) = (frame.len() as u32, vec![EnhancedPacketOption::Flags(1)]);
        let block = EnhancedPacketBlock { interface_id: 0, timestamp, original_len, data: frame.into(), options };
        pcapng.write_pcapng_block(block).unwrap();
    }
    pcaps.into_iter().chain([pcapng.into_inner()]).collect()
}

fn check(input: &[u8]) -> bool {
    static CONFIG: LazyLock<Config> = LazyLock::new(|| Config::parse(POLICY).unwrap());
    let Ok(report) = Replay::new(&CONFIG, &ConfiguredLists::default(), &[]).unwrap().run(input, usize::MAX) else {
        return false;
    };
    let (capture, status) = (&report.capture, &report.status);
    assert!(capture.packets as usize <= input.len() / LEAST_RECORD);
    let judged = status.passed.packets + status.dropped.packets;
    assert_eq!(capture.packets, judged + capture.outgoing + capture.clipped, "each packet is counted once");
    assert!(report.sources.iter().map(|source| source.passed + source.dropped).sum::<u64>() <= judged);
    assert!(report.rates.iter().all(|rates| rates.p99 <= rates.peak));
    capture.damage.iter().for_each(|damage| crate::assert_one_safe_line(damage));
    serde_json::to_string(&report).unwrap();
    capture.damage.is_none()
}
