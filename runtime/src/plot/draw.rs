//! Renders a grid of subplots. The font is embedded, so no system font is needed.

use plotters::coord::Shift;
use plotters::prelude::*;
use raphson_dsl::format_number;

type DrawResult<T> = Result<T, Box<dyn std::error::Error>>;

// Sizes in pixels.
const SUBPLOT_WIDTH: u32 = 560;
const SUBPLOT_HEIGHT: u32 = 420;
const COLOUR_BAR_WIDTH: u32 = 110;
const CAPTION_HEIGHT: u32 = 28;
const MARGIN: u32 = 12;
/// The shortest side of a heat map. A domain that is too slender for it is stretched, and its title says so.
const MIN_HEAT_MAP_SIDE: f64 = 8.0;
/// The distance between tick labels along the horizontal and the vertical axis.
const TICK_SPACING: [f64; 2] = [55.0, 40.0];
const COLOUR_BAR_STEPS: usize = 64;
/// A private family name, so that other plots of the same program keep their fonts. SVG viewers fall back on
/// `sans-serif`.
const FONT: &str = "DejaVu Sans, sans-serif";
/// The Okabe-Ito palette, which is safe for colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

#[derive(Clone)]
pub(super) struct Curve {
    pub label: String,
    /// A value that is not finite leaves a gap.
    pub points: Vec<(f64, f64)>,
    /// A polyline if true, and a scatter plot otherwise.
    pub is_line: bool,
}

/// A coloured rectangle, or a dot if there is no `opposite_corner`.
#[derive(Clone)]
pub(super) struct Marker {
    pub position: (f64, f64),
    pub opposite_corner: Option<(f64, f64)>,
    pub value: f64,
}

#[derive(Clone, Default)]
pub(super) struct Subplot {
    pub title: String,
    pub axis_labels: [String; 2],
    /// The axis ranges of a heat map. `None` for curves, whose ranges are computed from their points.
    pub ranges: Option<[[f64; 2]; 2]>,
    /// Whether a unit has the same length along both axes of a heat map.
    pub has_equal_scales: bool,
    pub markers: Vec<Marker>,
    pub curves: Vec<Curve>,
    pub is_logarithmic: bool,
}

pub(super) struct Figure {
    pub rows: Vec<Vec<Subplot>>,
    /// A line of text below the subplots.
    pub caption: Option<String>,
}

fn compute_image_size(Figure { rows, caption }: &Figure) -> (u32, u32) {
    let width = SUBPLOT_WIDTH * rows.iter().map(Vec::len).max().unwrap_or(1) as u32;
    let height = SUBPLOT_HEIGHT * rows.len().max(1) as u32 + if caption.is_some() { CAPTION_HEIGHT } else { 0 };
    (width, height)
}

pub(super) fn render_svg(figure: &Figure) -> DrawResult<Vec<u8>> {
    let mut text = String::new();
    draw_figure(SVGBackend::with_string(&mut text, compute_image_size(figure)).into_drawing_area(), figure)?;
    // Antialiasing would leave visible seams between the cells of a heat map.
    Ok(text.replacen("<svg ", "<svg shape-rendering=\"crispEdges\" ", 1).into_bytes())
}

pub(super) fn render_png(figure: &Figure) -> DrawResult<Vec<u8>> {
    let (width, height) = compute_image_size(figure);
    let mut pixels = vec![0; 3 * (width * height) as usize];
    let mut bytes = Vec::new();
    draw_figure(BitMapBackend::with_buffer(&mut pixels, (width, height)).into_drawing_area(), figure)?;
    let mut encoder = png::Encoder::new(&mut bytes, width, height);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    writer.finish()?;
    Ok(bytes)
}

fn draw_figure<B: DrawingBackend<ErrorType: 'static>>(
    canvas: DrawingArea<B, Shift>,
    Figure { rows, caption }: &Figure,
) -> DrawResult<()> {
    plotters::style::register_font(FONT, FontStyle::Normal, dejavu::sans::regular())
        .map_err(|_| "the font is damaged")?;
    canvas.fill(&WHITE)?;
    for (row, subplots) in rows.iter().enumerate() {
        for (column, subplot) in subplots.iter().enumerate() {
            let area = canvas
                .clone()
                .shrink((SUBPLOT_WIDTH * column as u32, SUBPLOT_HEIGHT * row as u32), (SUBPLOT_WIDTH, SUBPLOT_HEIGHT));
            match subplot.ranges {
                Some(ranges) => draw_heat_map(&area, subplot, ranges)?,
                None => draw_curves(&area, subplot)?,
            }
        }
    }
    if let Some(caption) = caption {
        let position = (MARGIN as i32, (SUBPLOT_HEIGHT * rows.len() as u32) as i32);
        canvas.draw(&Text::new(caption.as_str(), position, (FONT, 17)))?;
    }
    Ok(canvas.present()?)
}

