//! Computes and prints a benchmark's figures, and shows its progress.

use std::io::{self, Write, stdout};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::cli::table::print_json;

/// Prints named figures as aligned lines, or as one JSON object.
pub fn print_figures(figures: &[(impl AsRef<str>, f64)], decimals: usize, json: bool) -> io::Result<()> {
    if json {
        let scale = 10f64.powi(decimals as i32);
        return print_json(
            &figures.iter().map(|(name, value)| (name.as_ref(), (value * scale).round() / scale)).collect(),
        );
    }
    let width = figures.iter().map(|(name, _)| name.as_ref().len()).max().unwrap_or(0);
    figures
        .iter()
        .try_for_each(|(name, value)| writeln!(stdout(), "{:width$} {value:9.decimals$}", name.as_ref()))
}

/// A bar that is shown only on a terminal. `label` is in indicatif's template syntax.
pub fn progress_bar(length: u64, label: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{elapsed_precise}} {{wide_bar}} {label}"));
    let bar = ProgressBar::new(length).with_style(style.expect("the template is valid"));
    bar.enable_steady_tick(Duration::from_secs(1));
    bar.with_finish(ProgressFinish::AndClear)
}

/// The least of `values` that at least `percent` of them do not exceed.
pub fn percentile(values: &mut [f64], percent: usize) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some(values[(values.len() * percent).div_ceil(100).checked_sub(1)?])
}
