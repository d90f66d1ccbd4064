//! Reads the packet, and settles the frames that meet no rule.

use core::mem::MaybeUninit;

use super::Flow;
use crate::{
    abi::{features::Features, verdict::Verdict},
    env::{Context, Env},
    net::{packet::Packet, parse},
};

/// Reads the packet into `storage`. If that gives a verdict, only the packet's length is known.
#[inline(always)]
pub fn run<'a, E: Env>(frame: &impl Context, storage: &'a mut MaybeUninit<Packet>) -> (&'a mut Packet, Flow) {
    // A packet that a subprogram has written cannot stay in registers.
    let in_registers = Features::WITHOUT_CALLS.contains(E::COMPILED);
    let (packet, flow) = match parse::plain(frame) {
        Some(packet) => (storage.write(packet), Flow::Continue(())),
        None => {
            let (packet, mut copy) = (storage.write(Packet::blank()), Packet::blank());
            let parsed = frame.parse(if in_registers { &mut copy } else { packet });
            if in_registers {
                *packet = copy.by_fields();
            }
            (packet, parsed.map_or_else(|unparsed| Flow::Break(Verdict::of(unparsed.into())), Flow::Continue))
        }
    };
    (packet, flow)
}
