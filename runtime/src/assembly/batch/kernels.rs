//! The pointwise kernels of one constraint: residuals, row scales, Jacobian coefficients and products with them.

use candle_core::{Result, Tensor};
use raphson_dsl::pointwise::Value;
use raphson_dsl::{Inputs, MultiIndex, Program, Side, StateVariable, Var};

use super::collocation::{ConstraintGroup, ConstraintRole};
use super::system::{BatchSystem, TaskTensors, coordinate_channel, normal_channel};
use crate::assembly::scaling::{RowScalingOptions, compute_row_scale, compute_term_size};
use crate::backend::{InputFunctions, JacobianPattern, JacobianTerm, Kernel, Map, MapCache, map, sum_over_points};

/// The location of a state variable in the jets.
#[derive(Clone, Copy)]
pub(super) struct JetAccess {
    /// 0, or 1 for the lower side of an interface.
    pub view: usize,
    pub component: usize,
    /// An index into the assembler's `jet`.
    pub derivative: usize,
    pub channel: usize,
}

impl JetAccess {
    fn new(variable: StateVariable, jet: &[MultiIndex]) -> Self {
        let StateVariable::Jet { component, orders, side } = variable else {
            unreachable!("`check_learnable` rejects unknowns and integrals")
        };
        let derivative = jet.binary_search(&orders).unwrap_or_default();
        let channel = component * jet.len() + derivative;
        Self { view: usize::from(side == Side::Lower), component, derivative, channel }
    }
}

/// The derivative of one residual with respect to one state variable.
#[derive(Clone, Copy)]
struct JacobianOutput {
    residual: usize,
    /// The index among the outputs of the constraint's tape.
    output: usize,
    access: JetAccess,
}

impl JacobianOutput {
    /// The derivative with respect to the variable's channel of the jets, or zero if it is not finite.
    fn to_jet_units(self, outputs: &[Value], unit_factors: &[Value]) -> Value {
        outputs[self.output].finite_or_zero() * unit_factors[self.access.channel]
    }
}

/// A constraint's group of points, with its kernels.
pub(crate) struct ConstraintKernels {
    pub group: ConstraintGroup,
    /// One per variable of the constraint.
    pub(super) accesses: Vec<JetAccess>,
    /// Every Jacobian entry. All count towards a row's size.
    entries: Vec<JacobianOutput>,
    /// The entries that form the rows: all but those of the previous slab, whose values are constants.
    active_entries: Vec<JacobianOutput>,
    row_scaling: RowScalingOptions,
    /// One per residual.
    constraint_weights: Vec<f64>,
    pub(super) pattern: JacobianPattern,
    /// The constraint's tape, over the operands `[variables, geometry, constants]`.
    tape: Map,
    pub maps: MapCache,
}

impl ConstraintKernels {
    /// `total_point_count` counts the points of all groups.
    pub(super) fn new(
        program: &Program,
        group: &ConstraintGroup,
        kernel: Kernel,
        jet: &[MultiIndex],
        total_point_count: usize,
        row_scaling: RowScalingOptions,
    ) -> Self {
        let constraint = &program.constraints[group.constraint];
        let residual_count = constraint.residuals.len();
        let accesses: Vec<_> = constraint.variables.iter().map(|&variable| JetAccess::new(variable, jet)).collect();

        let mut entries = Vec::new();
        let mut active_entries = Vec::new();
        let mut terms_by_residual = vec![Vec::new(); residual_count];
        for (index, entry) in constraint.jacobian.iter().enumerate() {
            let access = accesses[entry.variable];
            let entry = JacobianOutput { residual: entry.residual, output: residual_count + index, access };
            entries.push(entry);
            if group.role == ConstraintRole::SlabJoin && access.view == 1 {
                continue;
            }
            terms_by_residual[entry.residual].push(JacobianTerm {
                component: access.component,
                channel: residual_count + active_entries.len(),
                offset: access.derivative * total_point_count + group.view_offsets[access.view],
            });
            active_entries.push(entry);
        }

        let tape = Map::new(kernel, |input| match input {
            Var::State(variable) => (0, constraint.variables.binary_search(&variable).unwrap_or_default()),
            Var::Coordinate(axis) => (1, coordinate_channel(axis)),
            Var::Normal(axis) => (1, normal_channel(axis, program.axes.len())),
            Var::Param(index) => (2, program.components.len() * jet.len() + index),
        });
        Self {
            group: group.clone(),
            accesses,
            entries,
            active_entries,
            row_scaling,
            constraint_weights: row_scaling.compute_constraint_weights(constraint),
            pattern: JacobianPattern::new(group.point_count, terms_by_residual),
            tape,
            maps: MapCache::default(),
        }
    }

    pub fn residual_count(&self) -> usize {
        self.constraint_weights.len()
    }

    /// Whether the rows of `residual` have entries in the columns of `component`.
    pub(super) fn depends_on(&self, residual: usize, component: usize) -> bool {
        self.active_entries.iter().any(|entry| entry.residual == residual && entry.access.component == component)
    }

