//! The two programs at the traffic-control hooks. XDP sees no outgoing packet, so these follow this host's flows and
//! guard its calls.

use aya_ebpf::{
    EbpfContext,
    bindings::{__sk_buff, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use limiter_ebpf::{abi::features::Features, env::Env, net::packet::Packet};

use crate::{calls, maps::MAPS, skb::Buffer, subprograms::when};

#[classifier]
fn limiter_egress(context: TcContext) -> i32 {
    let mut frame = Buffer(context.as_ptr().cast());
    let Some(packet) = frame.packet() else { return TC_ACT_UNSPEC };
    limiter_transmit(frame.0, packet);
    calls::judge_syn(&mut frame, packet).unwrap_or(TC_ACT_UNSPEC)
}

#[classifier]
fn limiter_ingress(context: TcContext) -> i32 {
    let frame = Buffer(context.as_ptr().cast());
    if let Some(packet) = frame.packet() {
        limiter_receive(frame.0, packet);
        calls::count_answer(&frame, packet);
    }
    TC_ACT_UNSPEC
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_transmit(context: *mut __sk_buff, packet: *const Packet) -> u32 {
    let frame = Buffer(context);
    let transmit = |packet| MAPS.tracker().transmit(&frame, packet, frame.is_forwarded(), MAPS.flow_time());
    when(Features::FLOWS, packet).and_then(transmit).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_receive(context: *mut __sk_buff, packet: *const Packet) -> u32 {
    let receive = |packet| MAPS.tracker().receive(&Buffer(context), packet, MAPS.flow_time());
    when(Features::FLOWS, packet).map(receive).is_some().into()
}
