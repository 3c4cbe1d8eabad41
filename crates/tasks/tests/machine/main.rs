//! The state machine on a virtual clock, with a journal that loses whatever was not committed.

mod events;
mod mistakes;
mod properties;
mod replay;
mod rig;
mod steps;
