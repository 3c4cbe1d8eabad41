//! The real gateway, engine and HTTP stack, on in-memory connections and a virtual clock.

mod bad_input;
mod client;
mod fleets;
mod harness;
mod mock;
mod passing_through;
mod queueing;
mod restart;
mod retrying;
mod streams;
