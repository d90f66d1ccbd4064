//! The benchmark's programs: one that makes the traffic, and two to compare the limiter with.
//!
//! All are `xdp.frags`, as the limiter is, since a tail call cannot cross from one kind to the other.
#![no_std]
#![no_main]

mod textbook;
mod traffic;

use aya_ebpf::{
    bindings::xdp_action,
    macros::{map, xdp},
    maps::ProgramArray,
    programs::XdpContext,
};

/// Holds the program being measured.
#[map]
static SUBJECT: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// A test run repeats one packet. This makes it a new one each time, and hands it to the subject.
#[xdp(frags)]
fn front(context: XdpContext) -> u32 {
    if traffic::vary(&context).is_some() {
        // SAFETY: nothing here needs to be dropped, so the call need not return.
        unsafe { SUBJECT.tail_call(&context, 0) };
    }
    xdp_action::XDP_ABORTED
}

#[xdp(frags)]
fn drop_everything(_context: XdpContext) -> u32 {
    xdp_action::XDP_DROP
}

#[xdp(frags)]
fn textbook(context: XdpContext) -> u32 {
    match textbook::admits(&context) {
        Some(false) => xdp_action::XDP_DROP,
        Some(true) | None => xdp_action::XDP_PASS,
    }
}

/// Points at the `T` that is `offset` bytes into the packet, if the packet is long enough.
#[inline(always)]
fn at<T>(context: &XdpContext, offset: usize) -> Option<*mut T> {
    let start = context.data() + offset;
    (start + size_of::<T>() <= context.data_end()).then_some(start as *mut T)
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
