//! State that has lain idle for as long as its clock takes to wrap.

use std::time::Duration;

use limiter::{
    compile,
    config::Config,
    sim::simulator::{HostFrame, Simulator},
};
use limiter_ebpf::base::time::{Moment, Nanos};

use crate::cases::rig::{from, rules};

#[test]
fn a_sweep_keeps_an_idle_bucket_from_wrapping_into_a_debt() {
    // Its clock counts in 2^-16 ns, and so wraps after 2^48 ns.
    let (config, wrap) =
        (Config::parse(&rules(&["rate = '99999989/s'; burst = 5"])).unwrap(), Duration::from_nanos(1 << 48));
    for sweeps in [false, true] {
        let simulator = Simulator::new(compile::alone(&config, &Default::default()).unwrap(), Default::default());
        let passes = |time| simulator.judge(time, &mut HostFrame::ethernet(&mut from(1).bytes())).reason.passes();
        assert!(passes(wrap));
        if sweeps {
            let later = Nanos(0).after(wrap + Duration::from_secs(3600));
            simulator.compiled().layout.sweep(simulator.memory(), || Moment { coarse: later, fine: later });
        }
        assert_eq!(passes(2 * wrap - Duration::from_secs(1)), sweeps);
    }
}
