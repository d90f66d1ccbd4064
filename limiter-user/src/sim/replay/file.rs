//! Reads pcap and pcapng.

use std::{
    cell::Cell,
    io::{self, Read},
    time::Duration,
};

use anyhow::{Result, anyhow, bail};
use pcap_file::{
    DataLink,
    pcap::{PcapReader, PcapTsResolution},
    pcapng::{Block, PcapNgReader, blocks::enhanced_packet::EnhancedPacketOption},
};

use crate::types::error::Hinted;

/// Four times the longest packet that tcpdump writes, and small enough to stay in the cache.
const BUFFER: usize = 1 << 20;
/// This is the direction in the flags of pcapng.
const FLAGS_OUTGOING: u32 = 2;

pub struct PacketRecord<'a> {
    /// Since 1970.
    pub time: Duration,
    pub link: DataLink,
    pub bytes: &'a [u8],
    /// Its length on the wire.
    pub length: usize,
    pub outgoing: bool,
}

/// Calls `each` with every packet. If the file is cut short or damaged, gives what was wrong after the last good one.
pub fn read(mut input: impl Read, mut each: impl FnMut(PacketRecord) -> Result<()>) -> Result<Option<String>> {
    let mut magic = Vec::new();
    input.by_ref().take(4).read_to_end(&mut magic)?;
    let ended = Cell::new(false);
    let input = magic.as_slice().chain(input).chain(End(&ended));
    let unknown =
        || anyhow!(Hinted::new("it is not a pcap or pcapng file").fix("make one with `tcpdump -Q in -w FILE`"));
    match magic[..] {
        [0x0a, 0x0d, 0x0d, 0x0a] => {
            let mut reader = PcapNgReader::with_capacity(input, BUFFER).map_err(|_| unknown())?;
            while let Some(next) = reader.next_block() {
                let (block, state) = match next {
                    Ok(next) => next,
                    Err(error) => return Ok(Some(damage(error.into(), ended.get()))),
                };
                let (interface, time, bytes, length, outgoing) = match &block {
                    Block::EnhancedPacket(packet) => {
                        let outgoing = packet.options.iter().any(
                            |option| matches!(option, EnhancedPacketOption::Flags(flags) if flags & 3 == FLAGS_OUTGOING),
                        );
                        (packet.interface_id, packet.timestamp, &packet.data, packet.original_len, outgoing)
                    }
                    Block::Packet(packet) => {
                        (packet.interface_id.into(), packet.timestamp, &packet.data, packet.original_len, false)
                    }
                    Block::SimplePacket(_) => bail!("its packets have no times, so they have no rate"),
                    _ => continue,
                };
                let link = state.interfaces().get(interface as usize).ok_or_else(unknown)?.linktype;
                each(PacketRecord { time, link, bytes, length: length as usize, outgoing })?;
            }
        }
        [0x1f, 0x8b, ..] => bail!(Hinted::new("it is compressed").fix("zcat FILE | limiter replay -")),
        [0x28, 0xb5, 0x2f, 0xfd] => bail!(Hinted::new("it is compressed").fix("zstdcat FILE | limiter replay -")),
        _ => {
            let mut reader = PcapReader::with_capacity(input, BUFFER).map_err(|_| unknown())?;
            let header = reader.header();
            let unit = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
            while let Some(next) = reader.next_raw_packet() {
                let packet = match next {
                    Ok(packet) => packet,
                    Err(error) => return Ok(Some(damage(error.into(), ended.get()))),
                };
                let time =
                    Duration::from_nanos(u64::from(packet.ts_sec) * 1_000_000_000 + u64::from(packet.ts_frac) * unit);
                let length = packet.orig_len as usize;
                each(PacketRecord { time, link: header.datalink, bytes: &packet.data, length, outgoing: false })?;
            }
        }
    }
    Ok(None)
}

/// Notes that the input before it has run out. The readers give the same error for that as for a full buffer.
struct End<'a>(&'a Cell<bool>);

impl Read for End<'_> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.set(true);
        Ok(0)
    }
}

fn damage(error: anyhow::Error, ended: bool) -> String {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    match causes.any(|cause| cause.kind() == io::ErrorKind::UnexpectedEof) {
        true if ended => "the file ends in the middle of a packet".into(),
        true => format!("the file is damaged (a record claims more than {} MiB)", BUFFER >> 20),
        false => format!("the file is damaged ({error:#})"),
    }
}
