//! The entry points. The maps are in `kernel`, and the frame in `frame`.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod buffers;
mod calls;
mod frame;
mod kernel;
mod sampler;
mod sockets;

use aya_ebpf::{
    bindings::{xdp_action, xdp_md},
    macros::xdp,
    programs::XdpContext,
};
use aya_log_ebpf::debug;
use limiter_ebpf::{
    Env,
    abi::counters::Reason,
    algorithms::gcra::Bucket,
    base::time::{Moment, Nanos},
    net::frame::Frame,
    pipeline,
};

use crate::{
    frame::XdpFrame,
    kernel::{KERNEL, Maps, settings},
};

#[xdp(frags)]
fn limiter(context: XdpContext) -> u32 {
    if settings().lean.on() { act(&Maps::<true>, &context) } else { act(&KERNEL, &context) }
}

#[inline(always)]
fn act(env: &impl Env, context: &XdpContext) -> u32 {
    match pipeline::judge(env, &mut XdpFrame(context.ctx)).reason {
        reason if reason.passes() => xdp_action::XDP_PASS,
        Reason::Rejected => xdp_action::XDP_TX,
        reason @ (Reason::Malformed | Reason::TooDeep) if env.settings().diagnostics.on() => {
            limiter_notice(context.ctx, reason as u32);
            xdp_action::XDP_DROP
        }
        _ => xdp_action::XDP_DROP,
    }
}

/// Never attached. The daemon test-runs it to read the kernel's clocks, which its own may be offset from.
#[xdp]
fn limiter_clocks(context: XdpContext) -> u32 {
    let moment = Moment { coarse: KERNEL.coarse_now(), fine: KERNEL.fine_now() };
    XdpFrame(context.ctx).write::<{ size_of::<Moment>() }>(0, bytemuck::cast_ref(&moment));
    xdp_action::XDP_PASS
}

/// Describes, at most once a second, a frame that was dropped for its shape. tcpdump cannot see those.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_notice(context: *mut xdp_md, reason: u32) -> u32 {
    const BUDGET: Bucket = Bucket::every(Nanos::SECOND, 1);
    let shared = KERNEL.shared().filter(|_| settings().diagnostics.on());
    let due = shared.is_some_and(|shared| BUDGET.admit(&shared.notices, KERNEL.coarse_now()));
    if due {
        let (length, context) = (XdpFrame(context).length(), XdpContext::new(context));
        let interface = context.ingress_ifindex();
        if reason == Reason::TooDeep as u32 {
            debug!(&context, target: "limiter", "interface {}: a frame of {} bytes has too many VLAN tags or extension headers", interface, length);
        } else {
            debug!(&context, target: "limiter", "interface {}: {} bytes are malformed", interface, length);
        }
    }
    due.into()
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier rejects the endless loop, so a program that could panic does not load.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
