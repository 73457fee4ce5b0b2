//! Decides what the operator does with a job.
