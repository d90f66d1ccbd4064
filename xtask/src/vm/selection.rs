//! Which tests the guest runs.

/// The tests that every run includes. Those of the kernel tier load each program, and send it each form of packet.
const QUICK: &[&str] = &[
    "agreement::",
    "cases::challenges::an_excess_query_",
    "cases::drops::",
    "cases::flows::a_segment_",
    "cases::flows::replies_",
    "cases::resets::",
    "cases::shapes::",
    "specialised::the_verifier_",
    "delay::guest::",
    "tc_mode::merged_",
    "tunnels::real_",
    "smoke::",
    "largest::the_",
    "stacked::",
    "systemd::the_manual_",
];
/// The module of the machine tier's tests.
const MACHINE: &str = "systemd::";

/// The kernel and veth tests that a guest cannot run, by module or name, and why.
pub const LEFT_OUT: &[(&str, &str)] = &[
    ("package::", "it installs over a copy of a whole Debian system, and the guest has only a few programs"),
    ("recipes::", "its floods are too fast for an emulated processor, and the guest has no DNS server"),
    ("tc_mode::beside_xdp_filter_", "the guest has no xdp-filter"),
    ("delay::a_total_", "an emulated guest cannot keep time to the millisecond"),
    ("fail2ban::", "the guest has no Python"),
    ("translations::", "it compares with this machine's nftables and iptables, and the guest has no iptables"),
    ("metrics::prometheus_", "the guest has no Prometheus"),
    ("fleet::limits::a_total_follows_", "an emulated guest cannot keep up a steady load on three hosts"),
    ("fleet::limits::a_total_holds_while_", "an emulated guest cannot keep up a steady load on three hosts"),
    ("fleet::limits::a_source_earns_", "an emulated guest cannot keep up a steady load on three hosts"),
    ("fleet::valkey::", "Debian 12 has no Valkey"),
    ("bulkheads::a_burst_of_handshakes_", "an emulated kernel takes more than a place's 2 ms to act on a segment"),
    ("control::clients_that_stall_", "emulated, 300 large answers take as long as the time-out that it tests against"),
    ("buffers::a_short_linear_part_", "a test run on these kernels cannot shorten the linear part"),
];

#[derive(Default, clap::Args)]
pub struct Selection {
    /// Run the whole of each tier, and not only its brief runs
    #[arg(long)]
    all: bool,
    /// Run only the tests, of any tier, whose names contain one of these
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
}

impl Selection {
    /// As it was given, for the guest's command line.
    pub fn words(&self) -> String {
        self.all
            .then_some("--all")
            .into_iter()
            .chain(self.filters.iter().map(String::as_str))
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub fn is_quick(&self) -> bool {
        !self.all && self.filters.is_empty()
    }

    pub fn is_machine_alone(&self) -> bool {
        !self.filters.is_empty() && self.filters.iter().all(|filter| filter.starts_with(MACHINE))
    }

    pub fn includes(&self, test: &str) -> bool {
        match self.filters.as_slice() {
            [] => self.all || QUICK.iter().any(|start| test.starts_with(start)),
            filters => filters.iter().any(|filter| test.contains(filter)),
        }
    }
}
