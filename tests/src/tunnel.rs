//! Puts a built packet in a tunnel.

use std::net::IpAddr;

use crate::packet::Packet;

#[derive(Clone, Copy, Debug)]
pub enum Tunnel {
    IpInIp,
    /// With this first byte, whose flags say which optional words follow.
    Gre(u8),
}

impl Tunnel {
    /// GRE plain, with a key, and with a checksum, a key and a sequence number.
    pub const ALL: [Self; 4] = [Self::IpInIp, Self::Gre(0), Self::Gre(0x20), Self::Gre(0xb0)];

    pub fn carry(self, peer: IpAddr, inner: &Packet) -> Packet {
        let bytes = inner.clone().no_ethernet().bytes();
        let is_v4 = bytes[0] >> 4 == 4;
        let Self::Gre(flags) = self else { return Packet::other(peer, if is_v4 { 4 } else { 41 }).data(&bytes) };
        let header = if is_v4 { [flags, 0, 0x08, 0x00] } else { [flags, 0, 0x86, 0xdd] };
        Packet::other(peer, 47).data(&[&header, &vec![0; 4 * flags.count_ones() as usize][..], &bytes].concat())
    }
}
