//! Which tests the guest runs.

/// The veth tests that every run includes.
const QUICK: [&str; 2] = ["smoke::", "largest::"];

/// The veth tests that a guest cannot run, by module or name, and why.
pub const LEFT_OUT: &[(&str, &str)] = &[
    ("package::", "it installs over a copy of a whole Debian system, and the guest has only a few programs"),
    ("fail2ban::", "the guest has no Python"),
    ("metrics::prometheus_", "the guest has no Prometheus"),
    ("fleet::limits::a_total_follows_", "the guest has no nftables to cut a host off with"),
    ("fleet::limits::a_total_holds_while_", "an emulated guest cannot keep up a steady load on three hosts"),
    ("fleet::limits::a_source_earns_", "an emulated guest cannot keep up a steady load on three hosts"),
    ("fleet::sanctions::hosts_agree_after_a_partition_", "the guest has no nftables to cut a host off with"),
    ("fleet::sanctions::hosts_whose_clocks_differ_", "the guest has no libfaketime"),
    ("bulkheads::a_burst_of_handshakes_", "an emulated kernel takes more than a place's 2 ms to act on a segment"),
    ("control::clients_that_stall_", "emulated, 300 large answers take as long as the time-out that it tests against"),
    ("clocks::", "the guest has no libfaketime"),
];

#[derive(Default, clap::Args)]
pub struct Selection {
    /// Run the whole veth tier, and not only its brief runs
    #[arg(long)]
    all: bool,
    /// Run only the tests, of either tier, whose names contain one of these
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

    pub fn includes(&self, tier: &str, test: &str) -> bool {
        match self.filters.as_slice() {
            [] => self.all || tier == "kernel" || QUICK.iter().any(|start| test.starts_with(start)),
            filters => filters.iter().any(|filter| test.contains(filter)),
        }
    }
}
