//! Turns the conditions on a boundary or a split into gaps.
//!
//! A gap `d` stands for the value `u + d` and the normal derivative `∂ₙu + σ·d`. To first order the conditions `g` then
//! read `g + M·d = 0`, with `M = ∂g/∂u + σ·∂g/∂(∂ₙu)`. So a Dirichlet, flux, Robin, traction or slip condition needs no
//! case of its own, and its scale does not matter.

use nalgebra::DMatrix;
use raphson_dsl::Side;

use super::GalerkinSpace;
use super::integrands::{PointFunctions, TermValues};
use super::space::ConditionSite;
use super::surface::SurfaceFlux;

/// The derivative of one gap in one channel of one side's column.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GapDerivative {
    pub gap: usize,
    pub side: usize,
    pub column: usize,
    pub trial: usize,
}

/// The gaps that satisfy one group's conditions at one site.
pub(super) struct GapCorrection {
    /// Side by side and primary by primary, at each node. NaN where the conditions do not determine the gaps.
    pub gaps: Vec<Vec<f64>>,
    pub jacobian: PointFunctions<GapDerivative>,
    /// For each node, whether every condition reads a derivative.
    pub is_natural: Vec<bool>,
}

fn to_side_index(side: Side) -> usize {
    usize::from(side == Side::Upper)
}

impl GapCorrection {
    /// `fluxes` holds the group's flux in each element.
    pub fn new(
        space: &GalerkinSpace,
        group: usize,
        site: &ConditionSite,
        fluxes: &[SurfaceFlux],
        state: &[f64],
    ) -> Self {
        let primary_count = space.problem.groups[group].fields.primary_count;
        let gap_count = site.sides.len() * primary_count;
        let conditions = evaluate_conditions(space, group, site, state);
        let mut correction = Self {
            gaps: vec![vec![f64::NAN; site.nodes.len()]; gap_count],
            jacobian: PointFunctions::new(site.nodes.len()),
            is_natural: vec![false; site.nodes.len()],
        };
        let mut matrix = DMatrix::zeros(gap_count, gap_count);
        let mut residuals = Vec::new();
        let mut derivatives = Vec::new();
        for node in 0..site.nodes.len() {
            residuals.clear();
            derivatives.clear();
            for (_, values) in conditions.iter().filter(|(holds, _)| holds[node]) {
                let first_row = residuals.len();
                residuals.extend(values.terms().map(|(_, residual)| residual[node]));
                derivatives.extend(
                    values.jacobian().map(|(entry, derivative)| (first_row + entry.term.row, entry, derivative[node])),
                );
            }
            if residuals.len() != gap_count {
                continue;
            }
            let reads_derivative = |row: usize| {
                derivatives
                    .iter()
                    .any(|&(other, entry, derivative)| other == row && entry.channel > 0 && derivative != 0.0)
            };
            correction.is_natural[node] = (0..gap_count).all(reads_derivative);
            matrix.fill(0.0);
            for &(row, entry, derivative) in &derivatives {
                let (side, index) = (to_side_index(entry.side), space.problem.components[entry.component]);
                let (element, points) = &site.sides[side];
                if index.is_primary {
                    let point = points.start + node;
                    let normal_change = |axis: usize| {
                        space.elements[*element].surface.normals[axis][point]
                            * fluxes[*element].penalties[index.row][point]
                    };
                    matrix[(row, side * primary_count + index.row)] +=
                        derivative * entry.channel.checked_sub(1).map_or(1.0, normal_change);
                }
            }
            let Some(row_scales) = invert_equilibrated(&mut matrix) else { continue };
            for gap in 0..gap_count {
                let inverse = |row: usize| matrix[(gap, row)] * row_scales[row];
                correction.gaps[gap][node] =
                    -residuals.iter().enumerate().map(|(row, residual)| inverse(row) * residual).sum::<f64>();
                for &(row, entry, derivative) in
                    derivatives.iter().filter(|&&(row, _, derivative)| inverse(row) * derivative != 0.0)
                {
                    let column = space.problem.components[entry.component].row;
                    let key = GapDerivative { gap, side: to_side_index(entry.side), column, trial: entry.channel };
                    correction.jacobian.get_mut(key)[node] -= inverse(row) * derivative;
                }
            }
        }
        correction
    }
}

/// Scales each row to a largest entry of 1, since conditions have any units, and inverts. Returns the rows' factors.
fn invert_equilibrated(matrix: &mut DMatrix<f64>) -> Option<Vec<f64>> {
    let row_scales: Vec<_> = matrix.row_iter().map(|row| row.amax().recip()).collect();
    matrix.row_iter_mut().zip(&row_scales).for_each(|(mut row, &scale)| row *= scale);
    matrix.try_inverse_mut().then_some(row_scales)
}

/// The group's conditions that hold at some node of the site, each with a flag per node.
fn evaluate_conditions<'a>(
    space: &'a GalerkinSpace,
    group: usize,
    site: &'a ConditionSite,
    state: &[f64],
) -> Vec<(&'a [bool], TermValues<'a>)> {
    let axes = 0..space.problem.channel_count() - 1;
    let coordinates: Vec<Vec<_>> =
        axes.clone().map(|axis| site.nodes.iter().map(|node| node.point[axis]).collect()).collect();
    let normals: Vec<Vec<_>> = axes.map(|axis| site.nodes.iter().map(|node| node.normal[axis]).collect()).collect();
    let read_variable = |component: usize, channel: usize, side: Side| {
        let (element, points) = &site.sides[to_side_index(side)];
        space.elements[*element].surface.evaluate(
            channel,
            &state[space.component_range(component, *element)],
            points.clone(),
        )
    };
    let mut conditions = Vec::new();
    for (constraint, terms) in &space.problem.groups[group].conditions {
        if let Ok(index) = site.constraints.binary_search_by_key(constraint, |(constraint, _)| *constraint) {
            let values = TermValues::evaluate(space.problem, terms, &coordinates, &normals, read_variable);
            conditions.push((site.constraints[index].1.as_slice(), values));
        }
    }
    conditions
}
