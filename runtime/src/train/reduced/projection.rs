//! Projects the snapshots onto one adaptive mesh of the reference domain, and finds their principal modes.
//!
//! A snapshot's *coordinates* are its coefficients in a basis that is orthonormal over the domain, with each channel
//! divided by its scale. So their Euclidean norm is the norm in which errors are judged.

use std::ops::Range;
use std::sync::Arc;

use faer::{Mat, MatRef};
use raphson_dsl::{Domain, Point};
use rayon::prelude::*;

use super::options::{ProjectionOptions, ReducedOptions};
use super::snapshots::Snapshot;
use crate::error::Result;
use crate::memory::check_memory;
use crate::mesh::{Cell, Mesh, QuadraturePoints, QuadratureRule};
use crate::metrics::Moments;
use crate::model::{ReducedBasis, ReferenceMap, count_channels};
use crate::space::{Basis, LegendreBasis, LocalBasis};

/// A field is constant, or vanishes, if its variation or its norm is below this multiple of its snapshots' error.
const MIN_SIGNAL_TO_ERROR: f64 = 10.0;
const ROUNDING_LEVEL: f64 = 1e-12;
/// The copies of all coordinates during the decomposition.
const COORDINATE_COPIES: usize = 5;
/// The channels' scales are measured at about this many points.
const SCALE_POINT_COUNT: f64 = 1000.0;

/// The projections onto one patch.
struct PatchFit {
    local_basis: LocalBasis,
    points: Vec<Point>,
    /// The roots of the quadrature weights, which over all patches sum to the domain's share of the box.
    root_weights: Vec<f64>,
    /// The root of the patch's share of the box.
    root_measure: f64,
    /// `[points, functions]`, times `root_weights`. Its columns are orthonormal.
    table: Mat<f64>,
    /// For each snapshot, `[channels, functions]`.
    coordinates: Vec<Vec<f64>>,
    /// For each snapshot, the squared norm of what the projection misses.
    squared_errors: Vec<f64>,
}

/// Channels whose error is judged together.
struct JudgedField {
    channels: Range<usize>,
    /// Whether it is held to its norm and not to its variation.
    is_constant: bool,
}

pub(super) struct Projection<'a> {
    domain: Domain<'a>,
    map: &'a ReferenceMap,
    options: &'a ProjectionOptions,
    mesh: Mesh,
    polynomials: Arc<LegendreBasis>,
    patches: Vec<PatchFit>,
    pub scales: Vec<f64>,
    judged_fields: Vec<JudgedField>,
}

/// The principal modes of the snapshots, in order of importance.
pub(super) struct Decomposition {
    pub basis: ReducedBasis,
    /// `[snapshots, modes]`.
    pub coefficients: Mat<f64>,
    /// For each snapshot, the reciprocal of its smallest variation of a judged field.
    pub weights: Vec<f64>,
    pub variation_grams: Vec<Mat<f64>>,
    /// For each number of modes from zero on, the largest relative error of projecting a snapshot onto them.
    pub truncation_errors: Vec<f64>,
}

impl<'a> Projection<'a> {
    /// `domain` is the reference domain. `snapshots` give the scales. `is_judged` has an entry for each field.
    pub fn new(
        domain: Domain<'a>,
        map: &'a ReferenceMap,
        snapshots: &[Snapshot],
        options: &'a ProjectionOptions,
    ) -> Self {
        let program = domain.program;
        let list_cuts = |axis: usize| {
            let knots = &map.knots[axis];
            let mut cuts = knots[1..knots.len() - 1].to_vec();
            let is_new = |position: &f64| {
                knots.iter().all(|knot| (knot - position).abs() > 4.0 * domain.position_tolerance(axis))
            };
            cuts.extend(domain.find_switch_positions(axis, program.switches.iter()).into_iter().filter(is_new));
            cuts.sort_by(f64::total_cmp);
            cuts
        };
        let axis_count = program.axes.len();
        let mut projection = Self {
            mesh: Mesh::new(&domain, &(0..axis_count).map(list_cuts).collect::<Vec<_>>()),
            polynomials: Arc::new(LegendreBasis::new(0..axis_count, options.degrees[axis_count - 1])),
            patches: Vec::new(),
            scales: vec![1.0; count_channels(program)],
            judged_fields: Vec::new(),
            domain,
            map,
            options,
        };
        projection.measure_scales(snapshots);
        projection
    }

    /// `[points, channels]` at points of the reference domain.
    fn evaluate_snapshot(&self, snapshot: &Snapshot, points: &[Point]) -> Vec<f64> {
        let physical_points: Vec<_> =
            points.iter().map(|&point| self.map.to_physical(&snapshot.geometry, point)).collect();
        snapshot.evaluate_channels(self.domain.program, &physical_points)
    }

