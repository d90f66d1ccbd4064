//! Sends the packets that [`limiter_ebpf::algorithms::sampling`] draws to the daemon.

use aya_ebpf::{
    bindings::{BPF_RB_NO_WAKEUP, xdp_md},
    helpers::generated::{bpf_get_prandom_u32, bpf_xdp_load_bytes},
    macros::map,
    maps::{PerCpuArray, RingBuf},
    programs::XdpContext,
};
use limiter_ebpf::{
    abi::{
        features::Features,
        sample::{MAX_CAPTURED, Sample, SampleRequest},
        verdict::{Reason, RuleId},
    },
    algorithms::sampling::Pace,
    base::verifier::opaque,
    env::Env,
    net::{frame::Frame, packet::Packet},
};

use crate::{frame::XdpFrame, maps::MAPS, subprograms::when};

/// A record is put together here, since the queue reserves only lengths that are constant.
#[repr(C)]
struct Scratch {
    /// The pace of passed packets, and that of dropped ones.
    paces: [Pace; 2],
    sample: Sample,
    bytes: [u8; MAX_CAPTURED as usize],
}

#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);
/// The daemon supplies a large one while someone watches.
#[map]
static SAMPLES: RingBuf = RingBuf::with_byte_size(4096, 0);

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn limiter_sample(context: *mut xdp_md, packet: *const Packet, reason: u32, rule: u32) -> u32 {
    when(Features::SAMPLING, packet).and_then(|packet| sample(context, packet, reason, rule)).is_some().into()
}

#[inline(always)]
fn sample(context: *mut xdp_md, packet: &Packet, reason: u32, rule: u32) -> Option<()> {
    let (shared, now) = (MAPS.shared(), MAPS.coarse_now());
    let request: SampleRequest = bytemuck::cast(shared.sample_request.get());
    let dropped = reason >= Reason::Limited as u32;
    if now.0 >= shared.sample_until.get() || !dropped && request.passes == 0 {
        return None;
    }
    // SAFETY: the scratch is this CPU's, and XDP programs do not nest.
    let scratch = unsafe { &mut *SCRATCH.get_ptr_mut(0)? };
    let [passes, drops] = &mut scratch.paces;
    // SAFETY: the helper takes nothing.
    let weight = if dropped { drops } else { passes }.draw(now, request.budget, || unsafe { bpf_get_prandom_u32() })?;

    let frame_length = XdpFrame(context).length() as u32;
    let mut captured = 0;
    if dropped && request.frames != 0 {
        // The mask shows the verifier that the length is 1 to `MAX_CAPTURED`.
        let length = opaque(frame_length.min(MAX_CAPTURED).wrapping_sub(1).into()) % u64::from(MAX_CAPTURED) + 1;
        // SAFETY: the context is the kernel's, and there is room for `length` bytes.
        if unsafe { bpf_xdp_load_bytes(context, 0, scratch.bytes.as_mut_ptr().cast(), length as u32) } == 0 {
            captured = length;
        }
    }
    scratch.sample = Sample {
        time: MAPS.fine_now(),
        source: packet.source,
        family: packet.family,
        selector: packet.selector,
        reason,
        rule: RuleId(rule),
        weight,
        missed: scratch.sample.missed,
        interface: XdpContext::new(context).ingress_ifindex() as u32,
        length: packet.length,
        frame_length,
        captured: captured as u32,
    };
    let start = (&raw const *scratch).cast::<u8>().wrapping_add(core::mem::offset_of!(Scratch, sample));
    // SAFETY: `bytes` follows `sample` without padding, and `captured` is at most its length.
    let record = unsafe { core::slice::from_raw_parts(start, size_of::<Sample>() + captured as usize) };
    // The daemon polls, which spares this CPU an interrupt for each sample.
    let sent = SAMPLES.output::<[u8]>(record, BPF_RB_NO_WAKEUP.into()).is_ok();
    scratch.sample.missed = if sent { 0 } else { scratch.sample.missed.wrapping_add(1) };
    Some(())
}
