/// What there is to count about a value that has been written.
#[derive(Debug, Clone, Copy, Default)]
pub struct Written {
    /// Whether it had invalid UTF-8.
    pub repaired_text: bool,
    /// How many values of a row went to `_rest`.
    pub rest_values: u64,
}
