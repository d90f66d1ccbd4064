//! Counts, sizes, durations and rates, in the spellings that people bring from other tools.

use std::{fmt, ops::RangeInclusive, time::Duration};

use serde::Serialize;

use super::{
    Parsed,
    text::{grouped, quoted},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Unit {
    Packets,
    Bytes,
}

/// A number of packets or bytes. Text with no unit has none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantity {
    pub value: f64,
    pub unit: Option<Unit>,
    /// The unit was one like `pps` or `Mbps`, which needs no period.
    per_second: bool,
    in_bits: bool,
}

impl Quantity {
    pub fn parse(text: &str) -> Parsed<Self> {
        let end = text.find(|c: char| !c.is_ascii_digit() && !".,_' \u{a0}\u{202f}".contains(c)).unwrap_or(text.len());
        let (digits, suffix) = (text[..end].trim_end(), text[end..].trim_end());
        let number = number(digits, !suffix.is_empty()).map_err(|why| format!("{} {why}", quoted(text)))?;

        let lower = suffix.to_ascii_lowercase();
        let prefixes = [("ki", 1 << 10), ("mi", 1 << 20), ("gi", 1 << 30), ("kilo", 1000), ("mega", 1_000_000)];
        let letters = [("k", 1000), ("m", 1_000_000), ("g", 1_000_000_000), ("t", 1_000_000_000_000u64), ("", 1)];
        let found = prefixes.iter().chain(&letters).find(|(prefix, _)| lower.starts_with(prefix));
        let (prefix, multiple) = found.map_or(("", 1.0), |&(prefix, multiple)| (prefix, multiple as f64));
        let (written, name) = suffix.split_at(prefix.len());
        let name = name.trim_start();

        let (unit, size, per_second) = match (name, name.to_ascii_lowercase().as_str()) {
            (_, "") => (None, 1.0, false),
            (_, "p" | "r" | "pkt" | "pkts" | "packet" | "packets" | "req" | "requests" | "connections") => {
                (Some(Unit::Packets), 1.0, false)
            }
            (_, "pps" | "rps" | "qps" | "cps") => (Some(Unit::Packets), 1.0, true),
            ("B", _) | (_, "byte" | "bytes") => (Some(Unit::Bytes), 1.0, false),
            ("Bps", _) => (Some(Unit::Bytes), 1.0, true),
            // tc leaves the period off.
            (_, "bit" | "bits") => (Some(Unit::Bytes), 0.125, true),
            // tc reads `mbps` as megabytes, and nearly everyone else as megabits.
            ("bps", _) if written != "m" => (Some(Unit::Bytes), 0.125, true),
            (_, "b" | "bps") => {
                let prefix = prefix.replace('m', "M").replace('g', "G");
                return Err(format!(
                    "{} could be bits or bytes; write {digits}{prefix}bit or {digits}{prefix}B",
                    quoted(text)
                ));
            }
            _ => return Err(format!("{} has an unknown unit; write it like 1000, 10k, 10Mbit or 1MB", quoted(text))),
        };
        // To a millionth, which drops the error of a product like 1.1 x 1000.
        Ok(Self { value: (number * multiple * size * 1e6).round() / 1e6, unit, per_second, in_bits: size < 1.0 })
    }

    pub fn whole(self, range: RangeInclusive<u64>) -> Parsed<u64> {
        let whole = self.value as u64;
        if self.value.fract() != 0.0 || !range.contains(&whole) {
            return Err(format!(
                "expected a whole number from {} to {}",
                grouped(*range.start()),
                grouped(*range.end())
            ));
        }
        Ok(whole)
    }
}

/// Digits, which may be grouped in threes, with a fraction after a point.
fn number(digits: &str, has_suffix: bool) -> Result<f64, String> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let groups: Vec<_> = whole.split(|c: char| !c.is_ascii_digit()).collect();
    if groups.len() > 1 && (groups[0].is_empty() || groups[1..].iter().any(|group| group.len() != 3)) {
        return Err("groups its digits unevenly; write a fraction with a point, like 1.5".into());
    }
    if fraction.len() == 3 && !has_suffix && whole.len() <= 3 && !whole.trim_start_matches('0').is_empty() {
        let exact = digits.trim_end_matches('0').trim_end_matches('.');
        return Err(format!("could be {exact} or {whole}{fraction}; write it without three digits after the point"));
    }
    format!("{}.{fraction}", groups.concat()).parse().map_err(|_| "does not start with a positive number".into())
}

/// Reads a plain count.
pub fn count(range: RangeInclusive<u64>) -> impl Fn(&str) -> Parsed<u64> {
    move |text| match Quantity::parse(text)? {
        Quantity { unit: Some(Unit::Bytes), .. } => Err(format!("{} is a size, not a count", quoted(text))),
        quantity => quantity.whole(range.clone()),
    }
}

pub fn size(range: RangeInclusive<u64>) -> impl Fn(&str) -> Parsed<u64> {
    move |text| match Quantity::parse(text)? {
        Quantity { unit: Some(Unit::Packets), .. } => Err(format!("{} is a count, not a size", quoted(text))),
        quantity => quantity.whole(range.clone()).map_err(|why| why + " bytes"),
    }
}