/// The minimum and maximum of the finite `values`, widened if they are too close for tick placement.
fn compute_axis_range(values: impl Iterator<Item = f64>) -> [f64; 2] {
    let [low, high] = values
        .filter(|value| value.abs() < 1e300)
        .fold([f64::INFINITY, f64::NEG_INFINITY], |[low, high], value| [low.min(value), high.max(value)]);
    let magnitude = Some(low.abs().max(high.abs())).filter(|magnitude| (1e-290..1e300).contains(magnitude));
    match magnitude {
        None => [-1.0, 1.0],
        Some(magnitude) if high - low < 1e-9 * magnitude => [low - 0.1 * magnitude, high + 0.1 * magnitude],
        Some(_) => [low, high],
    }
}

/// Formats a tick label with enough digits to distinguish it from its neighbours.
fn format_tick(value: f64, [low, high]: [f64; 2]) -> String {
    let digits = (low.abs().max(high.abs()) / (high - low)).log10().ceil() as usize + 2;
    match value {
        _ if value.abs() < 1e-9 * (high - low) => "0".to_owned(),
        _ if digits <= 3 => format_number(value),
        _ => format!("{value:.digits$e}").parse::<f64>().unwrap_or(value).to_string(),
    }
}

type Chart<'a, B> =
    ChartContext<'a, B, Cartesian2d<plotters::coord::types::RangedCoordf64, plotters::coord::types::RangedCoordf64>>;

/// Builds a chart whose plotting area is smaller than the available one by `padding` pixels in each direction.
fn build_chart<'a, B: DrawingBackend<ErrorType: 'static>>(
    area: &'a DrawingArea<B, Shift>,
    title: &str,
    [x_range, y_range]: [[f64; 2]; 2],
    [x_padding, y_padding]: [u32; 2],
) -> DrawResult<Chart<'a, B>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin_left(MARGIN + x_padding / 2).margin_right(20 + x_padding.div_ceil(2));
    builder.margin_top(MARGIN + y_padding / 2).margin_bottom(MARGIN + y_padding.div_ceil(2));
    builder.caption(title, (FONT, 20)).x_label_area_size(44).y_label_area_size(78);
    Ok(builder.build_cartesian_2d(x_range[0]..x_range[1], y_range[0]..y_range[1])?)
}

fn draw_axes<'a, B: DrawingBackend<ErrorType: 'static>>(
    area: &'a DrawingArea<B, Shift>,
    subplot: &Subplot,
    ranges @ [x_range, y_range]: [[f64; 2]; 2],
) -> DrawResult<Chart<'a, B>> {
    // The title is drawn by `build_chart`, so the available size is measured on a canvas that is discarded.
    let mut discarded = String::new();
    let canvas = SVGBackend::with_string(&mut discarded, area.dim_in_pixel()).into_drawing_area();
    let (width, height) = build_chart(&canvas, &subplot.title, ranges, [0; 2])?.plotting_area().dim_in_pixel();
    let available_size = [width, height].map(f64::from);
    let mut size = available_size;
    let mut title = subplot.title.clone();
    if subplot.has_equal_scales {
        let lengths = ranges.map(|[low, high]| high - low);
        let pixels_per_unit = f64::min(size[0] / lengths[0], size[1] / lengths[1]);
        let scaled_size = lengths.map(|length| length * pixels_per_unit);
        if scaled_size.iter().all(|&side| side >= MIN_HEAT_MAP_SIDE) {
            size = scaled_size;
        } else {
            title += " (not to scale)";
        }
    }
    let padding = [0, 1].map(|axis| (available_size[axis] - size[axis]).round() as u32);
    let [x_tick_count, y_tick_count] =
        [0, 1].map(|axis| ((size[axis] / TICK_SPACING[axis]) as usize).clamp(2, 6 + axis));
    let mut chart = build_chart(area, &title, ranges, padding)?;
    let format_y_tick = |&value: &f64| {
        if subplot.is_logarithmic { format!("{:.0e}", 10f64.powf(value)) } else { format_tick(value, y_range) }
    };
    let format_x_tick = |&value: &f64| format_tick(value, x_range);
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(&subplot.axis_labels[0])
        .y_desc(&subplot.axis_labels[1])
        .axis_desc_style((FONT, 17))
        .label_style((FONT, 14));
    let grid_opacity = if subplot.ranges.is_some() { 0.0 } else { 0.1 };
    mesh.x_labels(x_tick_count).y_labels(y_tick_count).max_light_lines(0).bold_line_style(BLACK.mix(grid_opacity));
    mesh.x_label_formatter(&format_x_tick).y_label_formatter(&format_y_tick).draw()?;
    Ok(chart)
}

