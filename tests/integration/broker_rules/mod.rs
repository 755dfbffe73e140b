//! Brokers with rules, limits and faults of their own.
