//! Prints JSON as aligned columns.

use std::io::{self, Write};

use serde_json::Value;

/// A heading, and how to get a row's cell under it.
pub type Column = (&'static str, fn(&Value) -> String);

pub fn print(rows: &Value, columns: &[Column]) -> io::Result<()> {
    let mut lines = vec![columns.iter().map(|(heading, _)| heading.to_string()).collect::<Vec<_>>()];
    lines.extend(
        rows.as_array().into_iter().flatten().map(|row| columns.iter().map(|(_, cell)| cell(row)).collect()),
    );
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns.len()).map(width).collect();
    for line in &lines {
        let cells: Vec<_> = line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(io::stdout(), "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

pub fn print_json(value: &Value) -> io::Result<()> {
    writeln!(io::stdout(), "{value}")
}

/// Formats a value as a cell. Control characters are escaped, so that the value cannot control the terminal.
pub fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) if !text.contains(char::is_control) => text.clone(),
        Value::String(text) => format!("{text:?}"),
        other => other.to_string(),
    }
}

pub fn size(bytes: &Value) -> String {
    bytes.as_u64().map_or("-".into(), crate::units::size)
}
