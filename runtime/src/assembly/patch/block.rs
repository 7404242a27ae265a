//! One constraint on one set of points, with the basis tables that map coefficients to its residuals and Jacobian.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use raphson_dsl::{Constraint, Domain, MAX_AXES, MultiIndex, PointWithNormal, Side, StateVariable, Support, Var};

use crate::backend::Kernel;
use crate::mesh::ConstraintPoints;
use crate::space::{Basis, BasisTable, DofLayout, LegendreBasis};

/// What all residual blocks of a system share.
#[derive(Clone, Copy)]
pub(crate) struct AssemblyContext<'a> {
    pub domain: Domain<'a>,
    pub layout: DofLayout,
    /// The layout and coefficients of the previous time slab.
    pub previous_slab: Option<(DofLayout, &'a [f64])>,
    /// The volume of the spatial domain, which converts an integrand's mean to its integral.
    pub volume: f64,
    /// Multiplies the equations' highest derivatives. It is 1 except during continuation towards an initial guess.
    pub diffusion_factor: f64,
}

/// How to evaluate a state variable: `factor` times a tabulated derivative, times the coefficients from `column` on.
pub(crate) struct VariableAccess {
    /// An index into the block's tables.
    pub table: usize,
    /// The index of `orders` in that table.
    pub derivative: usize,
    pub factor: f64,
    pub column: usize,
    pub quantity: usize,
    pub orders: MultiIndex,
    pub patch: usize,
    /// Whether `column` indexes the coefficients of the previous time slab, which are constants.
    pub is_previous_slab: bool,
}

/// The dense block of one residual's Jacobian rows in the `width` columns from `column` on.
pub(crate) struct JacobianBlock {
    pub residual: usize,
    pub patch: usize,
    pub column: usize,
    pub width: usize,
    /// The indices into [`Constraint::jacobian`] that contribute.
    pub entries: Vec<usize>,
}

/// The rows of one constraint on one cell or face.
pub(crate) struct ResidualBlock<'a> {
    pub constraint: &'a Constraint,
    pub(super) kernel: &'a Kernel,
    pub points: ConstraintPoints,
    /// The points, axis by axis, as the kernel reads them. Empty along an axis that it does not read.
    pub(super) coordinates: [Vec<f64>; MAX_AXES],
    /// The normals, in the same form.
    pub(super) normals: [Vec<f64>; MAX_AXES],
    /// One per view of `points`, then one per unknown or integral that is read.
    pub(super) tables: Vec<BasisTable>,
    /// One per variable of `constraint`. For the equations, one per component's value follows.
    pub accesses: Vec<VariableAccess>,
    pub jacobian_blocks: Vec<JacobianBlock>,
    /// Subtracted from the residuals, unless empty.
    pub targets: Vec<f64>,
    /// Multiplies every row.
    pub row_weight: f64,
    /// The index of its first row in the system. The blocks of one integral share their rows.
    pub first_row: usize,
    /// Rows per residual: one per point, one per time for an integral, or one per row of `face_projection`.
    pub row_count: usize,
    /// Orthonormal combinations of the points' rows, which replace them.
    face_projection: Option<Mat<f64>>,
}

/// The rows per residual. An integral has one per time, and time varies fastest in `nodes`.
fn count_rows(domain: &Domain, constraint: &Constraint, nodes: &[PointWithNormal]) -> usize {
    match (constraint.support, domain.program.time) {
        (Support::Integrand(_), None) => 1,
        (Support::Integrand(_), Some(time)) => {
            let first_time = nodes[0].point[time];
            1 + nodes[1..].iter().take_while(|node| node.point[time] != first_time).count()
        }
        _ => nodes.len(),
    }
}

impl<'a> ResidualBlock<'a> {
    /// `tables` holds the basis at each of the views of `points`.
    pub fn new(
        context: &AssemblyContext,
        constraint: &'a Constraint,
        kernel: &'a Kernel,
        mut points: ConstraintPoints,
        tables: Vec<BasisTable>,
    ) -> Self {
        let nodes = &points.quadrature.nodes;
        for (weight, &node) in points.quadrature.weights.iter_mut().zip(nodes) {
            if !context.domain.passes_filter(constraint, node) {
                *weight = 0.0;
            }
        }
        let gather_input = |input: Var, get_value: &dyn Fn(&PointWithNormal) -> f64| {
            if constraint.tape.inputs.contains(&input) { nodes.iter().map(get_value).collect() } else { Vec::new() }
        };
        let mut block = Self {
            constraint,
            kernel,
            coordinates: std::array::from_fn(|axis| gather_input(Var::Coordinate(axis), &|node| node.point[axis])),
            normals: std::array::from_fn(|axis| gather_input(Var::Normal(axis), &|node| node.normal[axis])),
            tables,
            accesses: Vec::new(),
            jacobian_blocks: Vec::new(),
            targets: Vec::new(),
            row_weight: 1.0,
            first_row: 0,
            row_count: count_rows(&context.domain, constraint, nodes),
            face_projection: None,
            points,
        };
        for &variable in &constraint.variables {
            block.add_access(context, variable);
        }
        if constraint.is_equations() {
            for component in 0..context.layout.component_count {
                block.add_access(context, StateVariable::value(component));
            }
        }
        block.group_jacobian_entries();
        block
    }

