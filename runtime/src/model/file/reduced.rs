//! Converts a reduced model to the tensors of its file, and back.

use std::sync::Arc;

use faer::Mat;
use raphson_dsl::{MAX_AXES, Point, PointWithNormal, Program};

use super::Header;
use super::tensors::Extent::{AtLeast, Exactly};
use super::tensors::{Defect, TensorMap};
use crate::mesh::{Cell, CellTree, Mesh};
use crate::model::reduced::{
    Calibration, ErrorBound, Expansion, KnotRole, MappedRegion, OutputModel, ReducedBasis, ReducedParameters,
    ReferenceMap, RowSet, SamplePoint, TrainedRange, count_channels,
};
use crate::space::{Basis, LegendreBasis, MAX_LOCAL_DEGREE};

/// In the tensor `cells`, these take the place of a cut's axis.
const PATCH_NODE: f64 = -1.0;
const EMPTY_NODE: f64 = -2.0;
/// The deepest tree that is read, which bounds the recursion on a corrupt file.
const MAX_TREE_DEPTH: usize = 200;
/// A row of `rows.K` starts with a point, a normal and two patches.
const POINT_COLUMN_COUNT: usize = 2 * MAX_AXES + 2;

pub(super) fn encode_reduced(parameters: &ReducedParameters) -> TensorMap {
    let ReducedParameters { ranges, map, basis, calibration, .. } = parameters;
    let mut tensors = TensorMap::default();
    let mut range_rows = Vec::new();
    for (index, (range, &reference)) in ranges.iter().zip(&map.reference_params).enumerate() {
        range_rows.push([range.low, range.high, reference]);
        tensors.insert_vector(&format!("members.{index}"), &range.members);
    }
    tensors.insert_rows("ranges", &range_rows);
    encode_expansion("geometry", &parameters.geometry, &mut tensors);
    encode_expansion("guess", &parameters.guess, &mut tensors);
    encode_expansion("correction", &parameters.correction, &mut tensors);
    tensors.insert_vector("guess.errors", &parameters.guess_errors);
    encode_map(map, &mut tensors);
    encode_basis(basis, &mut tensors);
    for (index, gram) in parameters.variation_grams.iter().enumerate() {
        tensors.insert_matrix(&format!("variation.{index}"), gram);
    }
    for rows in &parameters.rows {
        let mut values = Vec::new();
        for (index, SamplePoint { location, patch, lower_patch }) in rows.points.iter().enumerate() {
            values.extend([location.point, location.normal].as_flattened());
            values.extend([*patch as f64, *lower_patch as f64]);
            values.extend(rows.weights.iter().skip(index).step_by(rows.points.len()));
        }
        tensors.insert(
            &format!("rows.{}", rows.constraint),
            &[rows.points.len(), values.len() / rows.points.len()],
            values,
        );
    }
    if let Some(outputs) = &parameters.outputs {
        encode_expansion("outputs", &outputs.polynomials, &mut tensors);
        tensors.insert_matrix("outputs.forms", &outputs.forms);
        let bounds: Vec<_> =
            outputs.bounds.iter().map(|bound| [bound.relative.min(f64::MAX), bound.min_size]).collect();
        tensors.insert_vector("outputs.direct", &outputs.is_direct.iter().map(|&flag| flag.into()).collect::<Vec<_>>());
        tensors.insert_rows("outputs.bounds", &bounds);
    }
    let Calibration { residual_factor, truncation_factor, floor } = *calibration;
    tensors.insert_vector("calibration", &[residual_factor, truncation_factor, floor].map(|value| value.min(f64::MAX)));
    tensors.insert_vector("tol", &[parameters.tol]);
    tensors.insert_vector("worst_validation_error", &[parameters.worst_validation_error.min(f64::MAX)]);
    tensors
}

fn encode_expansion(name: &str, expansion: &Expansion, tensors: &mut TensorMap) {
    let degrees = expansion.degrees.iter().flatten().map(|&degree| degree.into()).collect();
    tensors.insert(&format!("{name}.degrees"), &[expansion.degrees.len(), expansion.ranges.len()], degrees);
    let flags: Vec<_> = expansion.ranges.iter().map(|range| range.is_logarithmic.into()).collect();
    tensors.insert_vector(&format!("{name}.logarithmic"), &flags);
    tensors.insert_matrix(&format!("{name}.coefficients"), &expansion.coefficients);
}

fn encode_map(map: &ReferenceMap, tensors: &mut TensorMap) {
    for (axis, knots) in map.knots.iter().enumerate() {
        tensors.insert_vector(&format!("knots.{axis}"), knots);
    }
    tensors.insert_vector("moving_axes", &map.moving_axes.map(f64::from));
    let mut values = Vec::new();
    for region in &map.regions {
        values.push(region.gradient_scale);
        values.extend(region.knot_roles.iter().map(|&role| f64::from(role as u8)));
    }
    tensors.insert("regions", &[map.regions.len(), 1 + map.knot_count()], values);
}

