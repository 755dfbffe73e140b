use super::topic::TopicRouter;

/// Each field is named by its dotted path.
#[derive(Debug, Clone)]
pub struct Outbox {
    /// The options as they were written, for a pool's daemons to compare.
    pub written: String,
    pub id_field: String,
    pub key_field: String,
    pub payload_field: String,
    pub route_field: String,
    pub timestamp_field: Option<String>,
    pub schema_version_field: Option<String>,
    pub additional_fields: Vec<AdditionalField>,
    pub requires_additional_fields: bool,
    /// Whether a payload that is a document stays one, and does not become text.
    pub expands_payload: bool,
    pub has_tombstones: bool,
    pub on_update: OnUpdate,
    pub topics: TopicRouter,
    /// The most topics that the stream creates for outbox records.
    pub topic_limit: usize,
    /// `None` leaves it to the stream's format.
    pub key_converter: Option<Converter>,
    pub value_converter: Option<Converter>,
}

#[derive(Debug, Clone)]
pub struct AdditionalField {
    pub field: String,
    pub placement: FieldPlacement,
    pub alias: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum FieldPlacement {
    Header,
    Envelope,
    Partition,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum OnUpdate {
    Warn,
    Error,
    Fatal,
}

/// Which of Kafka Connect's converters a key or a value is written like.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Converter {
    /// Text as it is, with no quotes.
    String,
    Json,
    JsonWithSchema,
}

impl Outbox {
    /// The fields that every document must have.
    pub fn required_fields(&self) -> impl Iterator<Item = &str> {
        let additional = self.additional_fields.iter().filter(|_| self.requires_additional_fields);
        [&self.id_field, &self.route_field, &self.key_field, &self.payload_field]
            .into_iter()
            .chain(self.timestamp_field.iter().chain(&self.schema_version_field))
            .chain(additional.map(|it| &it.field))
            .map(String::as_str)
    }
}
