//! The template from which the daemon specialises a program for each policy. It is never loaded as it is.
//!
//! It has the whole pipeline inlined, so the packet is in registers. For the few subprograms that it shares with the
//! general program, the packet is read again into memory.

use limiter_ebpf::{
    abi::verdict::{RuleId, Verdict},
    env::{Context, Env},
    net::{
        answer::{Challenge, dns},
        flow::Flow,
        frame::{Frame, Header},
        packet::{FlowState, Packet},
        parse,
    },
    pipeline::InliningEnv,
};

use crate::{
    frame::{HookFrame, RawContext},
    maps::{self, MAPS, Maps},
    sampler,
};

pub const TEMPLATE: Maps<true> = Maps;

impl InliningEnv for Maps<true> {}

/// A frame that [`parse::plain`] accepts, and whose packet therefore lies in the linear part.
pub struct PlainFrame(pub HookFrame);

impl PlainFrame {
    /// Gives the packet in memory, with what the stages have since changed in it.
    #[inline(always)]
    fn stored<'a>(&self, packet: &Packet) -> Option<&'a Packet> {
        (limiter_store(self.0.0) != 0).then_some(())?;
        // SAFETY: that call has filled the storage, and nothing else uses it in this program.
        let stored = unsafe { maps::packet_storage()?.assume_init_mut() };
        (stored.selector, stored.flags, stored.state) = (packet.selector, packet.flags, packet.state);
        Some(stored)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_store(context: *mut RawContext) -> u32 {
    // SAFETY: the caller has no other use for the storage.
    let store = |packet| unsafe { maps::packet_storage() }.map(|storage| _ = storage.write(packet));
    parse::plain(&HookFrame(context)).and_then(store).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_started(context: *mut RawContext) -> u32 {
    let has_started = |packet| MAPS.tracker().has_started(Flow::by_ports(&packet), MAPS.flow_time());
    parse::plain(&HookFrame(context)).is_some_and(has_started).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_socket(context: *mut RawContext) -> u32 {
    let frame = HookFrame(context);
    parse::plain(&frame).and_then(|packet| frame.state_by_socket(&packet)).unwrap_or(FlowState::INVALID).0.into()
}

impl Frame for PlainFrame {
    #[inline(always)]
    fn linear<T: Header>(&self, offset: usize) -> Option<&T> {
        self.0.linear(offset)
    }

    #[inline(always)]
    fn has_linear(&self, length: usize) -> bool {
        self.0.has_linear(length)
    }

    #[inline(always)]
    fn length(&self) -> usize {
        self.0.length()
    }

    #[inline(always)]
    fn is_bare(&self) -> bool {
        self.0.is_bare()
    }

    #[inline(always)]
    fn write<const N: usize>(&mut self, offset: usize, bytes: &[u8; N]) -> Option<()> {
        self.0.write(offset, bytes)
    }

    #[inline(always)]
    fn truncate(&mut self, length: usize) -> Option<()> {
        self.0.truncate(length)
    }
}

impl Context for PlainFrame {
    #[inline(always)]
    fn reset(&mut self, env: &impl Env, packet: &Packet) -> bool {
        self.stored(packet).is_some_and(|packet| self.0.reset(env, packet))
    }

    #[inline(always)]
    fn prepare_challenge(&self, packet: &Packet) -> Option<Challenge> {
        match packet.selector.is_syn() {
            true => self.0.prepare_challenge(self.stored(packet)?),
            false => dns::is_query(self, packet).then_some(Challenge::TRUNCATION),
        }
    }

    #[inline(always)]
    fn challenge(&mut self, packet: &Packet, challenge: Challenge) -> bool {
        self.stored(packet).is_some_and(|packet| self.0.challenge(packet, challenge))
    }

    #[inline(always)]
    fn is_reply<E: Env>(&self, _: &E, _: &Packet) -> bool {
        limiter_started(self.0.0) != 0
    }

    #[inline(always)]
    fn state(&self, env: &impl Env, packet: &Packet) -> FlowState {
        let tracker = env.tracker();
        match tracker.state_of(&tracker.key(Flow::by_ports(packet)), self, packet, env.flow_time()) {
            FlowState::INVALID => FlowState(limiter_socket(self.0.0) as u8),
            state => state,
        }
    }

    #[inline(always)]
    fn is_local(&self) -> bool {
        self.0.is_local()
    }

    #[inline(always)]
    fn fits_caps(&self, packet: &Packet, id: RuleId) -> Option<bool> {
        self.0.fits_caps(self.stored(packet)?, id)
    }

    #[inline(always)]
    fn sample<E: Env>(&self, _: &E, packet: &Packet, verdict: Verdict) {
        sampler::offer(&self.0, verdict, || self.stored(packet));
    }
}
