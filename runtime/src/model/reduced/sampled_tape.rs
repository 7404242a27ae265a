//! A tape at fixed points of the reference domain, with the modes and the map tabulated there.

use faer::Mat;
use raphson_dsl::{Inputs, Point, PointWithNormal, Program, Side, StateVariable, Support, Tape, Var, with_coordinate};

use super::basis::{ReducedBasis, locate_variable};
use super::map::ReferenceMap;
use crate::backend::{Column, Kernel, LANES, Real, flatten_lanes, flatten_lanes_mut};
use crate::linalg::PackedMatrix;

/// A tape with up to this many inputs lists its columns on the stack.
const MAX_STACK_COLUMNS: usize = 48;

/// A point of the reference domain at which a constraint is evaluated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SamplePoint {
    pub location: PointWithNormal,
    pub patch: usize,
    /// At an interface, the patch on the lower side. Otherwise `patch` again.
    pub lower_patch: usize,
}

/// What the tables of a [`SampledTape`] are computed from.
#[derive(Clone, Copy)]
pub(crate) struct Tabulator<'a> {
    pub program: &'a Program,
    pub basis: &'a ReducedBasis,
    pub map: &'a ReferenceMap,
}

impl Tabulator<'_> {
    /// The points from which `side` is read, each with its patch. Across a periodic join that is the opposite face.
    fn list_side_points(&self, points: &[SamplePoint], support: Support, side: Side) -> Vec<(Point, usize)> {
        let upper_corner = self.map.get_bounding_box().high;
        let locate = |sample: &SamplePoint| match (side, support) {
            (Side::Lower, Support::Join(axis)) => {
                (with_coordinate(sample.location.point, axis, upper_corner[axis]), sample.lower_patch)
            }
            (Side::Lower, _) => (sample.location.point, sample.lower_patch),
            _ => (sample.location.point, sample.patch),
        };
        points.iter().map(locate).collect()
    }

    /// `[variables × points, modes]`.
    pub fn tabulate_fields(&self, variables: &[StateVariable], points: &[SamplePoint], support: Support) -> Mat<f64> {
        let mut table = Mat::zeros(variables.len() * points.len(), self.basis.mode_count());
        for (index, &variable) in variables.iter().enumerate() {
            let side = if let StateVariable::Jet { side, .. } = variable { side } else { Side::Here };
            let (channel, orders) = locate_variable(self.program, variable);
            let rows = table.subrows_mut(index * points.len(), points.len());
            self.basis.tabulate(&self.list_side_points(points, support, side), channel, orders, rows);
        }
        table
    }

    /// `[variables × points, geometry vector]`, for the derivatives of the map that `tape` reads.
    fn tabulate_map(&self, tape: &Tape, points: &[SamplePoint], support: Support) -> Mat<f64> {
        let column_count = self.map.geometry_length();
        let mut entries = Vec::new();
        for &var in &tape.inputs {
            let Var::State(StateVariable::Jet { component, orders, side }) = var else { continue };
            let Some(axis) = component.checked_sub(self.program.components.len()) else { continue };
            for (point, patch) in self.list_side_points(points, support, side) {
                let start = entries.len();
                entries.resize(start + column_count, 0.0);
                self.map.add_derivative(
                    point,
                    &self.basis.mesh.bounding_boxes[patch],
                    axis,
                    orders,
                    1.0,
                    &mut entries[start..],
                );
            }
        }
        Mat::from_fn(entries.len() / column_count, column_count, |row, column| entries[row * column_count + column])
    }
}

/// Where the values of one input of the tape come from. Each index counts columns of one value per point.
enum Source {
    Field(usize),
    Map(usize),
    Param(usize),
    /// The same in every lane and for every task.
    Fixed(Vec<Real>),
}

pub(crate) struct SampledTape {
    kernel: Kernel,
    pub point_count: usize,
    sources: Vec<Source>,
    /// For each [`Source::Param`], its index in the params.
    param_indices: Vec<usize>,
    field_table: PackedMatrix,
    map_table: PackedMatrix,
}

