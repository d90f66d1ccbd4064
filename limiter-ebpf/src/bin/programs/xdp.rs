//! The XDP programs. The modules beside this are built into `tc.rs` too, each time over that hook's `frame`.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod buffers;
mod caps;
mod context;
#[path = "xdp_frame.rs"]
mod frame;
mod maps;
mod runtime;
mod sampler;
mod sockets;
mod subprograms;
mod template;

use aya_ebpf::{
    bindings::xdp_action,
    macros::{map, xdp},
    maps::ProgramArray,
    programs::XdpContext,
};
use aya_log_ebpf::debug;
use limiter_ebpf::{
    abi::{
        features::Features,
        verdict::{Action, Reason, Verdict},
    },
    base::{time::Moment, verifier::rare},
    env::Env,
    net::frame::Frame,
    pipeline,
};

use crate::{
    frame::HookFrame,
    maps::MAPS,
    template::{PlainFrame, TEMPLATE},
};

/// These hold the general program of the policy in force, and the specialised one once that is ready.
#[map]
static PIPELINE: ProgramArray = ProgramArray::with_max_entries(1, 0);
#[map]
static SPECIALISED: ProgramArray = ProgramArray::with_max_entries(1, 0);
/// This holds `limiter_damaged` and `limiter_deep`, if the log wants their messages.
#[map]
static NOTICES: ProgramArray = ProgramArray::with_max_entries(2, 0);

/// The one program that the driver sees. Some drivers reset the link whenever theirs is swapped, so this stays through
/// every change, restart and upgrade.
#[xdp(frags)]
fn limiter(context: XdpContext) -> u32 {
    jump(&context, &SPECIALISED, 0);
    jump(&context, &PIPELINE, 0);
    xdp_action::XDP_PASS
}

#[xdp(frags)]
fn limiter_fast(context: XdpContext) -> u32 {
    pipeline::run_specialised(&TEMPLATE, &mut PlainFrame(HookFrame(context.ctx))).map(action).unwrap_or_else(|| {
        rare();
        jump(&context, &PIPELINE, 0);
        xdp_action::XDP_PASS
    })
}

#[xdp(frags)]
fn limiter_full(context: XdpContext) -> u32 {
    // SAFETY: this program hands it to its subprograms.
    let Some(storage) = (unsafe { maps::packet_storage() }) else { return xdp_action::XDP_PASS };
    let verdict = pipeline::run(&MAPS, &mut HookFrame(context.ctx), storage);
    match verdict.reason {
        _ if !MAPS.has(Features::DIAGNOSTICS) => {}
        Reason::Malformed => jump(&context, &NOTICES, 0),
        Reason::TooDeep => jump(&context, &NOTICES, 1),
        _ => {}
    }
    action(verdict)
}

/// It returns only if the slot is empty. The kernel makes a tail call with a constant index a direct jump.
#[inline(always)]
fn jump(context: &XdpContext, programs: &ProgramArray, index: u32) {
    // SAFETY: nothing here needs to be dropped, so the call need not return.
    unsafe { programs.tail_call(context, index) };
}

#[inline(always)]
fn action(verdict: Verdict) -> u32 {
    match verdict.action {
        Action::Pass => xdp_action::XDP_PASS,
        Action::Drop => xdp_action::XDP_DROP,
        Action::Answer => xdp_action::XDP_TX,
    }
}

/// The daemon test-runs this to read the kernel's clocks, which its own may be offset from. It is never attached.
#[xdp]
fn limiter_clocks(context: XdpContext) -> u32 {
    let moment = Moment { coarse: MAPS.coarse_now(), fine: MAPS.fine_now() };
    HookFrame(context.ctx).write::<{ size_of::<Moment>() }>(0, bytemuck::cast_ref(&moment));
    xdp_action::XDP_PASS
}

/// Makes a program that drops a frame for its shape, and says so at most once a second, since tcpdump cannot see
/// it. Inside the pipeline, aya-log's loops would have the verifier go over all of that many times.
macro_rules! notice {
    ($name:ident, $message:literal) => {
        #[xdp(frags)]
        fn $name(context: XdpContext) -> u32 {
            if MAPS.shared().notices.admit(MAPS.coarse_now()) {
                // aya-log would copy a number by stores to the stack that are not aligned, which the verifier refuses.
                debug!(&context, target: "limiter", $message);
            }
            xdp_action::XDP_DROP
        }
    };
}

notice!(limiter_damaged, "a frame is malformed; `limiter capture` shows such frames");
notice!(limiter_deep, "a frame has too many VLAN tags or extension headers; `limiter capture` shows such frames");
