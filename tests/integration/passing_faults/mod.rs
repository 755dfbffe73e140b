//! Faults of MongoDB that pass are waited out, and the others are named.
