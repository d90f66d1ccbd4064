//! Reads the packet, and settles the frames that meet no rule.

use core::mem::MaybeUninit;

use super::Flow;
use crate::{
    abi::verdict::Verdict,
    env::{Context, Env},
    net::{packet::Packet, parse, tunnel::Direction},
};

/// Reads the packet into `storage`. If that gives a verdict, only the packet's length is known.
#[inline(always)]
pub fn run<'a>(env: &impl Env, frame: &impl Context, storage: &'a mut MaybeUninit<Packet>) -> (&'a mut Packet, Flow) {
    if let Some(packet) = parse::plain(frame) {
        return (storage.write(packet), Flow::Continue(()));
    }
    let packet = storage.write(Packet::blank());
    let parsed = frame.parse_inner(&env.settings().tunnel_peers, Direction::Incoming, packet);
    (packet, parsed.map_or_else(|unparsed| Flow::Break(Verdict::of(unparsed.into())), Flow::Continue))
}
