//! Tidegate's HTTP door. It reads requests and hands them to the engine; it holds no policy.

mod access;
mod admin;
mod body;
mod routes;
mod server;
mod tasks;

pub use server::{Gateway, bind};
