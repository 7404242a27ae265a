//! Finds the cells of a mesh that are too wide for the free waves of linear equations.
//!
//! A smooth solution does not show such waves. But a null vector consists of them, and a mesh that cannot hold it would
//! make a problem with many solutions look well posed.

use faer::c64;
use raphson_dsl::{Domain, MultiIndex, Point, StateVariable, Var, with_coordinate};

use super::symbol::Symbol;
use crate::mesh::Cell;

/// Larger systems are analysed equation by equation: the cost is cubic, and that of their Galerkin solve only linear.
const MAX_COMPONENT_COUNT: usize = 64;
/// A root is a wave if it turns this many times as fast as it decays.
const MIN_OSCILLATION_OVER_DECAY: f64 = 1.5;
/// The points per axis of a cell at which the coefficients are frozen.
const SAMPLE_COUNT: usize = 10;
const BISECTION_COUNT: usize = 24;
/// A mode at a turning point is a bump, which needs this many times the resolution of a wave of its wavenumber.
const TURNING_POINT_FACTOR: f64 = 4.0;
/// Narrower cells are never marked: a coefficient such as 1/x² has waves at every scale towards its singularity.
const MIN_RELATIVE_WIDTH: f64 = 1e-4;

/// For each cell, the axes along which a wave turns by more than `max_phase` radians.
pub(super) fn mark_unresolved_waves(domain: &Domain, cells: &[Cell], max_phase: f64) -> Vec<Vec<usize>> {
    let program = domain.program;
    let equations = program.equations();
    let is_boundary_value_problem = program.time.is_none_or(|time| program.axes[time].periodic);
    let is_value = |variable: &StateVariable| matches!(variable, StateVariable::Jet { orders: MultiIndex::NONE, .. });
    let mut marks = vec![Vec::new(); cells.len()];
    if is_boundary_value_problem && equations.is_linear() && equations.variables.iter().any(is_value) {
        for axis in 0..program.axes.len() {
            let mut finder = WaveFinder { domain, axis, last_symbol: Symbol::default(), last_roots: Vec::new() };
            for (cell, axes) in cells.iter().zip(&mut marks) {
                let can_bisect = cell.width(axis) > MIN_RELATIVE_WIDTH * domain.extent(axis);
                axes.extend(
                    (can_bisect && finder.find_wavenumber(cell) * cell.width(axis) > max_phase).then_some(axis),
                );
            }
        }
    }
    marks
}

/// Waves along one axis. Coefficients are often constant, so the last roots are kept.
struct WaveFinder<'a> {
    domain: &'a Domain<'a>,
    axis: usize,
    last_symbol: Symbol,
    last_roots: Vec<c64>,
}

impl WaveFinder<'_> {
    /// The largest wavenumber on the line through the centre of `cell`.
    fn find_wavenumber(&mut self, cell: &Cell) -> f64 {
        let axis = self.axis;
        let locate = |fraction: f64| with_coordinate(cell.centre(), axis, cell.interpolate(axis, fraction));
        let mut largest: f64 = 0.0;
        let mut previous: Option<(f64, f64)> = None;
        for sample in 0..SAMPLE_COUNT {
            // The first and the last lie outside, since a mode beside the cell reaches into it.
            let fraction = (sample as f64 - 0.47) / (SAMPLE_COUNT - 2) as f64;
            let (wavenumber, drift) = self.analyse(locate(fraction));
            largest = largest.max(wavenumber);
            // Where a strong drift changes its sign, the waves are confined to a zone that the samples miss.
            if let Some((start, _)) = previous.filter(|&(_, previous_drift)| previous_drift * drift < 0.0) {
                let mut bracket = [start, fraction];
                for _ in 0..BISECTION_COUNT {
                    let middle = 0.5 * (bracket[0] + bracket[1]);
                    bracket[usize::from(self.analyse(locate(middle)).1 * drift > 0.0)] = middle;
                }
                largest = largest.max(TURNING_POINT_FACTOR * self.analyse(locate(bracket[0])).0);
            }
            previous = Some((fraction, drift)).filter(|_| drift != 0.0).or(previous);
        }
        largest
    }

    /// The largest wavenumber at `point`, and the sum of the decay rates, or zero if that is small against the domain.
    fn analyse(&mut self, point: Point) -> (f64, f64) {
        let domain = self.domain;
        if !domain.contains(point, 0.0) {
            return (0.0, 0.0);
        }
        let equations = domain.program.equations();
        let get_value = |var| if let Var::State(_) = var { 0.0 } else { domain.known_value(var, point.into()) };
        let outputs: Vec<_> = equations.tape.evaluate(get_value, domain.inputs, |outputs| outputs.collect());
        let symbol = Symbol::new(equations, |index| outputs[equations.residuals.len() + index]);
        if symbol != self.last_symbol {
            let find_roots =
                |symbol: &Symbol| symbol.find_roots(self.axis, Point::default(), domain.extent(self.axis).recip());
            self.last_roots = if domain.program.components.len() <= MAX_COMPONENT_COUNT {
                find_roots(&symbol)
            } else {
                symbol.list_diagonal_blocks().iter().flat_map(find_roots).collect()
            };
            self.last_symbol = symbol;
        }
        let waves = self.last_roots.iter().filter(|root| root.im.abs() > MIN_OSCILLATION_OVER_DECAY * root.re.abs());
        let drift: f64 = self.last_roots.iter().map(|root| root.re).sum();
        let is_significant = drift.abs() * domain.extent(self.axis) > 1.0;
        (waves.map(|root| root.im.abs()).fold(0.0, f64::max), if is_significant { drift } else { 0.0 })
    }
}
