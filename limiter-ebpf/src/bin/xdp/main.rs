//! The entry points. The maps are in `kernel`, and the frame in `frame`.
#![no_std]
#![no_main]

mod frame;
mod kernel;

use aya_ebpf::{
    bindings::{xdp_action, xdp_md},
    macros::xdp,
    programs::XdpContext,
};
use aya_log_ebpf::warn;
use limiter_ebpf::{
    Machine,
    bucket::Bucket,
    clock::{Moment, Nanos},
    counters::Reason,
    packet::{Frame, MAX_EXTENSIONS},
    reset::Reply,
    verdict,
};

use crate::{frame::XdpFrame, kernel::Kernel};

#[xdp(frags)]
fn limiter(context: XdpContext) -> u32 {
    match verdict::judge(&Kernel, &mut XdpFrame(context.ctx)).reason {
        reason if reason.passes() => xdp_action::XDP_PASS,
        Reason::Rejected => xdp_action::XDP_TX,
        Reason::TooDeep => {
            limiter_notice(context.ctx);
            xdp_action::XDP_DROP
        }
        _ => xdp_action::XDP_DROP,
    }
}

/// Never attached. The daemon test-runs it to read the kernel's clocks, which its own may be offset from.
#[xdp]
fn limiter_clocks(context: XdpContext) -> u32 {
    let moment = Moment { coarse: Kernel.coarse_now(), fine: Kernel.fine_now() };
    XdpFrame(context.ctx).write::<{ size_of::<Moment>() }>(0, &bytemuck::cast(moment));
    xdp_action::XDP_PASS
}

/// Logs, at most once a minute, the one kind of drop that hits well-formed packets and that no rule asked for.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_notice(context: *mut xdp_md) -> u32 {
    const BUDGET: Bucket = Bucket::every(60 * Nanos::SECOND, 1);
    let due = Kernel.shared().is_some_and(|shared| BUDGET.admit(&shared.notices, Kernel.coarse_now()));
    if due {
        let length = XdpFrame(context).length();
        warn!(
            &XdpContext::new(context),
            "dropped a frame of {} bytes whose ports lie deeper than is parsed ({} IPv6 extension headers)",
            length,
            MAX_EXTENSIONS
        );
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
