use bulkhead_sdk::Message;

use super::*;

#[test]
fn opens_the_assistants_turn() -> Result<()> {
    let template = Transcript::init(Empty {}, Model::default())?;
    let prompt = template.render(Request::new(Empty {}, [Message::new("user", "Hi")]))?;
    assert_eq!(prompt.to_string(), "user: Hi\nassistant:");
    Ok(())
}