fn encode_basis(basis: &ReducedBasis, tensors: &mut TensorMap) {
    let mut nodes = Vec::new();
    let mut stack = vec![&basis.mesh.tree];
    while let Some(tree) = stack.pop() {
        nodes.push(match tree {
            CellTree::Empty => [EMPTY_NODE, 0.0],
            CellTree::Patch(_) => [PATCH_NODE, 0.0],
            CellTree::Cut { axis, position, children, .. } => {
                stack.extend(children.iter().rev());
                [*axis as f64, *position]
            }
        });
    }
    tensors.insert_rows("cells", &nodes);
    let corners: Vec<_> = basis.mesh.bounding_boxes.iter().flat_map(|cell| [cell.low, cell.high]).collect();
    tensors.insert_rows("patches", &corners);
    tensors.insert_vector("degree", &[basis.polynomials.degree as f64]);
    tensors.insert_matrix("modes", &basis.modes);
}

/// `program` has its statements in the canonical order.
pub(super) fn decode_reduced(
    tensors: &TensorMap,
    header: &Header,
    program: &Program,
) -> Result<ReducedParameters, Defect> {
    let param_columns = header.find_param_columns(program)?;
    let range_table = tensors.read_matrix("ranges", Exactly(header.params.len()), 3)?;
    let mut ranges = Vec::new();
    for &index in &param_columns {
        let row = range_table.row(index);
        let members = tensors.read(&format!("members.{index}"), &[AtLeast(0)])?.values.clone();
        ranges.push(TrainedRange { low: row[0], high: row[1], is_logarithmic: false, members });
    }
    let reference_params = param_columns.iter().map(|&index| range_table[(index, 2)]).collect();
    let map = decode_map(tensors, program, reference_params)?;
    let guess_errors = tensors.read("guess.errors", &[AtLeast(1)])?.values.clone();
    let mode_count = guess_errors.len();
    let basis = decode_basis(tensors, program, map.get_bounding_box(), mode_count)?;
    let read_expansion = |name: &str, output_count| {
        let table = tensors.read_matrix(&format!("{name}.degrees"), AtLeast(1), header.params.len())?;
        let degrees = table.row_iter().map(|row| param_columns.iter().map(|&column| row[column] as u8).collect());
        let coefficients =
            tensors.read_matrix(&format!("{name}.coefficients"), Exactly(output_count), table.nrows())?;
        let flags = &tensors.read(&format!("{name}.logarithmic"), &[Exactly(header.params.len())])?.values;
        let set_scale = |(range, &column): (&TrainedRange, &usize)| TrainedRange {
            is_logarithmic: flags[column] != 0.0,
            ..range.clone()
        };
        let ranges = ranges.iter().zip(&param_columns).map(set_scale).collect();
        Ok::<_, Defect>(Expansion::new(ranges, degrees.collect(), coefficients))
    };
    let mut outputs = None;
    // The derivatives are stored in the order of the params at training.
    if let Some(hash) = header.outputs.clone().filter(|_| param_columns.is_sorted()) {
        let forms = tensors.read_matrix("outputs.forms", AtLeast(1), mode_count)?;
        let entry_count = forms.nrows() * (1 + ranges.len());
        let bounds = tensors.read_matrix("outputs.bounds", Exactly(entry_count), 2)?;
        let bounds = bounds.row_iter().map(|row| ErrorBound { relative: row[0], min_size: row[1] }).collect();
        let is_direct =
            tensors.read("outputs.direct", &[Exactly(forms.nrows())])?.values.iter().map(|&flag| flag != 0.0).collect();
        outputs = Some(OutputModel::new(hash, forms, is_direct, read_expansion("outputs", entry_count)?, bounds));
    }
    let gram_names = (0..).map(|index| format!("variation.{index}"));
    let gram_names = gram_names.take_while(|name| name == "variation.0" || tensors.contains(name));
    let [residual_factor, truncation_factor, floor] = tensors.read_array("calibration")?;
    let [tol] = tensors.read_array("tol")?;
    let [worst_validation_error] = tensors.read_array("worst_validation_error")?;
    Ok(ReducedParameters {
        input_hash: header.inputs.clone().ok_or("its header lacks `inputs`")?,
        geometry: read_expansion("geometry", map.geometry_length())?,
        correction: read_expansion("correction", mode_count)?,
        guess: read_expansion("guess", mode_count)?,
        variation_grams: gram_names
            .map(|name| tensors.read_matrix(&name, Exactly(mode_count), mode_count))
            .collect::<Result<_, _>>()?,
        rows: decode_rows(tensors, program, basis.mesh.cells.len())?,
        calibration: Calibration { residual_factor, truncation_factor, floor },
        basis: Arc::new(basis),
        outputs,
        ranges,
        map,
        guess_errors,
        tol,
        worst_validation_error,
    })
}

