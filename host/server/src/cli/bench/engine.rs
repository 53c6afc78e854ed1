//! `bulkhead bench engine`: the forward pass alone, beside what the hardware allows.

use std::io::{Write, stdout};

use bulkhead_engine::unstable::{self, Roofline};
use serde_json::json;

use super::figures::print_figures;
use crate::cli::settings::local::LocalSettings;
use crate::cli::table::{self, text};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    local: LocalSettings,
    /// Measure one sequence of this many tokens instead
    #[arg(long, value_name = "TOKENS", value_parser = clap::value_parser!(u32).range(1..))]
    context: Option<u32>,
    /// Measure only this work, such as prefill_512 or decode_batch_8; may be repeated
    #[arg(long, value_name = "WORK", conflicts_with = "context")]
    only: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (config, context) = (args.local.engine_config()?, args.context.map(|tokens| tokens as usize));
    let speeds = unstable::bench_engine(&config, context, &args.only)?;
    // Only the `cpu` back end knows its hardware.
    let Roofline { hardware, mut limits } = unstable::bench_limits(&config, context).unwrap_or_default();
    limits.retain(|(name, _)| speeds.iter().any(|(work, _)| work == name));

    if args.json {
        let limits = limits.into_iter().map(|(work, limit)| (format!("{work}_limit"), limit));
        return Ok(print_figures(&[speeds, limits.collect(), hardware].concat(), 1, true)?);
    }
    let rows = speeds.iter().map(|(work, speed)| {
        let limit = limits.iter().find(|(name, _)| name == work);
        let share = limit.map(|(_, limit)| format!("{:.0}% of {limit:.0}", 100.0 * speed / limit));
        json!([work, format!("{speed:.1}"), share])
    });
    table::print(
        &rows.collect(),
        &[
            ("WORK", |row| text(&row[0])),
            ("TOKENS/S", |row| text(&row[1])),
            ("HARDWARE'S LIMIT", |row| text(&row[2])),
        ],
    )?;
    writeln!(stdout())?;
    Ok(print_figures(&hardware, 1, false)?)
}
