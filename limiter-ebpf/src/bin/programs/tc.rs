//! The programs at the traffic-control hooks. XDP sees no outgoing packet, so two follow this host's flows and guard
//! its calls. The third is the pipeline, for a device that another XDP program has and for packets that may be delayed.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod buffers;
mod calls;
mod caps;
mod context;
#[path = "tc_frame.rs"]
mod frame;
mod maps;
mod runtime;
mod sampler;
mod sockets;
mod subprograms;

use aya_ebpf::{
    EbpfContext,
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC},
    helpers::generated::bpf_redirect,
    macros::{classifier, map},
    maps::ProgramArray,
    programs::TcContext,
};
use limiter_ebpf::{
    abi::{features::Features, verdict::Action},
    env::Env,
    net::{packet::Packet, tunnel::Direction},
    pipeline,
};

use crate::{
    frame::{HookFrame, RawContext},
    maps::{MAPS, settings},
    subprograms::when,
};

/// This holds `limiter_tc`, if the policy in force needs it.
#[map]
static TC_PIPELINE: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[classifier]
fn limiter_egress(context: TcContext) -> i32 {
    let mut frame = HookFrame(context.as_ptr().cast());
    // A cookie would be taken for the SYN-ACK of a forwarded port.
    if frame.is_answer() {
        return TC_ACT_UNSPEC;
    }
    let Some(packet) = frame.packet(Direction::Outgoing) else { return TC_ACT_UNSPEC };
    limiter_transmit(frame.0, packet);
    calls::judge_syn(&mut frame, packet).unwrap_or(TC_ACT_UNSPEC)
}

#[classifier]
fn limiter_ingress(context: TcContext) -> i32 {
    // SAFETY: nothing here needs to be dropped, so the call need not return.
    unsafe { TC_PIPELINE.tail_call(&context, 0) };
    limiter_let_in(context.as_ptr().cast());
    TC_ACT_UNSPEC
}

#[classifier]
fn limiter_tc(context: TcContext) -> i32 {
    let mut frame = HookFrame(context.as_ptr().cast());
    let interface = frame.interface();
    // SAFETY: this program hands it to its subprograms.
    let storage = unsafe { maps::packet_storage() };
    if let Some(storage) = storage
        && (settings().tc_interfaces.contains(interface) || settings().delaying_interfaces.contains(interface))
    {
        match pipeline::run(&MAPS, &mut frame, storage).action {
            Action::Pass => {}
            Action::Drop => return TC_ACT_SHOT,
            Action::Answer => {
                frame.mark_as_answer();
                // SAFETY: the helper takes no pointer.
                return unsafe { bpf_redirect(frame.interface(), 0) as i32 };
            }
        }
    }
    limiter_let_in(frame.0);
    TC_ACT_UNSPEC
}

/// Takes note of a packet that has passed the pipeline.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_let_in(context: *mut RawContext) -> u32 {
    let frame = HookFrame(context);
    let Some(packet) = frame.packet(Direction::Incoming) else { return 0 };
    limiter_receive(frame.0, packet);
    calls::count_answer(&frame, packet).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_transmit(context: *mut RawContext, packet: *const Packet) -> u32 {
    let frame = HookFrame(context);
    let transmit = |packet| MAPS.tracker().transmit(&frame, packet, frame.is_forwarded(), MAPS.flow_time());
    when(Features::FLOWS, packet).and_then(transmit).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_receive(context: *mut RawContext, packet: *const Packet) -> u32 {
    let receive = |packet| MAPS.tracker().receive(&HookFrame(context), packet, MAPS.flow_time());
    when(Features::FLOWS, packet).map(receive).is_some().into()
}