fn draw_curves<B: DrawingBackend<ErrorType: 'static>>(
    area: &DrawingArea<B, Shift>,
    subplot: &Subplot,
) -> DrawResult<()> {
    let to_plot_coordinates = |&(x, y): &(f64, f64)| (x, if subplot.is_logarithmic { y.log10() } else { y });
    let all_points = || subplot.curves.iter().flat_map(|curve| &curve.points).map(to_plot_coordinates);
    let [low, high] = compute_axis_range(all_points().map(|(_, y)| y));
    let mut chart = draw_axes(
        area,
        subplot,
        [compute_axis_range(all_points().map(|(x, _)| x)), [low - 0.04 * (high - low), high + 0.04 * (high - low)]],
    )?;
    for (curve, &colour) in subplot.curves.iter().zip(COLOURS.iter().cycle()) {
        let points: Vec<_> = curve.points.iter().map(to_plot_coordinates).collect();
        let segments = points.split(|(_, y)| !(low..=high).contains(y));
        let series = match curve.is_line {
            true => chart.draw_series(segments.map(|segment| PathElement::new(segment, colour.stroke_width(2))))?,
            false => {
                chart.draw_series(segments.flatten().map(|&position| Circle::new(position, 2, colour.filled())))?
            }
        };
        if !curve.label.is_empty() {
            series
                .label(&curve.label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
        }
    }
    if subplot.curves.iter().any(|curve| !curve.label.is_empty()) {
        chart
            .configure_series_labels()
            .label_font((FONT, 14))
            .background_style(WHITE.mix(0.8))
            .position(SeriesLabelPosition::UpperRight)
            .draw()?;
    }
    Ok(())
}

fn draw_heat_map<B: DrawingBackend<ErrorType: 'static>>(
    area: &DrawingArea<B, Shift>,
    subplot: &Subplot,
    ranges: [[f64; 2]; 2],
) -> DrawResult<()> {
    let (map_area, bar_area) = area.split_horizontally(SUBPLOT_WIDTH - COLOUR_BAR_WIDTH);
    let range @ [low, high] = compute_axis_range(subplot.markers.iter().map(|marker| marker.value));
    let colour = |value: f64| ViridisRGB::get_color(((value - low) / (high - low)).clamp(0.0, 1.0)).filled();
    let mut chart = draw_axes(&map_area, subplot, ranges)?;
    let markers = || subplot.markers.iter().filter(|marker| marker.value.is_finite());
    chart.draw_series(
        markers().filter_map(|marker| {
            Some(Rectangle::new([marker.position, marker.opposite_corner?], colour(marker.value)))
        }),
    )?;
    // Sorted so that the largest values are drawn on top.
    let mut dots: Vec<_> = markers().filter(|marker| marker.opposite_corner.is_none()).collect();
    dots.sort_by(|a, b| a.value.total_cmp(&b.value));
    chart.draw_series(dots.into_iter().map(|marker| Circle::new(marker.position, 3, colour(marker.value))))?;

    let mut builder = ChartBuilder::on(&bar_area);
    builder.margin_top(42).margin_bottom(56).margin_right(4).right_y_label_area_size(COLOUR_BAR_WIDTH - 24);
    let mut bar = builder.build_cartesian_2d(0.0..1.0, low..high)?;
    bar.configure_mesh()
        .disable_mesh()
        .y_labels(7)
        .label_style((FONT, 14))
        .y_label_formatter(&|&value| format_tick(value, range))
        .draw()?;
    let level = |step: usize| low + (high - low) * step as f64 / COLOUR_BAR_STEPS as f64;
    bar.draw_series(
        (0..COLOUR_BAR_STEPS)
            .map(|step| Rectangle::new([(0.0, level(step)), (1.0, level(step + 1))], colour(level(step)))),
    )?;
    Ok(())
}
