//! The server's memory over a soak, and its plot.

use std::time::{Duration, Instant};

use plotters::prelude::*;

use super::report::PROGRAM_BYTES;

/// The plot has at most this many points however long the soak is. Each is the highest sample of its interval.
const MAX_POINTS: usize = 600;

const INK: RGBColor = RGBColor(0x24, 0x29, 0x2f);
const GRID: RGBColor = RGBColor(0xe6, 0xe9, 0xed);
const CHARGED: RGBColor = RGBColor(0xc9, 0xde, 0xf5);
const RESIDENT: RGBColor = RGBColor(0x0b, 0x5c, 0xad);
const BUDGET: RGBColor = RGBColor(0xc6, 0x28, 0x28);

#[derive(Clone, Copy)]
pub struct MemorySample {
    /// What the server's own ledger says is in use.
    pub charged_bytes: u64,
    pub resident_bytes: u64,
    /// The most that was ever resident.
    pub peak_bytes: u64,
}

impl MemorySample {
    fn max(self, other: Self) -> Self {
        Self {
            charged_bytes: self.charged_bytes.max(other.charged_bytes),
            resident_bytes: self.resident_bytes.max(other.resident_bytes),
            peak_bytes: self.peak_bytes.max(other.peak_bytes),
        }
    }
}

pub struct MemoryHistory {
    pub peak_bytes: u64,
    budget_bytes: u64,
    started: Instant,
    interval: Duration,
    points: Vec<(Duration, MemorySample)>,
}

impl MemoryHistory {
    pub fn new(budget_bytes: u64) -> Self {
        let interval = Duration::ZERO;
        Self { peak_bytes: 0, budget_bytes, started: Instant::now(), interval, points: Vec::new() }
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn add(&mut self, sample: MemorySample) {
        self.peak_bytes = self.peak_bytes.max(sample.peak_bytes);
        self.add_point(self.elapsed(), sample);
    }

    fn add_point(&mut self, time: Duration, sample: MemorySample) {
        match self.points.last_mut() {
            Some((since, highest)) if time - *since < self.interval => *highest = highest.max(sample),
            _ => self.points.push((time, sample)),
        }
        // The soak's length may not be known beforehand, so the intervals widen as it goes on.
        if self.points.len() == MAX_POINTS {
            self.interval = time * 2 / MAX_POINTS as u32;
            self.points = self.points.chunks(2).map(|pair| (pair[0].0, pair[0].1.max(pair[1].1))).collect();
        }
    }

    /// Draws the history as SVG.
    pub fn plot(&self) -> anyhow::Result<String> {
        let mib = |bytes: u64| bytes as f64 / f64::from(1 << 20);
        let (unit, seconds) =
            if self.elapsed().as_secs() < 300 { ("seconds", 1.0) } else { ("minutes", 60.0) };
        let x = |time: Duration| time.as_secs_f64() / seconds;
        let series = |bytes: fn(&MemorySample) -> u64| {
            self.points.iter().map(move |(time, sample)| (x(*time), mib(bytes(sample))))
        };
        let (end, budget, peak) = (x(self.elapsed()), mib(self.budget_bytes), mib(self.peak_bytes));
        let top = peak.max(budget + mib(PROGRAM_BYTES));
        let font = ("sans-serif", 16).into_font().color(&INK);

        let mut svg = String::new();
        let page = SVGBackend::with_string(&mut svg, (880, 360)).into_drawing_area();
        page.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&page)
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(60)
            .build_cartesian_2d(0.0..end, 0.0..top)?;
        chart
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .label_style(font.clone())
            .x_desc(unit)
            .y_desc("MiB")
            .x_label_formatter(&|time| format!("{}", (time * 100.0).round() / 100.0))
            .y_label_formatter(&|mib| format!("{mib:.0}"))
            .draw()?;

        let key = |color: RGBColor, half_height: i32| {
            move |(x, y)| Rectangle::new([(x, y - half_height), (x + 18, y + half_height)], color.filled())
        };
        chart
            .draw_series(AreaSeries::new(series(|sample| sample.charged_bytes), 0.0, CHARGED))?
            .label("Charged to the budget")
            .legend(key(CHARGED, 5));
        chart
            .draw_series(LineSeries::new(series(|sample| sample.resident_bytes), RESIDENT))?
            .label(format!("Resident: {peak:.0} MiB at the peak"))
            .legend(key(RESIDENT, 1));
        chart
            .draw_series(LineSeries::new([(0.0, budget), (end, budget)], BUDGET.stroke_width(2)))?
            .label(format!("Budget: {budget:.0} MiB"))
            .legend(key(BUDGET, 1));
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerRight)
            .background_style(WHITE)
            .label_font(font)
            .draw()?;
        page.present()?;
        drop(chart);
        drop(page);
        Ok(svg)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_is_bounded_and_keeps_a_spike_in_its_place() {
        let mut history = MemoryHistory::new(0);
        for second in 0..100_000 {
            let resident_bytes = u64::from(second == 50_001);
            let sample = MemorySample { charged_bytes: 0, resident_bytes, peak_bytes: 0 };
            history.add_point(Duration::from_secs(second), sample);
            assert!(history.points.len() < MAX_POINTS);
        }
        let (time, _) = history.points.iter().find(|(_, sample)| sample.resident_bytes == 1).unwrap();
        assert!((49_500..=50_001).contains(&time.as_secs()), "{time:?}");
    }
}
