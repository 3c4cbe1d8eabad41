//! The real gateway, engine and HTTP stack, on in-memory connections and a virtual clock.

mod fleets;
mod harness;
