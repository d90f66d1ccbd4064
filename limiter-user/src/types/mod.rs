//! The values that every other module uses: ranges, rates, errors, and text for people.

pub mod addresses;
pub mod error;
pub mod random;
pub mod text;
pub mod units;

/// The outcome of reading one value. The error says what is wrong with it, and the caller adds where.
pub type Parsed<T> = Result<T, String>;
