//! Tidegate's HTTP door. It reads requests and hands them to the engine; it holds no policy.

mod access;
mod admin;
mod body;
mod pages;
mod routes;
mod security;
mod server;
mod socket;
mod tls;
mod websocket;

pub use admin::Status;
pub use security::ListenerSecurity;
pub use server::{Gateway, bind};
