use limiter::compile::Target;

use super::rig::{Rig, from, ms, rules};

#[test]
fn a_sliding_window_has_no_seam() {
    let mut rig = Rig::new(&["rate = '5/s'; algorithm = 'sliding-window'"]);
    assert_eq!(rig.at(ms(950)).burst(&from(1), 5), 5);
    assert_eq!(rig.at(ms(1050)).burst(&from(1), 5), 0);
    assert_eq!(rig.at(ms(2000)).burst(&from(1), 9), 5, "refusals were not counted");
}

#[test]
fn a_packet_counts_in_its_cell_until_that_has_left_the_window() {
    let mut rig = Rig::new(&["rate = '100/min'; algorithm = 'sliding-window'; cells = 6"]);
    assert_eq!(rig.at(ms(35_000)).burst(&from(1), 60), 60);
    assert_eq!(rig.at(ms(40_000)).burst(&from(1), 60), 40);
    assert_eq!(rig.at(ms(99_999)).burst(&from(1), 100), 0);
    assert_eq!(rig.at(ms(100_000)).burst(&from(1), 100), 60);
    assert_eq!(rig.at(ms(110_000)).burst(&from(1), 100), 40);
}

#[test]
fn no_span_of_a_sliding_window_holds_more_than_its_limit() {
    let mut random = fastrand::Rng::with_seed(7);
    for (period, cells, tick) in [(60_000, 6, 0), (1000, 10, 4), (1000, 1, 4), (500, 100, 4)] {
        let keys = format!("rate = '100/{period}ms'; algorithm = 'sliding-window'; cells = {cells}");
        let mut rig = Rig::with(&rules(&[&keys]), Target { tick: ms(tick), ..Target::default() });
        let (mut time, mut passes) = (0, Vec::new());
        for _ in 0..5000 {
            time += if random.u32(..200) == 0 { random.u64(..period) } else { random.u64(..=period / 200) };
            passes.extend(rig.at(ms(time)).passes(&from(1)).then_some(time));
        }
        assert!(passes.len() > 1000, "{keys}: only {} passed", passes.len());
        assert!(passes.windows(101).all(|span| span[100] - span[0] >= period), "{keys}");
    }
}

#[test]
fn a_fixed_window_starts_with_its_first_packet() {
    let mut rig = Rig::new(&["rate = '100/s'; algorithm = 'fixed-window'"]);
    assert_eq!([300, 1299, 1300].map(|time| rig.at(ms(time)).burst(&from(1), 150)), [100, 0, 100]);
}

#[test]
fn a_fixed_window_admits_twice_its_limit_across_its_seam() {
    let mut rig = Rig::new(&["rate = '5/s'; algorithm = 'fixed-window'"]);
    assert_eq!(rig.trace(&from(1), &[0, 900, 900, 900, 900, 1100, 1100, 1100, 1100, 1100, 1100]), "PPPPPPPPPPD");
}

#[test]
fn a_client_that_returns_after_as_many_cells_as_fit_24_or_32_bits_loses_nothing() {
    for (algorithm, cell) in [("fixed-window", 1), ("sliding-window", 100)] {
        for power in [24, 32] {
            let mut rig = Rig::new(&[&format!("rate = '100/s'; algorithm = '{algorithm}'")]);
            assert_eq!(rig.burst(&from(1), 101), 100);
            // From 3.7 s before the cell numbers would be the same again.
            let times: Vec<_> = (0..250).map(|n| (cell << power) - 3716 + 20 * n).collect();
            assert_eq!(rig.trace(&from(1), &times), "P".repeat(250), "{algorithm}, 2^{power}");
        }
    }
}
