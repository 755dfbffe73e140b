use std::fmt;

/// The median of some rounds, and their range.
#[derive(Clone, Copy, Default)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl FromIterator<f64> for Spread {
    /// Zeros, if there is no round.
    fn from_iter<I: IntoIterator<Item = f64>>(rounds: I) -> Self {
        let mut rounds = Vec::from_iter(rounds);
        rounds.sort_by(f64::total_cmp);
        match rounds[..] {
            [] => Self::default(),
            [low, ..] => Self { low, median: rounds[rounds.len() / 2], high: rounds[rounds.len() - 1] },
        }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { low, median, high }, digits) = (self, f.precision().unwrap_or(0));
        write!(f, "{median:.digits$} ({low:.digits$} to {high:.digits$})")
    }
}
