//! The weighted rows of one constraint at a few points: residuals, and products with their Jacobian.

use faer::Mat;
use raphson_dsl::{Constraint, Inputs};

use super::sampled_tape::{SamplePoint, SampledTape, Tabulator, TapeBuffers};
use crate::backend::{Kernel, Real, dispatch_simd};
use crate::linalg::{PANEL, PackedMatrix, PanelColumn};

/// The points of one constraint, as a model file holds them.
#[derive(Clone)]
pub(crate) struct RowSet {
    /// An index into the constraints of the model's program.
    pub constraint: usize,
    pub points: Vec<SamplePoint>,
    /// `[residuals, points]`.
    pub weights: Vec<f64>,
}

/// One nonzero entry of a residual's Jacobian row, as offsets of columns with one value per point.
#[derive(Clone, Copy)]
struct Entry {
    output_offset: usize,
    variable_offset: usize,
}

pub(crate) struct RowBlock {
    /// On the reference domain.
    pub constraint: Constraint,
    pub tape: SampledTape,
    /// For each residual.
    entries: Vec<Vec<Entry>>,
    /// `[modes, variables × points]`.
    transposed_table: PackedMatrix,
    /// `[residuals, points]`.
    pub weights: Vec<f64>,
}

impl RowBlock {
    pub fn new(tabulator: Tabulator, rows: &RowSet) -> Self {
        let Tabulator { program, map, .. } = tabulator;
        let constraint = program.constraints[rows.constraint].pull_back(program, map.get_structure());
        let table: Mat<f64> = tabulator.tabulate_fields(&constraint.variables, &rows.points, constraint.support);
        let point_count = rows.points.len();
        let residual_count = constraint.residuals.len();
        let mut entries = vec![Vec::new(); residual_count];
        for (index, entry) in constraint.jacobian.iter().enumerate() {
            let output_offset = (residual_count + index) * point_count;
            entries[entry.residual].push(Entry { output_offset, variable_offset: entry.variable * point_count });
        }
        let kernel = Kernel::interpreted(&constraint.tape);
        Self {
            tape: SampledTape::new(tabulator, kernel, &constraint.variables, &table, &rows.points, constraint.support),
            entries,
            transposed_table: PackedMatrix::new(table.transpose()),
            weights: rows.weights.clone(),
            constraint,
        }
    }

    pub fn row_count(&self) -> usize {
        self.weights.len()
    }

    /// Evaluates the tape on its loaded inputs, and multiplies each residual and Jacobian entry by its row's weight.
    pub fn linearize(&self, inputs: &dyn Inputs, buffers: &mut TapeBuffers) {
        self.tape.run(inputs, buffers);
        let point_count = self.tape.point_count;
        dispatch_simd(
            #[inline(always)]
            || {
                for (residual, (entries, weights)) in
                    self.entries.iter().zip(self.weights.chunks(point_count)).enumerate()
                {
                    for offset in entries.iter().map(|entry| entry.output_offset).chain([residual * point_count]) {
                        for (value, &weight) in buffers.outputs[offset..].iter_mut().zip(weights) {
                            *value = *value * weight;
                        }
                    }
                }
            },
        );
    }

    /// Sets `product` to `Jᵀ·vector`. `outputs` are those of [`Self::linearize`], and `scratch` has one entry per
    /// variable and point.
    pub fn multiply_transposed(&self, outputs: &[Real], vector: &[Real], scratch: &mut [Real], product: &mut [Real]) {
        scratch.fill(Real::default());
        dispatch_simd(
            #[inline(always)]
            || {
                for (entries, vector) in self.entries.iter().zip(vector.chunks(self.tape.point_count)) {
                    for entry in entries {
                        let factors = outputs[entry.output_offset..].iter().zip(vector);
                        for (sum, (&jacobian_entry, &value)) in scratch[entry.variable_offset..].iter_mut().zip(factors)
                        {
                            *sum = jacobian_entry.mul_add(value, *sum);
                        }
                    }
                }
            },
        );
        self.transposed_table.multiply(scratch, product);
    }

    /// Writes the Jacobian's `rows` as columns of `transposed`, which is `[panels, stride]`, from `first_column` on.
    pub fn assemble_rows(
        &self,
        outputs: &[Real],
        rows: std::ops::Range<usize>,
        transposed: &mut [PanelColumn],
        stride: usize,
        first_column: usize,
    ) {
        let point_count = self.tape.point_count;
        dispatch_simd(
            #[inline(always)]
            || {
                for (panel, columns) in transposed.chunks_mut(stride).enumerate() {
                    let table = self.transposed_table.get_panel(panel);
                    let mut residual = rows.start / point_count;
                    let mut point = rows.start % point_count;
                    for column in &mut columns[first_column..][..rows.len()] {
                        let mut sums = [Real::default(); PANEL];
                        for entry in &self.entries[residual] {
                            let jacobian_entry = outputs[entry.output_offset + point];
                            let modes = &table[entry.variable_offset + point];
                            for mode in 0..PANEL {
                                sums[mode] = jacobian_entry.mul_add(modes[mode].into(), sums[mode]);
                            }
                        }
                        *column = sums;
                        point += 1;
                        if point == point_count {
                            point = 0;
                            residual += 1;
                        }
                    }
                }
            },
        );
    }
}
