//! The truncated answer that sends a DNS client to TCP: its own query, with QR and TC set (RFC 1035, 4.1.1).

use super::{checksum, ip_header_length, is_answerable, pseudo_header, sum_of_halves, turn_round};
use crate::{
    base::verifier::{bounded_offset, counter, reloaded},
    net::{
        frame::Frame,
        packet::{Packet, UDP},
    },
};

const UDP_HEADER: usize = 8;
/// A header and a question for the root; and the most that a client may send with no knowledge of the server.
const SHORTEST: usize = 17;
const LONGEST: usize = 512;

/// Says whether a datagram is a standard query with one question. An answer never is, so two hosts cannot loop.
#[inline(always)]
pub fn is_query(frame: &impl Frame, packet: &Packet) -> bool {
    let (start, length) = (usize::from(packet.transport), packet.end().wrapping_sub(packet.transport.into()));
    let has_shape = |headers: &[u8; UDP_HEADER + 12]| {
        let number = |at: usize| u16::from_be_bytes([headers[at], headers[at + 1]]);
        // The flags but for RD, AD and CD; the questions, answers and authorities; and room for EDNS and a signature.
        usize::from(number(4)) == length
            && number(10) & !0x0130 | number(12) ^ 1 | number(14) | number(16) == 0
            && number(18) <= 2
    };
    packet.selector.is_udp()
        && packet.source_port != 0
        && start == usize::from(packet.network) + ip_header_length(packet.family)
        && (UDP_HEADER + SHORTEST..=UDP_HEADER + LONGEST).contains(&length)
        && frame.at(bounded_offset(start)).is_some_and(has_shape)
        && is_answerable(frame, packet)
}

/// Rewrites a query into its answer.
///
/// The checksum is made afresh. That of the query may be absent, or on a virtual device left half done.
#[inline(always)]
pub fn truncated(frame: &mut impl Frame, packet: &Packet) -> Option<()> {
    const ANSWER_AND_TRUNCATED: u16 = 0x8200;
    const AUTHENTIC: u16 = 0x0020;
    let flags_at = usize::from(packet.transport) + UDP_HEADER + 2;
    let flags = u16::from_be_bytes(*frame.at(bounded_offset(flags_at))?) & !AUTHENTIC | ANSWER_AND_TRUNCATED;
    frame.write::<2>(flags_at, bytemuck::cast_ref(&flags.to_be()))?;

    let length = |packet: &Packet| packet.end().wrapping_sub(packet.transport.into());
    let mut sum = 0;
    for word in counter(0, (LONGEST / 8) as u32) {
        let (offset, packet) = (word as usize * 8, reloaded(packet));
        if UDP_HEADER + offset >= length(packet) {
            break;
        }
        sum += sum_of_halves(packet.word_before(frame, usize::from(packet.transport) + UDP_HEADER + offset + 8)?);
    }
    let (ports, length) = (packet.ports().rotate_left(16), length(packet) as u32);
    let sum = checksum(sum + pseudo_header(packet, UDP, length) + u64::from(ports) + u64::from(length));
    let header = [ports, length << 16 | if sum == 0 { 0xffff } else { sum }].map(u32::to_be);
    let transport = turn_round(frame, reloaded(packet), UDP, length)?;
    frame.write::<UDP_HEADER>(transport, bytemuck::cast_ref(&header))
}
