//! Any error ends the benchmark, so none has a type of its own.

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
