//! The modes of a reduced model, as piecewise polynomials on one mesh of the reference domain.

use std::sync::Arc;

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use raphson_dsl::{MultiIndex, Point, Program, StateVariable};

use crate::mesh::Mesh;
use crate::space::{Basis, DiscreteFunction, DofLayout, LegendreBasis, TimeSlab};

/// The number of *channels*: the components, then the unknowns, then the integrals. Each mode has a function for each.
pub(crate) fn count_channels(program: &Program) -> usize {
    program.components.len() + program.unknowns.len() + program.integral_count()
}

/// The channel that holds `variable`, and the derivative of it that is read.
pub(crate) fn locate_variable(program: &Program, variable: StateVariable) -> (usize, MultiIndex) {
    match variable {
        StateVariable::Jet { component, orders, .. } => (component, orders),
        StateVariable::Unknown(index) => (program.components.len() + index, MultiIndex::NONE),
        StateVariable::Integral(index) => (program.components.len() + program.unknowns.len() + index, MultiIndex::NONE),
    }
}

#[derive(Clone)]
pub(crate) struct ReducedBasis {
    pub mesh: Arc<Mesh>,
    pub polynomials: Arc<LegendreBasis>,
    pub channel_count: usize,
    /// One column per mode, with its coefficients as `[patches, channels, functions]`.
    pub modes: Mat<f64>,
}

impl ReducedBasis {
    pub fn mode_count(&self) -> usize {
        self.modes.ncols()
    }

    /// `[functions, modes]`.
    pub fn get_block(&self, patch: usize, channel: usize) -> MatRef<'_, f64> {
        let function_count = self.polynomials.len();
        self.modes.subrows((patch * self.channel_count + channel) * function_count, function_count)
    }

    /// Writes the derivative `orders` of one channel as `[points, modes]`. Each point comes with its patch.
    pub fn tabulate(&self, points: &[(Point, usize)], channel: usize, orders: MultiIndex, mut table: MatMut<f64>) {
        let mut first_row = 0;
        for run in points.chunk_by(|(_, first), (_, second)| first == second) {
            let (_, patch) = run[0];
            let bounding_box = self.mesh.bounding_boxes[patch];
            let local_points: Vec<_> = run.iter().map(|&(point, _)| bounding_box.to_reference(point)).collect();
            let functions = self.polynomials.tabulate(&local_points, &[orders]).to_matrix(0, run.len());
            let rows = table.as_mut().subrows_mut(first_row, run.len());
            matmul(
                rows,
                Accum::Replace,
                functions,
                self.get_block(patch, channel),
                bounding_box.derivative_scale(orders),
                Par::Seq,
            );
            first_row += run.len();
        }
    }

    /// Writes the polynomial coefficients of one channel on one patch, for the combination `coefficients` of the modes.
    pub fn combine_modes(&self, patch: usize, channel: usize, coefficients: &[f64], combination: &mut [f64]) {
        let length = combination.len();
        let weights = MatRef::from_column_major_slice(coefficients, self.mode_count(), 1);
        let combination = MatMut::from_column_major_slice_mut(combination, length, 1);
        matmul(combination, Accum::Replace, self.get_block(patch, channel), weights, 1.0, Par::Seq);
    }

    /// The fields of a combination of the modes on `mesh`, which has this basis's patches. Its unknowns are the
    /// channels `unknown_channels`.
    pub fn build_function(
        &self,
        coefficients: &[f64],
        mesh: Arc<Mesh>,
        component_count: usize,
        unknown_channels: &[usize],
    ) -> DiscreteFunction {
        let function_count = self.polynomials.len();
        let layout = DofLayout {
            patch_count: mesh.cells.len(),
            component_count,
            function_count,
            unknown_count: unknown_channels.len(),
            integral_count: 0,
            integral_function_count: 1,
            slab_count: 1,
        };
        let mut combined = vec![0.0; layout.unknown_offset(0)];
        for (index, combination) in combined.chunks_mut(function_count).enumerate() {
            self.combine_modes(index / component_count, index % component_count, coefficients, combination);
        }
        for &channel in unknown_channels {
            let constants = self.get_block(0, channel).row(0);
            combined.push(constants.iter().zip(coefficients).map(|(constant, weight)| constant * weight).sum());
        }
        let slab = TimeSlab { mesh, basis: self.polynomials.clone(), layout, coefficients: combined };
        DiscreteFunction { component_count, time: None, slabs: vec![slab] }
    }
}
