//! Numbers for people to read.

use std::fmt;

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// The median of some measurements, and half the range of their middle half.
#[derive(Clone, Copy)]
pub struct Summary {
    pub median: f64,
    pub spread: f64,
}

impl Summary {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let [low, median, high] = quantiles(samples, [0.25, 0.5, 0.75]);
        Self { median, spread: (high - low) / 2.0 }
    }
}

/// To one decimal place, unless the format asks otherwise.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let places = f.precision().unwrap_or(1);
        write!(f, "{:.places$} ± {:.places$}", self.median, self.spread)
    }
}

/// The values below which these shares of the samples lie. With no samples they are not numbers.
pub fn quantiles<const N: usize>(samples: impl IntoIterator<Item = f64>, shares: [f64; N]) -> [f64; N] {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    let Some(last) = samples.len().checked_sub(1) else { return [f64::NAN; N] };
    shares.map(|share| {
        let rank = share * last as f64;
        let (low, high) = (samples[rank.floor() as usize], samples[rank.ceil() as usize]);
        low + (high - low) * rank.fract()
    })
}

/// A figure that cannot be told from nothing gives no ratio.
pub fn ratio(above: Summary, below: Summary) -> String {
    match [above, below].iter().all(|figure| figure.median > figure.spread) {
        true => format!("{:.1}x", above.median / below.median),
        false => "-".to_owned(),
    }
}
