//! Dense kernels for several small problems at once, one in each SIMD lane. Nothing here allocates while it computes.
//!
//! Matrices are stored in panels of [`PANEL`] rows, so that one block of a product stays in registers.

use faer::MatRef;

use crate::backend::{Real, dispatch_simd};

pub(crate) const PANEL: usize = 4;

/// One column of a panel.
pub(crate) type PanelColumn = [Real; PANEL];

const ZERO: Real = Real([0.0; _]);

/// A matrix that all lanes share.
#[derive(Clone, Default)]
pub(crate) struct PackedMatrix {
    column_count: usize,
    /// `[panels, columns]`. Rows past the last are zero.
    entries: Vec<[f64; PANEL]>,
}

impl PackedMatrix {
    pub fn new(matrix: MatRef<f64>) -> Self {
        let mut entries = Vec::with_capacity(matrix.nrows().div_ceil(PANEL) * matrix.ncols());
        for first_row in (0..matrix.nrows()).step_by(PANEL) {
            for column in 0..matrix.ncols() {
                let get_entry = |row| if row < matrix.nrows() { matrix[(row, column)] } else { 0.0 };
                entries.push(std::array::from_fn(|offset| get_entry(first_row + offset)));
            }
        }
        Self { column_count: matrix.ncols(), entries }
    }

    /// The rows, including those that pad the last panel.
    pub fn padded_row_count(&self) -> usize {
        PANEL * self.entries.len().checked_div(self.column_count).unwrap_or(0)
    }

    #[inline(always)]
    pub fn get_panel(&self, index: usize) -> &[[f64; PANEL]] {
        &self.entries[index * self.column_count..][..self.column_count]
    }

    /// Sets the first [`Self::padded_row_count`] entries of `product`. Extra entries of `vector` are ignored.
    pub fn multiply(&self, vector: &[Real], product: &mut [Real]) {
        let (product, _) = product[..self.padded_row_count()].as_chunks_mut::<PANEL>();
        let vector = &vector[..self.column_count];
        dispatch_simd(
            #[inline(always)]
            || {
                for (panel, result) in product.iter_mut().enumerate() {
                    let mut sums = [ZERO; PANEL];
                    for (column, &factor) in self.get_panel(panel).iter().zip(vector) {
                        for row in 0..PANEL {
                            sums[row] = factor.mul_add(column[row].into(), sums[row]);
                        }
                    }
                    *result = sums;
                }
            },
        );
    }
}

pub(crate) fn compute_dot_product(first: &[Real], second: &[Real]) -> Real {
    dispatch_simd(
        #[inline(always)]
        || {
            let mut sum = ZERO;
            for (&first, &second) in first.iter().zip(second) {
                sum = first.mul_add(second, sum);
            }
            sum
        },
    )
}

/// `Σₖ left[k]·right[k]ᵀ`, by columns.
#[inline(always)]
fn multiply_panels(left: &[PanelColumn], right: &[PanelColumn]) -> [PanelColumn; PANEL] {
    let mut block = [[ZERO; PANEL]; PANEL];
    // The sums of a quarter of the block fill half of the registers of AVX2. More would spill.
    for first_column in [0, 2] {
        for first_row in [0, 2] {
            let [mut upper_left, mut lower_left, mut upper_right, mut lower_right] = [ZERO; 4];
            for (left, right) in left.iter().zip(right) {
                upper_left = left[first_row].mul_add(right[first_column], upper_left);
                lower_left = left[first_row + 1].mul_add(right[first_column], lower_left);
                upper_right = left[first_row].mul_add(right[first_column + 1], upper_right);
                lower_right = left[first_row + 1].mul_add(right[first_column + 1], lower_right);
            }
            block[first_column][first_row] = upper_left;
            block[first_column][first_row + 1] = lower_left;
            block[first_column + 1][first_row] = upper_right;
            block[first_column + 1][first_row + 1] = lower_right;
        }
    }
    block
}

