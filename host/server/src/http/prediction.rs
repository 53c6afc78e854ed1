//! OpenAI's `prediction`, which every generating route takes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Text that the reply will probably repeat.
#[derive(Deserialize, Serialize, ToSchema)]
pub struct Prediction {
    #[serde(rename = "type")]
    kind: Option<PredictionType>,
    /// Without it, nothing is predicted.
    content: Option<PredictedContent>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum PredictionType {
    Content,
}

/// A text, or its parts, which are joined with nothing between them.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(untagged, expecting = r#"expected a string or a list of {"type": "text", "text": ...}"#)]
enum PredictedContent {
    Text(String),
    Parts(Vec<PredictedPart>),
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum PredictedPart {
    Text { text: String },
}

impl Prediction {
    pub fn into_text(self) -> Option<String> {
        self.content.map(|content| match content {
            PredictedContent::Text(text) => text,
            PredictedContent::Parts(parts) => {
                parts.into_iter().map(|PredictedPart::Text { text }| text).collect()
            }
        })
    }
}
