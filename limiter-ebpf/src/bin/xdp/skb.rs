//! A socket buffer as a frame.

use aya_ebpf::{
    bindings::__sk_buff,
    helpers::generated::{bpf_skb_change_tail, bpf_skb_load_bytes, bpf_skb_store_bytes},
};
use limiter_ebpf::net::{
    frame::{Frame, Header},
    packet::Packet,
    parse,
};

use crate::{buffers, frame::is_bare, maps};

/// This holds the context that the kernel passed to the program.
pub struct Buffer(pub *mut __sk_buff);

impl Buffer {
    #[inline(always)]
    pub fn interface(&self) -> u32 {
        // SAFETY: the context is the kernel's.
        unsafe { (*self.0).ifindex }
    }

    #[inline(always)]
    fn bounds(&self) -> (usize, usize) {
        // SAFETY: the context is the kernel's. Helpers move the data, so it is read afresh.
        unsafe {
            (
                (&raw const (*self.0).data).read_volatile() as usize,
                (&raw const (*self.0).data_end).read_volatile() as usize,
            )
        }
    }

    /// Says whether the packet has come in on some device, and is not this namespace's own.
    #[inline(always)]
    pub fn is_forwarded(&self) -> bool {
        // SAFETY: the context is the kernel's.
        unsafe { (*self.0).ingress_ifindex != 0 }
    }

    /// Reads the packet into this CPU's room for one.
    #[inline(always)]
    pub fn packet(&self) -> Option<&'static Packet> {
        // SAFETY: each hook calls this once.
        let storage = unsafe { maps::packet_storage() }?;
        match parse::plain(self) {
            Some(packet) => Some(storage.write(packet)),
            None => {
                Some(storage.write(Packet::blank())).and_then(|packet| parse::any(self, packet).ok().map(|()| &*packet))
            }
        }
    }
}

impl Frame for Buffer {
    #[inline(always)]
    fn linear<T: Header>(&self, offset: usize) -> Option<&T> {
        // SAFETY: these are the bounds of the buffer, which does not move while `self` is borrowed.
        unsafe { buffers::linear(self.bounds(), offset) }
    }

    #[inline(always)]
    fn at<T: Header>(&self, offset: usize) -> Option<&T> {
        // SAFETY: the context is the kernel's, and the frame cannot change while `self` is borrowed.
        let copied =
            || unsafe { buffers::copied(offset, |at, to, size| bpf_skb_load_bytes(self.0.cast(), at, to, size)) };
        self.linear(offset).or_else(copied)
    }

    /// The payload of a socket buffer is nearly always in further pages, and nothing here reads it.
    #[inline(always)]
    fn has_linear(&self, length: usize) -> bool {
        length <= self.length()
    }

    #[inline(always)]
    fn length(&self) -> usize {
        // SAFETY: the context is the kernel's.
        unsafe { (*self.0).len as usize }
    }

    #[inline(always)]
    fn is_bare(&self) -> bool {
        is_bare(|| self.interface())
    }

    #[inline(always)]
    fn write<const N: usize>(&mut self, offset: usize, bytes: &[u8; N]) -> Option<()> {
        // SAFETY: the context is the kernel's, and the helper only reads the `N` bytes.
        (unsafe { bpf_skb_store_bytes(self.0, offset as u32, bytes.as_ptr().cast(), N as u32, 0) } == 0).then_some(())
    }

    #[inline(always)]
    fn truncate(&mut self, length: usize) -> Option<()> {
        // SAFETY: the context is the kernel's, and `&mut self` shows that no header is borrowed.
        (unsafe { bpf_skb_change_tail(self.0, length as u32, 0) } == 0).then_some(())
    }
}
