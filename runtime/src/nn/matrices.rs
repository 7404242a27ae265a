//! Lists of host matrices: the weights of a network, or a gradient with respect to them.

use faer::{Mat, MatRef};

/// For a network: one matrix per layer, the output layer last, each with its bias as the last column.
pub(crate) type Matrices = Vec<Mat<f64>>;

/// Concatenates the entries of `matrices` in column-major order.
pub(crate) fn flatten_matrices(matrices: &[Mat<f64>]) -> Vec<f64> {
    let mut values = Vec::new();
    for matrix in matrices {
        for column in 0..matrix.ncols() {
            values.extend_from_slice(matrix.col_as_slice(column));
        }
    }
    values
}

/// The inverse of [`flatten_matrices`].
pub(crate) fn unflatten_matrices(mut values: &[f64], shapes: &[(usize, usize)]) -> Matrices {
    let mut matrices = Vec::with_capacity(shapes.len());
    for &(row_count, column_count) in shapes {
        let (entries, remaining) = values.split_at(row_count * column_count);
        matrices.push(MatRef::from_column_major_slice(entries, row_count, column_count).to_owned());
        values = remaining;
    }
    matrices
}

/// Scales `gradients` to a joint Frobenius norm of one, so that the step size does not decay with the loss.
pub(crate) fn normalize_gradient(mut gradients: Matrices) -> Matrices {
    let norm = gradients.iter().map(Mat::squared_norm_l2).sum::<f64>().sqrt();
    for gradient in &mut gradients {
        *gradient *= norm.recip();
    }
    gradients
}