/// The values of a [`SampledTape`]'s inputs and outputs, each as `[columns, points]`.
pub(crate) struct TapeBuffers {
    pub fields: Vec<Real>,
    map: Vec<Real>,
    params: Vec<Real>,
    pub outputs: Vec<Real>,
}

impl SampledTape {
    /// `field_table` is that of [`Tabulator::tabulate_fields`] for `variables`.
    pub fn new(
        tabulator: Tabulator,
        kernel: Kernel,
        variables: &[StateVariable],
        field_table: &Mat<f64>,
        points: &[SamplePoint],
        support: Support,
    ) -> Self {
        let mut sources = Vec::new();
        let mut param_indices = Vec::new();
        let mut map_count = 0;
        for &var in &kernel.tape.inputs {
            sources.push(match var {
                Var::Coordinate(axis) => {
                    Source::Fixed(points.iter().map(|sample| sample.location.point[axis].into()).collect())
                }
                Var::Normal(axis) => {
                    Source::Fixed(points.iter().map(|sample| sample.location.normal[axis].into()).collect())
                }
                Var::Param(index) => {
                    param_indices.push(index);
                    Source::Param(param_indices.len() - 1)
                }
                Var::State(variable) => match variables.iter().position(|&other| other == variable) {
                    Some(index) => Source::Field(index),
                    None => {
                        map_count += 1;
                        Source::Map(map_count - 1)
                    }
                },
            });
        }
        Self {
            map_table: PackedMatrix::new(tabulator.tabulate_map(&kernel.tape, points, support).as_ref()),
            field_table: PackedMatrix::new(field_table.as_ref()),
            point_count: points.len(),
            kernel,
            sources,
            param_indices,
        }
    }

    pub fn allocate_buffers(&self) -> TapeBuffers {
        let allocate = |length| vec![Real::default(); length];
        TapeBuffers {
            fields: allocate(self.field_table.padded_row_count()),
            map: allocate(self.map_table.padded_row_count()),
            params: allocate(self.param_indices.len() * self.point_count),
            outputs: allocate(self.kernel.tape.outputs.len() * self.point_count),
        }
    }

    /// Sets the inputs that do not depend on the modes' coefficients.
    pub fn load_task(&self, params: &[Real], geometry: &[Real], buffers: &mut TapeBuffers) {
        for (column, &index) in buffers.params.chunks_mut(self.point_count).zip(&self.param_indices) {
            column.fill(params[index]);
        }
        self.map_table.multiply(geometry, &mut buffers.map);
    }

    pub fn load_fields(&self, coefficients: &[Real], buffers: &mut TapeBuffers) {
        self.field_table.multiply(coefficients, &mut buffers.fields);
    }

    /// Computes `buffers.outputs` from the loaded inputs.
    pub fn run(&self, inputs: &dyn Inputs, buffers: &mut TapeBuffers) {
        let TapeBuffers { fields, map, params, outputs } = buffers;
        let mut on_stack = [Column::Constant(0.0); MAX_STACK_COLUMNS];
        let mut on_heap = Vec::new();
        let columns = on_stack.get_mut(..self.sources.len()).unwrap_or_else(|| {
            on_heap.resize(self.sources.len(), Column::Constant(0.0));
            &mut on_heap
        });
        for (column, source) in columns.iter_mut().zip(&self.sources) {
            let (values, index) = match *source {
                Source::Field(index) => (&*fields, index),
                Source::Map(index) => (&*map, index),
                Source::Param(index) => (&*params, index),
                Source::Fixed(ref values) => (values, 0),
            };
            *column = Column::PerPoint(flatten_lanes(&values[index * self.point_count..][..self.point_count]));
        }
        self.kernel.run_into(flatten_lanes_mut(outputs), LANES * self.point_count, inputs, columns);
    }
}
