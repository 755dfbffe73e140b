//! Settings, rules and files as users really write them.

mod files;
mod patterns;
mod rules;
mod signals;
mod similar_names;
