//! Frames whose headers lie outside the linear part, where mlx5 puts them at a jumbo MTU.

use limiter_tests::packet::{Extension::*, Packet};

use crate::cases::{
    random::mutant,
    rig::{Fate, Rig, from, ip, source},
};

#[test]
fn a_short_linear_part_changes_no_verdict_and_no_reset() {
    const RULES: [&str; 3] = [
        "match = 'udp/53'; rate = '3/min'",
        "payload = 'ff ?? 54'; rate = '0/s'",
        "match = 'tcp'; rate = '2/min'; action = 'reject'",
    ];
    let (whole, split) = (Rig::new(&RULES), Rig::new(&RULES));
    // Which orphan fragments share an allowance depends on this.
    [&whole, &split].iter().for_each(|rig| rig.engine.kernel.key_fragments([1, 0x9e37_79b9_7f4a_7c15]).unwrap());
    let v6 = ip("2001:db8:1::1");
    let forms = [
        from(1).payload(900),
        Packet::tcp(source(4), 80).data(&[0xff, 0, 0x54, 0, 0, 0, 0, 0, 0]),
        from(2).vlans(4).options(10),
        Packet::udp(v6, 53).extensions(&[HopByHop, Routing, Authentication]),
        Packet::syn(source(3), 80).vlans(1),
        Packet::syn(v6, 80).extensions(&[DestinationOptions]).payload(100),
    ];
    let mut random = fastrand::Rng::with_seed(13);
    // An Ethernet header is the least that a test run leaves there.
    let cuts = |frame: Vec<u8>| (14..frame.len().min(120)).map(move |linear| (frame.clone(), linear));
    let mut frames: Vec<_> = forms.iter().map(Packet::bytes).flat_map(cuts).collect();
    for frame in (0..3000).map(|_| mutant(&mut random)).collect::<Vec<_>>() {
        frames.push((frame.clone(), random.usize(14..=frame.len())));
    }
    for (frame, linear) in frames {
        assert_eq!(split.engine.judge_split(&frame, linear), whole.engine.judge(&frame), "{linear} of {frame:02x?}");
    }
    assert_eq!(split.engine.totals(), whole.engine.totals());
    assert!(split.counted("limited") > 100 && split.counted("rejected") > 100);
}

#[test]
fn ports_behind_long_extension_headers_are_read_from_a_later_buffer() {
    let mut rig = Rig::new(&["match = 'udp/53'; rate = '2/min'"]);
    let mut frame = Packet::udp(ip("2001:db8:1::1"), 53).extensions(&[DestinationOptions; 8]).bytes();
    // Each grows from 8 bytes to 2,048, the most there can be.
    for start in (0..8).rev().map(|number| 54 + 8 * number) {
        frame[start + 1] = 255;
        frame.splice(start + 8..start + 8, [0; 2040]);
    }
    let length = (frame.len() as u16 - 54).to_be_bytes();
    frame[18..20].copy_from_slice(&length);
    assert_eq!([(); 3].map(|()| rig.fate(&frame)), [Fate::Pass, Fate::Pass, Fate::Drop]);
    assert_eq!(rig.counted("limited"), 1);
}
