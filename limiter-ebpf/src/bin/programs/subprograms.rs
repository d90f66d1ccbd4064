//! The [`Subprograms`] as global functions.
//!
//! A global function takes scalars and pointers that may be null, and returns an integer. Linux 6.1 verifies one even
//! when nothing calls it, so each begins by asking whether its feature is on.

use limiter_ebpf::base::verifier::rare;
use limiter_ebpf::{
    abi::{
        classifier::Step,
        features::Features,
        policy::{ListClass, Policy},
        verdict::{RuleId, Verdict},
    },
    algorithms::share::Share,
    env::{Env, FrameSubprograms, Subprograms},
    net::packet::Packet,
    stages::{
        bans, classify, fragments,
        limits::{self, RuleView},
    },
};

use crate::{
    frame::{HookFrame, RawContext},
    maps::{MAPS, Maps},
};

/// A global function returns this for `None`.
pub const NONE: u64 = u64::MAX;

#[inline(always)]
pub fn returned(value: u64) -> Option<u64> {
    (value != NONE).then_some(value)
}

/// Gives a global function its packet, if the policy has any of the function's features.
#[inline(always)]
pub fn when<'a>(feature: Features, packet: *const Packet) -> Option<&'a Packet> {
    // SAFETY: the verifier lets a caller pass only null or a whole packet, which outlives the call.
    let packet = unsafe { packet.as_ref() }?;
    if !MAPS.has(feature) {
        // The compiler would otherwise mask the pointer, which the verifier refuses.
        rare();
        return None;
    }
    Some(packet)
}

impl Subprograms for Maps<false> {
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
    fn overdraw(&self, packet: &Packet, id: RuleId, share: Share) -> Option<bool> {
        returned(limiter_overdraw(packet, id.0, share.parts())).map(|fits| fits != 0)
    }

    #[inline(always)]
    fn migrate(&self, packet: &Packet, id: RuleId) {
        limiter_migrate(packet, id.0);
    }

    #[inline(always)]
    fn presume_debt(&self, packet: &Packet, id: RuleId) {
        limiter_presume(packet, id.0);
    }

    #[inline(always)]
    fn note_fragment(&self, policy: Policy, packet: &Packet, verdict: Verdict) -> bool {
        limiter_fragment(packet, policy.0, verdict.word()) != 0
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

impl FrameSubprograms<HookFrame> for Maps<false> {
    #[inline(always)]
    fn find_datagram(&self, frame: &HookFrame, policy: Policy, packet: &mut Packet) -> Option<Verdict> {
        Verdict::from_word(limiter_datagram(frame.0, packet, policy.0))
    }

    #[inline(always)]
    fn look_up(&self, frame: &HookFrame, packet: &Packet, index: u32, class: ListClass) -> Option<u32> {
        // A failure gives an index that is out of range, which the caller finds for itself.
        Some(limiter_look_up(frame.0, packet, index, class.0))
    }

    #[inline(always)]
    fn match_group(&self, frame: &HookFrame, packet: &mut Packet, index: u32, class: ListClass) -> Option<Step> {
        returned(limiter_group(frame.0, packet, index, class.0)).map(Step)
    }

    #[inline(always)]
    fn delay(&self, frame: &HookFrame, packet: &Packet) -> bool {
        frame.is_for_this_hook(true) && limiter_delay(frame.0, packet) != 0
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_delay(context: *mut RawContext, packet: *const Packet) -> u32 {
    let frame = HookFrame(context);
    let departure = when(Features::DELAY, packet).and_then(|packet| limits::departure(&MAPS, packet));
    departure.inspect(|&departure| frame.enqueue(departure)).is_some_and(|departure| departure.wait() != 0).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_look_up(context: *mut RawContext, packet: *const Packet, index: u32, class: u32) -> u32 {
    let look_up = |packet| classify::look_up(&MAPS, &HookFrame(context), packet, index, ListClass(class));
    when(Features::SWITCHES.union(Features::GROUPS), packet).and_then(look_up).unwrap_or(u32::MAX)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_group(context: *mut RawContext, packet: *mut Packet, index: u32, class: u32) -> u64 {
    // SAFETY: the verifier lets a caller pass only null or a whole packet.
    let packet = unsafe { packet.as_mut() }.filter(|_| MAPS.has(Features::GROUPS));
    let first = |packet| classify::match_group(&MAPS, &HookFrame(context), packet, index, ListClass(class));
    packet.and_then(first).map_or(NONE, |step| step.0)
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
    when(Features::all(), packet).and_then(charge).map_or(NONE, u64::from)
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

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_overdraw(packet: *const Packet, id: u32, share: u64) -> u64 {
    let overdraw = |packet| RuleView::new(&MAPS, RuleId(id))?.overdraw(packet, Share::of_parts(share));
    when(Features::FRAGMENTS, packet).and_then(overdraw).map_or(NONE, u64::from)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_migrate(packet: *const Packet, id: u32) -> u32 {
    when(Features::all(), packet).and_then(|packet| limits::migrate(&MAPS, packet, RuleId(id))).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_presume(packet: *const Packet, id: u32) -> u32 {
    when(Features::OVERFLOW, packet).and_then(|packet| limits::presume_debt(&MAPS, packet, RuleId(id))).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_datagram(context: *mut RawContext, packet: *mut Packet, policy: u64) -> u64 {
    // SAFETY: the verifier lets a caller pass only null or a whole packet.
    let packet = unsafe { packet.as_mut() }.filter(|_| MAPS.has(Features::FRAGMENTS));
    let find = |packet| fragments::find_datagram(&MAPS, &HookFrame(context), Policy(policy), packet);
    packet.and_then(find).map_or(NONE, Verdict::word)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_fragment(packet: *const Packet, policy: u64, verdict: u64) -> u32 {
    let (Some(packet), Some(verdict)) = (when(Features::FRAGMENTS, packet), Verdict::from_word(verdict)) else {
        return 1;
    };
    fragments::note_fragment(&MAPS, Policy(policy), packet, verdict).into()
}
