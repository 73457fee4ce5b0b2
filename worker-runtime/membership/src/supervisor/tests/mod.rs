//! The supervisor's promises, in virtual time.

mod directives;
mod exits;
mod fixture;
mod liveness;
mod signals;
mod stopping;
