//! A fleet's logic, on a set clock.

mod config;
mod model;
mod records;
mod shares;
