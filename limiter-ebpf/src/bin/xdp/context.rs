//! What the pipeline can do with a frame at the XDP hook.

use aya_ebpf::bindings::xdp_md;
use limiter_ebpf::{
    abi::{
        features::Features,
        verdict::{RuleId, Verdict},
    },
    env::{Context, Env},
    net::{
        packet::Packet,
        parse::{self, Unparsed},
        reset,
    },
};

use crate::{
    frame::{LOOPBACK, XdpFrame},
    maps::MAPS,
    sampler::limiter_sample,
    sockets,
    subprograms::when,
};

impl Context for XdpFrame {
    #[inline(always)]
    fn parse(&self, packet: &mut Packet) -> Result<(), Unparsed> {
        let code = limiter_parse(self.0, packet);
        if code == PARSED { Ok(()) } else { Unparsed::from_repr(code).map_or(Ok(()), Err) }
    }

    #[inline(always)]
    fn reset(&mut self, _: &impl Env, packet: &Packet) -> bool {
        limiter_reset(self.0, packet) != 0
    }

    #[inline(always)]
    fn is_local(&self) -> bool {
        self.context().ingress_ifindex() as u32 == LOOPBACK
    }

    #[inline(always)]
    fn fits_caps(&self, packet: &Packet, id: RuleId) -> Option<bool> {
        sockets::fits_caps(self, packet, id)
    }

    #[inline(always)]
    fn sample(&self, packet: &Packet, verdict: Verdict) {
        limiter_sample(self.0, packet, verdict.reason as u32, verdict.refuser().unwrap_or(RuleId::NONE).0);
    }
}

/// No [`Unparsed`] has this number.
const PARSED: u32 = 0;

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_parse(context: *mut xdp_md, packet: *mut Packet) -> u32 {
    // SAFETY: the verifier lets a caller pass only null or a whole packet.
    let Some(packet) = (unsafe { packet.as_mut() }) else { return Unparsed::NotIp as u32 };
    parse::any(&XdpFrame(context), packet).map_or_else(|unparsed| unparsed as u32, |()| PARSED)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_reset(context: *mut xdp_md, packet: *const Packet) -> u32 {
    let within_budget = || MAPS.shared().resets.admit(MAPS.coarse_now());
    let rewrite = |packet| reset::rewrite(&mut XdpFrame(context), packet, within_budget);
    when(Features::RESET, packet).and_then(rewrite).is_some().into()
}