pub const DAY: Duration = Duration::from_secs(24 * 3600);

/// The longest that anything is set for.
pub const LONGEST: Duration = Duration::from_secs(3653 * DAY.as_secs());

pub fn duration(range: RangeInclusive<Duration>) -> impl Fn(&str) -> Parsed<Duration> {
    move |text| {
        if text.parse::<f64>().is_ok() {
            return Err(format!("{} has no unit; write {text}s or {text}min", quoted(text)));
        }
        if let Some(number) = text.strip_suffix('M').filter(|number| number.trim().parse::<f64>().is_ok()) {
            return Err(format!("{} could be minutes or months; write {number}min or {number}months", quoted(text)));
        }
        let duration = humantime::parse_duration(&text.to_lowercase())
            .map_err(|_| format!("{} is not a duration like 500ms, 10s, 5min, 1h or 1day", quoted(text)))?;
        if !range.contains(&duration) {
            let [least, most] = [range.start(), range.end()].map(|&bound| humantime::format_duration(bound));
            return Err(format!("{} is not between {least} and {most}", quoted(text)));
        }
        Ok(duration)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Rate {
    pub count: u64,
    pub period: Duration,
    pub unit: Unit,
    /// It was written in bits, and is shown so.
    #[serde(skip)]
    pub in_bits: bool,
}

impl Rate {
    pub const MAX_COUNT: u64 = 1 << 50;
    const PERIODS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(31 * DAY.as_secs());

    pub const ZERO: Self = Self { count: 0, period: Duration::from_secs(1), unit: Unit::Packets, in_bits: false };

    pub fn parse(text: &str) -> Parsed<Self> {
        Some(Self::parse_or_zero(text)?).filter(|rate| rate.count != 0).ok_or_else(|| "expected more than zero".into())
    }

    pub fn parse_or_zero(text: &str) -> Parsed<Self> {
        let (amount, period) = match text.split_once('/').or_else(|| text.split_once(" per ")) {
            Some((amount, period)) => (amount.trim(), Some(period.trim())),
            None => (text, None),
        };
        let quantity = Quantity::parse(amount)?;
        let period = match period {
            Some(period) if period.starts_with(|c: char| c.is_ascii_digit()) => duration(Self::PERIODS)(period)?,
            Some(period) => duration(Self::PERIODS)(&format!("1{}", period.to_lowercase()))
                .map_err(|_| format!("{} is not a period like s, min, h, day or 10s", quoted(period)))?,
            None if quantity.per_second || quantity.value == 0.0 => Duration::from_secs(1),
            None => return Err(format!("{} has no period; write {amount}/s or {amount}/min", quoted(text))),
        };
        if quantity.value == 0.0 {
            // What rounds to zero is not meant as a drop.
            let is_meant = !amount.contains(|digit| matches!(digit, '1'..='9'));
            return if is_meant { Ok(Self::ZERO) } else { Err(format!("{} is under 1/31days", quoted(text))) };
        }
        // A fraction becomes a whole count over a longer period: 2.5/s is 3 in 1.2 s.
        let count = quantity.value.ceil();
        let period = if count == quantity.value { period } else { period.mul_f64(count / quantity.value) };
        let rate = Self {
            count: count as u64,
            period,
            unit: quantity.unit.unwrap_or(Unit::Packets),
            in_bits: quantity.in_bits,
        };
        let (most, name) = if rate.unit == Unit::Bytes { (1.25e11, "1Tbit/s") } else { (1e10, "10G/s") };
        if rate.per_second() > most || rate.count > Self::MAX_COUNT || !Self::PERIODS.contains(&period) {
            return Err(format!("{} is not between 1/31days and {name}", quoted(text)));
        }
        Ok(rate)
    }

    pub fn per_second(self) -> f64 {
        self.count as f64 / self.period.as_secs_f64()
    }

    /// Says how long `amount` packets or bytes take at this rate, in nanoseconds.
    pub fn nanos_for(self, amount: u64) -> f64 {
        amount as f64 * self.period.as_nanos() as f64 / self.count as f64
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let multiples = [(1_000_000_000, "G"), (1_000_000, "M"), (1000, "k")];
        let (count, unit) = match self.unit {
            Unit::Bytes if self.in_bits => (self.count * 8, "bit"),
            Unit::Bytes => (self.count, "B"),
            Unit::Packets => (self.count, ""),
        };
        let round = multiples.iter().find(|(multiple, _)| count >= 10_000 && count.is_multiple_of(*multiple));
        let (multiple, prefix) = round.copied().unwrap_or((1, ""));
        let period = humantime::format_duration(self.period).to_string().replace(' ', "");
        let period = match period.as_str() {
            "1s" | "1h" | "1day" => &period[1..],
            "1m" => "min",
            other => other,
        };
        write!(formatter, "{}{prefix}{unit}/{period}", count / multiple)
    }
}
