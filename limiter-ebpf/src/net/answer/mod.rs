//! The answers that are written over a refused packet. None is larger than that packet, and each keeps its VLAN tags.

pub mod dns;
pub mod tcp;

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use super::{
    address::{Address, Family},
    frame::Frame,
    packet::{Packet, Part, Tunnel},
};
use crate::base::verifier::{opaque, reloaded};

const HOP_LIMIT: u8 = 64;

/// What makes a packet prove its address: a truncated answer, or a SYN cookie.
///
/// ```text
///  47          32 31      0
/// | segment size | cookie  |
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Challenge(pub u64);

impl Challenge {
    pub const TRUNCATION: Self = Self(0);

    #[inline(always)]
    pub fn cookie(cookie: u32, mss: u16) -> Self {
        Self(u64::from(mss) << 32 | u64::from(cookie))
    }

    #[inline(always)]
    pub fn write(self, frame: &mut impl Frame, packet: &Packet) -> Option<()> {
        match packet.selector.is_udp() {
            true => dns::truncated(frame, packet),
            false => tcp::syn_ack(frame, packet, self.0 as u32, (self.0 >> 32) as u16),
        }
    }
}

/// Says whether it is one whole packet between two single hosts. The way back from a tunnel is not known.
#[inline(always)]
pub fn is_answerable(frame: &impl Frame, packet: &Packet) -> bool {
    let is_unicast = |address: Address| {
        let group = if packet.family == Family::V4 { 0xe0 } else { 0xff };
        address.high >> 56 < group && address.high | address.low != 0
    };
    packet.part == Part::WHOLE
        && packet.delivery.tunnel == Tunnel::NONE
        && packet.delivery.merged_packets == 0
        && is_unicast(packet.source)
        && is_unicast(packet.destination)
        && (packet.network == 0 || frame.at::<[u8; 12]>(0).is_some_and(|macs| (macs[0] | macs[6]) & 1 == 0))
}

#[inline(always)]
fn ip_header_length(family: Family) -> usize {
    if family == Family::V4 { Ipv4Hdr::LEN } else { Ipv6Hdr::LEN }
}

/// Addresses the frame to its sender, for `length` bytes of a protocol, and gives the offset at which those start.
#[inline(always)]
fn turn_round(frame: &mut impl Frame, packet: &Packet, protocol: u8, length: u32) -> Option<usize> {
    if packet.network == 0 {
        frame.set_protocol(packet.family);
    } else {
        // They are swapped two bytes at a time, since the stack takes no unaligned word.
        let macs = bytemuck::cast_ref::<_, [[u8; 2]; 6]>(frame.at::<[u8; 12]>(0)?);
        let swapped = [3, 4, 5, 0, 1, 2].map(|half| opaque(u16::from_ne_bytes(macs[half]).into()) as u16);
        frame.write::<12>(0, bytemuck::cast_ref(&swapped))?;
    }
    let packet = reloaded(packet);
    let (from, to, offset) = (packet.destination, packet.source, usize::from(packet.network));
    if packet.family == Family::V4 {
        const DONT_FRAGMENT: u32 = 0x4000;
        let (start, hops) = (0x4500_0000 | (Ipv4Hdr::LEN as u32 + length), u32::from(HOP_LIMIT) << 24);
        let mut header =
            [start, DONT_FRAGMENT, hops | u32::from(protocol) << 16, (from.high >> 32) as u32, (to.high >> 32) as u32];
        header[2] |= checksum(header.iter().map(|&word| u64::from(word)).sum());
        frame.write::<{ Ipv4Hdr::LEN }>(offset, bytemuck::cast_ref(&header.map(u32::to_be)))?;
    } else {
        let start = 6 << 60 | u64::from(length) << 16 | u64::from(protocol) << 8 | u64::from(HOP_LIMIT);
        let header = [start, from.high, from.low, to.high, to.low];
        frame.write::<{ Ipv6Hdr::LEN }>(offset, bytemuck::cast_ref(&header.map(u64::to_be)))?;
    }
    Some(offset + ip_header_length(packet.family))
}

#[inline(always)]
fn sum_of_halves(word: u64) -> u64 {
    (word >> 32) + (word & 0xffff_ffff)
}

/// Gives the sum of the pseudo-header of TCP and UDP.
#[inline(always)]
fn pseudo_header(packet: &Packet, protocol: u8, length: u32) -> u64 {
    let address = |address: Address| sum_of_halves(address.high) + sum_of_halves(address.low);
    address(packet.source) + address(packet.destination) + u64::from(protocol) + u64::from(length)
}

/// Gives the Internet checksum of words that add up to `sum`, which is not zero.
#[inline(always)]
fn checksum(sum: u64) -> u32 {
    0xfffe - (sum.wrapping_sub(1) % 0xffff) as u32
}
