//! What the pipeline can do with a frame in the kernel.

use limiter_ebpf::{
    abi::{
        features::Features,
        verdict::{RuleId, Verdict},
    },
    env::{Context, Env},
    net::{
        answer::{Challenge, dns, tcp},
        packet::{FlowState, Packet},
        parse::{self, Unparsed},
        tunnel::{self, Direction, Peers},
    },
};

use crate::{
    buffers::LOOPBACK,
    caps,
    frame::{HookFrame, RawContext},
    maps::{MAPS, settings},
    sampler,
    sockets::limiter_state,
    subprograms::{NONE, returned, when},
};

impl Context for HookFrame {
    #[inline(always)]
    fn parse(&self, packet: &mut Packet) -> Result<(), Unparsed> {
        outcome(limiter_parse(self.0, packet))
    }

    #[inline(always)]
    fn decapsulate(&self, _: &Peers, direction: Direction, packet: &mut Packet) -> Result<(), Unparsed> {
        outcome(limiter_inner(self.0, packet, (direction == Direction::Outgoing).into()))
    }

    #[inline(always)]
    fn judges(&self, may_be_delayed: bool) -> bool {
        self.is_for_this_hook(may_be_delayed)
    }

    #[inline(always)]
    fn split(&self, packet: &mut Packet) {
        if self.segment_size() != 0 {
            limiter_split(self.0, packet);
        }
    }

    #[inline(always)]
    fn reset(&mut self, _: &impl Env, packet: &Packet) -> bool {
        limiter_reset(self.0, packet) != 0
    }

    #[inline(always)]
    fn prepare_challenge(&self, packet: &Packet) -> Option<Challenge> {
        returned(limiter_prepare(self.0, packet)).map(Challenge)
    }

    #[inline(always)]
    fn challenge(&mut self, packet: &Packet, challenge: Challenge) -> bool {
        limiter_challenge(self.0, packet, challenge.0) != 0
    }

    #[inline(always)]
    fn is_reply<E: Env>(&self, _: &E, packet: &Packet) -> bool {
        limiter_reply(self.0, packet) != 0
    }

    #[inline(always)]
    fn state(&self, _: &impl Env, packet: &Packet) -> FlowState {
        FlowState(limiter_state(self.0, packet) as u8)
    }

    #[inline(always)]
    fn is_local(&self) -> bool {
        self.interface() == LOOPBACK
    }

    #[inline(always)]
    fn fits_caps(&self, packet: &Packet, id: RuleId) -> Option<bool> {
        caps::fits(self, packet, id)
    }

    #[inline(always)]
    fn sample<E: Env>(&self, _: &E, packet: &Packet, verdict: Verdict) {
        sampler::offer(self, verdict, || Some(packet));
    }
}

/// No [`Unparsed`] has this number.
const PARSED: u32 = 0;

#[inline(always)]
fn outcome(code: u32) -> Result<(), Unparsed> {
    if code == PARSED { Ok(()) } else { Unparsed::from_repr(code).map_or(Ok(()), Err) }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_inner(context: *mut RawContext, packet: *mut Packet, is_outgoing: u32) -> u32 {
    let peers = &settings().tunnel_peers;
    // SAFETY: the verifier lets a caller pass only null or a whole packet.
    let Some(packet) = unsafe { packet.as_mut() }.filter(|_| !peers.is_empty()) else { return PARSED };
    let direction = if is_outgoing != 0 { Direction::Outgoing } else { Direction::Incoming };
    tunnel::decapsulate(&HookFrame(context), peers, direction, packet)
        .map_or_else(|unparsed| unparsed as u32, |()| PARSED)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_split(context: *mut RawContext, packet: *mut Packet) -> u32 {
    let frame = HookFrame(context);
    // SAFETY: the verifier lets a caller pass only null or a whole packet.
    unsafe { packet.as_mut() }.and_then(|packet| packet.split(&frame, frame.segment_size())).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_parse(context: *mut RawContext, packet: *mut Packet) -> u32 {
    // SAFETY: the verifier lets a caller pass only null or a whole packet.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return Unparsed::NotIp as u32 };
    parse::any(&HookFrame(context), packet).map_or_else(|unparsed| unparsed as u32, |()| PARSED)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_reset(context: *mut RawContext, packet: *const Packet) -> u32 {
    let within_budget = || MAPS.shared().resets.admit(MAPS.coarse_now());
    let rewrite = |packet| tcp::reset(&mut HookFrame(context), packet, within_budget);
    when(Features::RESET, packet).and_then(rewrite).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_prepare(context: *mut RawContext, packet: *const Packet) -> u64 {
    let frame = HookFrame(context);
    let prepare = |packet: &Packet| match packet.selector.is_syn() {
        true => frame.make_cookie(packet),
        false => dns::is_query(&frame, packet).then_some(Challenge::TRUNCATION),
    };
    when(Features::CHALLENGES, packet).and_then(prepare).map_or(NONE, |challenge| challenge.0)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_challenge(context: *mut RawContext, packet: *const Packet, challenge: u64) -> u32 {
    let write = |packet| Challenge(challenge).write(&mut HookFrame(context), packet);
    when(Features::CHALLENGES, packet).and_then(write).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_reply(context: *mut RawContext, packet: *const Packet) -> u32 {
    let is_reply = |packet| MAPS.tracker().is_reply(&HookFrame(context), packet, MAPS.flow_time());
    when(Features::FLOWS, packet).is_some_and(is_reply).into()
}
