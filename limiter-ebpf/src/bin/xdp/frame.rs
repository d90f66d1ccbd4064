//! An XDP buffer as a frame.

use aya_ebpf::{
    bindings::xdp_md,
    helpers::generated::{bpf_xdp_adjust_tail, bpf_xdp_get_buff_len, bpf_xdp_store_bytes},
    programs::XdpContext,
};
use limiter_ebpf::{
    Machine,
    counters::{Reason, RuleId},
    frame::{Frame, Header},
    packet::Packet,
    parse, reset,
    sample::Sample,
    verdict::Verdict,
    word::opaque,
};

use crate::{
    kernel::{KERNEL, settings},
    sampler::limiter_sample,
};

/// The loopback device's index, in every namespace.
pub const LOOPBACK: u32 = 1;

/// # Safety
///
/// `data` and `end` are those of a packet's buffer, which stays where it is for `'a`.
#[inline(always)]
pub unsafe fn header_in<'a, T: Header>((data, end): (usize, usize), offset: usize) -> Option<&'a T> {
    // The verifier grants access only through the very pointer that was compared with the end.
    let start = opaque((data + offset) as u64) as usize;
    let inside = opaque((start + size_of::<T>()) as u64) as usize <= end;
    // SAFETY: the bytes lie inside the buffer, and any bytes at any address are a `Header`.
    inside.then(|| unsafe {
        core::hint::assert_unchecked(start != 0);
        &*(start as *const T)
    })
}

#[inline(always)]
pub fn is_bare(interface: impl Fn() -> u32) -> bool {
    settings().bare_interfaces.iter().take(settings().bare_count as usize).any(|&index| index == interface())
}

/// Holds the context that the kernel passed to the program.
pub struct XdpFrame(pub *mut xdp_md);

impl XdpFrame {
    #[inline(always)]
    fn context(&self) -> XdpContext {
        XdpContext::new(self.0)
    }
}

impl Frame for XdpFrame {
    #[inline(always)]
    fn at<T: Header>(&self, offset: usize) -> Option<&T> {
        // SAFETY: these are the bounds of the buffer, which does not move while `self` is borrowed.
        unsafe { header_in((self.context().data(), self.context().data_end()), offset) }
    }

    #[inline(always)]
    fn shows(&self, length: usize) -> bool {
        length <= self.context().data_end() - self.context().data()
    }

    #[inline(always)]
    fn length(&self) -> usize {
        // SAFETY: the context is the kernel's.
        unsafe { bpf_xdp_get_buff_len(self.0) as u32 as usize }
    }

    #[inline(always)]
    fn is_bare(&self) -> bool {
        is_bare(|| self.context().ingress_ifindex() as u32)
    }

    #[inline(always)]
    fn is_local(&self) -> bool {
        self.context().ingress_ifindex() as u32 == LOOPBACK
    }

    #[inline(always)]
    fn has_room(&self, packet: &Packet, id: RuleId) -> bool {
        self.fits_caps(packet, id)
    }

    #[inline(always)]
    fn write<const N: usize>(&mut self, offset: usize, bytes: &[u8; N]) -> Option<()> {
        // SAFETY: the context is the kernel's, and the helper only reads the `N` bytes.
        let error = unsafe { bpf_xdp_store_bytes(self.0, offset as u32, bytes.as_ptr().cast_mut().cast(), N as u32) };
        (error == 0).then_some(())
    }

    #[inline(always)]
    fn truncate(&mut self, length: usize) -> Option<()> {
        // SAFETY: the context is the kernel's, and `&mut self` shows that no header is borrowed.
        let error = unsafe { bpf_xdp_adjust_tail(self.0, length as i32 - self.length() as i32) };
        (error == 0).then_some(())
    }

    #[inline(always)]
    fn sample(&self, packet: &Packet, verdict: Verdict) {
        limiter_sample(self.0, packet, verdict.reason as u32, verdict.refuser.map_or(Sample::NO_RULE, |rule| rule.0));
    }

    #[inline(always)]
    fn parse(&self, packet: &mut Packet) -> Result<(), Reason> {
        let code = limiter_parse(self.0, packet);
        let settled = [Reason::NotIp, Reason::NeighbourDiscovery, Reason::Malformed, Reason::TooDeep];
        if code == PARSED {
            Ok(())
        } else {
            settled.into_iter().find(|&reason| reason as u32 == code).map_or(Ok(()), Err)
        }
    }

    #[inline(always)]
    fn answer(&mut self, _: &impl Machine) -> bool {
        limiter_answer(self.0) != 0
    }
}

/// No reason to settle a frame has this number.
const PARSED: u32 = Reason::Unmatched as u32;

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_parse(context: *mut xdp_md, packet: *mut Packet) -> u32 {
    // SAFETY: the verifier lets a caller pass only null or a whole packet.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return Reason::NotIp as u32 };
    parse::any(&XdpFrame(context), packet).map_or_else(|reason| reason as u32, |_| PARSED)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_answer(context: *mut xdp_md) -> u32 {
    (settings().resets.on() && reset::answer(&KERNEL, &mut XdpFrame(context)).is_some()).into()
}
