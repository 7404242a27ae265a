//! Plots of solutions, of their errors, and of the training history.

mod draw;

use std::path::Path;

use draw::{Curve, Figure, Marker, Subplot};
use raphson_dsl::{Domain, Point, format_number};

use crate::error::{Error, Result};
use crate::export::Results;
use crate::fs::{AtomicFile, extension};
use crate::reference::Reference;
use crate::solver::{Quantities, Solution};
use crate::train::Record;

/// The sample counts along a curve, and along each side of a heat map.
const CURVE_SAMPLES: usize = 600;
const HEAT_MAP_SAMPLES: usize = 160;
/// Rows of subplots beyond this limit are omitted.
const MAX_ROW_COUNT: usize = 12;
/// A reference with more points is subsampled to about this many.
const MAX_SCATTER_POINTS: usize = 30_000;

/// An image file: PNG or SVG, by its extension. Create it before solving, so that a bad path is reported immediately.
pub struct Plot {
    output: AtomicFile,
    is_svg: bool,
}

impl Plot {
    /// Further tasks are omitted, so a sweep need keep only this many solutions.
    pub const MAX_TASK_COUNT: usize = 12;

    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        match extension(path.as_ref()).as_str() {
            format @ ("png" | "svg") => Ok(Self { is_svg: format == "svg", output: AtomicFile::new(path)? }),
            _ => Err(Error::Input(format!(
                "cannot plot to `{}`: name the file `.png` or `.svg`",
                path.as_ref().display()
            ))),
        }
    }

    /// Plots each quantity as curves, as a heat map, or in three slices, and beside each field its error.
    /// `references` is empty, or has one entry per solution.
    pub fn results(self, results: &Results, references: &[Reference]) -> Result<()> {
        self.draw_sweep(results, references, results.solutions.len()).map(drop)
    }

    /// [`Plot::results`] for the first solutions of a sweep of `task_count` tasks. If the image omits tasks or
    /// quantities, it has a caption that says so, which is also returned.
    pub fn draw_sweep(self, results: &Results, references: &[Reference], task_count: usize) -> Result<Option<String>> {
        let quantity_count = results.quantities.names().len();
        let mut drawn_task_count = 0;
        let mut rows = Vec::<Vec<Subplot>>::new();
        for (index, &(task_index, solution)) in results.solutions.iter().enumerate().take(Self::MAX_TASK_COUNT) {
            results.quantities.check_solution(solution)?;
            let domain = solution.task.domain()?;
            let label = task_index.map_or(String::new(), |task_index| format!("task {task_index}"));
            let is_one_dimensional = domain.program.axes.len() == 1;
            if index > 0 && !is_one_dimensional && rows.len() + quantity_count > MAX_ROW_COUNT {
                break;
            }
            drawn_task_count += 1;
            let mut task_rows = if is_one_dimensional {
                plot_curves(solution, results.quantities, &domain, &label)
            } else {
                plot_heat_maps(solution, results.quantities, &domain, &label)
            };
            if let Some(reference) = references.get(index) {
                for (row, subplot) in task_rows.iter_mut().zip(plot_errors(solution, reference, &domain, &label)?) {
                    row.extend(subplot);
                }
            }
            if is_one_dimensional && index > 0 {
                // The curves of all tasks share the subplots of the first.
                for (shared, subplot) in rows.iter_mut().flatten().zip(task_rows.into_iter().flatten()) {
                    shared.curves.extend(subplot.curves);
                }
            } else {
                rows.extend(task_rows.into_iter().take(MAX_ROW_COUNT));
            }
        }
        // A single column of subplots is rearranged into rows of three.
        if rows.iter().all(|row| row.len() == 1) {
            rows = rows.chunks(3).map(<[_]>::concat).collect();
        }
        let mut omissions = Vec::new();
        if drawn_task_count < task_count {
            omissions.push(format!("{drawn_task_count} of {task_count} tasks"));
        }
        if quantity_count > MAX_ROW_COUNT {
            omissions.push(format!("{MAX_ROW_COUNT} of {quantity_count} quantities"));
        }
        let caption = (!omissions.is_empty()).then(|| format!("the plot shows only {}", omissions.join(" and ")));
        self.write(&Figure { rows, caption: caption.clone() })?;
        Ok(caption)
    }

    /// Plots the training loss and the validation error against the step.
    pub fn history(self, history: &[Record]) -> Result<()> {
        let create_curve = |label: &str, value: fn(&Record) -> f64| Curve {
            label: label.to_owned(),
            points: history.iter().map(|record| (record.step as f64, value(record))).collect(),
            is_line: true,
        };
        let curves = vec![
            create_curve("training loss", |record| record.loss),
            create_curve("validation", |record| record.validation_mse),
        ];
        let subplot = Subplot {
            title: "Training".to_owned(),
            axis_labels: ["step", "mean square"].map(str::to_owned),
            curves,
            is_logarithmic: true,
            ..Subplot::default()
        };
        self.write(&Figure { rows: vec![vec![subplot]], caption: None })
    }

    fn write(self, figure: &Figure) -> Result<()> {
        let bytes = if self.is_svg { draw::render_svg(figure) } else { draw::render_png(figure) };
        let bytes = bytes.map_err(|cause| Error::Failed(format!("cannot draw the picture: {cause}")))?;
        self.output.write(|writer| writer.write_all(&bytes))
    }
}

