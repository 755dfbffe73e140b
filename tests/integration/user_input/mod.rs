//! Settings, rules and files as users really write them.
