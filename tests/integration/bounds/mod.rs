//! Nothing grows without bound.

mod snapshots;
