//! The scenario of `cargo xtask demo avalanche`.

use anyhow::Result;
use limiter_tests::avalanche::{Chain, spared};

#[test]
fn without_the_limiter_a_hang_spreads_to_every_caller() -> Result<()> {
    let seconds = Chain::new()?.unguarded(|_| {})?;
    assert!(seconds[0].answered.iter().all(|&share| share > 0.5), "{seconds:#?}");
    assert_eq!(seconds.last().map(|second| second.answered), Some([0.0; 3]), "{seconds:#?}");
    Ok(())
}

#[test]
fn with_the_limiter_a_hang_stays_where_it_is_and_all_recovers() -> Result<()> {
    let (seconds, log) = Chain::new()?.guarded(|_| {})?;
    assert!(seconds.iter().any(|second| second.hung && second.answered[0] == 0.0), "{seconds:#?}");
    assert!(spared(&seconds) >= 0.99, "{seconds:#?}\n{log}");
    assert!(seconds.last().is_some_and(|second| second.is_well()), "{seconds:#?}");
    assert!(log.contains("checks failed") && log.contains("is closed"), "{log}");
    Ok(())
}
