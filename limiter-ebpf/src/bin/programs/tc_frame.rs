//! A socket buffer as a frame.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::__sk_buff,
    helpers::generated::{bpf_skb_change_tail, bpf_skb_load_bytes, bpf_skb_set_tstamp, bpf_skb_store_bytes},
};
use limiter_ebpf::{
    env::{Context, Env},
    net::{
        frame::{Frame, Header},
        packet::Packet,
        parse,
        tunnel::Direction,
    },
    stages::limits::Departure,
};

use crate::{
    buffers::{self, is_bare},
    maps::{self, MAPS, settings},
};

pub type RawContext = __sk_buff;

/// `BPF_SKB_TSTAMP_DELIVERY_MONO`, which the bindings have only in a module with no stable name.
const DELIVERY_TIME: u32 = 1;
/// An answer has this for its `tc_index` on its way from the ingress hook to the egress hook.
const ANSWER: u32 = 0x11a5;

/// This holds the context that the kernel passed to the program.
pub struct HookFrame(pub *mut __sk_buff);

impl HookFrame {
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

    /// Copies some of its bytes, and returns zero on success.
    ///
    /// # Safety
    ///
    /// `to` has room for them.
    #[inline(always)]
    pub unsafe fn load(&self, offset: u32, to: *mut c_void, length: u32) -> i64 {
        // SAFETY: the context is the kernel's, and the caller vouches for the rest.
        unsafe { bpf_skb_load_bytes(self.0.cast(), offset, to, length) }
    }

    #[inline(always)]
    pub fn is_for_this_hook(&self, may_be_delayed: bool) -> bool {
        may_be_delayed || settings().tc_interfaces.contains(self.interface())
    }

    /// Gives the payload of each segment that GRO has merged into it, or zero.
    #[inline(always)]
    pub fn segment_size(&self) -> u32 {
        // SAFETY: the context is the kernel's.
        unsafe { (*self.0).gso_size }
    }

    /// Tags it for the filter that sends it to a queue. The queue's device clears the tag.
    #[inline(always)]
    pub fn enqueue(&self, departure: Departure) {
        if departure == Departure::DIRECT {
            return;
        }
        // SAFETY: the context is the kernel's, and neither of these moves its data.
        unsafe {
            bpf_skb_set_tstamp(self.0, MAPS.fine_now().0.wrapping_add(departure.wait()), DELIVERY_TIME);
            (&raw mut (*self.0).queue_mapping).write_volatile(departure.queue().into());
        }
    }

    #[inline(always)]
    pub fn mark_as_answer(&self) {
        // SAFETY: the context is the kernel's.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(ANSWER) };
    }

    #[inline(always)]
    pub fn is_answer(&self) -> bool {
        // SAFETY: the context is the kernel's.
        self.is_forwarded() && unsafe { (*self.0).tc_index } == ANSWER
    }

    /// Reads the packet into this CPU's room for one.
    #[inline(always)]
    pub fn packet(&self, direction: Direction) -> Option<&'static Packet> {
        // SAFETY: each hook calls this once, and after the pipeline has ended.
        let storage = unsafe { maps::packet_storage() }?;
        if let Some(packet) = parse::plain(self) {
            return Some(storage.write(packet));
        }
        let packet = storage.write(Packet::blank());
        self.parse_inner(&settings().tunnel_peers, direction, packet).ok().map(|()| &*packet)
    }
}

impl Frame for HookFrame {
    #[inline(always)]
    fn linear<T: Header>(&self, offset: usize) -> Option<&T> {
        // SAFETY: these are the bounds of the buffer, which does not move while `self` is borrowed.
        unsafe { buffers::linear(self.bounds(), offset) }
    }

    #[inline(always)]
    fn at<T: Header>(&self, offset: usize) -> Option<&T> {
        // SAFETY: the context is the kernel's, and the frame cannot change while `self` is borrowed.
        let copied = || unsafe { buffers::copied(offset, |at, to, size| self.load(at, to, size)) };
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
