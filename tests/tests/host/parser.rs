use bytemuck::bytes_of;
use limiter::sim::simulator::HostFrame;
use limiter_ebpf::net::{packet::Packet, parse};

use crate::cases::random::mutant;

#[test]
fn what_the_short_cut_accepts_the_full_parser_reads_alike() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..200_000 {
        let mut bytes = mutant(&mut random);
        let frame = HostFrame::ethernet(&mut bytes);
        let mut full = Packet::blank();
        let outcome = parse::any(&frame, &mut full);
        if let Some(short) = parse::plain(&frame) {
            assert!(outcome.is_ok() && bytes_of(&short) == bytes_of(&full), "{bytes:02x?}");
            accepted += 1;
        }
    }
    assert!((20_000..180_000).contains(&accepted), "{accepted}");
}