/// Joins the non-empty `fragments` with commas.
fn format_title(fragments: &[&str]) -> String {
    fragments.iter().copied().filter(|fragment| !fragment.is_empty()).collect::<Vec<_>>().join(", ")
}

/// One row of subplots per quantity, on a domain with one axis.
fn plot_curves(solution: &Solution, quantities: &Quantities, domain: &Domain, label: &str) -> Vec<Vec<Subplot>> {
    let points: Vec<_> = (0..=CURVE_SAMPLES).map(|k| domain.point_at([k as f64 / CURVE_SAMPLES as f64; 4])).collect();
    let create_row = |(name, values): (&String, Vec<f64>)| {
        let pairs = points
            .iter()
            .zip(values)
            .map(|(&point, value)| (point[0], if domain.in_regions(point) { value } else { f64::NAN }));
        let curve = Curve { label: label.to_owned(), points: pairs.collect(), is_line: true };
        vec![Subplot {
            title: name.clone(),
            axis_labels: [domain.program.axes[0].name.clone(), name.clone()],
            curves: vec![curve],
            ..Subplot::default()
        }]
    };
    quantities.names().iter().zip(quantities.evaluate_columns(solution, &points)).map(create_row).collect()
}

/// The axes in display order: space, then time.
fn order_axes(domain: &Domain) -> Vec<usize> {
    domain.program.space_axes().chain(domain.program.time).collect()
}

/// An empty heat map over the first two axes.
fn create_heat_map(domain: &Domain, title: String) -> Subplot {
    let axes = order_axes(domain);
    let plot_axes = [axes[0], axes[1]];
    let axis_labels = plot_axes.map(|axis| domain.program.axes[axis].name.clone());
    let ranges = plot_axes.map(|axis| [domain.low[axis], domain.high[axis]]);
    let has_equal_scales = plot_axes.iter().all(|&axis| Some(axis) != domain.program.time);
    Subplot { title, axis_labels, ranges: Some(ranges), has_equal_scales, ..Subplot::default() }
}

