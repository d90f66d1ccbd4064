//! One service hangs and takes its callers with it, and then does not.

use anyhow::Result;
use limiter_tests::avalanche::{Chain, Second, THREADS, dependency, spared};

const BAR_WIDTH: usize = 10;

pub fn show() -> Result<()> {
    println!("C calls B, and B calls A: three HTTP services of {THREADS} threads, in three namespaces.");
    println!("Each line is one second, with the share of its requests that were answered.");

    println!("\nWithout the limiter\n");
    heading("");
    Chain::new()?.unguarded(line)?;

    println!("\nWith the limiter on B, and no change to any service\n");
    dependency().lines().for_each(|line| println!("    {line}"));
    println!();
    heading("breaker");
    let (seconds, log) = Chain::new()?.guarded(line)?;

    println!("\nThe limiter's log\n");
    log.lines()
        .filter_map(|line| line.find("dependency \"").map(|at| &line[at..]))
        .for_each(|line| println!("    {line}"));
    let share = spared(&seconds) * 100.0;
    println!("\nOnce the breaker had opened, {share:.0}% of the requests that do not need A were answered.");
    Ok(())
}

fn heading(last: &str) {
    row("", "A", ["C, needing A", "B, not needing A", "C, not needing A"].map(Into::into), last);
}

fn line(second: &Second) {
    let bars = second.answered.map(|share| {
        let bar = "█".repeat((share * BAR_WIDTH as f64).round() as usize);
        format!("{bar:·<BAR_WIDTH$} {:>3.0}%", share * 100.0)
    });
    let a = if second.hung { "hangs" } else { "well" };
    row(&format!("{} s", second.number), a, bars, second.breaker.as_deref().unwrap_or_default());
}

fn row(time: &str, a: &str, [first, second, third]: [String; 3], last: &str) {
    println!("{}", format!("{time:>7}  {a:<7}{first:<18}{second:<18}{third:<18}{last}").trim_end());
}
