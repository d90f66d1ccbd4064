//! The bytes of a frame, wherever they are.

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use super::{address::Family, packet::Packet, parse, reset};
use crate::{
    Env,
    abi::counters::{Reason, RuleId},
    pipeline::Verdict,
};

pub trait Frame: Sized {
    /// The `T` at `offset`, if it lies in the linear part: the first buffer, which can be read directly.
    fn linear<T: Header>(&self, offset: usize) -> Option<&T>;
    /// The `T` at `offset`, wherever it lies. Some drivers leave even the Ethernet header outside the linear part.
    #[inline(always)]
    fn at<T: Header>(&self, offset: usize) -> Option<&T> {
        self.linear(offset)
    }
    /// Whether the linear part is at least this long.
    fn shows(&self, length: usize) -> bool;
    /// With any parts in further buffers.
    fn length(&self) -> usize;
    /// Whether it starts at the IP header.
    fn is_bare(&self) -> bool;

    /// Whether it comes from this host, over the loopback device.
    #[inline(always)]
    fn is_local(&self) -> bool {
        false
    }

    /// Whether a segment leaves a service within its caps on connections. Only the kernel has sockets to count.
    #[inline(always)]
    fn has_room(&self, _: &Packet, _: RuleId) -> bool {
        true
    }

    fn write<const N: usize>(&mut self, offset: usize, bytes: &[u8; N]) -> Option<()>;
    fn truncate(&mut self, length: usize) -> Option<()>;
    /// Tells the kernel the protocol of a rewritten frame that has no Ethernet header.
    #[inline(always)]
    fn set_protocol(&mut self, _: Family) {}

    /// Offers the frame, as it arrived, to [`crate::abi::sample`]. Only the XDP program has anyone to send samples to.
    #[inline(always)]
    fn sample(&self, _: &Packet, _: Verdict) {}

    // The XDP program overrides the rest with global functions, as it does for `Env`.

    #[inline(always)]
    fn parse(&self, packet: &mut Packet) -> Result<(), Reason> {
        parse::any(self, packet).map(drop)
    }

    #[inline(always)]
    fn answer(&mut self, env: &impl Env) -> bool {
        reset::answer(env, self).is_some()
    }
}

/// The `T` at `offset` in these bytes.
#[inline(always)]
pub fn within<T: Header>(bytes: &[u8], offset: usize) -> Option<&T> {
    let bytes = bytes.get(offset..)?.get(..size_of::<T>())?;
    // SAFETY: there are enough bytes, and any bytes at any address are a `Header`.
    Some(unsafe { &*bytes.as_ptr().cast() })
}

/// # Safety
///
/// The type has an alignment of one, and any bytes are a valid value of it.
pub unsafe trait Header {}
// SAFETY: bytes.
unsafe impl<const N: usize> Header for [u8; N] {}
// SAFETY: a struct of bytes.
unsafe impl Header for Ipv4Hdr {}
// SAFETY: a struct of bytes.
unsafe impl Header for Ipv6Hdr {}
const _: () = assert!(align_of::<(Ipv4Hdr, Ipv6Hdr)>() == 1);
