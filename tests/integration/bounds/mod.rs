//! Nothing grows without bound.
