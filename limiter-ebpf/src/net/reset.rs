//! The TCP reset that answers a refused connection.

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use super::{
    address::{Address, Family},
    frame::Frame,
    packet::{ACK, Packet, Part, RST, SYN, TCP},
};
use crate::base::verifier::{opaque, reloaded};

const FIN: u8 = 0x01;
const TCP_LENGTH: usize = 20;
const HOP_LIMIT: u8 = 64;

/// Rewrites a bare SYN between two hosts, or the segment that completes their handshake, into its reset, keeping any
/// VLAN tags. Other frames are left alone. `allowed` is asked last, so that no budget is spent on those.
#[inline(always)]
pub fn rewrite(frame: &mut impl Frame, packet: &Packet, allowed: impl FnOnce() -> bool) -> Option<()> {
    let ip = packet.network as usize;
    let unicast = is_unicast(packet.family, packet.source) && is_unicast(packet.family, packet.destination);
    if packet.part != Part::WHOLE || !unicast {
        return None;
    }
    let syn = packet.tcp_header(frame)?;
    let header_length = usize::from(syn[12] >> 4) * 4;
    let data = (ip + packet.length as usize).checked_sub(usize::from(packet.transport) + header_length)?;
    if syn[13] & (SYN | ACK | RST | FIN) != SYN && syn[13] & (SYN | ACK | RST) != ACK || header_length < TCP_LENGTH {
        return None;
    }
    let segment = segment(reloaded(packet), syn, data as u32);
    if ip != 0 {
        // They are swapped two bytes at a time, since the stack takes no unaligned word.
        let macs = bytemuck::cast_ref::<_, [[u8; 2]; 6]>(frame.at::<[u8; 12]>(0)?);
        if (macs[0][0] | macs[3][0]) & 1 != 0 {
            return None;
        }
        let swapped = [3, 4, 5, 0, 1, 2].map(|half| opaque(u16::from_ne_bytes(macs[half]).into()) as u16);
        frame.write::<12>(0, bytemuck::cast_ref(&swapped))?;
    }
    if !allowed() {
        return None;
    }
    let transport = ip + write_ip(frame, ip, reloaded(packet))?;
    frame.write(transport, bytemuck::cast_ref::<_, [u8; TCP_LENGTH]>(&segment))?;
    frame.truncate(transport + TCP_LENGTH)?;
    if ip == 0 {
        frame.set_protocol(packet.family);
    }
    Some(())
}

/// Says whether an address is neither multicast, broadcast nor unspecified.
#[inline(always)]
fn is_unicast(family: Family, address: Address) -> bool {
    let group = if family == Family::V4 { 0xe0 } else { 0xff };
    address.high >> 56 < group && address.high | address.low != 0
}

/// Writes the IP header of the answer, and gives its length.
#[inline(always)]
fn write_ip(frame: &mut impl Frame, offset: usize, packet: &Packet) -> Option<usize> {
    let (from, to) = (packet.destination, packet.source);
    if packet.family == Family::V4 {
        const DONT_FRAGMENT: u32 = 0x4000;
        let length = (Ipv4Hdr::LEN + TCP_LENGTH) as u32;
        let hops = u32::from(HOP_LIMIT) << 24 | u32::from(TCP) << 16;
        let mut header = [0x4500_0000 | length, DONT_FRAGMENT, hops, (from.high >> 32) as u32, (to.high >> 32) as u32];
        header[2] |= checksum(header.iter().map(|&word| u64::from(word)).sum());
        frame.write::<{ Ipv4Hdr::LEN }>(offset, bytemuck::cast_ref(&header.map(u32::to_be)))?;
        Some(Ipv4Hdr::LEN)
    } else {
        let start = 6 << 60 | (TCP_LENGTH as u64) << 16 | u64::from(TCP) << 8 | u64::from(HOP_LIMIT);
        let header = [start, from.high, from.low, to.high, to.low];
        frame.write::<{ Ipv6Hdr::LEN }>(offset, bytemuck::cast_ref(&header.map(u64::to_be)))?;
        Some(Ipv6Hdr::LEN)
    }
}

/// Makes the TCP header. The answer to a SYN has sequence number zero, and acknowledges the SYN and its data. Any other
/// has the number that was acknowledged (RFC 9293, 3.10.7.1).
#[inline(always)]
fn segment(packet: &Packet, syn: &[u8; TCP_LENGTH], data: u32) -> [u32; 5] {
    let [ports, sequence, acknowledged] =
        [0, 4, 8].map(|at| u32::from_be_bytes([syn[at], syn[at + 1], syn[at + 2], syn[at + 3]]));
    let flags = |flags: u8| (TCP_LENGTH as u32 / 4) << 28 | u32::from(flags) << 16;
    let mut words = match syn[13] & ACK {
        0 => [ports.rotate_left(16), 0, sequence.wrapping_add(data).wrapping_add(1), flags(RST | ACK), 0],
        _ => [ports.rotate_left(16), acknowledged, 0, flags(RST), 0],
    };
    let halves = |word: u64| (word >> 32) + (word & 0xffff_ffff);
    let address = |address: Address| halves(address.high) + halves(address.low);
    let pseudo = address(packet.source) + address(packet.destination) + u64::from(TCP) + TCP_LENGTH as u64;
    words[4] = checksum(pseudo + words.iter().map(|&word| u64::from(word)).sum::<u64>()) << 16;
    words.map(u32::to_be)
}

/// Gives the Internet checksum of words that add up to `sum`, which is not zero.
#[inline(always)]
fn checksum(sum: u64) -> u32 {
    0xfffe - (sum.wrapping_sub(1) % 0xffff) as u32
}
