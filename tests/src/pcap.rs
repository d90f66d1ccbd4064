//! Writes a pcap file in memory.

use std::time::Duration;

pub const ETHERNET: u32 = 1;
/// When every capture begins, since 1970: a midnight.
const START: Duration = Duration::from_secs(20_000 * 24 * 3600);
const NANOSECOND_MAGIC: u32 = 0xa1b2_3c4d;
const VERSION_2_4: u32 = 4 << 16 | 2;

pub struct Pcap {
    pub bytes: Vec<u8>,
    snaplen: usize,
}

impl Pcap {
    pub fn new(link: u32, snaplen: usize) -> Self {
        let header = [NANOSECOND_MAGIC, VERSION_2_4, 0, 0, snaplen as u32, link];
        Self { bytes: header.map(u32::to_le_bytes).concat(), snaplen }
    }

    pub fn add(&mut self, time: Duration, frame: &[u8]) {
        let (time, kept) = (START + time, &frame[..frame.len().min(self.snaplen)]);
        let header = [time.as_secs() as u32, time.subsec_nanos(), kept.len() as u32, frame.len() as u32];
        self.bytes.extend_from_slice(header.map(u32::to_le_bytes).as_flattened());
        self.bytes.extend_from_slice(kept);
    }
}
