//! The operator's own metrics. Their names are public.

use prometheus::{Histogram, HistogramOpts, IntCounter, Result};

pub struct Metrics {
    pub reconcile_seconds: Histogram,
    pub reconcile_errors: IntCounter,
    pub refusals: IntCounter,
    pub shed: IntCounter,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        Ok(Self {
            reconcile_seconds: Histogram::with_opts(HistogramOpts::new(
                "roundel_reconcile_duration_seconds",
                "Time taken to reconcile a job.",
            ))?,
            reconcile_errors: IntCounter::new(
                "roundel_reconcile_errors_total",
                "Reconciles that failed and were retried.",
            )?,
            refusals: IntCounter::new(
                "roundel_rendezvous_refusals_total",
                "Agents that the rendezvous turned away.",
            )?,
            shed: IntCounter::new(
                "roundel_rendezvous_shed_total",
                "Connections that the rendezvous dropped for being over a limit.",
            )?,
        })
    }
}