    /// Narrows a tensor over all points to one `view` of this group's. A group with one view returns it for both.
    pub fn view(&self, tensor: &Tensor, view: usize) -> Result<Tensor> {
        let offsets = &self.group.view_offsets;
        tensor.narrow(2, offsets[view.min(offsets.len() - 1)], self.group.point_count)
    }

    /// A tensor whose first channel holds each point's quadrature weight.
    pub fn quadrature_weights(&self, system: &BatchSystem) -> Result<Tensor> {
        self.view(&system.tensors.geometry, 0)
    }

    /// The outputs of the constraint's tape, in the user's units: the residuals, then the Jacobian entries.
    pub fn evaluate(&self, system: &BatchSystem, jets: &Tensor) -> Result<Tensor> {
        let TaskTensors { geometry, constants, previous_jets, inputs } = &system.tensors;
        let lower_jets =
            if self.group.role == ConstraintRole::SlabJoin { previous_jets.clone() } else { self.view(jets, 1)? };
        let operands = [constants, &self.view(jets, 0)?, &lower_jets];
        let variables = self.maps.map(operands, |[unit_factors, upper_jets, lower_jets]| {
            let views = [upper_jets, lower_jets];
            let read_variable = |access: &JetAccess| views[access.view][access.channel] * unit_factors[access.channel];
            self.accesses.iter().map(read_variable).collect()
        })?;
        let by_task: Vec<_> = system.tasks.iter().map(|task| task as &(dyn Inputs + Sync)).collect();
        let functions = InputFunctions { by_task: &by_task, cuda_source: &system.input_source, data: inputs };
        self.tape.run(&[&variables, &self.view(geometry, 0)?, constants], Some(functions))
    }

    /// Applies the [row scaling](crate::assembly::scaling) to the `outputs` of [`Self::evaluate`]. The result's
    /// channels are the row scales, then the scaled residuals.
    ///
    /// A row whose residual is not finite gets the scale zero, so that an iterate can return to the domain of a
    /// logarithm or a root.
    pub fn scale_rows(&self, system: &BatchSystem, outputs: &Tensor, row_weights: &Tensor) -> Result<Tensor> {
        let sizes = self.compute_row_sizes(system, outputs)?;
        let size_sums = sum_over_points(&sizes)?;
        let operands = [outputs, &sizes, &size_sums, &self.quadrature_weights(system)?, &self.view(row_weights, 0)?];
        self.maps.map(operands, |[outputs, sizes, size_sums, quadrature_weights, row_weights]| {
            let mut scales = Vec::new();
            for (residual, &constraint_weight) in self.constraint_weights.iter().enumerate() {
                let floor = self.row_scaling.compute_size_floor(size_sums[residual], self.group.point_count);
                let size = sizes[residual].max(floor);
                let scale = compute_row_scale(size, quadrature_weights[0], row_weights[0], constraint_weight);
                scales.push(outputs[residual].is_finite().select(scale.finite_or_zero(), 0.0));
            }
            let scaled_residuals = self.scale_residuals(outputs, &scales);
            [scales, scaled_residuals].concat()
        })
    }

    /// The size of each row's terms, before the floor.
    fn compute_row_sizes(&self, system: &BatchSystem, outputs: &Tensor) -> Result<Tensor> {
        let gains = self.view(&system.assembler.derivative_gains, 0)?;
        self.maps.map([outputs, &system.tensors.constants, &gains], |[outputs, unit_factors, gains]| {
            let mut sizes = vec![Value::default(); self.residual_count()];
            for entry in &self.entries {
                // In the units of the jets every component has scale 1, so a variable's size is its gain.
                let size = compute_term_size(entry.to_jet_units(outputs, unit_factors), gains[entry.access.derivative]);
                sizes[entry.residual] = sizes[entry.residual] + size;
            }
            sizes
        })
    }

    /// The linear system `A·x = b` at `jets`. The result's channels are `b`, then the coefficients of the rows of `A`.
    ///
    /// `outputs` is from [`Self::evaluate`] and `scaled_rows` from [`Self::scale_rows`]. Where `from_zero` is 0, `x` is
    /// the Newton step. Where it is 1, `x` is the next iterate itself, and `jets` need not lie in the span of the
    /// features.
    pub fn linearize(
        &self,
        system: &BatchSystem,
        jets: &Tensor,
        [outputs, scaled_rows, from_zero]: [&Tensor; 3],
    ) -> Result<Tensor> {
        let operands =
            [outputs, scaled_rows, &system.tensors.constants, &self.view(jets, 0)?, &self.view(jets, 1)?, from_zero];
        self.maps.map(operands, |[outputs, scaled_rows, unit_factors, upper_jets, lower_jets, from_zero]| {
            let (scales, scaled_residuals) = scaled_rows.split_at(self.residual_count());
            let coefficients = self.compute_coefficients(outputs, scales, unit_factors);
            let products = self.multiply_at_point(&coefficients, [upper_jets, lower_jets]);
            let mut channels = Vec::new();
            for (product, &residual) in products.zip(scaled_residuals) {
                channels.push(from_zero[0].select(product, 0.0) - residual);
            }
            channels.extend(coefficients);
            channels
        })
    }

