//! The library on in-memory connections and a virtual clock, against the gateway tests' scripted provider.

#[allow(dead_code)]
#[path = "../../../gateway/tests/gateway/harness.rs"]
mod harness;
#[allow(dead_code)]
#[path = "../../../gateway/tests/gateway/mock.rs"]
mod mock;

mod answers;
mod bad_input;
mod closing;
mod errors;
mod nodes;
mod providers;
mod sharing;
mod support;
mod tasks;
mod threads;
mod tools;
