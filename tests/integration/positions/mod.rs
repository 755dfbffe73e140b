//! A checkpoint is trusted only as far as it covers the stream.
