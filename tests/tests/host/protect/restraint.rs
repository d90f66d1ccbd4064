//! Traffic that is no attack, and floods that try to get real clients dropped.

use fastrand::Rng;
use limiter_tests::{
    attacks::{TCP_PORT, UDP_PORT, request, spoofed},
    floods::poisson,
    packet::{ACK, Packet, SYN},
};

use super::{Capture, Label, client};

#[test]
fn a_tenfold_crowd_is_left_alone() {
    for (has_both_directions, rate) in [(true, 300.0), (false, 1000.0), (true, 3000.0)] {
        let outcome =
            Capture::new(has_both_directions).clients(rate, 0.0, 10.0).clients(10.0 * rate, 10.0, 14.0).replay("");
        assert!(outcome.attacks.is_empty() && outcome.real == 1.0, "{rate}: {outcome:?}");
    }
}

#[test]
fn a_crowd_whose_requests_have_a_later_time_in_them_is_left_alone() {
    let mut capture = Capture::new(true);
    for (rate, start, end) in [(400.0, 0.0, 10.0), (4000.0, 10.0, 14.0)] {
        for time in poisson(&mut capture.random, rate, start, end) {
            let payload = [&b"ping"[..], &(start as u64).to_be_bytes()].concat();
            let packet = Packet::udp(client(capture.random.u32(..rate as u32)), UDP_PORT).data(&payload);
            capture.exchange(time, &packet, &packet.reversed());
        }
    }
    assert!(capture.replay("").attacks.is_empty());
}

#[test]
fn large_uploads_and_downloads_are_left_alone() {
    for has_both_directions in [true, false] {
        let mut capture = Capture::new(has_both_directions);
        let (upload, download) = (Packet::syn(client(1), TCP_PORT), Packet::tcp(client(2), 50_000).source_port(443));
        capture.exchange(10.0, &upload, &upload.reversed().flags(SYN | ACK).seq(7000));
        capture.exchange(10.0, &download.clone().flags(SYN | ACK), &download.reversed().flags(SYN));
        for time in poisson(&mut capture.random, 8000.0, 10.1, 13.0) {
            capture.add(time, upload.clone().flags(ACK).acknowledging(7001).payload(1400).bytes(), Label::Real);
            capture.add(time, download.clone().payload(1400).bytes(), Label::Real);
            let sealed = Packet::udp(client(3), UDP_PORT).data(&capture.random.u128(..).to_be_bytes().repeat(80));
            capture.exchange(time, &sealed, &sealed.reversed().payload(30));
        }
        let outcome = capture.clients(200.0, 0.0, 13.0).replay("");
        assert!(outcome.attacks.is_empty(), "{outcome:?}");
    }
}

#[test]
fn no_flood_steers_it_into_dropping_real_clients() {
    fn lookalike(random: &mut Rng) -> Packet {
        Packet::udp(spoofed(random, false), UDP_PORT).source_port(random.u16(32_768..)).data(&request(random))
    }
    let floods: [fn(&mut Rng) -> Packet; 6] = [
        lookalike,
        |random| lookalike(random).ttl(77),
        |random| lookalike(random).data(b"GAME\x02 is a kind of request"),
        |random| Packet::udp(client(97), UDP_PORT).source_port(32_768 | 97).data(&request(random)),
        |random| {
            Packet::udp(client(random.u32(..256)), UDP_PORT).source_port(random.u16(32_768..)).data(&request(random))
        },
        |random| Packet::syn(client(random.u32(..1 << 17)), TCP_PORT).source_port(random.u16(..32_768)).payload(20),
    ];
    for (number, flood) in floods.into_iter().enumerate() {
        let outcome = Capture::new(true).clients(200.0, 0.0, 15.0).flood(6000.0, 10.0, 15.0, flood).replay("");
        assert!(outcome.real >= 0.998, "{number}: {outcome:?}");
    }
}