/// The lower triangle of a symmetric matrix in each lane, or after [`Self::factor`] its Cholesky factor `L`.
#[derive(Clone)]
pub(crate) struct LaneCholesky {
    panel_count: usize,
    /// Each panel's columns up to its diagonal block. The factor holds the reciprocals of its diagonal.
    columns: Vec<PanelColumn>,
}

/// The index of the first column of `panel` in [`LaneCholesky::columns`].
fn get_panel_offset(panel: usize) -> usize {
    PANEL * panel * (panel + 1) / 2
}

impl LaneCholesky {
    /// `size` must be a multiple of [`PANEL`].
    pub fn new(size: usize) -> Self {
        Self { panel_count: size / PANEL, columns: vec![[ZERO; PANEL]; get_panel_offset(size / PANEL)] }
    }

    pub fn set_diagonal_matrix(&mut self, diagonal: &[f64]) {
        self.columns.fill([ZERO; PANEL]);
        for (index, &entry) in diagonal.iter().enumerate() {
            self.columns[get_panel_offset(index / PANEL) + index][index % PANEL] = entry.into();
        }
    }

    /// Adds `AᵀA`. `transposed` is `Aᵀ` as `[panels, stride]`, of which the first `row_count` columns count.
    pub fn add_gram_matrix(&mut self, transposed: &[PanelColumn], stride: usize, row_count: usize) {
        dispatch_simd(
            #[inline(always)]
            || {
                let (blocks, _) = self.columns.as_chunks_mut::<PANEL>();
                let mut blocks = blocks.iter_mut();
                for panel in 0..self.panel_count {
                    let left = &transposed[panel * stride..][..row_count];
                    for (other, block) in (0..=panel).zip(&mut blocks) {
                        let product = multiply_panels(left, &transposed[other * stride..][..row_count]);
                        for column in 0..PANEL {
                            for row in 0..PANEL {
                                block[column][row] = block[column][row] + product[column][row];
                            }
                        }
                    }
                }
            },
        );
    }

    /// Factors in place. A lane that is not positive definite gets entries that are not finite.
    pub fn factor(&mut self) {
        let columns = &mut self.columns[..];
        dispatch_simd(
            #[inline(always)]
            || {
                for panel in 0..self.panel_count {
                    let offset = get_panel_offset(panel);
                    for other in 0..=panel {
                        let other_offset = get_panel_offset(other);
                        let first = PANEL * other;
                        let update = multiply_panels(&columns[offset..][..first], &columns[other_offset..][..first]);
                        for column in 0..PANEL {
                            let mut entries = columns[offset + first + column];
                            for row in 0..PANEL {
                                entries[row] = entries[row] - update[column][row];
                            }
                            for previous in first..first + column {
                                let factor = -columns[other_offset + previous][column];
                                for (entry, &left) in entries.iter_mut().zip(&columns[offset + previous]) {
                                    *entry = left.mul_add(factor, *entry);
                                }
                            }
                            let reciprocal = if other == panel {
                                1.0 / entries[column].sqrt()
                            } else {
                                columns[other_offset + first + column][column]
                            };
                            for entry in &mut entries {
                                *entry = *entry * reciprocal;
                            }
                            if other == panel {
                                entries[column] = reciprocal;
                            }
                            columns[offset + first + column] = entries;
                        }
                    }
                }
            },
        );
    }

    /// Takes the lanes of `other` in which `mask` is not zero.
    pub fn copy_lanes(&mut self, other: &Self, mask: Real) {
        dispatch_simd(
            #[inline(always)]
            || {
                for (entry, &new) in self.columns.as_flattened_mut().iter_mut().zip(other.columns.as_flattened()) {
                    *entry = crate::backend::select(mask, new, *entry);
                }
            },
        );
    }