    /// Sets each channel's scale to the typical size that its error is judged against.
    fn measure_scales(&mut self, snapshots: &[Snapshot]) {
        let program = self.domain.program;
        let node_count =
            (SCALE_POINT_COUNT / self.mesh.cells.len() as f64).powf(1.0 / program.axes.len() as f64).ceil() as usize;
        let quadrature = crate::mesh::sample_cells(
            &self.domain,
            &self.mesh.cells,
            |_| QuadratureRule::gauss(node_count.clamp(4, 100)),
            1.0,
        );
        let points: Vec<_> = quadrature.points().collect();
        let channel_count = self.scales.len();
        let mut variances = vec![0.0; channel_count];
        let mut mean_squares = vec![0.0; channel_count];
        for snapshot in snapshots {
            let values = self.evaluate_snapshot(snapshot, &points);
            for channel in 0..channel_count {
                let mut moments = Moments::default();
                for (&value, &weight) in values.iter().skip(channel).step_by(channel_count).zip(&quadrature.weights) {
                    moments.add_sample(weight, value);
                }
                variances[channel] += moments.variance() / snapshots.len() as f64;
                mean_squares[channel] += moments.rms_about(0.0).powi(2) / snapshots.len() as f64;
            }
        }
        let sum_roots = |squares: &[f64], channels: &Range<usize>| squares[channels.clone()].iter().sum::<f64>().sqrt();
        let largest = |squares: &[f64]| {
            program.fields.iter().map(|field| sum_roots(squares, &field.components)).fold(0.0, f64::max)
        };
        let snapshot_error =
            snapshots.iter().map(|snapshot| snapshot.solution.get_error_estimate()).fold(0.0, f64::max);
        let noise = (MIN_SIGNAL_TO_ERROR * snapshot_error).min(1e-6) * largest(&variances)
            + ROUNDING_LEVEL * largest(&mean_squares);

        let judged_flags = snapshots[0].task.program().fields.iter().map(|field| field.judged);
        let fields = program.fields.iter().map(|field| field.components.clone()).zip(judged_flags);
        let unknown_end = program.components.len() + program.unknowns.len();
        let scalars =
            (program.components.len()..channel_count).map(|channel| (channel..channel + 1, channel < unknown_end));
        for (channels, is_judged) in fields.chain(scalars) {
            let norm = sum_roots(&mean_squares, &channels);
            let variation = sum_roots(&variances, &channels);
            let is_vanishing = norm <= noise.min(ROUNDING_LEVEL.sqrt() * largest(&mean_squares))
                && (channels.start < program.components.len() || norm == 0.0);
            let is_constant = variation <= ROUNDING_LEVEL * norm || variation <= noise.min(1e-6 * norm);
            let size = if is_vanishing {
                largest(&mean_squares).max(f64::MIN_POSITIVE)
            } else if is_constant {
                norm
            } else {
                variation
            };
            self.scales[channels.clone()].fill(size * if is_judged { 1.0 } else { self.options.unjudged_scale_factor });
            if is_judged && !is_vanishing {
                self.judged_fields.push(JudgedField { channels, is_constant });
            }
        }
    }

    /// Whether any field has a size that errors can be judged against.
    pub fn has_judged_field(&self) -> bool {
        !self.judged_fields.is_empty()
    }

    fn create_patch(&self, bounding_box: Cell) -> PatchFit {
        let has_regions = !self.domain.program.regions.is_empty();
        let degree = self.polynomials.degree;
        let extra_count = if has_regions { self.options.extra_cut_node_count } else { self.options.extra_node_count };
        let quadrature =
            QuadraturePoints::in_domain(&self.domain, &bounding_box, &QuadratureRule::gauss(degree + extra_count));
        let fraction: f64 = quadrature.weights.iter().sum();
        let is_cut = (fraction - 1.0).abs() > ROUNDING_LEVEL && fraction > 0.0;
        let local_basis = if is_cut {
            LocalBasis::on_points(bounding_box, degree, &quadrature)
        } else {
            LocalBasis::on_box(bounding_box)
        };
        let volume = bounding_box.volume_fraction(&self.domain);
        let root_weights: Vec<_> = quadrature.weights.iter().map(|weight| (weight * volume).sqrt()).collect();
        let root_measure = (fraction * volume).sqrt().max(f64::MIN_POSITIVE);
        let functions = local_basis.tabulate(degree, quadrature.points(), 1).remove(0);
        PatchFit {
            table: Mat::from_fn(functions.nrows(), functions.ncols(), |row, column| {
                functions[(row, column)] * root_weights[row] / root_measure
            }),
            points: quadrature.points().collect(),
            coordinates: Vec::new(),
            squared_errors: Vec::new(),
            local_basis,
            root_weights,
            root_measure,
        }
    }

