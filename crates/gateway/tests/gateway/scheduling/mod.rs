//! Fleets against simulated prompt caches and servers that queue, with no configuration.

mod hosted;
mod self_hosted;
pub mod workload;
