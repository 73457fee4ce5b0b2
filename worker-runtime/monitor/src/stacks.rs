//! Shows what a rank is doing while the others wait for it.

use std::sync::OnceLock;

use roundel_collectives::Rank;

static PRINTER: OnceLock<fn()> = OnceLock::new();

/// Names the function that prints the process's stacks. It is called on the monitor's thread.
pub fn print_stacks_with(printer: fn()) {
    let _ = PRINTER.set(printer);
}

/// `names` lists what this rank has not submitted.
pub(crate) fn print_stacks(rank: Rank, names: &str) {
    if let Some(print) = PRINTER.get()
        && tracing::enabled!(tracing::Level::WARN)
    {
        tracing::warn!("others wait for rank {rank} to submit {names}. Its threads are at:");
        print();
    }
}
