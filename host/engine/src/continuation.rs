//! `continue_final_message`: a prompt that ends inside the last message.
//!
//! As in `transformers`, a tag is appended to that message, and the rendered prompt is cut at the tag.
//! This needs no help from the template plugin, so it works with all of them.

use bulkhead_sandbox::{Message, Segment};

use crate::error::Error;
use crate::request::Chat;

/// The space at its end shows whether the template trims the message.
const TAG: &str = "END_OF_THE_MESSAGE_TO_CONTINUE ";

/// The messages to render. The last has the tag if the chat is to be continued.
pub(crate) fn tagged_messages(chat: &Chat) -> Vec<Message> {
    let mut messages = chat.plugin_messages();
    if let (Some(content), Some(last)) = (chat.text_to_continue(), messages.last_mut()) {
        last.content = Some(format!("{content}{TAG}"));
    }
    messages
}

/// If the chat is to be continued, removes the tag and all that follows it from the rendered prompt.
pub(crate) fn cut_at_tag(chat: &Chat, segments: &mut Vec<Segment>) -> Result<(), Error> {
    let Some(content) = chat.text_to_continue() else { return Ok(()) };
    let text: String = segments.iter().map(|(Segment::Markup(text) | Segment::Text(text))| &**text).collect();
    let Some(start) = text.rfind(TAG.trim_end()).filter(|&start| text[..start].contains(content.trim()))
    else {
        let problem = "cannot be used here, because the chat template changes or omits the last message";
        return Err(Error::invalid("continue_final_message", problem));
    };
    let mut bytes_left = if text[start..].starts_with(TAG) { start } else { text[..start].trim_end().len() };
    segments.retain_mut(|(Segment::Markup(text) | Segment::Text(text))| {
        text.truncate(bytes_left);
        bytes_left -= text.len();
        !text.is_empty()
    });
    Ok(())
}
