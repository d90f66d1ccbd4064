//! The [`Subprograms`] as global functions.
//!
//! A global function takes scalars and pointers that may be null, and returns an integer. Linux 6.1 verifies one even
//! when nothing calls it, so each begins by asking whether its feature is on.

use limiter_ebpf::{
    abi::{features::Features, policy::Step, verdict::RuleId},
    algorithms::share::Share,
    env::{Env, Subprograms},
    net::packet::Packet,
    stages::{
        bans,
        limits::{self, RuleView},
    },
};

use crate::maps::{MAPS, Maps};

/// A global function returns this for `None`.
pub const NONE: u64 = u64::MAX;

#[inline(always)]
pub fn returned(value: u64) -> Option<u64> {
    (value != NONE).then_some(value)
}

/// Gives a global function its packet, if the policy has the function's feature.
#[inline(always)]
pub fn when<'a>(feature: Features, packet: *const Packet) -> Option<&'a Packet> {
    // SAFETY: the verifier lets a caller pass only null or a whole packet, which outlives the call.
    unsafe { packet.as_ref() }.filter(|_| MAPS.has(feature))
}

impl<const COMPILED: u32> Subprograms for Maps<COMPILED> {
    #[inline(always)]
    fn shed_early(&self, packet: &Packet, first: Step) -> Option<RuleId> {
        returned(limiter_shed(packet, first.0)).map(|id| RuleId(id as u32))
    }

    #[inline(always)]
    fn fleet_share(&self, packet: &Packet, id: RuleId, counts: bool) -> Option<Share> {
        returned(limiter_share(packet, id.0, counts.into())).map(Share::of_parts)
    }

    #[inline(always)]
    fn charge(&self, packet: &Packet, id: RuleId, share: Share) -> Option<bool> {
        returned(limiter_charge(packet, id.0, share.parts())).map(|fits| fits != 0)
    }

    #[inline(always)]
    fn refund(&self, packet: &Packet, id: RuleId, share: Share) {
        limiter_refund(packet, id.0, share.parts());
    }

    #[inline(always)]
    fn strike(&self, packet: &Packet, id: RuleId) {
        limiter_strike(packet, id.0);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_shed(packet: *const Packet, first: u64) -> u64 {
    let total = when(Features::SHEDDING, packet).and_then(|packet| limits::shed_early(&MAPS, packet, Step(first)));
    total.map_or(NONE, |id| id.0.into())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_share(packet: *const Packet, id: u32, counts: u32) -> u64 {
    let share = |packet| limits::fleet_share(&MAPS, packet, RuleId(id), counts != 0);
    when(Features::FLEET, packet).and_then(share).map_or(NONE, Share::parts)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_charge(packet: *const Packet, id: u32, share: u64) -> u64 {
    let charge = |packet| RuleView::new(&MAPS, RuleId(id))?.charge(packet, Share::of_parts(share));
    when(Features::CHAINS, packet).and_then(charge).map_or(NONE, u64::from)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_refund(packet: *const Packet, id: u32, share: u64) -> u32 {
    let refund = |packet| RuleView::new(&MAPS, RuleId(id))?.refund(packet, Share::of_parts(share));
    when(Features::CHAINS, packet).and_then(refund).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_strike(packet: *const Packet, id: u32) -> u32 {
    when(Features::STRIKES, packet).and_then(|packet| bans::strike(&MAPS, packet, RuleId(id))).is_some().into()
}
