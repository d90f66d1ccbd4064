//! Turns a captured packet, with whatever link header it has, into the frame that XDP would have seen.

use std::cell::Cell;

use anyhow::{Result, bail};
use limiter_ebpf::net::frame::{Frame, Header};
use pcap_file::DataLink;

use super::file::PacketRecord;
use crate::{sim::simulator::HostFrame, types::error::Hinted};

/// Zeroes that stand in for the rest of a header which the snap length cut.
const PADDING: usize = 64;
const MAC_ADDRESSES: usize = 12;
/// The packet type in Linux's cooked headers.
const COOKED_OUTGOING: u8 = 4;

pub enum Decoded<'a> {
    Frame(Captured<'a>),
    Outgoing(HostFrame<'a>),
    /// Cut off within its link header.
    Clipped,
}

pub struct Captured<'a> {
    pub frame: HostFrame<'a>,
    /// This is how many of the frame's bytes were really captured.
    pub kept: usize,
    pub device: CaptureDevice,
}

/// A frame that notes how far it has been read.
pub struct Watched<'a> {
    pub frame: &'a HostFrame<'a>,
    pub furthest: Cell<usize>,
}

impl Frame for Watched<'_> {
    fn linear<T: Header>(&self, offset: usize) -> Option<&T> {
        self.furthest.set(self.furthest.get().max(offset + size_of::<T>()));
        self.frame.linear(offset)
    }

    fn has_linear(&self, length: usize) -> bool {
        self.frame.has_linear(length)
    }

    fn length(&self) -> usize {
        self.frame.length
    }

    fn is_bare(&self) -> bool {
        self.frame.bare
    }

    fn write<const N: usize>(&mut self, _: usize, _: &[u8; N]) -> Option<()> {
        None
    }

    fn truncate(&mut self, _: usize) -> Option<()> {
        None
    }
}

/// Where a packet was captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureDevice {
    /// The capture is of one device.
    Only,
    /// It may be of several, and gives the index of each or does not.
    Index(u32),
    Unknown,
}

struct LinkHeader {
    length: usize,
    /// What it says follows it, unless that is an Ethernet header or the IP version tells.
    ether_type: Option<[u8; 2]>,
    outgoing: bool,
    device: CaptureDevice,
}

impl LinkHeader {
    fn skip(length: usize) -> Self {
        Self { length, ether_type: None, outgoing: false, device: CaptureDevice::Only }
    }

    /// Gives `None` if the bytes end inside it.
    fn read(link: DataLink, bytes: &[u8]) -> Result<Option<Self>> {
        let cooked = |length, protocol: usize, direction: usize, device| {
            let head = bytes.get(..length)?;
            let (ether_type, outgoing) = (head[protocol..].first_chunk().copied(), head[direction] == COOKED_OUTGOING);
            Some(Self { length, ether_type, outgoing, device })
        };
        Ok(match link {
            DataLink::ETHERNET | DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => Some(Self::skip(0)),
            DataLink::NULL | DataLink::LOOP => (bytes.len() >= 4).then(|| Self::skip(4)),
            DataLink::LINUX_SLL => cooked(16, 14, 1, CaptureDevice::Unknown),
            DataLink::LINUX_SLL2 => {
                let index = bytes.get(4..).and_then(<[u8]>::first_chunk);
                index.and_then(|&index| cooked(20, 0, 10, CaptureDevice::Index(u32::from_be_bytes(index))))
            }
            DataLink::PPP | DataLink::PPP_HDLC => Self::ppp(bytes, 0),
            // After the PPPoE session header.
            DataLink::PPP_ETHER => Self::ppp(bytes, 6),
            // The first byte is zero for a packet that was received. pppd puts it in place of the address field.
            DataLink::PPP_WITH_DIR => Self::ppp(bytes, 1).map(|header| Self { outgoing: bytes[0] != 0, ..header }),
            DataLink::PPP_PPPD => Self::ppp(bytes, 2).map(|header| Self { outgoing: bytes[0] != 0, ..header }),
            other => bail!(
                Hinted::new(format!(
                    "its link type is {other:?}, and replay reads Ethernet, Linux cooked, PPP, loopback and raw IP"
                ))
                .fix("capture with `tcpdump -i any`")
            ),
        })
    }

    /// The address and control fields may be left out, and a protocol below 256 may be one byte (RFC 1661).
    fn ppp(bytes: &[u8], start: usize) -> Option<Self> {
        let start = if bytes.get(start..)?.starts_with(&[0xff, 0x03]) { start + 2 } else { start };
        let (protocol, length) = match *bytes.get(start..)? {
            [short, ..] if short & 1 != 0 => (short.into(), start + 1),
            [high, low, ..] => (u16::from_be_bytes([high, low]), start + 2),
            _ => return None,
        };
        let ether_type = match protocol {
            0x21 => libc::ETH_P_IP,
            0x57 => libc::ETH_P_IPV6,
            _ => libc::ETH_P_PPP_SES,
        };
        Some(Self { ether_type: Some((ether_type as u16).to_be_bytes()), ..Self::skip(length) })
    }
}

pub fn frame<'a>(record: &PacketRecord, scratch: &'a mut Vec<u8>) -> Result<Decoded<'a>> {
    let Some(header) = LinkHeader::read(record.link, record.bytes)? else { return Ok(Decoded::Clipped) };
    scratch.clear();
    if let Some(ether_type) = header.ether_type {
        scratch.resize(MAC_ADDRESSES, 0);
        scratch.extend(ether_type);
    }
    let length = scratch.len() + record.length.max(record.bytes.len()) - header.length;
    scratch.extend_from_slice(&record.bytes[header.length..]);
    let kept = scratch.len();
    scratch.resize(length.min(kept + PADDING), 0);
    let bare = header.ether_type.is_none() && record.link != DataLink::ETHERNET;
    let frame = HostFrame { bytes: scratch, length, bare };
    Ok(if record.outgoing || header.outgoing {
        Decoded::Outgoing(frame)
    } else {
        Decoded::Frame(Captured { frame, kept, device: header.device })
    })
}