    /// Projects the snapshots that `patch` does not have yet.
    fn extend_patch(&self, patch: &mut PatchFit, snapshots: &[Snapshot]) {
        let channel_count = self.scales.len();
        for snapshot in &snapshots[patch.coordinates.len()..] {
            let values = self.evaluate_snapshot(snapshot, &patch.points);
            let weighted = Mat::from_fn(patch.points.len(), channel_count, |point, channel| {
                values[point * channel_count + channel] * patch.root_weights[point] / self.scales[channel]
            });
            let mut coordinates = patch.table.transpose() * &weighted;
            // On a thin cut patch the table is not quite orthonormal, which one more pass corrects.
            coordinates += patch.table.transpose() * (&weighted - &patch.table * &coordinates);
            patch.squared_errors.push((&weighted - &patch.table * &coordinates).squared_norm_l2());
            patch
                .coordinates
                .push((0..channel_count).flat_map(|channel| coordinates.col_as_slice(channel)).copied().collect());
        }
    }

    pub fn coefficient_count(&self) -> usize {
        self.mesh.cells.len() * self.scales.len() * self.polynomials.len()
    }

    /// Projects the new `snapshots`, and refines the mesh until it resolves them all to a fraction of `tol`.
    pub fn update(&mut self, snapshots: &[Snapshot], tol: f64) -> Result<()> {
        for refinement_count in 0.. {
            let table_length = self.mesh.cells.len()
                * self.polynomials.len()
                * (self.polynomials.degree + self.options.extra_cut_node_count).pow(self.map.knots.len() as u32);
            let entry_count = COORDINATE_COPIES * self.coefficient_count() * snapshots.len() + table_length;
            check_memory(
                (size_of::<f64>() * entry_count) as f64,
                "training `reduced`",
                "raise `--tol`, or narrow the ranges",
            )?;
            let mut old_patches = std::mem::take(&mut self.patches);
            let mut take_patch = |bounding_box: &Cell| {
                let index = old_patches.iter().position(|patch| patch.local_basis.bounding_box == *bounding_box)?;
                Some(old_patches.swap_remove(index))
            };
            let kept: Vec<_> =
                self.mesh.bounding_boxes.iter().map(|bounding_box| (*bounding_box, take_patch(bounding_box))).collect();
            let complete = |(bounding_box, patch): (Cell, Option<PatchFit>)| {
                let mut patch = patch.unwrap_or_else(|| self.create_patch(bounding_box));
                self.extend_patch(&mut patch, snapshots);
                patch
            };
            self.patches = kept.into_par_iter().with_max_len(1).map(complete).collect();

            let axes_by_patch = self.select_refinement(snapshots, tol);
            let is_at_limit = refinement_count >= self.options.max_refinement_count
                || self.coefficient_count() > self.options.max_coefficient_count;
            if is_at_limit || axes_by_patch.iter().all(Vec::is_empty) {
                break;
            }
            self.mesh = self.mesh.refine_patches(&self.domain, &axes_by_patch);
        }
        Ok(())
    }

    /// The axes along which each patch is to be bisected.
    fn select_refinement(&self, snapshots: &[Snapshot], tol: f64) -> Vec<Vec<usize>> {
        let coordinates = self.collect_coordinates();
        let sizes = self.measure_sizes(coordinates.as_ref());
        // For each patch, its largest share of any unresolved snapshot's allowed error, with that snapshot.
        let mut shares = vec![(0.0, 0); self.patches.len()];
        for (index, snapshot) in snapshots.iter().enumerate() {
            // The mesh must not chase the snapshot's own error.
            let allowed = (sizes[index].max(ROUNDING_LEVEL.sqrt())
                * (self.options.tol_fraction * tol).max(0.5 * snapshot.solution.get_error_estimate()))
            .powi(2);
            let allowed = allowed.max((10.0 * f64::EPSILON * coordinates.col(index).norm_l2()).powi(2));
            if self.patches.iter().map(|patch| patch.squared_errors[index]).sum::<f64>() > allowed {
                for (share, patch) in shares.iter_mut().zip(&self.patches) {
                    if patch.squared_errors[index] / allowed > share.0 {
                        *share = (patch.squared_errors[index] / allowed, index);
                    }
                }
            }
        }
        let largest_share = shares.iter().map(|&(share, _)| share).fold(0.0, f64::max);
        let threshold =
            (self.options.refinement_fraction * largest_share).max(1.0 / self.patches.len() as f64).min(largest_share);
        let select_axes = |(patch, &(share, snapshot)): (&PatchFit, &(f64, usize))| {
            if share == 0.0 || share < threshold {
                return Vec::new();
            }
            let energies = self.polynomials.tail_energy(&patch.coordinates[snapshot], &vec![1.0; self.scales.len()]);
            let largest = energies.into_iter().fold(0.0, f64::max);
            (0..self.map.knots.len()).filter(|&axis| energies[axis] >= self.options.axis_fraction * largest).collect()
        };
        self.patches.iter().zip(&shares).map(select_axes).collect()
    }

