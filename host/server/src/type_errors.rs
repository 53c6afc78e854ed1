//! Rewords what serde and the standard library say about a value of the wrong type. Their messages name
//! Rust's types, which mean nothing to someone who wrote TOML, JSON or a flag.

const WHOLE_NUMBER: &str = "a whole number, 0 or more";
/// A request may hold megabytes of text where a number belongs.
const MAX_QUOTED_CHARS: usize = 80;
const MAX_MESSAGE_BYTES: usize = 800;

/// What the value was written in.
#[derive(Clone, Copy)]
pub enum Syntax {
    Json,
    Toml,
}

/// Rewords one of serde's messages, which must not end in a position. Any other message is only shortened.
pub fn reword(message: &str, syntax: Syntax) -> String {
    // The value comes before the last ", expected ", since a string may itself contain those words.
    let split = |prefix| message.strip_prefix(prefix)?.rsplit_once(", expected ");
    if let Some((found, expected)) = split("invalid type: ").or_else(|| split("invalid value: ")) {
        let quoted = found.strip_prefix("string \"").and_then(|rest| rest.strip_suffix('"'));
        let (found, expected) = (found_value(found, syntax), expected_value(expected, syntax));
        let needs_no_quotes = quoted.is_some_and(|text| match text {
            "true" | "false" => expected == "true or false",
            _ => expected.contains("number") && text.parse().is_ok_and(f64::is_finite),
        });
        let advice = if needs_no_quotes { "; remove the quotes" } else { "" };
        format!("expected {expected}, but found {found}{advice}")
    } else if let Some((_, expected)) = split("invalid length ").filter(|(_, name)| is_object(name)) {
        // serde also reads a struct from a list of its fields, and then complains only of the list's length.
        format!("expected {}, but found a list", expected_value(expected, syntax))
    } else if let Some((found, expected)) = split("unknown variant ") {
        format!("expected {expected}, but found {}", shorten(found))
    } else if message == "expected value" || message.starts_with("wanted ") {
        // This is how serde_json and toml refuse anything but a string for an enum.
        "expected a name in quotes".into()
    } else if message.len() > MAX_MESSAGE_BYTES {
        // Such a message quotes a long value or name, and its end says what was expected.
        let end = message.ceil_char_boundary(message.len() - MAX_MESSAGE_BYTES / 2);
        shorten(message) + &message[end..]
    } else {
        message.into()
    }
}

/// Rewords the reason that a flag's value or a URL's parameter is not a number. The reason ends the message.
pub fn reword_number(message: &str) -> String {
    let endings = [
        ("invalid digit found in string", WHOLE_NUMBER),
        ("cannot parse integer from empty string", WHOLE_NUMBER),
        ("number too large to fit in target type", "a smaller number"),
        ("number would be zero for non-zero type", "a whole number, 1 or more"),
        ("invalid float literal", "a number"),
        ("cannot parse float from empty string", "a number"),
    ];
    let reworded = endings
        .iter()
        .find_map(|(ending, expected)| Some(format!("{}expected {expected}", message.strip_suffix(ending)?)));
    let range = || {
        let (least, most) = message.split_once(" is not in ")?.1.split_once("..")?;
        Some(match most.strip_prefix('=') {
            Some(most) => format!("expected a whole number from {least} to {most}"),
            None => format!("expected a whole number, {least} or more"),
        })
    };
    reworded.or_else(range).unwrap_or_else(|| message.into())
}

fn expected_value(expected: &str, syntax: Syntax) -> &str {
    match expected {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number, 0 or more, up to 4294967295",
        "u64" | "u128" | "usize" => WHOLE_NUMBER,
        "i8" | "i16" | "i32" | "i64" | "i128" | "isize" => "a whole number",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list",
        "unit" => "a name in quotes",
        _ if is_object(expected) => syntax.object(),
        _ if expected.starts_with("enum ") || expected.contains("variant") => "a name in quotes",
        _ => expected,
    }
}

fn found_value(found: &str, syntax: Syntax) -> String {
    let scalar =
        ["integer `", "floating point `", "boolean `"].iter().find_map(|kind| found.strip_prefix(kind));
    match (found, scalar.and_then(|rest| rest.split_once('`'))) {
        (_, Some((value, _))) => shorten(value),
        ("sequence", _) => "a list".into(),
        ("map", _) => syntax.object().into(),
        ("unit value", _) => "null".into(),
        _ if found.starts_with("string ") => format!("the {}", shorten(found)),
        _ if found.ends_with(" variant") => "only a name".into(),
        _ => shorten(found),
    }
}

fn is_object(expected: &str) -> bool {
    expected == "a map" || expected.starts_with("struct ") || expected.contains("tagged enum ")
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

impl Syntax {
    fn object(self) -> &'static str {
        match self {
            Self::Json => "an object",
            Self::Toml => "a table",
        }
    }
}