    /// The sum of each point's squared scaled residuals. The first channels of `row_scales` hold the scales.
    pub(super) fn compute_point_losses(&self, outputs: &Tensor, row_scales: &Tensor) -> Result<Tensor> {
        self.maps.map([outputs, row_scales], |[outputs, scales]| {
            vec![self.scale_residuals(outputs, scales).into_iter().map(|residual| residual * residual).sum()]
        })
    }

    /// The gradient of [`Self::compute_point_losses`] with respect to the jets of each view, in the precision of
    /// `jets`.
    pub(super) fn compute_loss_gradient(
        &self,
        system: &BatchSystem,
        jets: &Tensor,
        outputs: &Tensor,
        row_scales: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let operands = [&self.view(jets, 0)?, outputs, row_scales, &system.tensors.constants];
        let gradient = self.maps.map(operands, |[jets, outputs, scales, unit_factors]| {
            let coefficients = self.compute_coefficients(outputs, scales, unit_factors);
            let residual_gradient: Vec<_> =
                self.scale_residuals(outputs, scales).into_iter().map(|residual| residual * 2.0).collect();
            self.multiply_transposed_for_all_views(&coefficients, &residual_gradient, jets.len())
        })?;
        self.split_views(&gradient)
    }

    /// `A·x`, where `linearized` is from [`Self::linearize`] and `jets` are those of `x`.
    pub fn multiply(&self, linearized: &Tensor, jets: &Tensor) -> Result<Tensor> {
        let operands = [linearized, &self.view(jets, 0)?, &self.view(jets, 1)?];
        self.maps.map(operands, |[linearized, upper_jets, lower_jets]| {
            self.multiply_at_point(&linearized[self.residual_count()..], [upper_jets, lower_jets]).collect()
        })
    }

    /// The transpose of [`Self::multiply`]: maps one value per row to `channel_count` channels of each view's jets.
    pub fn multiply_transposed(
        &self,
        linearized: &Tensor,
        row_values: &Tensor,
        channel_count: usize,
    ) -> Result<Vec<Tensor>> {
        let product = self.maps.map([linearized, row_values], |[linearized, row_values]| {
            self.multiply_transposed_for_all_views(&linearized[self.residual_count()..], row_values, channel_count)
        })?;
        self.split_views(&product)
    }

    /// Splits the channels into one tensor per view. Each is contiguous, as `Tensor::cat` needs.
    pub fn split_views(&self, tensor: &Tensor) -> Result<Vec<Tensor>> {
        let make_contiguous =
            |view: Tensor| if view.is_contiguous() { Ok(view) } else { map([&view], |[channels]| channels.to_vec()) };
        tensor.chunk(self.group.view_offsets.len(), 1)?.into_iter().map(make_contiguous).collect()
    }

    fn scale_residuals(&self, outputs: &[Value], scales: &[Value]) -> Vec<Value> {
        (0..self.residual_count()).map(|residual| scales[residual] * outputs[residual].finite_or_zero()).collect()
    }

    /// The scaled value of each active entry at one point.
    fn compute_coefficients(&self, outputs: &[Value], scales: &[Value], unit_factors: &[Value]) -> Vec<Value> {
        let entries = self.active_entries.iter();
        entries.map(|entry| entry.to_jet_units(outputs, unit_factors) * scales[entry.residual]).collect()
    }

    /// Each residual's row times the `jets` of both views, at one point.
    pub fn multiply_at_point(
        &self,
        coefficients: &[Value],
        jets: [&[Value]; 2],
    ) -> impl Iterator<Item = Value> + use<> {
        let mut products = vec![Value::default(); self.residual_count()];
        for (&JacobianOutput { residual, access, .. }, &coefficient) in self.active_entries.iter().zip(coefficients) {
            products[residual] = products[residual] + coefficient * jets[access.view][access.channel];
        }
        products.into_iter()
    }

    /// The transpose of [`Self::multiply_at_point`]: maps one value per row to `channel_count` channels of one `view`.
    pub fn multiply_transposed_at_point(
        &self,
        coefficients: &[Value],
        row_values: &[Value],
        view: usize,
        channel_count: usize,
    ) -> Vec<Value> {
        let mut jets = vec![Value::default(); channel_count];
        for (&JacobianOutput { residual, access, .. }, &coefficient) in self.active_entries.iter().zip(coefficients) {
            if access.view == view {
                jets[access.channel] = jets[access.channel] + coefficient * row_values[residual];
            }
        }
        jets
    }

    fn multiply_transposed_for_all_views(
        &self,
        coefficients: &[Value],
        row_values: &[Value],
        channel_count: usize,
    ) -> Vec<Value> {
        let views = 0..self.group.view_offsets.len();
        views
            .flat_map(|view| self.multiply_transposed_at_point(coefficients, row_values, view, channel_count))
            .collect()
    }
}