    fn add_access(&mut self, context: &AssemblyContext, variable: StateVariable) {
        let layout = &context.layout;
        let access = match variable {
            StateVariable::Jet { component, orders, side } => {
                let table = usize::from(side == Side::Lower);
                let view = &self.points.views[table];
                let view_layout = match &context.previous_slab {
                    Some((previous_layout, _)) if view.is_previous_slab => previous_layout,
                    _ => layout,
                };
                VariableAccess {
                    table,
                    derivative: self.tables[table].index_of(orders),
                    factor: view.bounding_box.derivative_scale(orders),
                    column: view_layout.component_offset(view.patch, component),
                    quantity: component,
                    orders,
                    patch: view.patch,
                    is_previous_slab: view.is_previous_slab,
                }
            }
            StateVariable::Unknown(index) => self.tabulate_in_time(context, layout.unknown_offset(index), 1, 1.0),
            StateVariable::Integral(index) => {
                // The coefficients represent the integrand's mean.
                let factor = if self.constraint.support == Support::Integrand(index) { 1.0 } else { context.volume };
                let column = layout.integral_offset(index, self.points.slab);
                self.tabulate_in_time(context, column, layout.integral_function_count, factor)
            }
        };
        self.accesses.push(access);
    }

    /// Adds the table of a quantity that is constant in space: a polynomial in time with `function_count` coefficients.
    fn tabulate_in_time(
        &mut self,
        context: &AssemblyContext,
        column: usize,
        function_count: usize,
        factor: f64,
    ) -> VariableAccess {
        let view = &self.points.views[0];
        let basis = LegendreBasis::new(context.domain.program.time, function_count - 1);
        self.tables.push(basis.tabulate(&view.reference_points, &[MultiIndex::NONE]));
        VariableAccess {
            table: self.tables.len() - 1,
            derivative: 0,
            factor,
            column,
            quantity: context.layout.quantity(column),
            orders: MultiIndex::NONE,
            patch: view.patch,
            is_previous_slab: false,
        }
    }

    /// Groups the constraint's Jacobian entries, which are sorted by residual, into `jacobian_blocks`.
    fn group_jacobian_entries(&mut self) {
        for (index, entry) in self.constraint.jacobian.iter().enumerate() {
            let access = &self.accesses[entry.variable];
            if access.is_previous_slab {
                continue;
            }
            let mut same_residual =
                self.jacobian_blocks.iter_mut().rev().take_while(|block| block.residual == entry.residual);
            match same_residual.find(|block| block.column == access.column) {
                Some(block) => block.entries.push(index),
                None => self.jacobian_blocks.push(JacobianBlock {
                    residual: entry.residual,
                    patch: access.patch,
                    column: access.column,
                    width: self.tables[access.table].function_count(),
                    entries: vec![index],
                }),
            }
        }
    }

    /// Replaces the points' rows by their moments against the face's polynomials up to `degree`.
    ///
    /// A jump between two polynomials is a polynomial on their face, so the moments give the same least-squares problem
    /// with far fewer rows.
    pub fn project_onto_face_basis(&mut self, degree: usize) {
        let ConstraintPoints { cell, quadrature, .. } = &self.points;
        let basis = LegendreBasis::new(cell.free_axes(), degree);
        let reference_points: Vec<_> = quadrature.points().map(|point| cell.to_reference(point)).collect();
        let root_weights = quadrature.weights.iter().map(|weight| weight.sqrt()).collect();
        self.face_projection = Some(basis.tabulate_weighted(&reference_points, root_weights).transpose().to_owned());
        self.row_count = basis.len();
    }

    pub fn point_count(&self) -> usize {
        self.points.quadrature.len()
    }

    /// The index into `accesses` of a component's value. Only the equations' blocks have one.
    pub fn value_access(&self, component: usize) -> usize {
        self.constraint.variables.len() + component
    }

    /// The system's rows that belong to one residual.
    pub(super) fn residual_rows(&self, residual: usize) -> std::ops::Range<usize> {
        let start = self.first_row + residual * self.row_count;
        start..start + self.row_count
    }

    /// Reduces `point_rows`, which has one row per point, to `row_count` rows, and adds those to `target`.
    pub(super) fn add_reduced_rows(&self, point_rows: MatRef<f64>, mut target: MatMut<f64>) {
        if let Some(projection) = &self.face_projection {
            return matmul(target, Accum::Add, projection, point_rows, 1.0, Par::Seq);
        }
        for start in (0..self.point_count()).step_by(self.row_count) {
            target += point_rows.subrows(start, self.row_count);
        }
    }
}
