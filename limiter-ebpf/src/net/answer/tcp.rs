//! The reset that refuses a connection, and the SYN-ACK that carries a cookie.

use super::{checksum, is_answerable, pseudo_header, turn_round};
use crate::{
    base::verifier::reloaded,
    net::{
        frame::Frame,
        packet::{ACK, FIN, Packet, RST, SYN, TCP},
    },
};

const HEADER: u32 = 20;
/// The kind and the length of the option that gives the maximum segment size.
pub const MSS_OPTION: u32 = 0x0204 << 16;
/// The window that Linux offers in a SYN-ACK on an Ethernet.
const WINDOW: u32 = 64_240;

/// Rewrites a bare SYN, or the segment that completes a handshake, into its reset. Other frames are left alone.
/// `allowed` is asked last, so that no budget is spent on those.
///
/// The answer to a SYN has sequence number zero, and acknowledges the SYN and its data. Any other has the number that
/// was acknowledged (RFC 9293, 3.10.7.1).
#[inline(always)]
pub fn reset(frame: &mut impl Frame, packet: &Packet, allowed: impl FnOnce() -> bool) -> Option<()> {
    let header = packet.tcp_header(frame).filter(|header| header.length() >= HEADER as usize)?;
    let data = packet.end().checked_sub(usize::from(packet.transport) + header.length())? as u32;
    let words = match header.flags() & (SYN | ACK | RST | FIN) {
        SYN => [0, header.sequence().wrapping_add(data).wrapping_add(1), u32::from(RST | ACK) << 16, 0],
        flags if flags & !FIN == ACK => [header.acknowledged(), 0, u32::from(RST) << 16, 0],
        _ => return None,
    };
    if is_answerable(frame, packet) && allowed() { write(frame, reloaded(packet), words) } else { None }
}

/// Rewrites a SYN into the SYN-ACK with its cookie. One that has no options gets none, and so the least segment size.
#[inline(always)]
pub fn syn_ack(frame: &mut impl Frame, packet: &Packet, cookie: u32, mss: u16) -> Option<()> {
    let header = packet.tcp_header(frame)?;
    let option = if header.length() > HEADER as usize { MSS_OPTION | u32::from(mss) } else { 0 };
    write(frame, packet, [cookie, header.sequence().wrapping_add(1), u32::from(SYN | ACK) << 16 | WINDOW, option])
}

/// Writes a segment with no data. `flags` has the window in its lower half, and `option` may be zero for none.
#[inline(always)]
fn write(frame: &mut impl Frame, packet: &Packet, [sequence, acknowledged, flags, option]: [u32; 4]) -> Option<()> {
    let length = if option == 0 { HEADER } else { HEADER + 4 };
    let mut words = [packet.ports().rotate_left(16), sequence, acknowledged, (length / 4) << 28 | flags, 0];
    let sum = words.iter().chain([&option]).map(|&word| u64::from(word)).sum::<u64>();
    words[4] = checksum(pseudo_header(packet, TCP, length) + sum) << 16;
    let words = words.map(u32::to_be);
    let transport = turn_round(frame, reloaded(packet), TCP, length)?;
    frame.write::<{ HEADER as usize }>(transport, bytemuck::cast_ref(&words))?;
    if option != 0 {
        frame.write::<4>(transport + HEADER as usize, bytemuck::cast_ref(&option.to_be()))?;
    }
    frame.truncate(transport + length as usize)
}
