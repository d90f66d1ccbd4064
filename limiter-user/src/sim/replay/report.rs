//! What `limiter replay` reports. Its JSON form is part of the interface.

use serde::Serialize;

use crate::{api::status::Status, types::addresses::AddressRange};

#[derive(Serialize)]
pub struct ReplayReport {
    /// Its rates are averages over the capture, and its bans and attacks are all that there were.
    #[serde(flatten)]
    pub status: Status,
    pub capture: CaptureSummary,
    pub rates: Vec<RuleRates>,
    /// The sources with the most packets dropped, and then the heaviest.
    pub sources: Vec<SourceReport>,
}

#[derive(Default, Serialize)]
pub struct CaptureSummary {
    pub packets: u64,
    pub seconds: f64,
    /// These three kinds are not judged: sent by the capturing host, for another destination, or cut before the ports.
    pub outgoing: u64,
    pub elsewhere: u64,
    pub clipped: u64,
    /// Nor are further copies of a packet, from the devices stacked above the one that it arrived on.
    pub copies: u64,
    /// Packets that are judged although they may be such copies, as the capture does not name its devices.
    pub possible_copies: u64,
    /// Packets that were recorded more than a second before an earlier one, and are taken to come with it.
    pub out_of_order: u64,
    /// This is why the end of the file was not read.
    pub damage: Option<String>,
}

/// What was offered to a rule in one window by one source, or by whatever else the rule counts by.
#[derive(Serialize)]
pub struct RuleRates {
    pub rule: String,
    /// The rule's period, or one if that is shorter.
    pub window_seconds: f64,
    pub unit: &'static str,
    pub peak: u64,
    pub p99: u64,
    pub estimated: bool,
}

#[derive(Serialize)]
pub struct SourceReport {
    pub address: AddressRange,
    pub passed: u64,
    pub dropped: u64,
    /// The rule, or else the reason, of its last drop.
    pub dropped_by: Option<String>,
    /// It was forgotten for a while, so the counts may be too low.
    pub estimated: bool,
}
