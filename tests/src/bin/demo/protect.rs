//! A flood swamps a service, and `limiter protect` names it and stops it.

use std::{sync::atomic::AtomicU64, time::Duration};

use anyhow::Result;
use limiter_tests::{
    attacks::{Attack, Shape},
    figures::grouped,
    network::DEVICE,
    site::Site,
};

/// With this, the reflection goes to the service's own port.
const SEED: u64 = 2;
const BAR_WIDTH: f64 = 25.0;

pub fn show() -> Result<()> {
    let attack = Attack::new(Shape::Reflection, SEED, 100_000.0, 50_000);
    Site::run(|site| {
        println!("Real clients use a server across a veth. Each line is one second.\n");
        println!("   flood  dropped  requests answered");
        show_seconds(site, 2, &AtomicU64::new(0))?;
        println!("\nA flood begins.");
        site.under(&attack, |sent| {
            show_seconds(site, 3, sent)?;
            println!("\n$ limiter protect {DEVICE}");
            let _daemon = site.limiter.protect()?;
            show_seconds(site, 5, sent)?;
            println!("\n$ limiter attacks");
            site.limiter.cli("attacks").map(|text| print!("{text}"))
        })
    })
}

fn show_seconds(site: &Site, seconds: u32, sent: &AtomicU64) -> Result<()> {
    for _ in 0..seconds {
        let tally = site.measure(Duration::from_secs(1), sent)?;
        let (share, flood, dropped) = (tally.answered_share(), grouped(tally.flood), grouped(tally.dropped));
        println!("{flood:>8} {dropped:>8}  {:>3.0}% {}", 100.0 * share, "█".repeat((share * BAR_WIDTH) as usize));
    }
    Ok(())
}
