use super::namespace::Namespace;

/// A collection, a view or a time series, as the server lists it.
#[derive(Debug, Clone)]
pub struct Collection {
    /// In full, as `db.coll`.
    pub name: String,
    /// `collection`, `view` or `timeseries`.
    pub kind: String,
    pub keeps_pre_images: bool,
    pub is_capped: bool,
    /// Whether its queries compare strings by a locale.
    pub has_collation: bool,
}

impl Collection {
    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::parse(self.name.as_bytes())
    }

    pub fn holds_documents(&self) -> bool {
        self.kind == "collection"
    }

    pub fn is_time_series(&self) -> bool {
        self.kind == "timeseries"
    }
}