    /// One column per snapshot, as `[patches, channels, functions]`.
    fn collect_coordinates(&self) -> Mat<f64> {
        let patch_length = self.scales.len() * self.polynomials.len();
        let snapshot_count = self.patches[0].coordinates.len();
        Mat::from_fn(self.coefficient_count(), snapshot_count, |row, column| {
            self.patches[row / patch_length].coordinates[column][row % patch_length]
        })
    }

    /// The rows of `coordinates` that belong to `field`, less its mean unless it is constant.
    fn extract_variation(&self, field: &JudgedField, coordinates: MatRef<f64>) -> Mat<f64> {
        let function_count = self.polynomials.len();
        let total_measure: f64 = self.patches.iter().map(|patch| patch.root_measure.powi(2)).sum();
        let mut rows = Mat::zeros(field.channels.len() * self.patches.len() * function_count, coordinates.ncols());
        for (channel_index, channel) in field.channels.clone().enumerate() {
            let get_block = |patch: usize| {
                coordinates.subrows((patch * self.scales.len() + channel) * function_count, function_count)
            };
            let mut means = faer::Row::<f64>::zeros(coordinates.ncols());
            for (index, patch) in self.patches.iter().enumerate().filter(|_| !field.is_constant) {
                means += get_block(index).row(0) * (patch.root_measure / total_measure);
            }
            for (index, patch) in self.patches.iter().enumerate() {
                let mut block =
                    rows.subrows_mut((channel_index * self.patches.len() + index) * function_count, function_count);
                block.copy_from(get_block(index));
                let mut constants = block.row_mut(0);
                constants -= &means * patch.root_measure;
            }
        }
        rows
    }

    /// For each column, the smallest variation of a judged field.
    fn measure_sizes(&self, coordinates: MatRef<f64>) -> Vec<f64> {
        let mut sizes = vec![f64::INFINITY; coordinates.ncols()];
        for field in &self.judged_fields {
            for (size, column) in sizes.iter_mut().zip(self.extract_variation(field, coordinates).col_iter()) {
                *size = size.min(column.norm_l2());
            }
        }
        sizes
    }

    /// The proper orthogonal decomposition, with at most `max_mode_count` modes. `None` if a snapshot is not finite.
    pub fn decompose(&self, max_mode_count: usize, options: &ReducedOptions) -> Option<Decomposition> {
        let coordinates = self.collect_coordinates();
        let sizes = self.measure_sizes(coordinates.as_ref());
        let weights: Vec<_> =
            sizes.iter().map(|&size| if size < options.min_relative_size { 1.0 } else { size.recip() }).collect();
        let weighted = &coordinates * faer::ColRef::from_slice(&weights).as_diagonal();
        let svd = weighted.is_all_finite().then(|| weighted.thin_svd().ok())??;
        let singular_values = svd.S().column_vector();
        let rank = singular_values.iter().filter(|&&value| value > 10.0 * f64::EPSILON * singular_values[0]).count();
        let mode_count = rank.clamp(1, max_mode_count);

        let mut squared_errors = vec![0.0; weights.len()];
        let mut truncation_errors = vec![0.0; singular_values.nrows() + 1];
        for mode in (0..singular_values.nrows()).rev() {
            for (squared_error, entry) in squared_errors.iter_mut().zip(svd.V().col(mode).iter()) {
                *squared_error += (singular_values[mode] * entry).powi(2);
            }
            truncation_errors[mode] = squared_errors.iter().copied().fold(0.0, f64::max).sqrt();
        }
        let modes = svd.U().subcols(0, mode_count);
        let compute_gram = |field| {
            let rows = self.extract_variation(field, modes);
            rows.transpose() * &rows
        };
        Some(Decomposition {
            basis: self.convert_to_basis(modes.to_owned()),
            coefficients: coordinates.transpose() * modes,
            variation_grams: self.judged_fields.iter().map(compute_gram).collect(),
            weights,
            truncation_errors,
        })
    }

    /// Converts columns of coordinates to Legendre coefficients in the user's units.
    fn convert_to_basis(&self, mut modes: Mat<f64>) -> ReducedBasis {
        let channel_count = self.scales.len();
        for mode in 0..modes.ncols() {
            for (index, block) in modes.col_as_slice_mut(mode).chunks_mut(self.polynomials.len()).enumerate() {
                let patch = &self.patches[index / channel_count];
                block.iter_mut().for_each(|entry| *entry *= self.scales[index % channel_count] / patch.root_measure);
                patch.local_basis.convert_to_legendre(block);
            }
        }
        ReducedBasis { mesh: Arc::new(self.mesh.clone()), polynomials: self.polynomials.clone(), channel_count, modes }
    }
}
