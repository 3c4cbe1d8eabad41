//! Tidegate's HTTP server. It authenticates and reads requests and passes them to the engine, which makes all policy
//! decisions. It also serves the admin API and the dashboard.
//!
//! Start with [`Gateway`] in `server.rs`, which accepts connections. Then read `routes.rs`, which handles each request.

mod access;
mod admin;
mod body;
mod clouds;
mod histories;
mod pages;
mod replies;
pub mod resume;
mod routes;
mod security;
mod server;
mod socket;
mod state;
mod websocket;

pub use admin::{AttentionItem, Health, Status};
pub use security::ListenerSecurity;
pub use server::{Gateway, bind};
