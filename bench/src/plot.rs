//! One SVG with two charts: latency by percentile, and latency against load.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::latency::Latencies;

const WIDTH: u32 = 1200;
const CHART_HEIGHT: u32 = 480;
/// What its title and labels leave of that.
const AXES_HEIGHT: f64 = 380.0;
const LINE_HEIGHT: u32 = 20;
const FONT: &str = "sans-serif";

/// A longer sweep is thinned out to one curve for each.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(140, 140, 140),
];

/// One run.
pub(crate) struct Curve<'a> {
    pub label: String,
    /// Neighbours with the same one differ only in their load, and are joined by a line.
    pub family: String,
    pub iops: f64,
    pub latencies: &'a Latencies,
}

impl Curve<'_> {
    fn microseconds(&self, quantile: f64) -> f64 {
        self.latencies.at(quantile).max(1) as f64 / 1e3
    }

    /// As far as its samples reach: 2 stands for 99%, 3 for 99.9%.
    fn nines(&self) -> f64 {
        (self.latencies.count().max(10) as f64).log10().min(5.0)
    }
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(crate) fn draw(captions: &[String], curves: &[Curve<'_>]) -> Result<String> {
    let (mut svg, top) = (String::new(), LINE_HEIGHT * (captions.len() as u32 + 1));
    {
        let root =
            SVGBackend::with_string(&mut svg, (WIDTH, top + CHART_HEIGHT)).into_drawing_area();
        root.fill(&WHITE)?;
        for (line, caption) in (0..).zip(captions) {
            root.draw_text(caption, &(FONT, 17).into(), (20, 12 + line * LINE_HEIGHT as i32))?;
        }
        let (left, right) = root.split_vertically(top).1.split_horizontally(WIDTH / 2);
        by_percentile(&left, &thinned(curves))?;
        let families: Vec<_> = curves.chunk_by(|one, next| one.family == next.family).collect();
        against_load(&right, &thinned(&families))?;
        root.present()?;
    }
    Ok(svg)
}

fn thinned<T>(items: &[T]) -> Vec<&T> {
    let count = items.len().min(COLOURS.len());
    (0..count).map(|index| &items[index * (items.len() - 1) / (count - 1).max(1)]).collect()
}

/// With room above for a legend of so many lines.
fn latency_range(values: impl Iterator<Item = f64>, lines: usize) -> Range<f64> {
    let (low, high) =
        values.fold((f64::MAX, 0.001), |(low, high), value| (value.min(low), value.max(high)));
    let (low, legend) = (low / 1.5, f64::from(LINE_HEIGHT) * (lines + 1) as f64);
    low..high * (high / low).max(3.0).powf(legend / (AXES_HEIGHT - legend))
}

fn short(number: &f64) -> String {
    let (scale, unit) = [(1e6, "M"), (1e3, "k")]
        .into_iter()
        .find(|(scale, _)| number >= scale)
        .unwrap_or((1.0, ""));
    format!("{}{unit}", (number / scale * 1e3).round() / 1e3)
}

fn frame<'a, 'b>(area: &'a Area<'b>, title: &str) -> ChartBuilder<'a, 'static, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(area);
    builder
        .caption(title, (FONT, 20))
        .margin(12)
        .margin_right(30)
        .x_label_area_size(45)
        .y_label_area_size(60);
    builder
}

fn by_percentile(area: &Area<'_>, curves: &[&Curve<'_>]) -> Result<()> {
    let quantile = |nines: f64| 1.0 - 0.1_f64.powf(nines);
    let points = |curve: &Curve<'_>| -> Vec<_> {
        let steps = (0..=100).map(|step| curve.nines() * f64::from(step) / 100.0);
        steps.map(|nines| (nines, curve.microseconds(quantile(nines)))).collect()
    };
    let lines: Vec<_> = curves.iter().map(|curve| points(curve)).collect();
    let nines = curves.iter().map(|curve| curve.nines()).fold(1.0, f64::max);
    let range = latency_range(lines.iter().flatten().map(|point| point.1), curves.len());
    let mut chart =
        frame(area, "Latency by percentile").build_cartesian_2d(0.0..nines, range.log_scale())?;
    chart
        .configure_mesh()
        .x_labels(nines as usize + 1)
        .x_label_formatter(&|&nines| format!("{}%", (quantile(nines) * 1e6).round() / 1e4))
        .y_label_formatter(&short)
        .x_max_light_lines(0)
        .label_style((FONT, 15))
        .x_desc("percentile")
        .y_desc("microseconds")
        .draw()?;
    for ((curve, line), colour) in curves.iter().zip(lines).zip(COLOURS) {
        let style = colour.stroke_width(2);
        let drawn = chart.draw_series(LineSeries::new(line, style))?;
        drawn
            .label(&curve.label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 15));
    Ok(legend.background_style(WHITE.mix(0.8)).draw()?)
}

fn against_load(area: &Area<'_>, families: &[&&[Curve<'_>]]) -> Result<()> {
    let curves = || families.iter().flat_map(|family| family.iter());
    let load = curves().map(|curve| curve.iops).fold(1.0, f64::max) * 1.1;
    let latencies = curves().flat_map(|curve| [0.5, 0.99].map(|at| curve.microseconds(at)));
    let range = latency_range(latencies, families.len());
    let mut chart = frame(area, "Latency against load: p50 filled, p99 hollow")
        .build_cartesian_2d(0.0..load, range.log_scale())?;
    chart
        .configure_mesh()
        .x_labels(8)
        .x_label_formatter(&short)
        .y_label_formatter(&short)
        .x_max_light_lines(0)
        .label_style((FONT, 15))
        .x_desc("operations a second")
        .y_desc("microseconds")
        .draw()?;
    for (family, colour) in families.iter().zip(COLOURS) {
        let style = colour.stroke_width(2);
        let [median, tail] = [0.5, 0.99].map(|at| -> Vec<_> {
            family.iter().map(|curve| (curve.iops, curve.microseconds(at))).collect()
        });
        chart.draw_series(median.iter().map(|&point| Circle::new(point, 4, colour.filled())))?;
        chart.draw_series(tail.iter().map(|&point| Circle::new(point, 4, style)))?;
        chart.draw_series(DashedLineSeries::new(tail, 6, 5, style))?;
        let drawn = chart.draw_series(LineSeries::new(median, style))?;
        drawn
            .label(&family[0].family)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 15));
    Ok(legend.background_style(WHITE.mix(0.8)).draw()?)
}
