//! Each device's kernels, against naive reference implementations.

use candle_core::{DType, Tensor};
use faer::Mat;
use raphson_dsl::{Inputs, Var};

use super::evaluators::{Everything, POINT_COUNT, assert_all_close, evaluate_scalar_tape, find_input_index};
use crate::backend::{
    BatchedJacobian, Cholesky, Device, InputFunctions, JacobianPattern, JacobianTerm, Map, download, matmul,
    sum_over_points, to_matrix, upload,
};
use crate::error::Result;
use crate::model::Method;
use crate::problem::{PackedInputs, Pde, Problem, Task};
use crate::train::Family;

super::on_each_device!(
    multiplies_strided_views,
    sums_over_points,
    solves_normal_equations,
    maps_every_operation,
    maps_every_kind_of_input
);

/// Pseudorandom multiples of 2^-12 in [-1, 1], so that a long sum of their products is exact in any order.
fn generate_values(count: usize, seed: usize) -> Vec<f64> {
    (0..count).map(|index| (((index * index + 977 * seed) as f64).sin() * 4096.0).round() / 4096.0).collect()
}

fn generate_tensor(shape: [usize; 3], seed: usize, dtype: DType, device: Device) -> Result<Tensor> {
    Ok(upload(generate_values(shape.iter().product(), seed), shape, dtype, &device.open()?)?)
}

/// A view of the given shape into the interior of a larger tensor.
fn generate_view(shape: [usize; 3], is_transposed: bool, dtype: DType, device: Device) -> Result<Tensor> {
    let [task_count, row_count, column_count] = shape;
    if is_transposed {
        return Ok(generate_view([task_count, column_count, row_count], false, dtype, device)?.t()?);
    }
    let padded = generate_tensor([task_count, row_count + 2, column_count + 3], task_count, dtype, device)?;
    Ok(padded.narrow(1, 1, row_count)?.narrow(2, 2, column_count)?)
}

/// The matrix of `task`, with a single matrix broadcast to all tasks.
fn download_matrix(tensor: &Tensor, task: usize) -> Result<Mat<f64>> {
    Ok(to_matrix(&tensor.narrow(0, task.min(tensor.dims()[0] - 1), 1)?)?)
}

fn multiplies_strided_views(device: Device) -> Result<()> {
    let shapes =
        [[1, 1, 1], [1, 7, 5], [6, 1, 5], [6, 7, 1], [6, 7, 5], [3, 40_000, 2], [2, 20, 40_000], [40_000, 20, 2]];
    for [m, k, n] in shapes {
        for (dtype, tolerance) in [(DType::F64, 1e-11), (DType::F32, 1e-5 * k as f64)] {
            for [transpose_lhs, transpose_rhs] in [[false, false], [true, false], [false, true], [true, true]] {
                let lhs_task_count = if transpose_lhs { 2 } else { 1 };
                let lhs = generate_view([lhs_task_count, m, k], transpose_lhs, dtype, device)?;
                let rhs = generate_view([2, k, n], transpose_rhs, dtype, device)?;
                let product = matmul(&lhs, &rhs)?;
                for task in 0..2 {
                    let a = download_matrix(&lhs, task)?;
                    let b = download_matrix(&rhs, task)?;
                    let expected = Mat::from_fn(m, n, |i, j| (0..k).map(|l| a[(i, l)] * b[(l, j)]).sum::<f64>());
                    let error = (download_matrix(&product, task)? - expected).norm_max();
                    assert!(
                        error < tolerance,
                        "error {error:e} for {dtype:?}, {:?} × {:?}",
                        lhs.layout(),
                        rhs.layout()
                    );
                }
            }
        }
    }
    Ok(())
}

fn sums_over_points(device: Device) -> Result<()> {
    for point_count in [1, 64, 65, 1000] {
        let values = generate_values(6 * point_count, 0);
        let expected: Vec<f64> = values.chunks(point_count).map(|row| row.iter().sum()).collect();
        let sums = sum_over_points(&upload(values, [2, 3, point_count], DType::F64, &device.open()?)?)?;
        assert_all_close("sums", &download(&sums)?, &expected);
    }
    Ok(())
}

/// The augmented matrix `[A | b]` of one task, entry by entry.
fn assemble_reference_matrix(jacobian: &BatchedJacobian, task: usize) -> Result<Mat<f64>> {
    let table = to_matrix(jacobian.table)?;
    let feature_count = table.nrows();
    let mut matrix = Mat::<f64>::zeros(jacobian.row_count(), jacobian.column_count() + 1);
    let mut row = 0;
    for (pattern, coefficients) in &jacobian.blocks {
        let coefficients = download_matrix(coefficients, task)?;
        for (residual, terms) in pattern.terms_by_residual.iter().enumerate() {
            for point in 0..pattern.point_count {
                matrix[(row, jacobian.column_count())] = coefficients[(residual, point)];
                for term in terms {
                    for feature in 0..feature_count {
                        matrix[(row, term.component * feature_count + feature)] +=
                            coefficients[(term.channel, point)] * table[(feature, term.offset + point)];
                    }
                }
                row += 1;
            }
        }
    }
    Ok(matrix)
}