fn decode_map(tensors: &TensorMap, program: &Program, reference_params: Vec<f64>) -> Result<ReferenceMap, Defect> {
    let mut knots = Vec::new();
    for axis in 0..program.axes.len() {
        knots.push(tensors.read(&format!("knots.{axis}"), &[AtLeast(2)])?.values.clone());
    }
    let flags: [f64; MAX_AXES] = tensors.read_array("moving_axes")?;
    let moving_axes = std::array::from_fn(|axis| axis < knots.len() && flags[axis] != 0.0);
    let mut map = ReferenceMap {
        reference_params,
        knots,
        space_axes: program.space_axes().collect(),
        moving_axes,
        regions: Vec::new(),
    };
    let table = tensors.read_matrix("regions", AtLeast(0), 1 + map.knot_count())?;
    if table.nrows() != 0 && table.nrows() != program.regions.len() {
        return Err(format!("tensor `regions` has {} rows, expected 0 or {}", table.nrows(), program.regions.len()));
    }
    for (row, region) in table.row_iter().zip(&program.regions) {
        let roles = [KnotRole::Outside, KnotRole::Obstacle, KnotRole::Crossed];
        let knot_roles = row.iter().skip(1).map(|&code| roles.get(code as usize).copied()).collect::<Option<_>>();
        let knot_roles = knot_roles.ok_or("tensor `regions` has a knot's role above 2")?;
        map.regions.push(MappedRegion { region: region.clone(), gradient_scale: row[0], knot_roles });
    }
    Ok(map)
}

/// Reads the subtree of `cell`, and appends the cells of its patches to `cells`.
fn decode_subtree(
    nodes: &mut std::slice::Iter<[f64; 2]>,
    cell: Cell,
    depth: usize,
    cells: &mut Vec<Cell>,
) -> Option<CellTree> {
    let &[kind, position] = nodes.next().filter(|_| depth < MAX_TREE_DEPTH)?;
    if kind == EMPTY_NODE {
        return Some(CellTree::Empty);
    }
    if kind == PATCH_NODE {
        cells.push(cell);
        return Some(CellTree::Patch(cells.len() - 1));
    }
    let axis = cell.free_axes().find(|&axis| axis as f64 == kind)?;
    let [lower_cell, upper_cell] = cell.cut(axis, position);
    let lower = decode_subtree(nodes, lower_cell, depth + 1, cells)?;
    let upper = decode_subtree(nodes, upper_cell, depth + 1, cells)?;
    Some(CellTree::Cut { axis, position, is_fixed: false, children: Box::new([lower, upper]) })
}

fn decode_basis(tensors: &TensorMap, program: &Program, root: Cell, mode_count: usize) -> Result<ReducedBasis, Defect> {
    let mut cells = Vec::new();
    let tree = decode_subtree(&mut tensors.read_rows("cells")?.iter(), root, 0, &mut cells);
    let tree = tree.filter(|_| !cells.is_empty()).ok_or("tensor `cells` is not the preorder of a cell tree")?;
    let corners = &tensors.read("patches", &[Exactly(2 * cells.len()), Exactly(MAX_AXES)])?.values;
    let (corners, _) = corners.as_chunks::<MAX_AXES>();
    let bounding_boxes = corners.chunks(2).map(|pair| Cell { low: pair[0], high: pair[1] }).collect();
    let [degree] = tensors.read_array("degree")?;
    if degree as usize > MAX_LOCAL_DEGREE {
        return Err(format!("tensor `degree` holds {degree}, expected at most {MAX_LOCAL_DEGREE}"));
    }
    let polynomials = Arc::new(LegendreBasis::new(0..program.axes.len(), degree as usize));
    let channel_count = count_channels(program);
    let modes = tensors.read_matrix("modes", Exactly(cells.len() * channel_count * polynomials.len()), mode_count)?;
    Ok(ReducedBasis { mesh: Arc::new(Mesh { tree, cells, bounding_boxes }), polynomials, channel_count, modes })
}

fn decode_rows(tensors: &TensorMap, program: &Program, patch_count: usize) -> Result<Vec<RowSet>, Defect> {
    let mut row_sets = Vec::new();
    for (index, constraint) in program.constraints.iter().enumerate() {
        let name = format!("rows.{index}");
        if !tensors.contains(&name) {
            continue;
        }
        let table: Mat<f64> =
            tensors.read_matrix(&name, AtLeast(1), POINT_COLUMN_COUNT + constraint.residuals.len())?;
        let mut points = Vec::new();
        for row in table.row_iter() {
            let read_point = |offset: usize| -> Point { std::array::from_fn(|axis| row[offset + axis]) };
            let [patch, lower_patch] = [2 * MAX_AXES, 2 * MAX_AXES + 1].map(|column| row[column] as usize);
            if patch.max(lower_patch) >= patch_count {
                return Err(format!("tensor `{name}` has a patch index that is not below {patch_count}"));
            }
            let location = PointWithNormal { point: read_point(0), normal: read_point(MAX_AXES) };
            points.push(SamplePoint { location, patch, lower_patch });
        }
        let weights =
            (POINT_COLUMN_COUNT..table.ncols()).flat_map(|column| table.col_as_slice(column)).copied().collect();
        row_sets.push(RowSet { constraint: index, points, weights });
    }
    Ok(row_sets)
}
