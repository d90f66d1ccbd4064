//! Reading headers from a packet's buffers, for XDP and for the traffic-control hooks.

use core::ffi::c_void;

use aya_ebpf::{macros::map, maps::PerCpuArray};
use limiter_ebpf::{
    base::verifier::opaque,
    net::{frame::Header, packet::MAX_PAYLOAD_READ, parse},
};

use crate::maps::settings;

/// The loopback device's index, in every namespace.
pub const LOOPBACK: u32 = 1;

#[inline(always)]
pub fn is_bare(interface: impl Fn() -> u32) -> bool {
    settings().bare_interfaces.iter().any(|index| index == interface())
}

/// The longest header that is read, which is IPv6's.
const LONGEST: usize = 40;
/// A payload starts after a TCP header of up to 60 bytes.
const MAX_OFFSET: usize = parse::MAX_OFFSET + 60 + MAX_PAYLOAD_READ;

/// Headers from outside the linear part are copied here, each to the offset that it has in its frame. So a later copy
/// never changes an earlier one, and none takes room on the stack.
#[map]
static HEADERS: PerCpuArray<[u8; MAX_OFFSET + LONGEST]> = PerCpuArray::with_max_entries(1, 0);

/// Gives the `T` at `offset` in the linear part.
///
/// # Safety
///
/// `data` and `end` are those of a packet's buffer, which stays where it is for `'a`.
#[inline(always)]
pub unsafe fn linear<'a, T: Header>((data, end): (usize, usize), offset: usize) -> Option<&'a T> {
    // The verifier grants access only through the very pointer that was compared with the end.
    let start = opaque((data + offset) as u64) as usize;
    let inside = opaque((start + size_of::<T>()) as u64) as usize <= end;
    // SAFETY: the bytes lie inside the buffer, and any bytes at any address are a `Header`.
    inside.then(|| unsafe {
        core::hint::assert_unchecked(start != 0);
        &*(start as *const T)
    })
}

/// Gives a copy of the `T` at `offset`. `load` is given an offset, a destination and a length, and returns zero on
/// success.
///
/// # Safety
///
/// `load` writes just the frame's bytes at that offset, and `'a` ends before the frame is changed.
#[inline(always)]
pub unsafe fn copied<'a, T: Header>(offset: usize, load: impl FnOnce(u32, *mut c_void, u32) -> i64) -> Option<&'a T> {
    const { assert!(size_of::<T>() <= LONGEST) };
    let copies = HEADERS.get_ptr_mut(0)?.cast::<u8>();
    let offset = opaque(offset as u64) as usize;
    if offset > MAX_OFFSET {
        return None;
    }
    let copy = copies.wrapping_add(offset);
    // SAFETY: the copy lies inside this CPU's value, and these programs do not nest.
    (load(offset as u32, copy.cast(), size_of::<T>() as u32) == 0).then(|| unsafe { &*copy.cast() })
}
