use clap::ValueEnum;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum FullDocument {
    /// Only the changed fields
    Off,
    /// The document as it is when optail gets to the update
    Lookup,
    /// The document as the update left it; needs pre-images
    Exact,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OnMissingImage {
    /// Exit with code 1
    Stop,
    /// Publish the event without it
    Omit,
}

#[derive(Debug, Clone, Copy)]
pub struct ImageSettings {
    pub full_document: FullDocument,
    pub before: bool,
    pub on_missing: OnMissingImage,
}

impl ImageSettings {
    /// Whether every change comes with its pre-image, or else stops the stream.
    pub fn are_exact(self) -> bool {
        self.needs_pre_images() && self.on_missing == OnMissingImage::Stop
    }

    pub fn needs_pre_images(self) -> bool {
        self.before || self.full_document == FullDocument::Exact
    }

    /// Whether an update to a document that still exists can be published without that document.
    pub fn leaves_partial_updates(self) -> bool {
        match self.full_document {
            FullDocument::Off => true,
            FullDocument::Lookup => false,
            FullDocument::Exact => self.on_missing == OnMissingImage::Omit,
        }
    }
}