/// One row per quantity: one heat map, or three slices along the third axis. A fourth axis is fixed at the final time.
fn plot_heat_maps(solution: &Solution, quantities: &Quantities, domain: &Domain, label: &str) -> Vec<Vec<Subplot>> {
    let axes = order_axes(domain);
    let mut rows = vec![Vec::new(); quantities.names().len()];
    let slices: &[f64] = match axes.get(2) {
        None => &[0.0],
        Some(&axis) if Some(axis) == domain.program.time => &[0.0, 0.5, 1.0],
        Some(_) => &[0.25, 0.5, 0.75],
    };
    let final_time = f64::from(!domain.program.backwards);
    for &slice in slices {
        // The point at `offset` in a cell: 0 is its lower corner and 1 its upper corner.
        let cell_point = |cell: usize, offset: f64| {
            let [x, y] = [cell / HEAT_MAP_SAMPLES, cell % HEAT_MAP_SAMPLES]
                .map(|index| (index as f64 + offset) / HEAT_MAP_SAMPLES as f64);
            let mut fractions = Point::default();
            for (&axis, fraction) in axes.iter().zip([x, y, slice, final_time]) {
                fractions[axis] = fraction;
            }
            domain.point_at(fractions)
        };
        let cell_corner = |cell, offset| {
            let point = cell_point(cell, offset);
            (point[axes[0]], point[axes[1]])
        };
        let cells: Vec<_> =
            (0..HEAT_MAP_SAMPLES * HEAT_MAP_SAMPLES).filter(|&cell| domain.in_regions(cell_point(cell, 0.5))).collect();
        let centres: Vec<_> = cells.iter().map(|&cell| cell_point(cell, 0.5)).collect();
        let origin = cell_point(0, 0.0);
        let fixed_coordinates: Vec<_> = axes[2..]
            .iter()
            .map(|&axis| format!("{} = {}", domain.program.axes[axis].name, format_number(origin[axis])))
            .collect();
        let columns = quantities.evaluate_columns(solution, &centres);
        for ((row, name), values) in rows.iter_mut().zip(quantities.names()).zip(columns) {
            let markers = cells.iter().zip(values).map(|(&cell, value)| Marker {
                position: cell_corner(cell, 0.0),
                opposite_corner: Some(cell_corner(cell, 1.0)),
                value,
            });
            let title = format_title(&[name, &fixed_coordinates.join(", "), label]);
            row.push(Subplot { markers: markers.collect(), ..create_heat_map(domain, title) });
        }
    }
    rows
}

/// For each component, a scatter plot of the absolute error: over the domain if it has two axes, and otherwise
/// against the last axis. `None` for a component that the reference lacks.
fn plot_errors(
    solution: &Solution,
    reference: &Reference,
    domain: &Domain,
    label: &str,
) -> Result<Vec<Option<Subplot>>> {
    let values = solution.values(&reference.points)?;
    let names = solution.task.problem.fields();
    let axes = order_axes(domain);
    let last_axis = axes[axes.len() - 1];
    let points = &reference.points.points;
    // A quasi-random subsample avoids aliasing with a regular grid.
    let is_sampled = |index| raphson_dsl::quasi_random(index)[0] * (points.len() as f64) < MAX_SCATTER_POINTS as f64;
    let plot_component = |(component, name): (usize, &&str)| {
        let mut errors = Vec::new();
        for (index, &point) in points.iter().enumerate() {
            let offset = index * names.len() + component;
            let error = (values[offset] - reference.values[offset]).abs();
            if is_sampled(index) && !error.is_nan() {
                errors.push((point, error));
            }
        }
        if errors.is_empty() {
            return None;
        }
        let title = format!("error of {name}");
        if let [x_axis, y_axis] = axes[..] {
            let markers = errors.into_iter().map(|(point, value)| Marker {
                position: (point[x_axis], point[y_axis]),
                opposite_corner: None,
                value,
            });
            return Some(Subplot {
                markers: markers.collect(),
                ..create_heat_map(domain, format_title(&[&title, label]))
            });
        }
        let curve = Curve {
            label: label.to_owned(),
            points: errors.into_iter().map(|(point, error)| (point[last_axis], error)).collect(),
            is_line: false,
        };
        let axis_labels = [domain.program.axes[last_axis].name.clone(), "absolute error".to_owned()];
        Some(Subplot { title, axis_labels, curves: vec![curve], ..Subplot::default() })
    };
    Ok(names.iter().enumerate().map(plot_component).collect())
}
