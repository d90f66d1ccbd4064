//! Draws the cost per packet, beside the textbook limiter's.

use crate::{
    packets::Row,
    svg::{ACCENT, Anchor, MUTED, Svg},
    workloads::Workload,
};

/// The policy that does the same job as the textbook limiter, and one that does much more.
const POLICIES: [&str; 2] = ["token bucket", "realistic policy"];

/// The drawing's measures, in pixels.
const MARGIN: f64 = 14.0;
const LEFT: f64 = 260.0;
const LONGEST: f64 = 480.0;
const TOP: f64 = 62.0;
const ROW: f64 = 42.0;
const BAR: f64 = 14.0;

pub fn shows(workload: &Workload) -> bool {
    POLICIES.contains(&workload.policy) && !workload.skewed
}

pub fn draw(rows: &[Row], machine: &str) -> String {
    let rows: Vec<_> = rows.iter().filter(|row| shows(&row.workload)).collect();
    let most = rows.iter().map(|row| row.limiter.median.max(row.textbook.median)).fold(1.0, f64::max);
    let length = |cost: f64| cost.max(0.0) / most * LONGEST;
    let (ratios, bottom) = (LEFT + LONGEST + 105.0, TOP + ROW * rows.len() as f64);

    let mut svg = Svg::new(ratios + 50.0, bottom + 58.0);
    svg.text(MARGIN, 32.0, Anchor::Start, "Nanoseconds per packet; shorter is better");
    for (at, colour, words) in [(LEFT + 270.0, ACCENT, "limiter"), (LEFT + 360.0, MUTED, "textbook limiter")] {
        svg.rectangle(at, 20.0, BAR, BAR, colour);
        svg.text(at + BAR + 6.0, 32.0, Anchor::Start, words);
    }
    svg.text(ratios, 32.0, Anchor::Middle, "ratio");
    for cost in (0..=most as usize).step_by(step(most)) {
        svg.gridline(LEFT + length(cost as f64), TOP - 8.0, bottom - 6.0, &cost.to_string());
    }
    for (number, row) in rows.iter().enumerate() {
        let top = TOP + ROW * number as f64;
        svg.text(MARGIN, top + BAR + 5.0, Anchor::Start, &row.workload.name());
        for (top, cost, colour) in [(top, row.limiter.median, ACCENT), (top + BAR + 1.0, row.textbook.median, MUTED)] {
            svg.rectangle(LEFT, top, length(cost), BAR, colour);
            svg.text(LEFT + length(cost) + 5.0, top + BAR - 2.0, Anchor::Start, &format!("{cost:.0}"));
        }
        svg.text(ratios, top + BAR + 5.0, Anchor::Middle, &row.ratio());
    }
    svg.text(MARGIN, bottom + 44.0, Anchor::Start, &format!("Test runs, not a NIC. {machine}."));
    svg.finish()
}

/// A round distance between lines of the grid, which makes at most six spaces.
fn step(most: f64) -> usize {
    let round = (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_usize.pow(power)));
    round.into_iter().find(|&step| most / step as f64 <= 6.0).unwrap_or(usize::MAX)
}