fn solves_normal_equations(device: Device) -> Result<()> {
    let term = |component, channel, offset| JacobianTerm { component, channel, offset };
    // More terms than the CPU sums in one pass, out of component order, at more points than one tile holds.
    let many_terms = (0..6).map(|k| term(1, 2 + k, 10 * k)).chain([term(0, 8, 3)]).collect();
    let large_pattern = JacobianPattern::new(230, vec![many_terms, vec![term(1, 9, 40)]]);
    let small_pattern = JacobianPattern::new(7, vec![vec![term(0, 1, 293)]]);
    let table = generate_tensor([1, 5, 300], 1, DType::F64, device)?;
    // The negative ridge makes that task's factorization fail.
    for ridges in [vec![0.5], vec![0.5, -1e9, 2.0]] {
        let task_count = ridges.len();
        let large_coefficients = generate_tensor([task_count, 10, 230], 2, DType::F64, device)?;
        let small_coefficients = generate_tensor([task_count, 2, 7], 3, DType::F64, device)?;
        let blocks = vec![(&large_pattern, &large_coefficients), (&small_pattern, &small_coefficients)];
        let jacobian = BatchedJacobian { table: &table, component_count: 2, blocks };
        let ridge_tensor = upload(ridges.clone(), [task_count, 1, 1], DType::F64, table.device())?;
        let (factors, rhs) = Cholesky::factor_normal_equations(&jacobian, &ridge_tensor, true)?;
        let solutions = factors.solve(&rhs)?;
        for (task, ridge) in ridges.into_iter().enumerate() {
            let expected = assemble_reference_matrix(&jacobian, task)?;
            assert!((download_matrix(&jacobian.to_dense()?, task)?.transpose() - &expected).norm_max() < 1e-13);
            let solution = download_matrix(&solutions, task)?.transpose().to_owned();
            if ridge > 0.0 {
                let (a, b) = expected.split_at_col(jacobian.column_count());
                let gradient = a.transpose() * (a * &solution - b) + &solution * ridge;
                assert!(gradient.norm_max() < 1e-11);
            } else {
                assert!(solution.col(0).iter().all(|value| value.is_nan()));
            }
        }
    }
    Ok(())
}

/// For each input of the equations' tape, the task's param or values between 0.1 and 0.9.
fn generate_input_columns(task: &Task) -> Vec<Vec<f64>> {
    let generate_column = |(input_index, &var): (usize, &Var)| match var {
        Var::Param(index) => vec![task.params[index]; POINT_COUNT],
        _ => generate_values(POINT_COUNT, input_index).into_iter().map(|value| 0.5 + 0.4 * value).collect(),
    };
    task.program().equations().tape.inputs.iter().enumerate().map(generate_column).collect()
}

fn assert_map_matches_scalar_tape(tasks: &[Task], device: Device) -> Result<()> {
    let device = device.open()?;
    let tape = &tasks[0].program().equations().tape;
    let arguments = tasks.iter().flat_map(generate_input_columns).flatten().collect();
    let arguments = upload(arguments, [tasks.len(), tape.inputs.len(), POINT_COUNT], DType::F64, &device)?;
    let packed = PackedInputs::new(tasks);
    let data = upload(packed.data.clone(), [tasks.len(), 1, packed.data.len() / tasks.len()], DType::F64, &device)?;
    let by_task: Vec<_> = tasks.iter().map(|task| task as &(dyn Inputs + Sync)).collect();
    let functions = InputFunctions { by_task: &by_task, cuda_source: &packed.code, data: &data };

    let map = Map::new(tasks[0].problem.kernels()[0].clone(), |var| (0, find_input_index(tape, var)));
    let actual = download(&map.run(&[&arguments], Some(functions))?)?;
    let expected: Vec<_> =
        tasks.iter().flat_map(|task| evaluate_scalar_tape(task, &generate_input_columns(task))).collect();
    assert_all_close("map", &actual, &expected);
    Ok(())
}

fn maps_every_operation(device: Device) -> Result<()> {
    assert_map_matches_scalar_tape(&[Everything::default().task()], device)
}

fn maps_every_kind_of_input(device: Device) -> Result<()> {
    let source = "domain x in [0, 2]; field u; param a = 2; input k(s) = a + s^3; input f(x) in grf(sigma = 25, tau = 5, gamma = 3)
        diff(k(u)*u_x, x) = f_xx + f(u); u = 0 on boundary";
    let problem = Problem::parse(source)?;
    let directory = tempfile::tempdir().unwrap();
    let table_path = directory.path().join("k.csv");
    std::fs::write(&table_path, "s,k\n0.2,1\n0.3,1.5\n0.45,1.2\n0.6,2\n0.8,2.2\n").unwrap();
    let (sampled_tasks, _) = Family::new(&problem).split_tasks(0, Method::Newton)?;
    let tasks = [
        sampled_tasks[0].clone(),
        sampled_tasks[1].clone().with_table("k", table_path)?,
        problem.task().with("a", 3.0)?.with_text("f", "a*exp(x)")?,
    ];
    assert_map_matches_scalar_tape(&tasks, device)
}
