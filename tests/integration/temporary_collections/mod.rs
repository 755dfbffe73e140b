//! The collections that the server makes for itself.
