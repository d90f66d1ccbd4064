//! An XDP buffer as a frame.

use core::ffi::c_void;

use aya_ebpf::{
    bindings::xdp_md,
    helpers::generated::{
        bpf_xdp_adjust_head, bpf_xdp_adjust_tail, bpf_xdp_get_buff_len, bpf_xdp_load_bytes, bpf_xdp_store_bytes,
    },
    programs::XdpContext,
};
use limiter_ebpf::{
    base::verifier::{bounded_offset, opaque},
    net::{
        address::Family,
        frame::{Frame, Header},
        parse,
    },
    stages::limits::Departure,
};

use crate::buffers::{self, is_bare};

pub type RawContext = xdp_md;

/// This holds the context that the kernel passed to the program.
pub struct HookFrame(pub *mut xdp_md);

impl HookFrame {
    #[inline(always)]
    pub fn context(&self) -> XdpContext {
        XdpContext::new(self.0)
    }

    #[inline(always)]
    pub fn interface(&self) -> u32 {
        self.context().ingress_ifindex() as u32
    }

    /// Copies some of its bytes, and returns zero on success.
    ///
    /// # Safety
    ///
    /// `to` has room for them.
    #[inline(always)]
    pub unsafe fn load(&self, offset: u32, to: *mut c_void, length: u32) -> i64 {
        // SAFETY: the context is the kernel's, and the caller vouches for the rest.
        unsafe { bpf_xdp_load_bytes(self.0, offset, to, length) }
    }

    #[inline(always)]
    pub fn is_for_this_hook(&self, may_be_delayed: bool) -> bool {
        !may_be_delayed
    }

    /// XDP comes before GRO.
    #[inline(always)]
    pub fn segment_size(&self) -> u32 {
        0
    }

    /// XDP cannot queue, and is given no packet that needs to.
    #[inline(always)]
    pub fn enqueue(&self, _: Departure) {}
}

impl Frame for HookFrame {
    #[inline(always)]
    fn linear<T: Header>(&self, offset: usize) -> Option<&T> {
        // SAFETY: these are the bounds of the buffer, which does not move while `self` is borrowed.
        unsafe { buffers::linear((self.context().data(), self.context().data_end()), offset) }
    }

    #[inline(always)]
    fn at<T: Header>(&self, offset: usize) -> Option<&T> {
        // SAFETY: the context is the kernel's, and the frame cannot change while `self` is borrowed.
        let copied = || unsafe { buffers::copied(offset, |at, to, size| self.load(at, to, size)) };
        self.linear(offset).or_else(copied)
    }

    #[inline(always)]
    fn has_linear(&self, length: usize) -> bool {
        length <= self.context().data_end() - self.context().data()
    }

    #[inline(always)]
    fn length(&self) -> usize {
        // SAFETY: the context is the kernel's.
        unsafe { bpf_xdp_get_buff_len(self.0) as u32 as usize }
    }

    #[inline(always)]
    fn is_bare(&self) -> bool {
        is_bare(|| self.interface())
    }

    #[inline(always)]
    fn write<const N: usize>(&mut self, offset: usize, bytes: &[u8; N]) -> Option<()> {
        if let Some(place) = self.linear::<[u8; N]>(bounded_offset(offset)) {
            // SAFETY: the pointer came from the buffer's address, and `&mut self` shows that no header is borrowed.
            unsafe { (opaque(place.as_ptr() as u64) as *mut [u8; N]).write(*bytes) };
            return Some(());
        }
        // SAFETY: the context is the kernel's, and the helper only reads the `N` bytes.
        let error = unsafe { bpf_xdp_store_bytes(self.0, offset as u32, bytes.as_ptr().cast_mut().cast(), N as u32) };
        (error == 0).then_some(())
    }

    #[inline(always)]
    fn truncate(&mut self, length: usize) -> Option<()> {
        let change = length as i32 - self.length() as i32;
        // SAFETY: the context is the kernel's, and `&mut self` shows that no header is borrowed.
        (change == 0 || unsafe { bpf_xdp_adjust_tail(self.0, change) } == 0).then_some(())
    }

    /// Generic XDP takes bytes 12 and 13 of any frame for its EtherType. When they have changed, it sets the protocol
    /// from the Ethernet header before the packet's data, which here is the headroom. WireGuard and PPP drop a packet
    /// of an unknown protocol, so the right one is left there.
    #[inline(always)]
    fn set_protocol(&mut self, family: Family) {
        const ETHERNET: i32 = 14;
        // SAFETY: the context is the kernel's, and `&mut self` shows that no header is borrowed.
        let move_start = |frame: &mut Self, bytes| unsafe { bpf_xdp_adjust_head(frame.0, bytes) } == 0;
        if move_start(self, -ETHERNET) {
            let ether_type = if family == Family::V4 { parse::IPV4 } else { parse::IPV6 };
            self.write::<2>(ETHERNET as usize - 2, bytemuck::cast_ref(&ether_type));
            move_start(self, ETHERNET);
        }
    }
}