    /// Replaces `vector` by `L⁻¹·vector`.
    pub fn solve_lower(&self, vector: &mut [Real]) {
        dispatch_simd(
            #[inline(always)]
            || {
                for panel in 0..self.panel_count {
                    let first = PANEL * panel;
                    let columns = &self.columns[get_panel_offset(panel)..][..first + PANEL];
                    let mut sums = [ZERO; PANEL];
                    for (column, &known) in columns[..first].iter().zip(&*vector) {
                        for row in 0..PANEL {
                            sums[row] = column[row].mul_add(known, sums[row]);
                        }
                    }
                    for index in 0..PANEL {
                        let column = &columns[first + index];
                        let value = (vector[first + index] - sums[index]) * column[index];
                        vector[first + index] = value;
                        for row in index + 1..PANEL {
                            sums[row] = column[row].mul_add(value, sums[row]);
                        }
                    }
                }
            },
        );
    }

    /// Replaces `vector` by `L⁻ᵀ·vector`, in its entries from `first_known` down. Later entries already hold the result.
    pub fn solve_upper(&self, vector: &mut [Real], first_known: usize) {
        dispatch_simd(
            #[inline(always)]
            || {
                for panel in (0..self.panel_count).rev() {
                    let first = PANEL * panel;
                    let columns = &self.columns[get_panel_offset(panel)..][..first + PANEL];
                    for index in (0..PANEL).rev().filter(|index| first + index < first_known) {
                        let column = &columns[first + index];
                        let mut value = vector[first + index];
                        for row in index + 1..PANEL {
                            value = (-column[row]).mul_add(vector[first + row], value);
                        }
                        vector[first + index] = value * column[index];
                    }
                    let mut negated = [ZERO; PANEL];
                    for row in 0..PANEL {
                        negated[row] = -vector[first + row];
                    }
                    for (column, entry) in columns.iter().zip(&mut vector[..first.min(first_known)]) {
                        for row in 0..PANEL {
                            *entry = column[row].mul_add(negated[row], *entry);
                        }
                    }
                }
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use faer::Mat;
    use faer::linalg::solvers::Solve;

    use super::*;

    #[test]
    fn normal_equations_agree_with_a_dense_solver() {
        const SIZE: usize = 12;
        const ROW_COUNT: usize = 17;
        let get_entry =
            |row: usize, column: usize, lane: usize| ((row * row + 7 * column * (row + lane + 1)) as f64).sin();
        let mut transposed = Vec::new();
        for panel in 0..SIZE / PANEL {
            for row in 0..ROW_COUNT {
                let get_lanes = |index| Real(std::array::from_fn(|lane| get_entry(row, PANEL * panel + index, lane)));
                transposed.push(std::array::from_fn(get_lanes));
            }
        }
        let mut cholesky = LaneCholesky::new(SIZE);
        cholesky.set_diagonal_matrix(&[0.5; SIZE]);
        cholesky.add_gram_matrix(&transposed, ROW_COUNT, ROW_COUNT);
        cholesky.factor();
        let shared = Mat::from_fn(SIZE - 1, 3, |row, column| (row + column * column) as f64);
        let mut vector = [ZERO; SIZE];
        PackedMatrix::new(shared.as_ref()).multiply(&[1.0.into(), 2.0.into(), 3.0.into()], &mut vector);
        cholesky.solve_lower(&mut vector);
        cholesky.solve_upper(&mut vector, SIZE);

        let right_side = Mat::from_fn(SIZE, 1, |row, _| if row < SIZE - 1 { 6.0 * row as f64 + 14.0 } else { 0.0 });
        for lane in [0, 5] {
            let matrix = Mat::from_fn(ROW_COUNT, SIZE, |row, column| get_entry(row, column, lane));
            let normal = matrix.transpose() * &matrix + Mat::<f64>::identity(SIZE, SIZE) * 0.5;
            let expected = normal.partial_piv_lu().solve(&right_side);
            for (index, Real(actual)) in vector.iter().enumerate() {
                assert!((actual[lane] - expected[(index, 0)]).abs() < 1e-10, "lane {lane}, entry {index}");
            }
        }
    }
}
