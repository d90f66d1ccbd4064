//! The bytes of a frame, wherever they are.

use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use super::address::Family;

pub trait Frame: Sized {
    /// Gives the `T` at `offset`, if it lies in the linear part: the first buffer, which can be read directly.
    fn linear<T: Header>(&self, offset: usize) -> Option<&T>;

    /// Gives the `T` at `offset`, wherever it lies. Some drivers leave even the Ethernet header outside the linear
    /// part.
    #[inline(always)]
    fn at<T: Header>(&self, offset: usize) -> Option<&T> {
        self.linear(offset)
    }

    /// Says whether the linear part is at least this long.
    fn has_linear(&self, length: usize) -> bool;
    /// Gives the length of all its buffers together.
    fn length(&self) -> usize;
    /// Says whether it starts at the IP header.
    fn is_bare(&self) -> bool;

    fn write<const N: usize>(&mut self, offset: usize, bytes: &[u8; N]) -> Option<()>;
    fn truncate(&mut self, length: usize) -> Option<()>;

    /// Tells the kernel the protocol of a rewritten frame that has no Ethernet header.
    #[inline(always)]
    fn set_protocol(&mut self, _: Family) {}
}

/// Gives the `T` at `offset` in these bytes.
#[inline(always)]
pub fn within<T: Header>(bytes: &[u8], offset: usize) -> Option<&T> {
    let bytes = bytes.get(offset..)?.get(..size_of::<T>())?;
    // SAFETY: there are enough bytes, and any bytes at any address are a `Header`.
    Some(unsafe { &*bytes.as_ptr().cast() })
}

/// A type that can be read in place from a frame.
///
/// # Safety
///
/// The type has an alignment of one, and any bytes are a valid value of it.
pub unsafe trait Header {}
// SAFETY: it is an array of bytes.
unsafe impl<const N: usize> Header for [u8; N] {}
// SAFETY: it is a struct of bytes.
unsafe impl Header for Ipv4Hdr {}
// SAFETY: it is a struct of bytes.
unsafe impl Header for Ipv6Hdr {}
const _: () = assert!(align_of::<(Ipv4Hdr, Ipv6Hdr)>() == 1);
