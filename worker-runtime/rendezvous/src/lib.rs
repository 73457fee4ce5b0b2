//! Carries the messages of `roundel-membership`. A [`Server`] and a [`Client`] exchange reports and
//! directives over TLS, the [`local`] socket links each training process to its agent, and ranks that
//! have no agent find each other through a [`bootstrap`].
//!
//! This crate decides nothing about membership, and knows nothing of Kubernetes or of tensors.

mod announcement;
pub mod bootstrap;
pub mod checkpoint_request;
mod client;
mod clock;
mod hello;
pub mod local;
mod registry;
mod server;
mod tls;

pub use client::{Client, Connection};
pub use clock::now;
pub use hello::Hello;
pub use registry::ConnectionRegistry;
pub use server::{Authenticator, Identity, Refusal, Server};
pub use tls::{SERVER_NAME, TlsError};
