//! Keeping a thread on one CPU.

use anyhow::{Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The last `count` of those that this thread may use. The first tends to take the interrupts.
pub fn choose(count: usize) -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).rev().filter(|&cpu| allowed.is_set(cpu)).take(count).collect();
    ensure!(cpus.len() == count, "this needs {count} CPUs");
    Ok(cpus)
}

pub fn pin(cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    Ok(sched_setaffinity(None, &only)?)
}
