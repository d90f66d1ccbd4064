//! Sends the packets that [`limiter_ebpf::algorithms::sampling`] draws to the daemon.

use aya_ebpf::{
    bindings::BPF_RB_NO_WAKEUP,
    helpers::generated::bpf_get_prandom_u32,
    macros::map,
    maps::{PerCpuArray, RingBuf},
};
use limiter_ebpf::{
    abi::{
        features::Features,
        sample::{MAX_CAPTURED, Sample, SampleRequest},
        verdict::{Action, Reason, RuleId, Verdict},
    },
    algorithms::sampling::Pace,
    base::verifier::{opaque, rare},
    env::Env,
    net::{
        frame::Frame,
        packet::{FlowState, Packet},
    },
};

use crate::{
    frame::{HookFrame, RawContext},
    maps::MAPS,
    sockets::limiter_state,
    subprograms::when,
};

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
/// The daemon supplies a large one while it wants samples.
#[map]
static SAMPLES: RingBuf = RingBuf::with_byte_size(4096, 0);

#[inline(always)]
fn scratch<'a>() -> Option<&'a mut Scratch> {
    // SAFETY: the scratch is this CPU's, XDP programs do not nest, and no caller keeps it across another's use.
    SCRATCH.get_ptr_mut(0).map(|scratch| unsafe { &mut *scratch })
}

#[inline(always)]
fn request() -> SampleRequest {
    bytemuck::cast(MAPS.shared().sample_request.get())
}

/// Sends a sample of the frame if it is drawn. Only then does it ask for the packet.
#[inline(always)]
pub fn offer<'a>(frame: &HookFrame, verdict: Verdict, packet: impl FnOnce() -> Option<&'a Packet>) -> Option<()> {
    let (now, [passes, drops]) = (MAPS.coarse_now(), &mut scratch()?.paces);
    let weight = if verdict.action == Action::Pass { passes } else { drops }.draw(now, request().budget_bits)?;
    rare();
    (now.0 < MAPS.shared().sample_until.get()).then_some(())?;
    let (sample, refuser) = (&mut scratch()?.sample, verdict.refuser().unwrap_or(RuleId::NONE));
    (sample.reason, sample.rule, sample.weight) = (verdict.reason as u32, refuser, weight);
    limiter_sample(frame.0, packet()?);
    Some(())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_sample(context: *mut RawContext, packet: *const Packet) -> u32 {
    when(Features::SAMPLING, packet).and_then(|packet| send(context, packet)).is_some().into()
}

/// Completes the sample in the scratch, and sends it.
#[inline(always)]
fn send(context: *mut RawContext, packet: &Packet) -> Option<()> {
    let scratch = scratch()?;
    let Scratch { paces, sample, bytes } = scratch;
    sample.packet = *packet;
    // SAFETY: the helper takes nothing.
    let random = unsafe { bpf_get_prandom_u32() };
    paces.iter_mut().for_each(|pace| pace.reseed(random));
    sample.packet.state = match sample.packet.selector.is_syn() {
        _ if sample.reason == Reason::Reply as u32 || sample.packet.state == FlowState::REPLY => FlowState::REPLY,
        true if sample.packet.state == FlowState::CONNECTING => FlowState::CONNECTING,
        true => FlowState::of_syn(sample.packet.flags),
        false => FlowState(limiter_state(context, &raw const sample.packet) as u8),
    };
    (sample.time, sample.frame_length) = (MAPS.fine_now(), HookFrame(context).length() as u32);
    sample.interface = HookFrame(context).interface();
    sample.weight = sample.weight.wrapping_mul(sample.packet.wire_packets() as u32);

    let [of_passed, of_dropped] = request().captured;
    let most = u32::from(if sample.passes() { of_passed } else { of_dropped });
    // The mask shows the verifier that the length is 1 to `MAX_CAPTURED`.
    let length = opaque(sample.frame_length.min(most).wrapping_sub(1).into()) % u64::from(MAX_CAPTURED) + 1;
    // SAFETY: the context is the kernel's, and there is room for `length` bytes.
    (unsafe { HookFrame(context).load(0, bytes.as_mut_ptr().cast(), length as u32) } == 0).then_some(())?;
    sample.captured = length;
    let start = (&raw const *scratch).cast::<u8>().wrapping_add(core::mem::offset_of!(Scratch, sample));
    // SAFETY: `bytes` follows `sample` without padding, and `length` is at most its own.
    let record = unsafe { core::slice::from_raw_parts(start, size_of::<Sample>() + length as usize) };
    // The daemon polls, which spares this CPU an interrupt for each sample.
    let sent = SAMPLES.output::<[u8]>(record, BPF_RB_NO_WAKEUP.into()).is_ok();
    scratch.sample.missed = if sent { 0 } else { scratch.sample.missed.wrapping_add(1) };
    Some(())
}
