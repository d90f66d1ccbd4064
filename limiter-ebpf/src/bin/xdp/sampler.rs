//! Sends the packets that [`limiter_ebpf::abi::sample`] draws to the daemon.

use aya_ebpf::{
    bindings::{BPF_RB_NO_WAKEUP, xdp_md},
    helpers::generated::{bpf_get_prandom_u32, bpf_xdp_load_bytes},
    macros::map,
    maps::{PerCpuArray, RingBuf},
    programs::XdpContext,
};
use limiter_ebpf::{
    Env,
    abi::{
        counters::Reason,
        sample::{MAX_CAPTURED, Order, Pace, Sample},
    },
    base::word::opaque,
    net::{frame::Frame, packet::Packet},
};

use crate::{
    frame::XdpFrame,
    kernel::{KERNEL, settings},
};

/// A record is put together here, since the queue reserves only lengths that are constant.
#[repr(C)]
struct Desk {
    /// Of passed packets, and of dropped ones.
    paces: [Pace; 2],
    sample: Sample,
    bytes: [u8; MAX_CAPTURED as usize],
}

#[map]
static DESK: PerCpuArray<Desk> = PerCpuArray::with_max_entries(1, 0);
/// The daemon supplies a large one while someone watches.
#[map]
static SAMPLES: RingBuf = RingBuf::with_byte_size(4096, 0);

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn limiter_sample(context: *mut xdp_md, packet: *const Packet, reason: u32, rule: u32) -> u32 {
    // SAFETY: the verifier lets a caller pass only null or a whole packet.
    let packet = unsafe { packet.as_ref() }.filter(|_| settings().sampling.on());
    packet.and_then(|packet| sample(context, packet, reason, rule)).is_some().into()
}

#[inline(always)]
fn sample(context: *mut xdp_md, packet: &Packet, reason: u32, rule: u32) -> Option<()> {
    let (shared, now) = (KERNEL.shared()?, KERNEL.coarse_now());
    let order: Order = bytemuck::cast(shared.order.get());
    let dropped = reason >= Reason::Limited as u32;
    if now.0 >= shared.watched_until.get() || !dropped && order.passes == 0 {
        return None;
    }
    // SAFETY: the desk is this CPU's, and XDP programs do not nest.
    let desk = unsafe { &mut *DESK.get_ptr_mut(0)? };
    let [passes, drops] = &mut desk.paces;
    // SAFETY: the helper takes nothing.
    let weight = if dropped { drops } else { passes }.draw(now, order.budget, || unsafe { bpf_get_prandom_u32() })?;

    let frame_length = XdpFrame(context).length() as u32;
    let mut captured = 0;
    if dropped && order.frames != 0 {
        // The mask shows the verifier that the length is 1 to `MAX_CAPTURED`.
        let length = opaque(frame_length.min(MAX_CAPTURED).wrapping_sub(1).into()) % u64::from(MAX_CAPTURED) + 1;
        // SAFETY: the context is the kernel's, and there is room for `length` bytes.
        if unsafe { bpf_xdp_load_bytes(context, 0, desk.bytes.as_mut_ptr().cast(), length as u32) } == 0 {
            captured = length;
        }
    }
    desk.sample = Sample {
        time: KERNEL.fine_now(),
        source: packet.source,
        family: packet.family,
        selector: packet.selector,
        reason,
        rule,
        weight,
        missed: desk.sample.missed,
        interface: XdpContext::new(context).ingress_ifindex() as u32,
        length: packet.length,
        frame_length,
        captured: captured as u32,
    };
    let start = (&raw const *desk).cast::<u8>().wrapping_add(core::mem::offset_of!(Desk, sample));
    // SAFETY: `bytes` follows `sample` without padding, and `captured` is at most its length.
    let record = unsafe { core::slice::from_raw_parts(start, size_of::<Sample>() + captured as usize) };
    // The daemon polls, which spares this CPU an interrupt for each sample.
    let sent = SAMPLES.output::<[u8]>(record, BPF_RB_NO_WAKEUP.into()).is_ok();
    desk.sample.missed = if sent { 0 } else { desk.sample.missed.wrapping_add(1) };
    Some(())
}
